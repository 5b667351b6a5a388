"""The two loop nests that visit every element: along rows, and down columns.

Both read a few *streams* that lie far apart, since one stream cannot keep a core's memory busy.
Neither needs masked loads or stores, which are slow on some x86 cores and absent on Arm. Sums run
in the dtype of their terms for a bounded stretch, and are then added to float64 partials.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mge_syncbn.codegen.addressing import Lanes
from mge_syncbn.codegen.builder import F64, I8, I32, Pointer, Scalar, Value, Variable
from mge_syncbn.codegen.cpu.schedule import Host, goes_along_rows
from mge_syncbn.codegen.cpu.task import Task
from mge_syncbn.codegen.expressions import sweep_cost
from mge_syncbn.ir.nodes import Node
from mge_syncbn.passes.fuse import Sweep

STREAMS = 4
INTERLEAVED_COST = 80  # a longer body gains too little for the time it takes to compile
MEMORY_BOUND_COST = 32
RUN = 128  # additions to a lane before its total moves to float64
CHUNK = 1 << 13  # elements of a row that threads do not share out further
SHORT_ROWS = 256  # elements of several rows that a channel takes before its lanes are added up
SHARED_ROW = 128  # vectors in the shortest row that streams share
LINE_BYTES = 64
PREFETCH_BYTES = 2048


class Spot(NamedTuple):
    """Where a vector starts in the slab, and a way to its lanes for those who need them."""

    offset: Value
    lanes: Callable[[int], Lanes]


# Takes each stream's sample and first position, and the length of their stretches.
Visitor = Callable[[list[tuple[Value, Value]], Value], None]


@dataclass
class Results:
    sums: dict[Node, Value]
    stores: list[tuple[Pointer, Value]]


class Body:
    """A sweep's work on a few vectors. It loads all before it stores, so it may work in place."""

    def __init__(self, task: Task, sweep: Sweep, lanes: int, is_past_cache: bool) -> None:
        self.task, self.sweep, self.frame, self.code = task, sweep, task.frame, task.frame.code
        is_cheap = sweep_cost(sweep) <= INTERLEAVED_COST
        self.lanes, self._is_past_cache = lanes, is_past_cache
        self.streams = self._most_streams() if is_cheap and not is_past_cache else 1
        self._store = Pointer.store_past_cache if is_past_cache else Pointer.store
        places = sweep.reads + [store.place for store in sweep.stores]
        self.pointers = {p: self.frame.pointer(p) + self.frame.slab_start for p in places}
        self.partials = {total: task.partials(total, task.part) for total in sweep.sums}

    def _most_streams(self) -> int:
        """More rows share each update of the sums."""
        return STREAMS if self.sweep.sums else STREAMS // 2

    def store(self, results: Results) -> None:
        for pointer, value in results.stores:
            self._store(pointer, value)

    def compute(self, spots: Sequence[Spot], lanes: int, operands: Mapping[Node, Value]) -> Results:
        results = Results({}, [])
        for spot in spots:
            self._compute_vector(spot, lanes, operands, results)
        return results

    def _compute_vector(
        self, spot: Spot, lanes: int, operands: Mapping[Node, Value], results: Results
    ) -> None:
        offset = spot.offset
        if lanes > 1:  # the hardware's prefetchers stop at every page
            for place in self.sweep.reads if self._is_past_cache else self.pointers:
                ahead = (self.pointers[place] + offset).of(I8) + PREFETCH_BYTES
                ahead.prefetch(for_writing=place not in self.sweep.reads)
        values = self.frame.element_values(
            spot.lanes(lanes), operands, lambda place: (self.pointers[place] + offset).load(lanes)
        )
        for total in self.sweep.sums:
            results.sums[total] = values.add_to(results.sums.get(total), *total.args)
        for store in self.sweep.stores:
            results.stores.append(
                (self.pointers[store.place] + offset, values.to_store(store.value))
            )


