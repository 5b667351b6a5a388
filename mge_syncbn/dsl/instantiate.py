"""Turn a recorded body into IR, once its inputs' types are known."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mge_syncbn.dsl.dialect import (
    CHANNELS,
    ELEMENTWISE,
    AllReduce,
    Constant,
    Cotangent,
    GetVarShape,
    Input,
    Reduce,
    TypeCvt,
    result_dtype,
)
from mge_syncbn.dsl.record import Record, Var, located
from mge_syncbn.dsl.spelling import is_per_channel
from mge_syncbn.ir.graph import CustomGradient
from mge_syncbn.ir.nodes import (
    SIZE,
    GraphError,
    Node,
    broadcast,
    const,
    make,
    read,
    rounded,
    runtime_scalar,
)
from mge_syncbn.ir.types import Buffer, DType, Extent

Shape = tuple[int | Node, ...]  # a size that varies between calls is a `dim` node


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

    def shape_of(self, extent: Extent) -> Shape:
        return {
            Extent.SCALAR: (1,),
            Extent.CHANNEL: (1, CHANNELS) + (1,) * (self.ndim - 2),
            Extent.FULL: tuple(runtime_scalar("dim", axis) for axis in range(self.ndim)),
        }[extent]

    def all_reduce(self, value: Node) -> Node:
        total = make("all_reduce", value)
        return total if self.is_synchronized else value


def _leading_dtype(operands: Sequence[Typed]) -> DType:
    """Floats beat integers, tensors beat constants, larger extents beat smaller; then width."""

    def rank(operand: Typed) -> tuple[bool, bool, Extent, int]:
        node = operand.node
        return operand.dtype.is_float, node.op != "const", node.extent, operand.dtype.bytes

    return max(operands, key=rank).dtype


def _product(shape: Typed, context: Context) -> Typed:
    if isinstance(shape.value, Node):
        if shape.value.extent is not Extent.SCALAR:
            raise GraphError("Reduce with mode product takes a shape, not a tensor")
        return shape
    if shape.value == context.shape_of(Extent.FULL):
        return Typed(SIZE * CHANNELS, shape.dtype)
    factors = [_size_node(size) for size in shape.value if size != 1] or [const(1)]
    return Typed(functools.reduce(operator.mul, factors), shape.dtype)


def _reduce(op: Reduce, operands: Sequence[Typed], context: Context) -> Typed:
    if op.mode == "product":
        return _product(operands[0], context)
    value, expected = operands[0].node, context.shape_of(Extent.CHANNEL)
    if op.axis == 0 and context.ndim != 2:
        raise GraphError(f"{op} does not give a per-channel shape for {context.ndim}-D input")
    # A one-channel layer's parameter of shape (1,) looks like a scalar.
    accepted = (expected, (1,)) if context.channels == 1 else (expected,)
    if op.axis is None and (target := operands[1].value) not in accepted:
        if isinstance(target, Node):
            raise GraphError("Reduce needs a shape as its second operand")
        if target == context.shape_of(Extent.FULL):
            raise GraphError("Reduce needs a per-channel shape, not the full shape")
        sizes = tuple(context.channels if size is CHANNELS else size for size in target)
        if not is_per_channel(sizes):
            raise GraphError(f"Reduce needs a per-channel shape such as (1, C, 1, 1), not {sizes}")
        raise GraphError(
            f"Reduce to {sizes} does not fit {context.ndim}-D input "
            f"with {context.channels} channels"
        )
    if not value.is_full:
        result = broadcast(value * value if op.mode == "sum_sqr" else value, Extent.CHANNEL)
    else:
        result = make("sum", value) / SIZE if op.mode == "mean" else make(op.mode, value)
    return Typed(result, operands[0].dtype)


def _apply(op: object, operands: Sequence[Typed], context: Context) -> Typed:
    match op:
        case Constant(tuple(sizes), dtype):
            # Naming the channel count keeps it out of the graph, so all widths share the code.
            channels = CHANNELS if sizes[1] == context.channels else sizes[1]
            return Typed((sizes[0], channels, *sizes[2:]), dtype)
        case Constant(float(number), dtype):
            return Typed(const(number), dtype)
        case Reduce():
            return _reduce(op, operands, context)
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
            return Typed(context.all_reduce(operands[0].node), operands[0].dtype)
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
    for var in record.values:
        with located(record.name, var.line):
            if isinstance(var.op, Input):
                values[var] = inputs[var.op.index]
            elif isinstance(var.op, Cotangent):
                values[var] = _stand_in(var.op.index, values[record.outputs[var.op.index]])
            else:
                values[var] = _apply(var.op, [values[arg] for arg in var.args], context)
    outputs = [values[output] for output in record.outputs]
    if record.gradients is None:
        return outputs
    with located(record.name, record.line):
        gradients = [None if var is None else values[var] for var in record.gradients]
        return _with_custom_gradient(outputs, inputs, gradients)
