"""Carry empty batches through a compiled trace, where a custom op may touch no empty tensor.

Any later batch may be empty. So each full-size input is summed to its own shape, with ones for
zeros: that fills an empty tensor, and is a view of any other. One more input has two elements if
the batch was empty, which tells the bridge. Outputs are cut back to the true shape, as views.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from megengine import Tensor
from megengine.core._imperative_rt import CompNode
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops import builtin
from megengine.core.tensor.utils import subgraph

from mge_syncbn.frontends.megengine.site import LegOp, Site
from mge_syncbn.frontends.megengine.tensors import known_shape
from mge_syncbn.ir.extents import Extent
from mge_syncbn.runtime.program import Call, Leg


class _Ops(NamedTuple):
    pad: Any
    mark: Any
    trim: Any


@functools.cache
def _ops(comp_node: str) -> _Ops:
    device = CompNode(comp_node)

    def has_values(f: Any, c: Any, shape: Any) -> Any:
        return f("min", f(builtin.Reduce(mode="min", axis=0), shape), c(1))

    @subgraph("MgeSyncBnPad", "int32", device, 1)
    def pad(inputs: Any, f: Any, c: Any) -> Any:
        (x,) = inputs
        shape = f("max", f(builtin.GetVarShape(), x), c(1))
        return (f(builtin.Reduce(mode="sum"), x, shape),), (False,)

    @subgraph("MgeSyncBnMark", "int32", device, 1)
    def mark(inputs: Any, f: Any, c: Any) -> Any:
        length = f("-", c(2), has_values(f, c, f(builtin.GetVarShape(), *inputs)))
        return (f(builtin.Broadcast(), c([0]), length),), (False,)

    @subgraph("MgeSyncBnTrim", "int32", device, 2)
    def trim(inputs: Any, f: Any, c: Any) -> Any:
        y, like = inputs
        shape = f(builtin.GetVarShape(), like)
        end = f("*", f(builtin.GetVarShape(axis=0), y), has_values(f, c, shape))
        batch = f(builtin.Subtensor(items=[(0, False, True, False, False)]), y, end)
        # Elementwise ops fail on an empty view of memory that is not. A sum over copies of the
        # batch gets rid of it: one copy gives a view again, and two give a new tensor.
        copies = f("-", c(2), has_values(f, c, shape))
        stacked = f(
            builtin.Reshape(), batch, f(builtin.Concat(axis=0, comp_node=device), copies, shape)
        )
        total = f(builtin.Reduce(mode="sum", axis=0), stacked)
        return (f(builtin.Reshape(), total, shape),), (False,)

    return _Ops(pad(), mark(), trim())


def _with_shape(op: Any, tensor: Tensor) -> Tensor:
    (result,) = apply(op, tensor)
    known_shape(result)
    return result


def never_empty(run: LegOp, leg: Leg, site: Site) -> LegOp:
    """`run` takes the leg's reads, then the mark."""
    ops = _ops(site.comp_node)

    def run_padded(call: Call, tensors: list[Tensor], like: Tensor) -> Sequence[Tensor]:
        inputs, padded_like = list(tensors), None
        for index, buffer in enumerate(leg.reads):
            if buffer.extent & Extent.POSITION and not buffer.pack:  # packs were made padded
                inputs[index] = _with_shape(ops.pad, tensors[index])
                padded_like = inputs[index] if buffer.extent is Extent.FULL else padded_like
        if padded_like is None:
            padded_like = _with_shape(ops.pad, like)
        outputs = run(call, [*inputs, _with_shape(ops.mark, like)], padded_like)
        return [
            output
            if slot is None or b.extent is not Extent.FULL
            else apply(ops.trim, output, like)[0]
            for b, slot, output in zip(leg.writes, leg.slots, outputs, strict=False)
        ]

    return run_padded
