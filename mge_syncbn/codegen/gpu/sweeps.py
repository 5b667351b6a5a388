"""The two ways in which a block visits its elements: along rows, and down columns.

Either way a thread keeps to the same channels, so their operands stay in its registers. Sums run
in the dtype of their terms for a bounded stretch, and are then added to float64 shares.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from mge_syncbn.codegen.builder import F64, I32, Pointer, Value, Variable
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.expressions import sweep_cost
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.codegen.gpu.block import Block, small_divmod
from mge_syncbn.codegen.gpu.schedule import THREADS, Schedule
from mge_syncbn.ir.nodes import Node
from mge_syncbn.ir.types import Place
from mge_syncbn.passes.fuse import Sweep

UNROLL = 4  # loads of each tensor that a thread has in flight
UNROLLED_COST = 24  # a longer body needs the registers for itself
UNROLLED_LANES_COST = 96  # over all its lanes: a longer body leaves room for half the loads
RUN = 256  # steps that are summed before their total moves to float64


def _unroll(sweep: Sweep, lanes: int) -> int:
    if sweep_cost(sweep) > UNROLLED_COST:
        return 1
    return UNROLL if sweep_cost(sweep) * lanes <= UNROLLED_LANES_COST else UNROLL // 2


class Walk(NamedTuple):
    lanes: int
    steps: Value  # this thread's
    most: Value  # a bound on them, which is the same for all threads that meet at barriers
    advance: Callable[[], Value]  # gives each step's offset in the slab, in turn


class Body:
    """A sweep's work on one thread's elements. It loads before it stores, so works in place."""

    def __init__(
        self, frame: Frame, block: Block, schedule: Schedule, sweep: Sweep, tile: Value
    ) -> None:
        """`tile` counts within the slab."""
        self.frame, self.block, self.schedule, self.sweep = frame, block, schedule, sweep
        self.code, self.tile, self.slab_start = frame.code, tile, frame.slab_start
        # The last sweep starts on what the sweep before it left in cache.
        self.is_backwards = not sweep.sums
        self.shares = {total: Variable(self.code.constant(F64, 0)) for total in sweep.sums}

    def emit(self, lanes: int, operands: Mapping[Node, Value]) -> None:
        """Add this thread's part of each of its team's sums to `shares`. Owners hold `operands`."""
        raise NotImplementedError

    def _share(self, running: Value) -> Value:
        """What this thread adds to its team's sum, given every thread's `running` lanes."""
        raise NotImplementedError

    def _visit(self, walk: Walk, operands: Mapping[Node, Value]) -> None:
        code = self.code
        with code.loop(0, walk.most, RUN) as done:
            left = Variable((walk.steps - done).at_least(0).at_most(RUN).to(I32))
            running = {
                total: Variable(code.constant(LLVM_TYPES[total.args[0].dtype], 0, walk.lanes))
                for total in self.sweep.sums
            }
            for count in sorted({_unroll(self.sweep, walk.lanes), 1}, reverse=True):
                self._steps(walk, count, left, operands, running)
            for total, lanes in running.items():
                self.shares[total].value += self._share(lanes.value)

    def _steps(
        self,
        walk: Walk,
        count: int,
        left: Variable,
        operands: Mapping[Node, Value],
        running: Mapping[Node, Variable],
    ) -> None:
        frame, lanes = self.frame, walk.lanes
        with self.code.repeat(lambda: left.value >= count):
            offsets = [walk.advance() for _ in range(count)]
            loaded = [
                {
                    place: self._at(place, offset).load(lanes, lanes * place.buffer.dtype.bytes)
                    for place in self.sweep.reads
                }
                for offset in offsets
            ]
            for offset, vectors in zip(offsets, loaded, strict=True):
                values = frame.element_values(
                    frame.lanes_from(offset, lanes), operands, vectors.__getitem__
                )
                for total, so_far in running.items():
                    so_far.value = values.add_to(so_far.value, *total.args)
                for store in self.sweep.stores:
                    value, align = values.to_store(store.value), lanes * store.value.dtype.bytes
                    self._at(store.place, offset).store(value, align)
            left.value -= count

    def _at(self, place: Place, offset: Value) -> Pointer:
        return self.frame.pointer(place) + (self.slab_start + offset)


class RowSweep(Body):
    """A block has one channel. Each row is some aligned vectors, and the elements around them."""

    def emit(self, lanes: int, operands: Mapping[Node, Value]) -> None:
        vectors = self.schedule.vectors
        scalars = self.block.from_owners(operands, [self.code.index(0)])

        def before_vectors(row: Value) -> Value:
            return -(self.slab_start + row) & lanes - 1

        def in_vectors(row: Value, index: Value) -> Value:
            return row + before_vectors(row) + index * lanes

        def around_vectors(row: Value, index: Value) -> Value:
            return row + index + (index < before_vectors(row)).select(0, vectors * lanes)

        splats = {node: value.splat(lanes) for node, value in scalars.items()}
        self._along_rows(lanes, vectors, in_vectors, splats)
        self._along_rows(1, self.frame.inner - vectors * lanes, around_vectors, scalars)

    def _along_rows(
        self,
        lanes: int,
        per_row: Value,
        locate: Callable[[Value, Value], Value],
        operands: Mapping[Node, Value],
    ) -> None:
        """Threads take turns over all the rows' items, and carry from row to row by adding."""
        frame, block = self.frame, self.block
        with self.code.when(per_row > 0):
            first, stride = block.part * THREADS + block.thread, self.schedule.parts * THREADS
            origin, pitch = self.tile * frame.inner, frame.channels * frame.inner
            if self.is_backwards:
                origin, pitch = origin + (frame.batch - 1) * pitch, -pitch
            row, index = Variable(origin + first // per_row * pitch), Variable(first % per_row)
            row_step, index_step = stride // per_row * pitch, stride % per_row

            def advance() -> Value:
                offset, further = locate(row.value, index.value), index.value + index_step
                carries = further >= per_row
                row.value += carries.select(row_step + pitch, row_step)
                index.value = carries.select(further - per_row, further)
                return offset

            count = (frame.batch * per_row - first).ceil_div(stride)
            self._visit(Walk(lanes, count, count, advance), operands)

    def _share(self, running: Value) -> Value:
        return running.to(F64).sum_lanes()


class ColumnSweep(Body):
    """A tensor is a matrix with every channel in each row. A block covers a few rows of a tile."""

    def emit(self, lanes: int, operands: Mapping[Node, Value]) -> None:
        frame, block, schedule = self.frame, self.block, self.schedule
        self._depth, _ = small_divmod(self.code.index(THREADS), schedule.vectors)
        level, vector = small_divmod(block.thread, schedule.vectors)
        operands = block.from_owners(operands, [*islice(self._columns(vector * lanes), lanes)])

        pitch = frame.channels * schedule.inner * schedule.fold
        start = self.tile * block.width * schedule.inner + vector * lanes
        rows = (frame.channels * frame.size - start).ceil_div(pitch.at_least(1))
        first, stride = block.part * self._depth + level, schedule.parts * self._depth
        is_active = (level < self._depth) & (start < pitch)
        count = is_active.select((rows - first).ceil_div(stride), 0)
        if self.is_backwards:
            first, stride = rows - 1 - first, -stride
        position = Variable(start + first * pitch)

        def advance() -> Value:
            offset = position.value
            position.value += stride * pitch
            return offset

        self._visit(Walk(lanes, count, schedule.steps, advance), operands)

    def _columns(self, element: Value) -> Iterator[Value]:
        """Of the tile's elements from this one on. Counting is far cheaper than dividing."""
        inner, width = self.schedule.inner.to(I32), self.block.width.to(I32)
        run, within = small_divmod(element, inner)
        column, within = small_divmod(run, width)[1].to(I32), within.to(I32)
        while True:
            yield column
            ends_run, following = (within + 1).equals(inner), column + 1
            within = ends_run.select(0, within + 1)
            column = ends_run.select(following.equals(width).select(0, following), column)

    def _share(self, running: Value) -> Value:
        """Lanes go through shared memory, where they lie as the elements of the tile do."""
        block, inner = self.block, self.schedule.inner
        staged = block.shared.of(running.element)
        with block.publishing():
            staged[block.thread * running.lanes] = running

        def term(index: Value) -> Value:
            row, within = small_divmod(index, inner)
            return staged[(row * block.width + block.column) * inner + within].to(F64)

        return block.share_of_sum(self._depth * self.schedule.fold * inner, term)
