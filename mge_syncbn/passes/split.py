"""Split a segment into kernels, each of which has one view of its tensors.

A sweep computes only on full-size values. Any other value that varies in it is read from memory,
where an earlier kernel has put it, and so is a sum of another view.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mge_syncbn.ir.extents import Extent, Layout, joined
from mge_syncbn.ir.graph import Graph, Store, graph_of, stored_together
from mge_syncbn.ir.nodes import Node, small_operands, summed, uncast, walk
from mge_syncbn.ir.ops import OPS, Kind
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.views import View, view_of

RECOMPUTED_COST = 6  # of a window's term, which is computed again for each neighbour


def _is_large(extent: Extent) -> bool:
    """With few samples, such a value is about as large as a full-size one."""
    return bool(extent & Extent.CHANNEL and extent & Extent.SPACE)


def in_viewable_sums(segment: Graph, layout: Layout) -> Graph:
    """A sum goes in two steps if no view has it, or if its operands suit a finer one."""

    def in_two_steps(node: Node) -> Node | None:
        if node.kind is not Kind.REDUCTION:
            return None
        (term,) = node.args
        finer = node.extent | joined(operand.extent for operand in small_operands([term]))
        is_finer_small = finer is not term.extent and not _is_large(finer)
        first = view_of(term.extent, finer if is_finer_small else node.extent, layout).kept
        return None if first is node.extent else summed(summed(term, first, node.op), node.extent)

    return segment.with_values(rewrite(segment.values, [in_two_steps]))


def _view_for(value: Node, layout: Layout) -> View:
    """For any but a sum. A full-size value's holds most of its operands constant."""
    if not value.is_full:
        return view_of(value.extent, value.extent, layout)
    votes = Counter[Extent]()
    for operand in small_operands([value]):
        votes[operand.extent] += 1 if uncast(operand).op == "load" else 2
    kept = Extent.SCALAR
    for extent, _ in votes.most_common():
        if not _is_large(kept | extent):
            kept |= extent
    return view_of(Extent.FULL, Extent.CHANNEL if kept in Extent.CHANNEL else kept, layout)


@dataclass(frozen=True, eq=False)
class _Job:
    """A value to compute: for a `store`, or for other jobs."""

    value: Node
    store: Store | None
    is_sum: bool
    view: View
    needs: list["_Job"]

    def fits(self, view: View) -> bool:
        if self.is_sum:
            return view == self.view
        if not self.value.is_full:
            return self.value.extent in (view.kept, Extent.SCALAR)
        operands = joined(operand.extent for operand in small_operands([self.value]))
        return view == self.view or (view.domain is Extent.FULL and operands in view.kept)

    def can_follow(self, need: "_Job") -> bool:
        """Within one kernel, in a later phase."""
        return need.is_sum or (need.store is not None and need.value.is_full)

    @property
    def urgency(self) -> int:
        """Small work that others wait for goes first, so that full-size work can go together."""
        if self.view.domain is Extent.FULL:
            return 2
        if self.store:
            return 0 if self.must_be_last else 1
        return 4 if self.is_sum else 3

    @property
    def must_be_last(self) -> bool:
        """A scalar output may overwrite an input that any other job reads."""
        return self.store is not None and not self.store.place.buffer.extent


class _Jobs:
    def __init__(self, segment: Graph, layout: Layout) -> None:
        self._layout, self._inputs = layout, segment.inputs
        self._stored = {value for value in segment.values if value.args and not value.is_full}
        self.all: list[_Job] = []  # each comes after its needs
        self._for_value: dict[Node, _Job] = {}
        self._for_output: dict[object, _Job] = {}
        for store in segment.stores:
            self._for_output[store.place] = self._add(store.value, store)

    def _add(self, value: Node, store: Store | None) -> _Job:
        is_sum = store is None and value.kind is Kind.REDUCTION
        if is_sum:
            root, view = value.args[0], view_of(value.args[0].extent, value.extent, self._layout)
        else:
            root, view = value, _view_for(value, self._layout)
        self.all.append(job := _Job(value, store, is_sum, view, [*self._needs(root, view)]))
        return job

    def _job_for(self, value: Node) -> _Job:
        if value not in self._for_value:
            self._for_value[value] = self._add(value, None)
        return self._for_value[value]

    def _is_cheap(self, term: Node) -> bool:
        """Whether a window can compute its term at any channel, from the segment's inputs."""
        body = [node for node in walk([term], lambda node: not node.extent) if node.extent]
        is_direct = all(n.is_full and (n.args or n.attr.buffer in self._inputs) for n in body)
        return is_direct and sum(OPS[node.op].cost for node in body) <= RECOMPUTED_COST

    def _needs(self, root: Node, view: View) -> Iterator[_Job]:
        def is_passed(node: Node) -> bool:
            is_stray = view.varies(node) and not node.is_full and uncast(node).op != "load"
            is_finished = node in self._stored and node.extent not in (Extent.SCALAR, view.kept)
            return node.kind is Kind.REDUCTION or is_stray or is_finished

        def is_edge(node: Node) -> bool:
            return is_passed(node) or (node.op == "window" and not self._is_cheap(*node.args))

        for node in walk([root], is_edge):
            if is_edge(node):
                yield self._job_for(node if is_passed(node) else node.args[0])
            elif node.op == "load" and node.attr in self._for_output:
                yield self._for_output[node.attr]


def _schedule(jobs: list[_Job]) -> Iterator[tuple[list[_Job], View]]:
    pending = dict.fromkeys(jobs)
    while pending:
        ready = (job for job in pending if not any(need in pending for need in job.needs))
        view, taken = max(ready, key=lambda job: job.urgency).view, dict[_Job, None]()
        for job in pending:
            waits = [need for need in job.needs if need in pending]
            follows = all(need in taken and job.can_follow(need) for need in waits)
            if follows and job.fits(view):
                taken[job] = None
        if len(pending) > len(taken):
            taken = {job: None for job in taken if not job.must_be_last}
        yield list(taken), view
        pending = {job: None for job in pending if job not in taken}


def split(segment: Graph, layout: Layout) -> Iterator[tuple[Graph, View]]:
    kernels = list(_schedule(_Jobs(segment, layout).all))
    available: dict[Node, Node] = {}
    for index, (jobs, view) in enumerate(kernels):
        wanted = {need for later, _ in kernels[index + 1 :] for job in later for need in job.needs}
        values = (job.value for job in jobs if job in wanted and not job.store)
        passed = stored_together(f"passed{index}", values)
        stores = [job.store for job in jobs if job.store] + passed
        name = f"{segment.name}.{index}" if len(kernels) > 1 else segment.name
        yield graph_of(name, stores, available), view
        available |= {store.value: store.loaded for store in passed}
