"""Cheaper page faults on Linux. A fresh output costs more in faults than in arithmetic."""

import mmap
from collections.abc import Sequence

from mge_syncbn.codegen.builder import I8, I32, Value
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.ir.types import Buffer, Place

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
MADV_HUGEPAGE, MADV_POPULATE_WRITE = 14, 23  # advice that a kernel lacks is refused harmlessly
WORTH_POPULATING = 32 * PAGE


def _whole_pages(frame: Frame, buffer: Buffer, page: int) -> tuple[Value, Value]:
    start = frame.pointer(Place(buffer)).address()
    end = start + frame.slabs * frame.channels * frame.size * buffer.dtype.bytes
    return (start + (page - 1)) & -page, end & -page


def advise(frame: Frame, outputs: Sequence[Buffer]) -> None:
    """Ask for huge pages where they fit, and for the small ones around them all at once."""
    code = frame.code

    def madvise(begin: Value, end: Value, advice: int) -> None:
        code.call("madvise", I32, begin, end - begin, code.constant(I32, advice))

    for buffer in outputs:
        first, last = _whole_pages(frame, buffer, PAGE)
        begin, end = _whole_pages(frame, buffer, HUGE_PAGE)
        has_huge = begin < end
        with code.when(has_huge):
            madvise(begin, end, MADV_HUGEPAGE)
        for start, stop in (
            (first, has_huge.select(begin, last)),
            (has_huge.select(end, last), last),
        ):
            with code.when(stop - start >= WORTH_POPULATING):
                # Recycled memory is there already, and asking about one page is far cheaper.
                state = code.stack(I8)
                state.store(code.constant(I8, 1))
                code.call("mincore", I32, stop - 2 * PAGE, code.index(PAGE), state)
                with code.when((state.load() & 1).equals(0)):
                    madvise(start, stop, MADV_POPULATE_WRITE)


def touch(frame: Frame, outputs: Sequence[Buffer], share: Value, shares: Value) -> None:
    """Fault in one share of the huge pages. Threads that meet on one would each clear a page."""
    code, zero = frame.code, frame.code.constant(I8, 0)
    for buffer in outputs:
        begin, end = _whole_pages(frame, buffer, HUGE_PAGE)
        with code.loop(begin + share * HUGE_PAGE, end, shares * HUGE_PAGE) as page:
            code.pointer(page, I8).compare_and_swap(zero, zero)  # a write that changes nothing
