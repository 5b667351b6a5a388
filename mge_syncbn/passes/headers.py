"""Send a header with each message, by which the next segment tells whether the ranks agree.

This is for a transport that can only add. A header holds a few words of a digest and their squares,
so the sum of all headers shows whether any word varies between the ranks. If one does, every total
is NaN. The kernels do all of this in passing, where a framework's ops would each be a launch.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, Store, graph_of, pack, write
from mge_syncbn.ir.nodes import Node, const, load, number, read, select
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.passes.partition import Exchange, Step

DIGEST_WORDS = 3  # of 16 bits, so that their sums are exact for a million ranks


class Header(IntEnum):
    """Offsets of float64 words."""

    RANKS = 0  # that bring a message
    REQUEST = 1  # for the transport's own use; kernels write zero
    WORDS = 2
    SQUARES = WORDS + DIGEST_WORDS
    END = SQUARES + DIGEST_WORDS


class Headed(NamedTuple):
    """Its calls take a *ticket* and the digest's words, after the plan's first `own_numbers`."""

    steps: list[Step]
    own_numbers: int
    # The buffers that share each piece of the transport's memory. First comes the *fault*: the
    # ticket of the earliest call whose ranks disagreed, or zero. Then each header and its message.
    lent: list[tuple[Buffer, Buffer]]


def varies(total: Sequence[Any]) -> Iterator[Any]:
    """Whether each word does, given the sum of the headers as numbers or as nodes.

    For equal words both sides are one rounding of the same number.
    """
    for k in range(DIGEST_WORDS):
        words = total[Header.WORDS + k]
        yield total[Header.RANKS] * total[Header.SQUARES + k] > words * words


def _unless_varied(total: Sequence[Node], value: Node, otherwise: Node) -> Node:
    return functools.reduce(lambda v, is_bad: select(is_bad, otherwise, v), varies(total), value)


def with_headers(steps: Sequence[Step]) -> Headed:
    graphs = [step for step in steps if isinstance(step, Graph)]
    count = max((n.attr + 1 for g in graphs for n in g.nodes if n.op == "number"), default=0)
    ticket, *digest = (number(count + k) for k in range(1 + DIGEST_WORDS))
    words = [const(1), const(0), *digest, *(word * word for word in digest)]
    fault, new_fault = (Buffer(f"{new}fault", DType.FLOAT64, Extent.SCALAR) for new in ("", "new_"))
    new, lent = list(steps), [(fault, new_fault)]

    def extend(index: int, stores: Sequence[Store], replacements: dict[Node, Node]) -> None:
        graph = new[index]
        assert isinstance(graph, Graph)
        new[index] = graph_of(graph.name, [*graph.stores, *stores], replacements)

    for index, exchange in enumerate(steps):
        if not isinstance(exchange, Exchange):
            continue
        header = pack(f"header_of_{exchange.message.name}", words)
        sent = header[0].place.buffer
        added = replace(sent, name=f"all_{sent.name}")
        total = [load(replace(store.place, buffer=added), Extent.SCALAR) for store in header]
        earliest = select(read(fault) > 0, read(fault), _unless_varied(total, const(0), ticket))
        guarded = {t: _unless_varied(total, t, const(float("nan"))) for t in exchange.totals}
        extend(index - 1, header, {})
        extend(index + 1, [write(new_fault, earliest)], guarded)
        lent += [(sent, added), (exchange.message, exchange.gathered)]
    return Headed(new, count, lent)
