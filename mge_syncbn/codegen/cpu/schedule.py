"""How a call is cut into tasks. The generated code works this out, from the shape it is given.

Channels are cut into *tiles*. Where there are enough tiles to keep the threads busy, one task
takes a tile through every phase, so that later sweeps find it in cache. Otherwise each tile is
also cut across the batch into *parts*, and the threads meet after each sweep.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.builder import Value, Variable
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.ir.types import Layout

# All in elements.
THREAD_WORK = 1 << 15  # less than this is not worth waking a thread for
TILE_WORK = 1 << 15  # a tile of each tensor fits in L2
CONTIGUOUS = 1 << 9  # prefetchers need runs this long
PART_WORK = 1 << 20  # a part of each tensor fits in the last-level cache
CACHE_LINE = 16

TASKS_PER_THREAD = 4
MOST_PARTS = 256
MOST_FOLDED_COLUMNS = 512


@dataclass(frozen=True)
class Host:
    """What the skeleton needs to know about the machine."""

    vector_bytes: int
    native_half: bool
    huge_pages: bool


class Schedule(NamedTuple):
    threads: Value
    tiles: Value
    parts: Value
    fold: Value  # channels-last: rows that are read as one, so that few channels fill vectors
    pitch: Value  # length of a row of a tile's scratch block


def _fold(frame: Frame, lanes: int) -> Value:
    """The most rows that divide the batch and make whole vectors; else that just divide it."""
    code, channels = frame.code, frame.channels
    any_width, whole_vectors = Variable(code.index(1)), Variable(code.index(0))
    most = (MOST_FOLDED_COLUMNS // channels).at_most(frame.size // 64)
    with code.loop(1, most + 1) as rows, code.when((frame.size % rows).equals(0)):
        any_width.value = rows
        with code.when((rows * channels % lanes).equals(0) & (whole_vectors.value * channels < 64)):
            whole_vectors.value = rows
    return (whole_vectors.value > 0).select(whole_vectors.value, any_width.value)


def choose_schedule(frame: Frame, lanes: int) -> Schedule:
    channels, size = frame.channels, frame.size.at_least(1)
    in_rows = frame.layout is Layout.CHANNELS_FIRST
    threads = (channels * size // THREAD_WORK).at_most(frame.argument(Argument.WORKERS)).at_least(1)

    narrowest = (CONTIGUOUS // frame.inner.at_least(1)).at_least(1) if in_rows else CONTIGUOUS
    tiles = (channels // (TILE_WORK // size).at_most(2 * CONTIGUOUS).at_least(narrowest)).at_least(
        1
    )
    width = channels.ceil_div(tiles)

    wanted = threads * TASKS_PER_THREAD
    is_balanced = (tiles >= wanted) | (tiles % threads).equals(0)
    parts = is_balanced.select(1, wanted.ceil_div(tiles))
    parts = parts.at_least((width * size // PART_WORK).at_most(MOST_PARTS))

    fold = frame.code.index(1) if in_rows else _fold(frame, lanes)
    # The slack covers tiles whose edges moved to a cache line, and keeps threads off each other's.
    pitch = ((width * fold).ceil_div(CACHE_LINE) + 1) * CACHE_LINE
    return Schedule(threads, tiles, parts, fold, pitch)


def tile_edge(frame: Frame, schedule: Schedule, tile: Value) -> Value:
    edge = tile * frame.channels // schedule.tiles
    if frame.layout is Layout.CHANNELS_FIRST:
        return edge
    return (tile < schedule.tiles).select(edge & -CACHE_LINE, edge)
