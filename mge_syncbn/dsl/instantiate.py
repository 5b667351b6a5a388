"""Turn a recorded body into IR, once its inputs' types are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mge_syncbn.dsl.dialect import (
    ELEMENTWISE,
    AllReduce,
    ChannelWindow,
    Constant,
    Cotangent,
    GetVarShape,
    Input,
    Reduce,
    TypeCvt,
    result_dtype,
)
from mge_syncbn.dsl.record import Record, Var, located
from mge_syncbn.ir.extents import Extent, joined, tensor_axes
from mge_syncbn.ir.graph import CustomGradient
from mge_syncbn.ir.nodes import (
    GraphError,
    Node,
    broadcast,
    const,
    make,
    read,
    rounded,
    size_of,
    summed,
)
from mge_syncbn.ir.types import Buffer, DType

Shape = tuple[int | Node, ...]  # a size that varies between calls is a `size` node


class Typed(NamedTuple):
    """A float64 node or a shape, and the dtype that it has if it becomes an output."""

    value: Node | Shape
    dtype: DType

    @property
    def node(self) -> Node:
        if isinstance(self.value, Node):
            return self.value
        if len(self.value) > 1:
            raise GraphError("a shape is no operand for arithmetic: take its product or one axis")
        return _size_node(self.value[0])


def _size_node(size: int | Node) -> Node:
    return size if isinstance(size, Node) else const(size)


@dataclass(frozen=True)
class Context:
    ndim: int
    channels: int
    is_synchronized: bool
    groups: int = 1

    def shape_of(self, extent: Extent) -> Shape:
        if extent is Extent.SCALAR:
            return (1,)
        return tuple(size_of(axis & extent) if axis & extent else 1 for axis in self.axes)

    @property
    def axes(self) -> tuple[Extent, ...]:
        return tensor_axes(self.ndim)

    def all_reduce(self, value: Node, key: int) -> Node:
        """Ranks may simplify their graphs differently, so `key` orders their messages."""
        if value.extent not in (Extent.SCALAR, Extent.CHANNEL):
            raise GraphError(f"AllReduce takes a scalar or per-channel value, not {value.extent!s}")
        return make("all_reduce", value, attr=(key,)) if self.is_synchronized else value


def _leading_dtype(operands: Sequence[Typed]) -> DType:
    """Floats beat integers, tensors beat constants, more axes beat fewer; then width."""

    def rank(operand: Typed) -> tuple[bool, bool, int, int]:
        node, dtype = operand.node, operand.dtype
        return dtype.is_float, node.op != "const", len(node.extent.axes), dtype.bytes

    return max(operands, key=rank).dtype


def _product(shape: Typed) -> Typed:
    if isinstance(shape.value, Node):
        if shape.value.extent is not Extent.SCALAR:
            raise GraphError("Reduce with mode product takes a shape, not a tensor")
        return shape
    varying = size_of(joined(size.attr for size in shape.value if isinstance(size, Node)))
    fixed = math.prod(size for size in shape.value if isinstance(size, int))
    return Typed(varying if fixed == 1 else varying * fixed, shape.dtype)


def _axis_extent(op: Reduce, axis: int | str, context: Context) -> Extent:
    if isinstance(axis, str):
        return Extent.MEMBER
    if not -context.ndim <= axis < context.ndim:
        raise GraphError(f"{op} is out of range for {context.ndim}-D input")
    return context.axes[axis]


def _target_extent(operand: Typed, context: Context) -> Extent:
    target = operand.value
    if target is const(1) and not operand.dtype.is_float:
        return Extent.SCALAR
    if isinstance(target, Node):
        raise GraphError("Reduce needs a shape as its second operand")
    if target == (1,):  # a one-channel layer's parameter looks like a scalar
        return Extent.CHANNEL if context.channels == 1 else Extent.SCALAR
    if len(target) != context.ndim:
        raise GraphError(f"Reduce needs a shape of {context.ndim} axes, like its input")
    pairs = zip(target, context.axes, strict=True)
    return joined(n.attr if isinstance(n, Node) else axis for n, axis in pairs if n != 1)


def _reduce(op: Reduce, operands: Sequence[Typed], context: Context) -> Typed:
    if op.mode == "product":
        return _product(operands[0])
    value = operands[0].node
    if op.axis is not None:
        axes = op.axis if isinstance(op.axis, tuple) else (op.axis,)
        kept = value.extent - joined(_axis_extent(op, axis, context) for axis in axes)
    else:
        kept = _target_extent(operands[1], context) if operands[1:] else Extent.SCALAR
    total = summed(value, kept, "sum" if op.mode == "mean" else op.mode)
    dtype = operands[0].dtype
    if op.mode == "mean":
        total, dtype = total / size_of(value.extent - kept), result_dtype("/", 2, dtype)
    return Typed(broadcast(total, kept), dtype)


def _apply(op: object, operands: Sequence[Typed], context: Context, key: int) -> Typed:
    match op:
        case Constant(tuple(sizes), dtype):
            # Naming the channel count keeps it out of the graph, so all widths share the code.
            named: dict[int, int | Node] = {context.groups: size_of(Extent.GROUP), 1: 1}
            named[context.channels] = size_of(Extent.CHANNEL)
            return Typed((sizes[0], named.get(sizes[1], sizes[1]), *sizes[2:]), dtype)
        case Constant(float(number), dtype):
            return Typed(const(number), dtype)
        case Reduce():
            return _reduce(op, operands, context)
        case ChannelWindow(before, after):
            term = broadcast(operands[0].node, Extent.FULL)
            return Typed(make("window", term, attr=(before, after)), operands[0].dtype)
        case GetVarShape(axis):
            value = operands[0].value
            shape = context.shape_of(value.extent) if isinstance(value, Node) else (len(value),)
            if axis is not None and not -len(shape) <= axis < len(shape):
                raise GraphError(f"{op} is out of range for a {len(shape)}-D value")
            return Typed(shape if axis is None else (shape[axis],), DType.INT32)
        case TypeCvt(dtype):
            value = operands[0].value
            return Typed(rounded(value, dtype) if isinstance(value, Node) else value, dtype)
        case AllReduce():
            return Typed(context.all_reduce(operands[0].node, key), operands[0].dtype)
    result = ELEMENTWISE[op, len(operands)](*(operand.node for operand in operands))
    dtype = result_dtype(op, len(operands), _leading_dtype(operands))
    # The cast lets a later pass compute with all of an int64's digits.
    return Typed(rounded(result, dtype) if dtype is DType.INT64 else result, dtype)


def _stand_in(index: int, output: Typed) -> Typed:
    """For an output's cotangent, until autodiff puts the real one there."""
    extent = output.value.extent if isinstance(output.value, Node) else Extent.SCALAR
    return Typed(read(Buffer(f"cotangent{index}", DType.FLOAT64, extent)), output.dtype)


