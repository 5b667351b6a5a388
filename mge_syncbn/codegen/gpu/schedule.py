"""How a call is cut into blocks. The entry point works this out, from the shape it is given.

Each slab's channels are cut into *tiles*, and each tile across the batch into *parts*. A block
takes one part of one tile. With a single part, one launch takes every tile through every phase.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mge_syncbn.codegen.builder import Value
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.passes.fuse import Fused

THREADS = 256
VECTOR_BYTES = 16
PARTIAL_SUMS = 3 << 14  # room in the workspace for each sum: channels times parts

SHORT_ROW = THREADS  # shorter rows of several channels lie side by side in a block
WIDEST_TILE = 128  # channels; the last block of a tile merges this many for every part


@dataclass(frozen=True)
class Tuning:
    """Thresholds that change the grid but not the kernels. A step is one load by every thread."""

    whole_steps: int = 16  # fewer take less time than a second launch
    part_steps: int = 4  # the least that is worth a block
    wave_steps: int = 64  # blocks this long hide their start, so further waves may even the load
    most_waves: int = 8
    narrow_tile: int = 32  # elements; narrow tiles merge quickly
    large_tensor: int = 1 << 26  # elements; from here on, long bursts of memory count for more


class Flavour(NamedTuple):
    """One kernel. Its threads follow the rows of one channel, or go down columns of several."""

    follows_rows: bool
    lanes: int

    @property
    def name(self) -> str:
        return f"{'rows' if self.follows_rows else 'columns'}_x{self.lanes}"


class Schedule(NamedTuple):
    tiles: Value  # of all slabs
    parts: Value
    width: Value  # channels in a tile
    steps: Value  # the most that a thread takes in a sweep down columns
    inner: Value  # neighbouring elements of one channel
    fold: Value  # rows that are read as one, so that few channels make whole vectors
    vectors: Value  # in each row, or in each row of a tile


def flavours(fused: Fused) -> list[Flavour]:
    """In order of preference. The last one takes any shape and alignment."""
    if not any(phase.sweep for phase in fused.phases):
        return [Flavour(False, 1)]
    lanes = VECTOR_BYTES // fused.lane_bytes
    return [Flavour(False, lanes), Flavour(True, lanes) if fused.view.inner else Flavour(False, 1)]


class Scheduler:
    def __init__(self, fused: Fused, frame: Frame, workers: Value, tuning: Tuning) -> None:
        self.slabs, self.workers, self.tuning = frame.slabs, workers, tuning
        self.one, addresses = frame.code.index(1), frame.code.index(0)
        self.channels, self.inner = frame.channels.at_least(1), frame.inner.at_least(1)
        self.elements = frame.channels * frame.size  # of a slab
        for place in fused.swept:
            addresses |= frame.pointer(place).address()
        self.is_aligned = (addresses % VECTOR_BYTES).equals(0)

    def fits_vector_columns(self, lanes: int) -> Value:
        row = self.channels * self.inner
        fold = _copies_to_fill(row, lanes)
        is_one_tile = (self.channels <= WIDEST_TILE) & (row * fold <= THREADS * lanes)
        is_whole = (self.elements % lanes).equals(0) & (fold.equals(1) | is_one_tile)
        return self.is_aligned & is_whole & (self.inner < SHORT_ROW)

    def choose(self, flavour: Flavour, blocks_per_worker: int) -> Schedule:
        resident = self.workers * blocks_per_worker
        return (self._rows if flavour.follows_rows else self._columns)(flavour.lanes, resident)

    def _rows(self, lanes: int, resident: Value) -> Schedule:
        # Unless rows are whole vectors, the first vector of one may start `lanes - 1` into it.
        covered = (self.inner % lanes).equals(0).select(self.inner, self.inner - (lanes - 1))
        vectors = self.is_aligned.select(covered.at_least(0) // lanes, 0)
        loads = self.elements // (self.channels * self.inner) * (self.inner - vectors * (lanes - 1))
        steps, tuning = loads.ceil_div(THREADS), self.tuning
        tiles = self.slabs * self.channels
        waves = steps * tiles // (resident * tuning.wave_steps)
        blocks = resident * waves.at_least(1).at_most(tuning.most_waves)
        parts = self._parts(tiles, steps, blocks)
        return Schedule(tiles, parts, self.one, steps, self.inner, self.one, vectors)

    def _columns(self, lanes: int, resident: Value) -> Schedule:
        channels, inner, tuning = self.channels, self.inner, self.tuning
        fold, group = _copies_to_fill(channels * inner, lanes), _copies_to_fill(inner, lanes)
        span = (self.elements < tuning.large_tensor).select(tuning.narrow_tile, WIDEST_TILE)
        even_width = channels.ceil_div(channels.ceil_div(span.ceil_div(inner)))
        width = fold.equals(1).select(even_width.ceil_div(group) * group, channels)
        tiles, vectors = self.slabs * channels.ceil_div(width), width * inner * fold // lanes
        steps = self.elements.ceil_div(channels * inner * fold * (THREADS // vectors))
        parts = self._parts(tiles, steps, resident)
        return Schedule(tiles, parts, width, steps.ceil_div(parts), inner, fold, vectors)

    def _parts(self, tiles: Value, steps: Value, blocks: Value) -> Value:
        parts = (blocks // tiles).at_most(steps // self.tuning.part_steps)
        parts = parts.at_most(PARTIAL_SUMS // (self.slabs * self.channels)).at_least(1)
        return (steps <= self.tuning.whole_steps).select(1, parts)


def _copies_to_fill(length: Value, lanes: int) -> Value:
    """The fewest runs of `length` elements that make whole vectors."""
    return lanes // (length & -length).at_most(lanes)
