"""The two loop nests that visit every element: along rows (NCHW) and down columns (NHWC).

Neither uses masked loads or stores, which are slow on some x86 cores and absent on Arm. Sums run
in the dtype of their terms for a bounded stretch, and are then added to float64 partials.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mge_syncbn.codegen.builder import F64, I32, Pointer, Value, Variable
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.cpu.task import Task
from mge_syncbn.codegen.expressions import cost
from mge_syncbn.ir.nodes import Node
from mge_syncbn.passes.fuse import Sweep

UNROLL = 4
UNROLLED_COST = 32  # a longer body hides its latencies without help
RUN = 256  # vectors that are summed before their total moves to float64
STREAMS = 8  # rows that are in flight at once, which the prefetchers can follow
SHORT_ROW_LANES = 4


@dataclass
class Results:
    sums: dict[Node, Value]
    stores: list[tuple[Pointer, Value]]

    def store(self) -> None:
        for pointer, value in self.stores:
            pointer.store(value)


class Body:
    """A sweep's work on a few vectors. It loads all before it stores, so it may work in place."""

    def __init__(self, task: Task, sweep: Sweep) -> None:
        self.task, self.sweep, self.frame, self.code = task, sweep, task.frame, task.frame.code
        self.unroll = UNROLL if cost(n for n in sweep.nodes if n.is_full) <= UNROLLED_COST else 1
        buffers = sweep.reads + [store.place.buffer for store in sweep.stores]
        self.pointers = {buffer: self.frame.pointer(buffer) for buffer in buffers}
        self.partials = task.clear_partials(sweep)

    def compute(
        self, offsets: Sequence[Value], lanes: int, operands: Mapping[Node, Value]
    ) -> Results:
        results = Results({}, [])
        for offset in offsets:
            self._compute_vector(offset, lanes, operands, results)
        return results

    def _compute_vector(
        self, offset: Value, lanes: int, operands: Mapping[Node, Value], results: Results
    ) -> None:
        values = self.frame.element_values(
            lanes, operands, lambda buffer: (self.pointers[buffer] + offset).load(lanes)
        )
        for total in self.sweep.sums:
            results.sums[total] = values.add_to(results.sums.get(total), *total.args)
        for store in self.sweep.stores:
            results.stores.append((self.pointers[store.place.buffer] + offset, values(store.value)))


class RowSweep(Body):
    """Vectors lie along a row of one channel, whose operands stay in registers."""

    def emit(self, widest: int) -> None:
        inner = self.frame.inner
        widths = sorted({widest, min(widest, SHORT_ROW_LANES), 1})
        for lanes, too_long in zip(widths, [*widths[1:], 1 << 62], strict=True):
            with self.code.when((inner >= lanes) & (inner < too_long)):
                self._patches(lanes, self.unroll if lanes == widest else 1)

    def _patches(self, lanes: int, unroll: int) -> None:
        """A patch is the same stretch of a few short rows, or a chunk of one long row."""
        code, task, frame, chunk = self.code, self.task, self.frame, RUN * lanes
        chunks = (frame.inner // chunk).at_least(1)
        rows = (chunk // frame.inner).at_most(STREAMS).at_least(1)
        begin, end = task.share(frame.batch * chunks)
        with code.loop(begin, end, rows) as unit:
            sample, start = unit // chunks, unit % chunks * chunk
            length = (start + 2 * chunk > frame.inner).select(frame.inner - start, chunk)
            with code.loop(0, task.width) as column:
                scalars = task.load_operands(self.sweep, column, 1)
                operands = {node: value.splat(lanes) for node, value in scalars.items()}
                totals = {
                    total: Variable(code.constant(LLVM_TYPES[total.args[0].dtype], 0, lanes))
                    for total in self.sweep.sums
                }
                with code.loop(sample, sample + (end - unit).at_most(rows)) as n:
                    row = (n * frame.channels + task.first + column) * frame.inner
                    self._row(row + start, length, lanes, unroll, operands, totals)
                for total, running in totals.items():
                    self.partials[total][column] += running.value.to(F64).sum_lanes()

    def _row(
        self,
        start: Value,
        length: Value,
        lanes: int,
        unroll: int,
        operands: Mapping[Node, Value],
        totals: Mapping[Node, Variable],
    ) -> None:
        # The last vector ends where the row does, overlapping the one before. It is computed
        # first and stored last, which keeps that right when an output overwrites an input.
        before_last = (length - 1) & -lanes
        last = self.compute([start + length - lanes], lanes, operands)
        overlap = (before_last + lanes - length).to(I32).splat(lanes)
        is_new = self.code.constant(I32, range(lanes)) >= overlap
        for total, value in last.sums.items():
            totals[total].value += is_new.select(value, 0)

        done = self.code.index(0)
        for count in sorted({unroll, 1}, reverse=True):
            stop = before_last & -(count * lanes)
            with self.code.loop(start + done, start + stop, count * lanes) as offset:
                results = self.compute([offset + k * lanes for k in range(count)], lanes, operands)
                for total, value in results.sums.items():
                    totals[total].value += value
                results.store()
            done = stop
        last.store()


class ColumnSweep(Body):
    """Vectors lie across channels. A few rows at a time share each load of operands and sums."""

    def emit(self, lanes: int) -> None:
        task, fold = self.task, self.task.schedule.fold
        begin, end = task.share(self.frame.size // fold)
        grouped = begin + ((end - begin) & -self.unroll)
        width = task.width * fold
        whole = width & -lanes
        self._block((begin, grouped, self.unroll), (self.code.index(0), whole, lanes))
        if self.unroll > 1:
            self._block((grouped, end, 1), (self.code.index(0), whole, lanes))
        with self.code.when(whole < width):
            self._block((begin, end, 1), (whole, width, 1))

    def _block(self, rows: tuple[Value, Value, int], columns: tuple[Value, Value, int]) -> None:
        task, count, lanes = self.task, rows[2], columns[2]
        stride = self.frame.channels * task.schedule.fold
        with self.code.loop(*rows) as row, self.code.loop(*columns) as column:
            offsets = [(row + k) * stride + task.first + column for k in range(count)]
            results = self.compute(offsets, lanes, task.load_operands(self.sweep, column, lanes))
            for total, value in results.sums.items():
                partial = self.partials[total] + column
                partial.store(partial.load(lanes) + value.to(F64))
            results.store()
