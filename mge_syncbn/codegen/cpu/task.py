"""One task's share of a call, and the per-channel arithmetic between its sweeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mge_syncbn.codegen.builder import F64, Pointer, Value, Variable, memory_type
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.cpu.schedule import Schedule
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.ir.nodes import Node
from mge_syncbn.passes.fuse import Fused, Phase, Sweep

CHANNEL_LANES = 4


def operand_rows(fused: Fused) -> int:
    return max(len(phase.sweep.operands) for phase in fused.phases)


@dataclass
class Task:
    """Channels `first` to `last` of the frame's slab, and one part of the batch.

    The tile's scratch block has the columns of the sweep's matrix, or else one per channel. It has
    a row for each operand of the coming sweep, then a row of partial sums for each part and sum.
    """

    fused: Fused
    frame: Frame
    schedule: Schedule
    block: Pointer
    first: Value
    last: Value
    part: Value

    @property
    def width(self) -> Value:
        return self.last - self.first

    @property
    def columns(self) -> Value:
        return self.width * self.schedule.spread * self.schedule.fold

    def share(self, count: Value) -> tuple[Value, Value]:
        """This part's range out of `count` units of work."""
        parts = self.schedule.parts
        return count * self.part // parts, count * (self.part + 1) // parts

    def partials(self, total: Node, part: Value) -> Pointer:
        sums = self.fused.sums
        row = part * len(sums) + (operand_rows(self.fused) + sums.index(total))
        return self.block.of(F64) + row * self.schedule.pitch

    def clear_partials(self, sweep: Sweep) -> None:
        code = self.frame.code
        for total in sweep.sums:
            with code.loop(0, self.columns, CHANNEL_LANES) as column:
                self.partials(total, self.part)[column] = code.constant(F64, 0, CHANNEL_LANES)

    def _operand_row(self, index: int, operand: Node) -> Pointer:
        element = memory_type(LLVM_TYPES[operand.dtype])
        return (self.block.of(F64) + self.schedule.pitch * index).of(element)

    def load_operands(self, sweep: Sweep, column: Value, lanes: int) -> dict[Node, Value]:
        loaded = {}
        for index, operand in enumerate(sweep.operands):
            value = (self._operand_row(index, operand) + column).load(lanes)
            loaded[operand] = value.to(LLVM_TYPES[operand.dtype])
        return loaded

    def emit_channel_arithmetic(self, phase: Phase) -> None:
        code, whole = self.frame.code, self.width & -CHANNEL_LANES
        with code.loop(0, whole, CHANNEL_LANES) as index:
            self._channels(phase, index, CHANNEL_LANES)
        with code.loop(whole, self.width) as index:
            self._channels(phase, index, 1)

    @contextmanager
    def _columns_of(self, index: Value, lanes: int) -> Iterator[list[Value]]:
        """Loop over the columns of `lanes` channels: one start for each, or one for them all."""
        code, spread = self.frame.code, self.schedule.spread
        with code.loop(index * spread, self.columns, self.width * spread) as first:
            if not self.frame.has_rows:
                yield [first]
            else:
                with code.loop(first, first + spread) as column:
                    yield [column + spread * lane for lane in range(lanes)]

    def _channels(self, phase: Phase, index: Value, lanes: int) -> None:
        code, channel = self.frame.code, self.first + index

        def merge(total: Node) -> Value:
            result = Variable(code.constant(F64, 0, lanes))
            with code.loop(0, self.schedule.parts) as part, self._columns_of(index, lanes) as at:
                row = self.partials(total, part)
                result.value += code.join([(row + start).load(lanes // len(at)) for start in at])
            return result.value

        values = self.frame.channel_values(channel, lanes, merge)
        operands = {operand: values(operand) for operand in phase.sweep.operands}
        with self._columns_of(index, lanes) as at:
            for number, (operand, value) in enumerate(operands.items()):
                row = self._operand_row(number, operand)
                for lane, start in enumerate(at):
                    row[start] = (value if len(at) == 1 else value.lane(lane)).to(row.element)
        self.frame.store_small(phase.stores, channel, values)
