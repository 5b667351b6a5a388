"""What the ops that stand for a whole call in a traced graph have in common.

Dynamo and torch.export record such an op and do not look inside. Whatever runs the graph then runs
the op's Python, which is the eager call, with `step_op` in place of the kernels.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mge_syncbn.frontends.torch.autograd import Route
from mge_syncbn.frontends.torch.native_op import LIBRARY
from mge_syncbn.frontends.torch.step_op import through_op
from mge_syncbn.frontends.torch.watchers import is_exporting

# `group` is a group's name, "" for the world, or None for local statistics. `release` keys
# PyTorch's caches, which would otherwise serve what another release's Python had traced.
PEERS = "str? group, int ranks, Tensor? caller, Tensor(z!)? anchor, str release"

with torch.inference_mode(False):
    _ANCHOR = torch.zeros(1, dtype=torch.uint8, device="cpu")


def define(schema: str, function: Callable[..., Any]) -> None:
    LIBRARY.impl(LIBRARY.define(schema), function, "CompositeImplicitAutograd")


@functools.cache
def _digest_of_source() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


@torch.compiler.assume_constant_result
def _release() -> str:
    return _digest_of_source()


def peer_arguments(group: Any, live_group: Any, caller: Tensor | None) -> tuple[Any, ...]:
    """`live_group` is what `group` stands for, or None if this rank is alone."""
    spans_world = group is None
    if live_group is None:
        return "" if spans_world else None, 1, None, None, _release()
    anchor = None if is_exporting() else _ANCHOR  # a stored program cannot hold a global
    return (
        "" if spans_world else live_group.group_name,
        live_group.size(),
        caller,
        anchor,
        _release(),
    )


def route_for(group: str | None, caller: Tensor | None, anchor: Tensor | None) -> Route:
    return functools.partial(through_op, group=group, anchor=anchor, caller=caller)
