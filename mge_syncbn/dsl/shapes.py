"""What one call's shapes and dtypes tell about a body's values, under NumPy's broadcasting."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mge_syncbn.dsl.dialect import (
    ELEMENTWISE,
    MEMBERS,
    AllReduce,
    Broadcast,
    ChannelWindow,
    Concat,
    Constant,
    Dimshuffle,
    Elemwise,
    GetVarShape,
    Rearrangement,
    Reduce,
    RemoveAxis,
    Reshape,
    Subtensor,
    TypeCvt,
    result_dtype,
)
from mge_syncbn.ir.interpreter import Array, convert
from mge_syncbn.ir.nodes import GraphError, const
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES

Sizes = tuple[int, ...]

# What a framework does between kernels. Each takes a setting, then tensors.
NUMPY_ACTIONS: dict[str, Callable[..., Any]] = {
    "reshape": lambda shape, x: x.reshape(shape),
    "index": lambda index, x: x[index],
    "broadcast": lambda shape, x: np.broadcast_to(x, shape).copy(),
    "permute": lambda order, x: x.transpose(order),
    "concat": lambda axis, *parts: np.concatenate(parts, axis),
}

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "sum_sqr": lambda x, axes: np.sum(x * x, axes),
    "mean": np.mean,
    "product": np.prod,
    "max": np.max,
    "min": np.min,
}


class Known(NamedTuple):
    shape: Sizes
    dtype: DType
    array: Array | None = None  # if constants and shapes alone decide the value

    @staticmethod
    def of(numbers: Any, dtype: DType) -> "Known":
        return Known(np.shape(numbers), dtype, convert(numbers, dtype))

    @property
    def sizes(self) -> Sizes:
        if self.array is None or self.dtype.is_float:
            raise GraphError("a shape or an index must be an integer constant, or come from shapes")
        return tuple(map(int, self.array.ravel()))


def _promote(operands: Sequence[Known]) -> DType:
    dtypes = {operand.dtype for operand in operands}
    widest = max(dtypes, key=lambda dtype: (dtype.is_float, dtype.bytes))
    return (
        DType.FLOAT32 if widest.bytes == 2 and {DType.FLOAT16, DType.BFLOAT16} <= dtypes else widest
    )


def _index(op: Subtensor, ndim: int, numbers: Sequence[Known]) -> tuple[int | slice, ...]:
    if any(len(number.sizes) != 1 for number in numbers):
        raise GraphError("Subtensor takes one number for each bound")
    remaining = (number.sizes[0] for number in numbers)
    index: list[int | slice] = [slice(None)] * ndim
    for axis, *flags in op.items:
        *bounds, position = [next(remaining) if flag else None for flag in flags]
        index[axis] = slice(*bounds) if position is None else position
    return tuple(index)


def action_of(op: Rearrangement, operands: Sequence[Known]) -> tuple[str, Any, int]:
    """The action that rearranges, its setting, and how many of the operands are its tensors."""
    shape = operands[0].shape
    match op:
        case Broadcast():
            return "broadcast", operands[1].sizes, 1
        case Reshape(axis):
            return (
                "reshape",
                tuple(-1 if k == axis else n for k, n in enumerate(operands[1].sizes)),
                1,
            )
        case RemoveAxis(axis):
            return "reshape", np.squeeze(np.empty(shape, []), axis).shape, 1
        case Dimshuffle(pattern):
            return "permute", pattern, 1
        case Subtensor():
            return "index", _index(op, len(shape), operands[1:]), 1
        case Concat(axis):
            return "concat", axis, len(operands)


def _rearranged(op: Rearrangement, operands: Sequence[Known]) -> Known:
    action, setting, count = action_of(op, operands)
    tensors, apply = operands[:count], NUMPY_ACTIONS[action]
    if all(tensor.array is not None for tensor in tensors):
        return Known.of(apply(setting, *(tensor.array for tensor in tensors)), _promote(tensors))
    hollow = (np.empty(tensor.shape, []) for tensor in tensors)  # their elements have no bytes
    return Known(np.shape(apply(setting, *hollow)), _promote(tensors))


def _reduced(op: Reduce, x: Known, target: Known | None = None) -> Known:
    if op.axis is not None:
        sizes = list(x.shape or (1,))
        for axis in op.axis if isinstance(op.axis, tuple) else (op.axis,):
            sizes[1 if axis == MEMBERS else axis] = 1  # a body that is cut has one group
    shape = tuple(sizes) if op.axis is not None else target.sizes if target else (1,)
    if np.broadcast_shapes(shape, x.shape or (1,)) != (x.shape or (1,)):
        raise GraphError(f"a value of shape {x.shape} cannot be reduced to {shape}")
    if x.array is None:
        return Known(shape, x.dtype)
    axes = reduced_axes(x.shape, shape)
    return Known.of(_REDUCTIONS[op.mode](x.array.astype(np.float64), axes).reshape(shape), x.dtype)


def reduced_axes(shape: Sizes, target: Sizes) -> Sizes:
    padded = (1,) * (len(shape) - len(target)) + target
    return tuple(axis for axis, size in enumerate(shape) if size != padded[axis])


def _elementwise(op: object, operands: Sequence[Known]) -> Known:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    dtype = result_dtype(op, len(operands), _promote(operands))
    arrays = [operand.array for operand in operands if operand.array is not None]
    if len(arrays) < len(operands) or isinstance(op, Elemwise) or math.prod(shape) > 64:
        return Known(shape, dtype)
    nodes = (ELEMENTWISE[op, len(arrays)](*map(const, each)) for each in np.broadcast(*arrays))
    return Known.of(np.reshape([node.attr for node in rewrite(nodes, RULES)], shape), dtype)


def infer(op: object, operands: Sequence[Known]) -> Known:
    match op:
        case Constant(value, dtype):
            return Known.of(value, dtype)
        case GetVarShape(axis):
            sizes = operands[0].shape or (1,)
            return Known.of(sizes if axis is None else [sizes[axis]], DType.INT32)
        case TypeCvt(dtype):
            shape, _, array = operands[0]
            return Known(shape, dtype) if array is None else Known.of(array, dtype)
        case AllReduce() | ChannelWindow():
            return operands[0]._replace(array=None)
        case Reduce():
            return _reduced(op, *operands)
    return (
        _rearranged(op, operands) if isinstance(op, Rearrangement) else _elementwise(op, operands)
    )
