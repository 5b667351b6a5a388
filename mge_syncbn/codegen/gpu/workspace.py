"""The memory through which blocks and launches pass values. The caller need not initialise it."""

from dataclasses import dataclass
from functools import cached_property

from mge_syncbn.codegen.builder import I64, Pointer, Value, memory_type
from mge_syncbn.codegen.conversions import LLVM_TYPES
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.codegen.gpu.schedule import PARTIAL_SUMS
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.nodes import Node, loaded_buffers
from mge_syncbn.ir.types import Buffer, DType, Place, Span
from mge_syncbn.passes.fuse import Fused


@dataclass(frozen=True)
class Workspace:
    """64-bit words: partial sums, the grid's counter, the tiles' counters, then carried values."""

    fused: Fused

    @cached_property
    def carried(self) -> list[Node]:
        """The per-channel values that later phases need."""
        operands = (node for phase in self.fused.phases[1:] for node in phase.sweep.operands)
        return list(dict.fromkeys((*self.fused.sums, *operands)))

    @cached_property
    def may_overwrite_a_scalar(self) -> bool:
        """Whether a scalar that the channels read, such as a count of batches, may be updated."""
        phases = self.fused.phases
        values = [v for p in phases for v in (*p.sweep.operands, *(s.value for s in p.stores))]
        sides = loaded_buffers(values), self.fused.graph.outputs
        return all(any(b.extent is Extent.SCALAR and not b.pack for b in side) for side in sides)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        if not (self.carried or self.may_overwrite_a_scalar):
            return ()
        span = Span(1 + len(self.carried), self._partial_words + 1)
        return (Buffer("gpu workspace", DType.FLOAT64, self.fused.view.kept, pack=span),)

    @property
    def _partial_words(self) -> int:
        return PARTIAL_SUMS * max(len(phase.sweep.sums) for phase in self.fused.phases)

    def _start(self, frame: Frame) -> Pointer:
        return frame.pointer(Place(self.buffers[0]))

    def partials(self, frame: Frame, index: int) -> Pointer:
        """For a sweep's sum: a row of every slab's channels for each part."""
        return self._start(frame) + index * PARTIAL_SUMS

    def grid_counter(self, frame: Frame) -> Pointer:
        return self._start(frame).of(I64) + self._partial_words

    def tile_counter(self, frame: Frame, tile: Value) -> Pointer:
        return self.grid_counter(frame) + (tile + 1)

    def slot(self, frame: Frame, node: Node, channel: Value) -> Pointer:
        row = frame.channels * (frame.slabs * (self.carried.index(node) + 1) + frame.slab)
        return self.tile_counter(frame, row + channel).of(memory_type(LLVM_TYPES[node.dtype]))
