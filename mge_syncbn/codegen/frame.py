"""A call's buffers and shape as a kernel's view has them, and the loads and stores on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.addressing import Addressing, Lanes, Point
from mge_syncbn.codegen.builder import F64, I64, Code, Pointer, Value, Variable
from mge_syncbn.codegen.conversions import LLVM_TYPES, Halves, stored_type
from mge_syncbn.codegen.expressions import Expressions
from mge_syncbn.codegen.windows import emit_window
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Store
from mge_syncbn.ir.nodes import Node, small_operands, walk
from mge_syncbn.ir.types import Buffer, Place, Span
from mge_syncbn.passes.views import Run, View

Leaf = Callable[[Node], Value]


class Frame:
    """`address(buffer)` and `argument(index)` fetch the 64-bit words of the calling convention.

    The code at hand works on one `slab`, which the skeleton sets.
    """

    def __init__(
        self,
        code: Code,
        view: View,
        native_halves: Halves,
        address: Callable[[Buffer], Pointer],
        argument: Callable[[int], Value],
    ) -> None:
        self.code, self.view, self.native_halves = code, view, native_halves
        self._address, self.argument = address, argument
        self.addressing = Addressing(code, argument)
        runs = (view.slabs, view.batch, view.channels, view.inner)
        self.slabs, self.batch, self.channels, self.inner = map(self.addressing.count, runs)
        if view.kept not in Extent.CHANNEL:
            # Schedules then meet only one kind of nothing to do: one slab, without channels.
            is_empty = (self.slabs * self.channels).equals(0)
            self.slabs = self.slabs.at_least(1) if view.slabs else self.slabs
            self.batch, self.channels = (is_empty.select(0, n) for n in (self.batch, self.channels))
        self.size = self.batch * self.inner
        self.has_rows, self.slab = bool(view.inner), code.index(0)

    @staticmethod
    def of_tables(
        code: Code,
        view: View,
        native_halves: Halves,
        order: Sequence[Buffer],
        buffers: Pointer,
        arguments: Pointer,
    ) -> "Frame":
        """For a function that gets the two arrays of an entry point."""
        pointers = {buffer: code.pointer(buffers[k], I64) for k, buffer in enumerate(order)}
        return Frame(code, view, native_halves, pointers.__getitem__, arguments.__getitem__)

    def pointer(self, place: Place) -> Pointer:
        start = self._address(place.buffer).of(stored_type(place.buffer.dtype))
        return start + self._count(place.buffer, place.offset) if place.buffer.pack else start

    def _count(self, buffer: Buffer, span: Span) -> Value:
        return self.addressing.count(buffer.extent.axes) * span.values + span.scalars

    @property
    def slab_start(self) -> Value:
        return self.slab * (self.channels * self.size)

    def lanes_in_row(self, sample: Value, channel: Value, position: Value, width: int) -> Lanes:
        view = self.view
        fixed = ((view.slabs, self.slab), (view.batch, sample), (view.channels, channel))
        return self.addressing.lanes_along(fixed, view.inner, position, width)

    def lanes_across_channels(self, sample: Value | None, channel: Value, width: int) -> Lanes:
        """Without a `sample`, they stand for whole channels."""
        fixed: Point = ((self.view.slabs, self.slab),)
        fixed += () if sample is None else ((self.view.batch, sample),)
        return self.addressing.lanes_along(fixed, self.view.channels, channel, width)

    def lanes_from(self, offset: Value, width: int) -> Lanes:
        """For neighbours in the slab's memory, which may run on into the next row."""
        view = self.view
        runs = [run for run in (view.batch, view.channels, view.inner) if run]
        fixed = ((view.slabs, self.slab),)
        return Lanes(
            width, lambda _, count: self.addressing.neighbours(fixed, runs, offset, count), None
        )

    def element_values(
        self, lanes: Lanes, operands: Mapping[Node, Value], load: Callable[[Place], Value]
    ) -> Expressions:
        """An emitter for the body of a sweep. `load` serves the tensors that it visits in order."""

        def leaf(node: Node) -> Value:
            is_visited = node.op == "load" and node.extent is self.view.domain
            return load(node.attr) if is_visited else self._leaf(node, lanes, values)

        values = Expressions(self.code, lanes.width, self.native_halves, leaf, operands)
        return values

    def channel_values(self, channel: Value, width: int, total: Leaf) -> Expressions:
        """An emitter for `width` channels from `channel` on. `total` gives a finished sum."""
        return self._values_at(self.lanes_across_channels(None, channel, width), total)

    def _values_at(self, lanes: Lanes, total: Leaf, rank: Value | None = None) -> Expressions:
        def leaf(node: Node) -> Value:
            match node.op:
                case "sum":
                    return total(node)
                case "sample":
                    return self._sample(node, lanes, values, total)
                case "sum_ranks":
                    # Earlier totals come first: nested loops would cost ranks ** depth.
                    earlier = {n: values(n) for n in walk(node.args) if n.op == "sum_ranks"}
                    result = Variable(self.code.constant(F64, 0, lanes.width))
                    with self.code.loop(0, self.argument(Argument.ROWS)) as row:
                        of_row = self._values_at(lanes, total, row)
                        result.value += replace(of_row, known=earlier)(*node.args)
                    return result.value
            return self._leaf(node, lanes, values, rank)

        values = Expressions(self.code, lanes.width, self.native_halves, leaf)
        return values

    def _leaf(
        self, node: Node, lanes: Lanes, values: Expressions, rank: Value | None = None
    ) -> Value:
        order = self.view.layout.order(node.extent)
        match node.op:
            case "number":
                return self.argument(Argument.NUMBERS + node.attr).bitcast(F64)
            case "size":
                return self.addressing.count(node.attr.axes).to(F64)
            case "window":
                return emit_window(node, values, lanes, self.addressing, order, self.pointer)
        pointer, buffer = self.pointer(node.attr), node.attr.buffer
        if rank is not None and buffer.gathered:
            pointer += rank * self._count(buffer, buffer.span)
        return self.addressing.load(pointer, order, lanes)

    def store_small(self, stores: Iterable[Store], channel: Value, values: Expressions) -> None:
        lanes = self.lanes_across_channels(None, channel, values.lanes)
        # An output may overwrite an input, so every value comes before the first store.
        for store, value in [(store, values.to_store(store.value)) for store in stores]:
            self.addressing.store(self.pointer(store.place), store.value.extent.axes, lanes, value)

    def _sample(self, node: Node, lanes: Lanes, values: Expressions, total: Leaf) -> Value:
        kept, others = node.extent.axes, (Extent.FULL - node.extent).axes
        known = {n: values(n) for n in small_operands(node.args) if n.extent in node.extent}
        result = Variable(self.code.constant(LLVM_TYPES[node.dtype], 0, lanes.width))
        count, is_own = self.addressing.count(others), node.extent is self.view.kept

        def kept_part(point: Point) -> Point:
            return point if is_own else ((kept, self.addressing.index(kept, point)),)

        with self.code.when(count > 0):
            position = (count.to(F64) * node.attr[1]).to(I64)

            def points(order: Run, count: int) -> list[Point]:
                return [
                    (*own, (others, position)) for own in map(kept_part, lanes.points(order, count))
                ]

            sampled = Lanes(lanes.width, points, lanes.along if is_own else None)
            result.value = replace(self._values_at(sampled, total), known=known)(*node.args)
        return result.value
