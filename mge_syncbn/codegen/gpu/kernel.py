"""A fused kernel as GPU functions, one for each flavour.

The last block of a tile to finish a phase's sweep merges the parts' sums, and does the
next phase's per-channel arithmetic. A launch runs one phase, or all if there is one part.
"""

from collections.abc import Mapping
from dataclasses import replace

from llvmlite import ir

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.builder import I32, I64, PTR, VOID, Code, Value, Variable
from mge_syncbn.codegen.conversions import HALF_TYPES, LLVM_TYPES
from mge_syncbn.codegen.expressions import Expressions, sweep_cost
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.codegen.gpu.block import Block, declare_shared_memory, small_divmod
from mge_syncbn.codegen.gpu.schedule import THREADS, Flavour, Schedule, flavours
from mge_syncbn.codegen.gpu.sweeps import ColumnSweep, RowSweep
from mge_syncbn.codegen.gpu.workspace import Workspace
from mge_syncbn.ir.nodes import Node
from mge_syncbn.passes.fuse import Fused, Phase

EVERY_PHASE = -1
MERGE_UNROLL = 8
RESIDENT_BLOCKS = 2  # on each multiprocessor, which leaves a thread 128 registers
CROWDED_COST = 416  # of a body over all its lanes: a longer one may need more registers


def phase_count(fused: Fused) -> int:
    return max(1, sum(bool(phase.sweep) for phase in fused.phases))


def argument_count(fused: Fused) -> int:
    """The words of the calling convention's `arguments` that the segment may read."""
    numbers = (node.attr + 1 for node in fused.graph.nodes if node.op == "number")
    return Argument.NUMBERS + max(numbers, default=0)


def _resident_blocks(fused: Fused, flavour: Flavour) -> int:
    """Down columns, each lane also holds operands and sums of its own."""
    longest = max(sweep_cost(phase.sweep) for phase in fused.phases)
    is_crowded = not flavour.follows_rows and longest * flavour.lanes > CROWDED_COST
    return 1 if is_crowded else RESIDENT_BLOCKS


