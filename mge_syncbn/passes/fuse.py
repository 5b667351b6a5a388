"""Fuse a segment into kernels, and each into phases: a little arithmetic, then one sweep.

From here on, a *channel* is that of the kernel's view: one of the values that its sums keep.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.graph import Graph, Store
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.printer import Listing, format_signature, indented
from mge_syncbn.ir.types import Buffer, Place
from mge_syncbn.passes.precision import assign_precision
from mge_syncbn.passes.split import in_viewable_sums, split
from mge_syncbn.passes.timing import earliest_times
from mge_syncbn.passes.views import View


@dataclass(frozen=True)
class Sweep:
    """One visit to every element: it accumulates `sums` and performs `stores`."""

    view: View
    sums: tuple[Node, ...]
    stores: tuple[Store, ...]

    def __bool__(self) -> bool:
        return bool(self.sums or self.stores)

    @cached_property
    def nodes(self) -> list[Node]:
        roots = [node.args[0] for node in self.sums] + [store.value for store in self.stores]
        return walk(roots, lambda node: not self.view.varies(node))

    @cached_property
    def body(self) -> list[Node]:
        """What it computes or loads for each element."""
        return [node for node in self.nodes if self.view.varies(node)]

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        """The values that the sweep needs which stay the same along a channel."""
        return tuple(n for n in self.nodes if not self.view.varies(n) and n.op != "const")

    @property
    def reads(self) -> list[Place]:
        """The tensors whose elements it visits in order."""
        return [n.attr for n in self.body if n.op == "load" and n.extent is self.view.domain]

    @property
    def needs_coordinates(self) -> bool:
        """Whether it reads more than the same element of each tensor."""
        others = (n for n in self.body if n.kind is not Kind.ELEMENTWISE)
        return any(n.op != "load" or n.extent is not self.view.domain for n in others)

    @property
    def passes(self) -> int:
        """Over full-size tensors."""
        return len(self.reads) + len(self.stores) if self.view.domain is Extent.FULL else 0


@dataclass(frozen=True)
class Phase:
    """Once earlier sums are complete: make the per-channel `stores`, then `sweep`, if any."""

    stores: tuple[Store, ...]
    sweep: Sweep

    @cached_property
    def arithmetic(self) -> list[Node]:
        """What it computes or loads for each channel."""
        roots = [*self.sweep.operands, *(store.value for store in self.stores)]
        return walk(roots, lambda node: node.kind is Kind.REDUCTION)

    @property
    def needed_sums(self) -> list[Node]:
        return [node for node in self.arithmetic if node.kind is Kind.REDUCTION]


@dataclass(frozen=True)
class Fused:
    """What a back end compiles. Channels never depend on each other, in any phase.

    A caller may pass one tensor as both an input and an output, if only that output's own
    element (or channel) depends on it. `scalar_stores` depend on no sum.
    """

    graph: Graph
    view: View
    phases: tuple[Phase, ...]
    scalar_stores: tuple[Store, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.graph.inputs + self.graph.outputs

    @property
    def sums(self) -> list[Node]:
        return [node for phase in self.phases for node in phase.sweep.sums]

    @property
    def operands(self) -> list[Node]:
        return [*dict.fromkeys(node for phase in self.phases for node in phase.sweep.operands)]

    @property
    def swept(self) -> list[Place]:
        """The tensors that its sweeps visit in order."""
        sweeps = [phase.sweep for phase in self.phases]
        written = [store.place for sweep in sweeps for store in sweep.stores]
        return [*dict.fromkeys([place for sweep in sweeps for place in sweep.reads] + written)]

    @property
    def lane_bytes(self) -> int:
        """Of the widest number that its sweeps load or store. Small values are float64."""
        sizes = (place.buffer.dtype.bytes for place in self.swept if place.buffer.dtype.bytes > 1)
        return max(sizes, default=4) if self.view.domain is Extent.FULL else 8

    @property
    def needs_coordinates(self) -> bool:
        return any(phase.sweep.needs_coordinates for phase in self.phases)

    @property
    def passes(self) -> int:
        return sum(phase.sweep.passes for phase in self.phases)


def _in_phases(graph: Graph, view: View) -> Fused:
    times = earliest_times(graph)
    last = max(time.phase for time in times.values())
    sums = [node for node in graph.nodes if node.kind is Kind.REDUCTION]
    full = [store for store in graph.stores if store.value.is_full]
    channel = tuple(store for store in graph.stores if store.value.extent is view.kept)
    phases = []
    for index in range(last + 1):
        sweep = Sweep(
            view,
            sums=tuple(node for node in sums if times[node].phase == index + 1),
            stores=tuple(store for store in full if times[store.value].phase == index),
        )
        phases.append(Phase(channel if index == last else (), sweep))
    scalar = tuple(store for store in graph.stores if store not in (*full, *channel))
    return Fused(graph, view, tuple(phases), scalar)


# Most segments have the same sums in both layouts, and this is the slowest pass.
_with_precision = lru_cache(maxsize=64)(assign_precision)


def fuse(segment: Graph, layout: Layout = Layout.CHANNELS_FIRST) -> list[Fused]:
    """The segment's kernels, in order. They pass values on through buffers of their own."""
    graph = replace(_with_precision(in_viewable_sums(segment, layout)), name=segment.name)
    return [_in_phases(*kernel) for kernel in split(graph, layout)]


def format_fused(fused: Fused) -> str:
    listing, shown = Listing(), set[Node]()

    def small_values(stores: tuple[Store, ...], operands: tuple[Node, ...] = ()) -> list[str]:
        nodes = walk([*operands, *(s.value for s in stores)], lambda n: n.kind is Kind.REDUCTION)
        needed = [node for node in nodes if node.kind is not Kind.REDUCTION and node not in shown]
        shown.update(needed)
        return indented(listing.definitions(needed) + listing.stores(stores))

    lines = format_signature(fused.graph)
    for phase in fused.phases:
        sweep = phase.sweep
        if arithmetic := small_values(phase.stores, sweep.operands):
            lines += [f"for each {fused.view.kept!s}:", *arithmetic]
        if sweep:
            body = listing.definitions([*sweep.body, *sweep.sums])
            passes = "1 pass" if sweep.passes == 1 else f"{sweep.passes} passes"
            element = f"element ({passes} over memory)" if sweep.passes else sweep.view.domain
            lines.append(f"for each {element!s}:")
            lines += indented(body + listing.stores(sweep.stores))
    if fused.scalar_stores:
        lines += ["once:", *small_values(fused.scalar_stores)]
    return "\n".join([f"kernel {fused.graph.name}", *indented(lines)])
