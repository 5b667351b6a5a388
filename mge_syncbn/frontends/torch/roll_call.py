"""Wait for a gloo group's ranks before their first exchange, when there is no mailbox to wait in.

A wait in gloo would ignore Ctrl-C, and would not say which rank has died or is absent.
"""

import bisect
import contextlib
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed as dist

NAP_SECONDS, TRUSTING_SECONDS = 0.005, 0.25
_UNUSED_TAG = 0x6D6765


def _failure(group: Any, peer: int, cause: str) -> RuntimeError:
    return RuntimeError(
        f"mge-syncbn: rank {dist.get_rank()} is in its group's first exchange, "
        f"but rank {dist.get_global_rank(group, peer)} {cause}"
    )


def _require_alive(group: Any, peers: Iterable[int]) -> None:
    """Gloo refuses at once to receive from a rank whose connection has closed."""
    for peer in peers:
        try:
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
        except RuntimeError as error:
            raise _failure(group, peer, "died or left the group") from error


def _wait(group: Any, store: Any, keys: list[str], timeout: float) -> None:
    start = checked = time.monotonic()
    while not store.check(keys):
        time.sleep(NAP_SECONDS)
        if (now := time.monotonic()) < checked + TRUSTING_SECONDS:
            continue
        checked, members = now, range(len(keys))
        absent = bisect.bisect_left(members, True, key=lambda k: not store.check(keys[: k + 1]))
        if absent in members:
            _require_alive(group, [absent])
            if now > start + timeout:
                late = f"did not come within {timeout:g} s (the group's timeout)"
                raise _failure(group, absent, late)


def wait_for_everyone(group: Any, timeout: float) -> None:
    store, own = group.get_group_store(), group.rank()
    keys = [f"mge-syncbn/present/{member}" for member in range(group.size())]
    try:
        store.set(keys[own], "")
        _wait(group, store, keys, timeout)
    except dist.DistError:  # the store has gone with its host, which need not be a member
        _require_alive(group, (peer for peer in range(group.size()) if peer != own))
    except BaseException:
        with contextlib.suppress(dist.DistError):
            store.delete_key(keys[own])
        raise
