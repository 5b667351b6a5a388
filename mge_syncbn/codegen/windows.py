"""A sum over neighbouring channels, whose term is computed from loads at a distance."""

from collections.abc import Callable
from dataclasses import replace

from mge_syncbn.codegen.addressing import Addressing, Lanes
from mge_syncbn.codegen.builder import Pointer, Value, Variable
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.expressions import Expressions
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.nodes import Node, small_operands
from mge_syncbn.ir.types import Place
from mge_syncbn.passes.views import Run

UNROLLED_WIDTH = 9


def emit_window(
    node: Node,
    values: Expressions,
    lanes: Lanes,
    addressing: Addressing,
    order: Run,
    pointer: Callable[[Place], Pointer],
) -> Value:
    code, (before, after), channel_axes = values.code, node.attr, Extent.CHANNEL.axes
    scalars = {scalar: values(scalar) for scalar in small_operands(node.args)}
    channels = addressing.count(channel_axes)
    stride = addressing.count(order[order.index(Extent.MEMBER) + 1 :])
    indices, own = addressing.indices(order, lanes), addressing.indices(channel_axes, lanes)
    spans_channels = len(own) == 1 and not lanes.are_one_in(channel_axes)

    def term(shift: Value) -> Value:
        if spans_channels:
            first = own[0] + shift
            exists = code.lanes_between(-first, channels - first, lanes.width)
        else:
            each = [(channel + shift >= 0) & (channel + shift < channels) for channel in own]
            exists = code.join(each)

        def load(source: Node) -> Value:
            start = pointer(source.attr)
            if len(indices) == 1 and exists.lanes > 1:
                return (start + (indices[0] + shift * stride)).load_where(exists)
            moved = [
                start + (index + exists.lane(lane).select(shift * stride, 0))
                for lane, index in enumerate(indices)
            ]
            return code.join([each.load(lanes.width // len(moved)) for each in moved])

        shifted = replace(values, leaf=load, known=scalars)(*node.args)
        return exists.splat(lanes.width).select(shifted, 0)

    if before + after < UNROLLED_WIDTH:
        shifts = [shift for shift in range(-before, after + 1) if shift]
        return sum((term(code.index(shift)) for shift in shifts), values(*node.args))
    total = Variable(code.constant(LLVM_TYPES[node.dtype], 0, lanes.width))
    with code.loop(-channels.at_most(before), channels.at_most(after) + 1) as shift:
        total.value += term(shift)
    return total.value
