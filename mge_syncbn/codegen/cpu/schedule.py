"""How a call is cut into tasks. The generated code works this out, from the shape it is given.

Each slab's channels are cut into *tiles*. Where there are enough to keep the threads busy, one task
takes a tile through every phase, so that later sweeps find it in cache. Otherwise each tile is
also cut across the batch into *parts*, and the threads meet after each sweep.

A sweep goes along each channel's *rows* if those are long enough to fill vectors. Otherwise it
sees the tensor as a matrix in which each *column* belongs to one channel.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.builder import Value, Variable
from mge_syncbn.codegen.conversions import Halves
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.passes.fuse import Fused

# All in elements.
TASK_WORK = 1 << 18  # smaller tasks cost more to merge than they gain in balance
PART_WORK = 1 << 20  # a part of each tensor fits in the last-level cache
WIDEST_TILE = 1 << 10  # its per-channel operands fit in L1
CONTIGUOUS_IN_CACHE = 1 << 9  # the shortest run that the prefetchers keep up with
CONTIGUOUS_IN_MEMORY = 1 << 12
CACHE_LINE = 16

TASKS_PER_THREAD = 4
MOST_PARTS = 256
ROWS_TO_FOLD = 64
MOST_FOLDED_COLUMNS = 512


@dataclass(frozen=True)
class Host:
    """What the skeleton needs to know about the machine."""

    vector_bytes: int
    native_halves: Halves
    huge_pages: bool
    own_cache: int  # bytes of a core's L2
    shared_cache: int  # bytes of the last level
    thread_work: int = 1 << 15  # fewer elements are not worth waking a thread for

    @property
    def tile_work(self) -> int:
        """Elements, such that a tile of each tensor fits in a core's own cache."""
        return self.own_cache // 32


class Schedule(NamedTuple):
    threads: Value
    tiles: Value  # of all slabs
    parts: Value
    spread: Value  # neighbouring columns of one channel: the length of a short NCHW row, or 1
    fold: Value  # rows of the matrix that are read as one, so that few channels fill vectors
    pitch: Value  # the length of a row of a tile's scratch block


def goes_along_rows(frame: Frame, lanes: int) -> Value:
    return (frame.inner > lanes) & frame.has_rows


def _fold(rows: Value, columns: Value, lanes: int) -> Value:
    """A divisor of `rows` that makes enough whole vectors, or else just a large one."""
    code = rows.code
    any_width, whole_vectors = Variable(code.index(1)), Variable(code.index(0))
    most = (MOST_FOLDED_COLUMNS // columns).at_most(rows // ROWS_TO_FOLD)
    with code.loop(1, most + 1) as fold, code.when((rows % fold).equals(0)):
        any_width.value = fold
        is_narrow = whole_vectors.value * columns < 8 * lanes
        with code.when((fold * columns % lanes).equals(0) & is_narrow):
            whole_vectors.value = fold
    return (whole_vectors.value > 0).select(whole_vectors.value, any_width.value)


def choose_schedule(fused: Fused, frame: Frame, lanes: int, host: Host) -> Schedule:
    slabs, channels, size = frame.slabs, frame.channels.at_least(1), frame.size.at_least(1)
    along_rows = goes_along_rows(frame, lanes)
    work = slabs * channels * size
    threads = (work // host.thread_work).at_most(frame.argument(Argument.WORKERS)).at_least(1)
    run = frame.inner.at_least(1)
    spread = along_rows.select(1, run)

    contiguous = (work > PART_WORK).select(CONTIGUOUS_IN_MEMORY, CONTIGUOUS_IN_CACHE)
    tiles = channels.ceil_div((host.tile_work // size).at_most(WIDEST_TILE // spread).at_least(1))
    tiles = (slabs * tiles).ceil_div(threads) * threads // slabs
    per_slab = tiles.at_most(channels // contiguous.ceil_div(run)).at_least(1)
    tiles, width = slabs * per_slab, channels.ceil_div(per_slab)

    wanted = threads * (work // (threads * TASK_WORK)).at_least(1).at_most(TASKS_PER_THREAD)
    is_balanced = (tiles >= wanted) | (tiles % threads).equals(0)
    parts = is_balanced.select(1, wanted.ceil_div(tiles))
    parts = parts.at_least((width * size // PART_WORK).at_most(MOST_PARTS))

    may_fold = ~along_rows & per_slab.equals(1) & (not fused.needs_coordinates)
    fold = _fold(may_fold.select(size // spread, 0), channels * spread, lanes)
    # The slack covers tiles whose edges moved to a cache line, and keeps threads off each other's.
    pitch = ((width * spread * fold).ceil_div(CACHE_LINE) + 1) * CACHE_LINE
    return Schedule(threads, tiles, parts, spread, fold, pitch)


def locate_tile(frame: Frame, schedule: Schedule, tile: Value) -> tuple[Value, Value, Value]:
    """Its slab, its first channel, and the one after its last."""
    per_slab = schedule.tiles // frame.slabs

    def edge(index: Value) -> Value:
        even = index * frame.channels // per_slab
        return even if frame.has_rows else (index < per_slab).select(even & -CACHE_LINE, even)

    return tile // per_slab, edge(tile % per_slab), edge(tile % per_slab + 1)
