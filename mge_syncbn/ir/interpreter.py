"""The NumPy interpreter. It defines what graphs mean, and every back end is tested against it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mge_syncbn.ir.extents import AXES, Extent, axis_sizes
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.nodes import Node
from mge_syncbn.ir.ops import OPS
from mge_syncbn.ir.types import Buffer, DType, Place

Array = NDArray[Any]


def convert(value: Any, dtype: DType) -> Array:
    """`value` rounded to `dtype`. NumPy has no bfloat16, so float32 holds those numbers.

    The way to 16 bits leads through float32. What fits no integer becomes the lowest one.
    """
    with np.errstate(all="ignore"):
        value = np.asarray(value)
        if dtype in (DType.INT32, DType.INT64) and value.dtype.kind == "f":
            limit = np.full(1, 2.0 ** (8 * dtype.bytes - 1))
            value = np.where(np.abs(value) < limit, value, -limit).reshape(value.shape)
        if dtype.bytes != 2:
            return value.astype(dtype.value, copy=False)
        single = value.astype(np.float32, copy=False)
        if dtype is DType.FLOAT16:
            return single.astype(np.float16)
        bits = single.view(np.uint32).astype(np.uint64)
        nearest = bits + np.uint64(0x7FFF) + (bits // np.uint64(1 << 16)) % np.uint64(2)
        upper = np.asarray(nearest & np.uint64(0xFFFF0000)).astype(np.uint32)
        return np.where(np.isnan(single), np.float32("nan"), upper.view(np.float32))


def apply_elementwise(node: Node, operands: Sequence[Array]) -> Array:
    meaning = OPS[node.op].meaning
    assert meaning is not None
    with np.errstate(all="ignore"):
        return convert(meaning(*operands), node.dtype)


def reduced_axes(node: Node) -> tuple[int, ...]:
    """Those of `AXES` that its operand has, and it has not."""
    return tuple(map(AXES.index, (node.args[0].extent - node.extent).axes))


def _window(value: Array, before: int, after: int) -> Array:
    batch, groups, members, *space = value.shape
    channels = value.reshape(batch, groups * members, *space)
    total = channels.copy()
    for shift in range(1, min(before + 1, groups * members)):
        total[:, shift:] += channels[:, :-shift]
    for shift in range(1, min(after + 1, groups * members)):
        total[:, :-shift] += channels[:, shift:]
    return total.reshape(value.shape)


def _sample(value: Array, axes: Sequence[int], position: float) -> Array:
    count = math.prod(sizes := [value.shape[axis] for axis in axes])
    if count:
        for axis, index in zip(axes, np.unravel_index(int(position * count), sizes), strict=True):
            value = value.take([index], axis)
    return value.sum(tuple(axes), keepdims=True)


def interpret(
    graph: Graph,
    inputs: Sequence[Array],
    shape: Sequence[int],
    numbers: Sequence[float] = (),
    all_reduce: Callable[[Array], Array] = lambda value: value,
    groups: int = 1,
) -> list[Array]:
    """Run `graph`, whose full-size values have `shape`. Other outputs come back flat.

    Meanwhile every value has all of `AXES`. A gathered one has the ranks in place of the samples.
    """
    sizes = axis_sizes(shape, groups)
    memory: dict[Buffer, Array] = dict(zip(graph.inputs, inputs, strict=True))
    stored = {store.place.buffer: store.value for store in graph.stores}
    values: dict[Node, Array] = {}

    def stretch(place: Place, extent: Extent) -> Array:
        buffer = place.buffer
        rows = np.reshape(
            memory[buffer], (-1 if buffer.gathered else 1, buffer.count(shape, groups))
        )
        start = place.offset.count(buffer.extent.count(shape, groups))
        return rows[:, start : start + extent.count(shape, groups)]

    def evaluate(node: Node, *operands: Array) -> Any:
        own = node.extent.shape(sizes)
        match node.op:
            case "load" if node.attr.buffer not in memory:
                return values[stored[node.attr.buffer]]
            case "load":
                rows = stretch(node.attr, node.extent)
                return rows.reshape(len(rows) * own[0], *own[1:])
            case "const":
                return node.attr
            case "number":
                return numbers[node.attr]
            case "size":
                return node.attr.count(shape, groups)
            case "broadcast":
                return np.broadcast_to(operands[0], np.broadcast_shapes(operands[0].shape, own))
            case "sum" | "sum_in_runs" | "sum_sqr":
                terms = operands[0].astype(np.float64) ** (2 if node.op == "sum_sqr" else 1)
                return terms.sum(reduced_axes(node), keepdims=True)
            case "sample":
                return _sample(operands[0], reduced_axes(node), node.attr[1])
            case "typical":
                total = operands[0].sum(reduced_axes(node), keepdims=True)
                mean = total / (Extent.FULL - node.extent).count(shape, groups)
                return np.where(np.isfinite(mean), mean, 0)
            case "window":
                return _window(operands[0], *node.attr)
            case "all_reduce":
                return all_reduce(operands[0])
            case "sum_ranks":
                return functools.reduce(np.add, operands[0])[None]
            case _:
                return apply_elementwise(node, operands)

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            values[node] = convert(evaluate(node, *(values[a] for a in node.args)), node.dtype)

    for buffer in graph.outputs:
        length = shape if buffer.extent is Extent.FULL else buffer.count(shape, groups)
        memory[buffer] = convert(np.zeros(length), buffer.dtype)
    for store in graph.stores:
        stretch(store.place, store.value.extent)[...] = values[store.value].reshape(-1)
    return [memory[buffer] for buffer in graph.outputs]