class KernelEmitter:
    """Its parameters are the buffers, the arguments, the schedule and the phase: 64 bits each."""

    def __init__(self, module: ir.Module, fused: Fused, flavour: Flavour) -> None:
        self.fused, self.flavour, self.workspace = fused, flavour, Workspace(fused)
        buffers = fused.buffers + self.workspace.buffers
        words = argument_count(fused) + len(Schedule._fields) + 1
        self.code = code = Code(module, flavour.name, VOID, *[PTR] * len(buffers), *[I64] * words)
        code.function.calling_convention = "ptx_kernel"
        # Without the second bound, ptxas spills registers to fit more blocks.
        bounds = {"maxntidx": THREADS, "minctasm": _resident_blocks(fused, flavour)}
        for bound, number in bounds.items():
            module.add_named_metadata("nvvm.annotations", [code.function, bound, I32(number)])

        pointers = dict(zip(buffers, code.parameters, strict=False))
        *arguments, phase = code.parameters[len(buffers) :]
        halves = frozenset(HALF_TYPES)
        self.frame = Frame(code, fused.view, halves, pointers.__getitem__, arguments.__getitem__)
        self.schedule = Schedule(*arguments[argument_count(fused) :])
        if not fused.view.inner:  # a constant spares the divisions by it
            self.schedule = self.schedule._replace(inner=code.index(1))
        self.block = Block(code, code.index(1) if flavour.follows_rows else self.schedule.width)
        self.tile = self.block.tile
        if fused.view.slabs:
            self.frame.slab, self.tile = small_divmod(
                self.tile, self.schedule.tiles // self.frame.slabs
            )
        self.channel = self.tile * self.block.width + self.block.column
        self.has_channel = self.channel < self.frame.channels
        self.is_owner = self.block.member.equals(0) & self.has_channel

        for index in range(phase_count(fused)):
            with code.when(phase.equals(EVERY_PHASE) | phase.equals(index)):
                is_last = index == phase_count(fused) - 1
                if is_last and not self.workspace.may_overwrite_a_scalar:
                    self._store_scalars(self.block.tile.equals(0) & self.block.part.equals(0))
                self._phase(index)
                if is_last and self.workspace.may_overwrite_a_scalar:
                    self._store_scalars(self._is_last_block())
        code.ret()

    def _phase(self, index: int) -> None:
        phase, code = self.fused.phases[index], self.code
        if phase.sweep.sums:
            with code.when(self.schedule.parts > 1):
                counter = self.workspace.tile_counter(self.frame, self.block.tile)
                self.block.start_count(self.schedule.parts, counter)
        operands = self._operands(phase, is_first=index == 0)
        if not phase.sweep:
            return
        skeleton = RowSweep if self.flavour.follows_rows else ColumnSweep
        body = skeleton(self.frame, self.block, self.schedule, phase.sweep, self.tile)
        body.emit(self.flavour.lanes, operands)
        if phase.sweep.sums:
            sums = self.block.team_sums({node: share.value for node, share in body.shares.items()})
            is_complete, totals = self._merge_parts(sums)
            with code.when(is_complete & self.is_owner):
                self._prepare(self.fused.phases[index + 1], totals, operands)

    def _carried(self, node: Node) -> Value:
        return self.workspace.slot(self.frame, node, self.channel).load().to(LLVM_TYPES[node.dtype])

    def _channel_values(self, known: Mapping[Node, Value]) -> Expressions:
        return replace(self.frame.channel_values(self.channel, 1, self._carried), known=known)

    def _operands(self, phase: Phase, is_first: bool) -> dict[Node, Value]:
        """A sweep's operands, in their channels' owners. Each part works out the first sweep's."""
        code = self.code
        held = {n: Variable(code.constant(LLVM_TYPES[n.dtype], 0)) for n in phase.sweep.operands}
        with code.when(self.is_owner):
            values = self._channel_values({})
            for node, variable in held.items():
                variable.value = values(node) if is_first else self._carried(node)
            if is_first:
                with code.when(self.block.part.equals(0)):
                    self.frame.store_small(phase.stores, self.channel, values)
        return {node: variable.value for node, variable in held.items()}

    def _merge_parts(self, sums: Mapping[Node, Value]) -> tuple[Value, dict[Node, Value]]:
        """Whether this block has its tile's totals, and the totals. Parts add up in order."""
        code, frame, block, parts = self.code, self.frame, self.block, self.schedule.parts
        is_complete = Variable(parts.equals(1))
        totals = {node: Variable(value) for node, value in sums.items()}
        with code.when(parts > 1):
            channel = frame.slab * frame.channels + self.channel.at_most(frame.channels - 1)
            pitch = frame.slabs * frame.channels
            columns = [self.workspace.partials(frame, k) + channel for k in range(len(sums))]
            with code.when(self.is_owner):
                for column, value in zip(columns, sums.values(), strict=True):
                    column[block.part * pitch] = value
            counter = self.workspace.tile_counter(frame, block.tile)
            is_complete.value = block.is_last_of(parts, counter)
            with code.when(is_complete.value):
                shares = block.share_of_sum(
                    parts,
                    lambda part: code.join([column[part * pitch] for column in columns]),
                    len(columns),
                    MERGE_UNROLL,
                )
                merged = block.team_sums({node: shares.lane(k) for k, node in enumerate(sums)})
                for node, total in merged.items():
                    totals[node].value = total
        return is_complete.value, {node: total.value for node, total in totals.items()}

    def _prepare(
        self, phase: Phase, totals: Mapping[Node, Value], operands: Mapping[Node, Value]
    ) -> None:
        """Samples are taken here at the latest, before the last sweep may overwrite its input."""
        values = self._channel_values({**operands, **totals})
        carried = {node: values(node) for node in (*totals, *phase.sweep.operands)}
        self.frame.store_small(phase.stores, self.channel, values)
        for node, value in carried.items():
            slot = self.workspace.slot(self.frame, node, self.channel)
            slot.store(value.to(slot.element))

    def _is_last_block(self) -> Value:
        blocks = self.schedule.tiles * self.schedule.parts
        counter = self.workspace.grid_counter(self.frame)
        self.block.start_count(blocks, counter)
        return self.block.is_last_of(blocks, counter)

    def _store_scalars(self, is_chosen: Value) -> None:
        code = self.code
        with code.when(is_chosen & self.block.is_spare):
            values = self.frame.channel_values(code.index(0), 1, self._carried)
            self.frame.store_small(self.fused.scalar_stores, code.index(0), values)


def generate(fused: Fused) -> ir.Module:
    module = ir.Module()
    declare_shared_memory(module)
    for flavour in flavours(fused):
        KernelEmitter(module, fused, flavour)
    return module
