"""One task's share of a call, and the per-channel arithmetic between its sweeps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mge_syncbn.codegen.builder import F64, Pointer, Value, Variable, memory_type
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.cpu.schedule import CACHE_LINE, Schedule
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.ir.nodes import Node
from mge_syncbn.passes.fuse import Fused, Phase, Sweep


@dataclass
class Task:
    """Channels `first` to `last` of the frame's slab, and one part of the batch.

    The tile's scratch block has the columns of the sweep's matrix, or else one per channel. It has
    a row for each operand of a sweep, then a row of partial sums for each part and sum.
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
        row = part * len(sums) + (len(self.fused.operands) + sums.index(total))
        return self.block.of(F64) + row * self.schedule.pitch

    def clear_partials(self, sweep: Sweep) -> None:
        code = self.frame.code
        for total in sweep.sums:
            with code.loop(0, self.columns, CACHE_LINE) as column:  # a row has room to spare
                self.partials(total, self.part)[column] = code.constant(F64, 0, CACHE_LINE)

    def _operand_row(self, operand: Node) -> Pointer:
        element, index = memory_type(LLVM_TYPES[operand.dtype]), self.fused.operands.index(operand)
        return (self.block.of(F64) + self.schedule.pitch * index).of(element)

    def _load(self, row: Pointer, starts: list[Value], lanes: int) -> Value:
        """`starts` has a column for each lane, or one for them all."""
        return self.frame.code.join([(row + at).load(lanes // len(starts)) for at in starts])

    def load_operands(self, sweep: Sweep, starts: list[Value], lanes: int) -> dict[Node, Value]:
        return {
            node: self._load(self._operand_row(node), starts, lanes).to(LLVM_TYPES[node.dtype])
            for node in sweep.operands
        }

    def emit_channel_arithmetic(self, phase: Phase, lanes: int) -> None:
        code, whole = self.frame.code, self.width & -lanes
        with code.loop(0, whole, lanes) as index:
            self._channels(phase, index, lanes)
        with code.loop(whole, self.width) as index:
            self._channels(phase, index, 1)

    def _for_columns(self, index: Value, lanes: int, visit: Callable[[list[Value]], None]) -> None:
        """Visit the columns of `lanes` channels, with one start for each, or one for them all."""
        code, spread = self.frame.code, self.schedule.spread
        with code.loop(index * spread, self.columns, self.width * spread) as first:
            if self.frame.has_rows:
                with code.when(spread > 1), code.loop(first, first + spread) as column:
                    visit([column + spread * lane for lane in range(lanes)])
            with code.when(spread.equals(1) | (not self.frame.has_rows)):
                visit([first])

    def _earlier_operands(self, phase: Phase, index: Value, lanes: int) -> dict[Node, Value]:
        """Those of earlier sweeps are still in the block, and need not be worked out again."""
        phases, spread = self.fused.phases, self.schedule.spread
        starts = [(index + lane) * spread for lane in range(lanes if self.frame.has_rows else 1)]
        known: dict[Node, Value] = {}
        for earlier in phases[: phases.index(phase)]:
            known |= self.load_operands(earlier.sweep, starts, lanes)
        return known

    def _channels(self, phase: Phase, index: Value, lanes: int) -> None:
        code, channel = self.frame.code, self.first + index
        totals = {total: Variable(code.constant(F64, 0, lanes)) for total in phase.needed_sums}

        def merge(part: Value, starts: list[Value]) -> None:
            for total, result in totals.items():
                result.value += self._load(self.partials(total, part), starts, lanes)

        if totals:
            with code.loop(0, self.schedule.parts) as part:
                self._for_columns(index, lanes, partial(merge, part))
        earlier = self._earlier_operands(phase, index, lanes)
        values = self.frame.channel_values(channel, lanes, lambda total: totals[total].value)
        values = replace(values, known=earlier)
        operands = {node: values(node) for node in phase.sweep.operands if node not in earlier}

        def hand_out(starts: list[Value]) -> None:
            for operand, value in operands.items():
                row = self._operand_row(operand)
                for lane, at in enumerate(starts):
                    row[at] = (value if len(starts) == 1 else value.lane(lane)).to(row.element)

        if operands:
            self._for_columns(index, lanes, hand_out)
        self.frame.store_small(phase.stores, channel, values)