class RowSweep(Body):
    """Vectors lie along a row of one channel, whose operands stay in registers.

    The streams share out the batch. For the samples left over, they share out each row instead.
    """

    def _most_streams(self) -> int:
        """Each tensor is a stream of its own, and fewer suit small batches."""
        return STREAMS if self.sweep.passes == 1 else STREAMS // 2

    def emit(self) -> None:
        code, task, frame, streams = self.code, self.task, self.frame, self.streams
        each, left_over = frame.batch // streams, frame.batch % streams
        is_long = frame.inner >= SHARED_ROW * self.lanes
        share_of_row = is_long.select((frame.inner - self.lanes) // streams & -self.lanes, 0)

        # A unit of work is one chunk of a row from each stream, or a few short rows.
        chunks = (frame.inner // CHUNK).at_least(1), (share_of_row // CHUNK).at_least(1)
        depth = (SHORT_ROWS // frame.inner).at_least(1)
        batch_units = each.ceil_div(depth) * chunks[0]
        units = batch_units + is_long.select(left_over * chunks[1], 0)
        with code.loop(*task.share(units)) as unit:
            in_batch = unit < batch_units
            index, per_row = in_batch.select(unit, unit - batch_units), in_batch.select(*chunks)
            first = in_batch.select(index // per_row * depth, index // per_row + each * streams)
            last = in_batch.select((first + depth).at_most(each), first + 1)
            begin = index % per_row * CHUNK
            rest = in_batch.select(frame.inner, share_of_row) - begin
            length = (rest < 2 * CHUNK).select(rest, CHUNK)
            apart = in_batch.select(each, 0), in_batch.select(0, share_of_row)
            with self._channels(0, task.width) as visit, code.loop(first, last) as sample:
                visit(
                    [(sample + apart[0] * k, begin + apart[1] * k) for k in range(streams)], length
                )

        if streams > 1:
            done = share_of_row * streams
            with (
                code.when(left_over > 0),
                self._channels(*task.share(task.width)) as visit,
                code.loop(each * streams, frame.batch) as sample,
            ):
                visit([(sample, done)], frame.inner - done)

    @contextmanager
    def _channels(self, first: Scalar, last: Scalar) -> Iterator[Visitor]:
        """Loop over channels, giving a way to visit stretches of each one's rows."""
        code, task, lanes = self.code, self.task, self.lanes
        with code.loop(first, last) as column:
            scalars = task.load_operands(self.sweep, [column], 1)
            operands = {node: value.splat(lanes) for node, value in scalars.items()}
            totals = {total: Variable(code.constant(F64, 0, lanes)) for total in self.sweep.sums}
            yield partial(self._visit, task.first + column, operands, totals)
            for total, running in totals.items():
                self.partials[total][column] += running.value.sum_lanes()

    def _visit(
        self,
        channel: Value,
        operands: Mapping[Node, Value],
        totals: Mapping[Node, Variable],
        starts: list[tuple[Value, Value]],
        length: Value,
    ) -> None:
        code, frame, lanes = self.code, self.frame, self.lanes
        offsets = [(n * frame.channels + channel) * frame.inner + begin for n, begin in starts]

        def spots(further: Scalar) -> list[Spot]:
            return [
                Spot(
                    offset + further, partial(frame.lanes_in_row, sample, channel, begin + further)
                )
                for offset, (sample, begin) in zip(offsets, starts, strict=True)
            ]

        # The second vector overlaps the first by what makes the rest whole vectors. The first is
        # stored last, which keeps that right when an output overwrites an input.
        second = (length - 1) % lanes + 1
        first = self.compute(spots(0), lanes, operands)
        is_own = code.constant(I32, range(lanes)) < second.to(I32).splat(lanes)
        runs = {total: Variable(is_own.select(value, 0)) for total, value in first.sums.items()}
        with code.loop(second, length + 1, RUN * lanes) as begin:
            with code.loop(begin, (begin + RUN * lanes).at_most(length), lanes) as offset:
                results = self.compute(spots(offset), lanes, operands)
                for total, value in results.sums.items():
                    runs[total].value += value
                self.store(results)
            for total, run in runs.items():
                totals[total].value += run.value.to(F64)
                run.value = run.value.like(0)
        self.store(first)


class ColumnSweep(Body):
    """Vectors lie across columns. The streams' rows share each load of operands and sums."""

    def emit(self) -> None:
        schedule, zero = self.task.schedule, self.code.index(0)
        begin, end = self.task.share(self.frame.size // (schedule.spread * schedule.fold))
        width = self.task.columns
        whole, left_over = width & -self.lanes, begin
        if self.streams > 1:
            each = (end - begin) // self.streams
            each = (each > 16).select((each - 1) | 1, each)  # an odd gap falls on other cache sets
            self._block((begin, begin + each), (zero, whole), self.lanes, each)
            left_over = begin + each * self.streams
        self._block((left_over, end), (zero, whole), self.lanes)
        with self.code.when(whole < width):
            self._block((begin, end), (whole, width), 1)

    def _block(
        self,
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        lanes: int,
        rows_apart: Value | None = None,
    ) -> None:
        task, spread = self.task, self.task.schedule.spread
        stride = self.frame.channels * spread * task.schedule.fold
        with self.code.loop(*rows) as row, self.code.loop(*columns, lanes) as column:
            own = (
                [row] if rows_apart is None else [row + rows_apart * k for k in range(self.streams)]
            )
            spots = [self._spot(each, task.first * spread + column, stride) for each in own]
            results = self.compute(spots, lanes, task.load_operands(self.sweep, [column], lanes))
            for total, value in results.sums.items():
                running = self.partials[total] + column
                running.store(running.load(lanes) + value.to(F64))
            self.store(results)

    def _spot(self, row: Value, column: Value, stride: Value) -> Spot:
        frame, offset = self.frame, row * stride + column
        if frame.has_rows:
            return Spot(offset, partial(frame.lanes_from, offset))
        # Rows are not folded where a body needs coordinates.
        return Spot(offset, partial(frame.lanes_across_channels, row, column))


def _writes_past_cache(
    task: Task, sweep: Sweep, lanes: int, along_rows: Value, host: Host
) -> Value:
    """Whether the outputs would leave the cache anyway, and every vector is a whole line of it."""
    frame, spread = task.frame, task.schedule.spread
    stride = frame.channels * spread * task.schedule.fold
    edges = along_rows.select(frame.inner, stride | task.first * spread | task.columns) % lanes
    for store in sweep.stores:
        edges |= (frame.pointer(store.place) + frame.slab_start).address() % LINE_BYTES
    moved = frame.slabs * frame.channels * frame.size * (sweep.passes * LINE_BYTES // lanes)
    return edges.equals(0) & (moved > host.shared_cache * 3 // 2)


def emit_sweep(task: Task, sweep: Sweep, lanes: int, host: Host) -> None:
    code, along_rows = task.frame.code, goes_along_rows(task.frame, lanes)

    def emit(lanes: int, is_past_cache: bool) -> None:
        if task.frame.has_rows:
            with code.when(along_rows):
                RowSweep(task, sweep, lanes, is_past_cache).emit()
        with code.when(~along_rows):
            ColumnSweep(task, sweep, lanes, is_past_cache).emit()

    # A store past the cache does not first read the line that it replaces, which saves a pass.
    # It only pays for whole lines, and for a last sweep, whose outputs no other reads back.
    line = lanes * LINE_BYTES // host.vector_bytes
    fills_lines = {line * store.place.buffer.dtype.bytes for store in sweep.stores} == {LINE_BYTES}
    if fills_lines and not sweep.sums and sweep_cost(sweep) <= MEMORY_BOUND_COST:
        with code.when(_writes_past_cache(task, sweep, line, along_rows, host)):
            emit(line, True)
            code.fence()
            code.ret()
    task.clear_partials(sweep)
    emit(lanes, False)
