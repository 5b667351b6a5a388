"""The NumPy interpreter. It defines what graphs mean, and every back end is tested against it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.nodes import Node
from mge_syncbn.ir.ops import OPS
from mge_syncbn.ir.types import Buffer, DType, Extent, Place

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


def interpret(
    graph: Graph,
    inputs: Sequence[Array],
    shape: Sequence[int],
    numbers: Sequence[float] = (),
    all_reduce: Callable[[Array], Array] = lambda value: value,
) -> list[Array]:
    """Run `graph`, whose full-size values have `shape`. Other outputs come back flat."""
    channels, shape = shape[1], tuple(shape)
    reduced_axes = (0, *range(2, len(shape)))
    size = math.prod(shape[axis] for axis in reduced_axes)
    shapes = {
        Extent.SCALAR: (1,) * len(shape),
        Extent.CHANNEL: (1, channels) + (1,) * (len(shape) - 2),
        Extent.FULL: shape,
    }
    memory: dict[Buffer, Array] = dict(zip(graph.inputs, inputs, strict=True))
    stored = {store.place.buffer: store.value for store in graph.stores}
    values: dict[Node, Array] = {}

    def window(place: Place, extent: Extent) -> Array:
        rows = np.reshape(memory[place.buffer], (-1, place.buffer.span.count(channels)))
        start = place.offset.count(channels)
        return rows[:, start : start + shapes[extent][1]]

    def evaluate(node: Node, *operands: Array) -> Any:
        match node.op:
            case "load" if node.is_full:
                buffer = node.attr.buffer
                return memory[buffer] if buffer in memory else values[stored[buffer]]
            case "load":
                return window(node.attr, node.extent).reshape((-1, *shapes[node.extent][1:]))
            case "const":
                return node.attr
            case "number":
                return numbers[node.attr]
            case "dim":
                return shape[node.attr]
            case "size":
                return size
            case "broadcast":
                return np.broadcast_to(operands[0], shapes[node.extent])
            case "sum" | "sum_sqr":
                terms = operands[0].astype(np.float64) ** (2 if node.op == "sum_sqr" else 1)
                return terms.sum(reduced_axes, keepdims=True)
            case "sample":
                rows = np.moveaxis(operands[0], 1, 0).reshape(channels, size)
                column = rows[:, int(node.attr * size)] if size else np.zeros(channels)
                return column.reshape(shapes[Extent.CHANNEL])
            case "typical":
                mean = operands[0].sum(reduced_axes, keepdims=True) / size
                return np.where(np.isfinite(mean), mean, 0)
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
        length = shape if buffer.extent is Extent.FULL else buffer.span.count(channels)
        memory[buffer] = convert(np.zeros(length), buffer.dtype)
    for store in graph.stores:
        if store.value.is_full:
            memory[store.place.buffer][...] = values[store.value]
        else:
            window(store.place, store.value.extent)[...] = values[store.value].reshape(-1)
    return [memory[buffer] for buffer in graph.outputs]
