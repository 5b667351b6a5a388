"""A call's buffers and shape as generated code sees them, and the loads and stores on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.builder import F64, I64, Code, Pointer, Value, Variable
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.expressions import Expressions
from mge_syncbn.ir.graph import Store
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.ir.types import MAX_NDIM, Buffer, Extent, Layout, Place, Span


class Frame:
    """`address(buffer)` and `argument(index)` fetch the 64-bit words of the calling convention."""

    def __init__(
        self,
        code: Code,
        layout: Layout,
        native_half: bool,
        address: Callable[[Buffer], Pointer],
        argument: Callable[[int], Value],
    ) -> None:
        self.code, self.layout, self.native_half = code, layout, native_half
        self._address, self.argument = address, argument
        self.shape = [argument(Argument.SHAPE + axis) for axis in range(MAX_NDIM)]
        self.batch, self.channels, depth, height, width = self.shape
        self.inner = depth * height * width
        self.size = self.batch * self.inner

    @staticmethod
    def of_tables(
        code: Code,
        layout: Layout,
        native_half: bool,
        order: Sequence[Buffer],
        buffers: Pointer,
        arguments: Pointer,
    ) -> "Frame":
        """For a function that gets the two arrays of an entry point."""
        pointers = {buffer: code.pointer(buffers[k], I64) for k, buffer in enumerate(order)}
        return Frame(code, layout, native_half, pointers.__getitem__, arguments.__getitem__)

    def pointer(self, buffer: Buffer) -> Pointer:
        return self._address(buffer).of(LLVM_TYPES[buffer.dtype])

    def element_values(
        self, lanes: int, operands: Mapping[Node, Value], load: Callable[[Buffer], Value]
    ) -> Expressions:
        """An emitter for the body of a sweep."""
        return Expressions(
            self.code, lanes, self.native_half, lambda node: load(node.attr.buffer), operands
        )

    def channel_values(
        self, channel: Value, lanes: int, total: Callable[[Node], Value], rank: Value | None = None
    ) -> Expressions:
        """An emitter for `lanes` channels from `channel` on. `total` gives a finished sum."""

        def leaf(node: Node) -> Value:
            match node.op:
                case "load":
                    pointer = self._small(node.attr, node.extent, channel)
                    if rank is not None and node.attr.buffer.gathered:
                        pointer += rank * self._count(node.attr.buffer.span)
                    return pointer.load(lanes if node.extent is Extent.CHANNEL else 1)
                case "number":
                    return self.argument(Argument.NUMBERS + node.attr).bitcast(F64)
                case "dim":
                    return self.shape[node.attr].to(F64)
                case "size":
                    return self.size.to(F64)
                case "sample":
                    return self._sample(node, channel, values)
                case "sum_ranks":
                    # Earlier totals come first: nested loops would cost ranks ** depth.
                    earlier = {n: values(n) for n in walk(node.args) if n.op == "sum_ranks"}
                    result = Variable(self.code.constant(F64, 0, lanes))
                    with self.code.loop(0, self.argument(Argument.ROWS)) as row:
                        of_row = self.channel_values(channel, lanes, total, row)
                        result.value += replace(of_row, known=earlier)(*node.args)
                    return result.value
                case _:
                    return total(node)

        values = Expressions(self.code, lanes, self.native_half, leaf)
        return values

    def store_small(self, stores: Iterable[Store], channel: Value, values: Expressions) -> None:
        # An output may overwrite an input, so every value comes before the first store.
        for store, value in [(store, values(store.value)) for store in stores]:
            self._small(store.place, store.value.extent, channel).store(value)

    def _count(self, span: Span) -> Value:
        return self.channels * span.per_channel + span.fixed

    def _small(self, place: Place, extent: Extent, channel: Value) -> Pointer:
        start = self.pointer(place.buffer) + self._count(place.offset)
        return start + channel if extent is Extent.CHANNEL else start

    def _sample(self, node: Node, channel: Value, values: Expressions) -> Value:
        lanes, parts = values.lanes, walk(node.args, lambda part: not part.is_full)
        operands = {part: values(part) for part in parts if not part.is_full}
        result = Variable(self.code.constant(LLVM_TYPES[node.dtype], 0, lanes))
        with self.code.when(self.size > 0):
            position = (self.size.to(F64) * node.attr).to(I64)

            def load(buffer: Buffer) -> Value:
                if self.layout is Layout.CHANNELS_LAST:
                    return (self.pointer(buffer) + (position * self.channels + channel)).load(lanes)
                row = position // self.inner * self.channels + channel
                first = self.pointer(buffer) + (row * self.inner + position % self.inner)
                return self.code.join([first[self.inner * lane] for lane in range(lanes)])

            result.value = self.element_values(lanes, operands, load)(*node.args)
        return result.value
