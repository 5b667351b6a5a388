"""How a kernel sees its tensors: as `slabs` arrays of shape [batch, channels, inner].

Sums run over `batch` and `inner`, and keep the other two. Every reduction is one over channels in
some view, so one pair of loop nests serves them all:

    kept         channels first               channels last
    C            [N, C, S]                    [N S, C, 1]
    N C          [1, N C, S]                  N slabs of [S, C, 1]
    N S          N slabs of [C, S, 1]         [1, N S, C]
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from mge_syncbn.ir.extents import Extent, Layout, joined
from mge_syncbn.ir.nodes import Node

Run = tuple[Extent, ...]  # axes that are neighbours in memory, outermost first


class View(NamedTuple):
    layout: Layout
    slabs: Run
    batch: Run
    channels: Run
    inner: Run
    domain: Extent  # of the elements
    kept: Extent

    def varies(self, node: Node) -> bool:
        """Whether `node` differs between the elements of one channel."""
        return node.extent not in self.kept


def view_of(domain: Extent, kept: Extent, layout: Layout) -> View:
    """Where kept axes alternate too often with the others, the view keeps the outer ones all."""
    order = layout.order(domain)
    runs = [tuple(run) for _, run in itertools.groupby(order, kept.__contains__)]
    inner = runs.pop() if runs and runs[-1][0] not in kept else ()
    channels = runs.pop() if runs else ()
    batch = runs.pop() if runs else ()
    slabs = tuple(itertools.chain(*runs))
    return View(layout, slabs, batch, channels, inner, domain, joined(slabs + channels))
