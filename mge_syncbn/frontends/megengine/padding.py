"""Carry empty batches through a compiled trace, where a custom op may touch no empty tensor.

Any later batch may be empty, so full-size tensors always get one spare sample, which the bridge
leaves out of the shape that kernels see. Inputs are copied for it; outputs are views.
"""

import functools
from collections.abc import Sequence
from typing import Any

from megengine import Tensor
from megengine.core._imperative_rt import CompNode
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops import builtin
from megengine.core.tensor.utils import subgraph

from mge_syncbn.frontends.megengine.site import Launcher, Site
from mge_syncbn.frontends.megengine.tensors import engine_dtype, known_shape
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.types import DType, Extent


@functools.cache
def _ops(comp_node: str, ndim: int, dtype: DType) -> tuple[Any, Any]:
    device = CompNode(comp_node)

    @subgraph("MgeSyncBnPad", "int32", device, 1)
    def pad(inputs: Any, f: Any, c: Any) -> Any:
        (x,) = inputs
        shape, batch_axis = f(builtin.GetVarShape(), x), c([1] + [0] * (ndim - 1))
        # A batch of empty images becomes an empty batch of images that are not.
        image = f("*", f("max", shape, c(1)), f("-", c(1), batch_axis))
        has_values = f("min", f(builtin.Reduce(mode="min", axis=0), shape), c(1))
        batch = f("+", image, f("*", f("*", shape, batch_axis), has_values))
        zero = f(builtin.TypeCvt(dtype=engine_dtype(dtype)), c(0))
        spare = f(builtin.Broadcast(), zero, f("+", image, batch_axis))
        join = builtin.Concat(axis=0, comp_node=device)
        return (f(join, f(builtin.Reshape(), x, batch), spare),), (False,)

    @subgraph("MgeSyncBnTrim", "int32", device, 2)
    def trim(inputs: Any, f: Any, c: Any) -> Any:
        y, like = inputs
        batch = f(builtin.Subtensor(items=[(0, False, True, False, False)]), y, c(-1))
        return (f(builtin.Reshape(), batch, f(builtin.GetVarShape(), like)),), (False,)

    return pad(), trim()


def with_spare_sample(launcher: Launcher, segment: Graph, site: Site) -> Launcher:
    def pad(tensor: Tensor, dtype: DType) -> Tensor:
        (padded,) = apply(_ops(site.comp_node, site.ndim, dtype)[0], tensor)
        known_shape(padded)
        return padded

    def launch(tensors: list[Tensor], like: Tensor) -> Sequence[Tensor]:
        inputs, padded_like = list(tensors), None
        for index, buffer in enumerate(segment.inputs):
            if buffer.extent is Extent.FULL:
                padded_like = inputs[index] = pad(tensors[index], buffer.dtype)
        outputs = launcher(inputs, pad(like, site.dtype) if padded_like is None else padded_like)
        trim = _ops(site.comp_node, site.ndim, site.dtype)[1]
        return [
            apply(trim, output, like)[0] if buffer.extent is Extent.FULL else output
            for buffer, output in zip(segment.outputs, outputs, strict=False)
        ]

    return launch
