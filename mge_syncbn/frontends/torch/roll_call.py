"""Wait for a gloo group's ranks before their first exchange, when there is no mailbox to wait in.

A wait in gloo would ignore Ctrl-C, and would not say which rank has died or is absent.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed as dist

SHORTEST_NAP, LONGEST_NAP = 0.002, 0.25  # seconds
PROBES_AT_ONCE = 32
_COUNT, _UNUSED_TAG = "mge-syncbn/present", 0x6D6765


def _failure(group: Any, peers: list[int], cause: str) -> RuntimeError:
    ranks = " and ".join(f"rank {dist.get_global_rank(group, peer)}" for peer in peers)
    return RuntimeError(
        f"mge-syncbn: rank {dist.get_rank()} is in its group's first exchange, but {ranks} {cause}"
    )


def _require_alive(group: Any, peers: Iterable[int]) -> None:
    """Gloo refuses at once to receive from a rank whose connection has closed."""

    def is_gone(peer: int) -> bool:
        try:
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
        except RuntimeError:
            return True
        return False

    if gone := sorted(filter(is_gone, peers)):
        raise _failure(group, gone, "died or left the group")


def _wait(group: Any, store: Any, peers: list[int], timeout: float) -> None:
    start, in_turn = time.monotonic(), itertools.cycle(peers)
    while store.add(_COUNT, 0) <= len(peers):
        waited = time.monotonic() - start
        time.sleep(min(SHORTEST_NAP + waited / 4, LONGEST_NAP))
        if waited > LONGEST_NAP:
            _require_alive(group, itertools.islice(in_turn, min(len(peers), PROBES_AT_ONCE)))
        if waited > timeout:
            absent = (peer for peer in peers if not store.check([f"{_COUNT}/{peer}"]))
            if first := [*itertools.islice(absent, 1)]:
                late = f"did not come within {timeout:g} s (the group's timeout)"
                raise _failure(group, first, late)
            return


def wait_for_everyone(group: Any, timeout: float) -> None:
    # A probe would put PyTorch's own check of collectives out of step, or wait to connect.
    is_lazy = os.getenv("TORCH_GLOO_LAZY_INIT", "0") != "0"
    if is_lazy or dist.get_debug_level() == dist.DebugLevel.DETAIL:
        return
    store, name = group.get_group_store(), f"{_COUNT}/{group.rank()}"
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    # The store may have gone with its host, which need not be a member.
    without_store = contextlib.suppress(dist.DistError)
    try:
        with without_store:
            store.add(_COUNT, 1)
            store.set(name, "")
            _wait(group, store, peers, timeout)
        try:
            # No rank may strike its name off before all have seen it.
            group.allreduce(torch.zeros(1, device="cpu")).wait()
        except RuntimeError:
            _require_alive(group, peers)
            raise
    finally:
        with without_store:  # a later group may get this one's name
            store.add(_COUNT, -1)
            store.delete_key(name)