def _with_custom_gradient(
    outputs: Sequence[Typed], inputs: Sequence[Typed], gradients: Sequence[Typed | None]
) -> list[Typed]:
    given = {k: gradient.node for k, gradient in enumerate(gradients) if gradient}
    custom = CustomGradient(
        inputs=tuple(inputs[k].node for k in given),
        cotangents=tuple(_stand_in(*pair).node for pair in enumerate(outputs)),
        gradients=tuple(given.values()),
    )
    return [
        Typed(make("custom_gradient", value, attr=(custom, k)), dtype)
        if isinstance(value, Node)
        else Typed(value, dtype)
        for k, (value, dtype) in enumerate(outputs)
    ]


def instantiate(record: Record, inputs: Sequence[Typed], context: Context) -> list[Typed]:
    values: dict[Var, Typed] = {}
    for key, var in enumerate(record.values):
        with located(record.name, var.line):
            if isinstance(var.op, Input):
                values[var] = inputs[var.op.index]
            elif isinstance(var.op, Cotangent):
                values[var] = _stand_in(var.op.index, values[record.outputs[var.op.index]])
            else:
                values[var] = _apply(var.op, [values[arg] for arg in var.args], context, key)
    outputs = [values[output] for output in record.outputs]
    if record.gradients is None:
        return outputs
    with located(record.name, record.line):
        gradients = [None if var is None else values[var] for var in record.gradients]
        return _with_custom_gradient(outputs, inputs, gradients)
