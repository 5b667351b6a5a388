"""Fuse a segment into phases: a little per-channel arithmetic, then one sweep over memory."""

from dataclasses import dataclass
from functools import cached_property

from mge_syncbn.ir.graph import Graph, Store
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.printer import Listing, format_signature, indented
from mge_syncbn.ir.types import Buffer, Extent
from mge_syncbn.passes.precision import assign_precision
from mge_syncbn.passes.timing import earliest_times


@dataclass(frozen=True)
class Sweep:
    """One visit to every element: it accumulates `sums` and performs `stores`."""

    sums: tuple[Node, ...]
    stores: tuple[Store, ...]

    def __bool__(self) -> bool:
        return bool(self.sums or self.stores)

    @cached_property
    def nodes(self) -> list[Node]:
        roots = [node.args[0] for node in self.sums] + [store.value for store in self.stores]
        return walk(roots, lambda node: not node.is_full)

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        """The small values that the sweep needs, which stay the same along a channel."""
        return tuple(node for node in self.nodes if not node.is_full and node.op != "const")

    @property
    def reads(self) -> list[Buffer]:
        return [node.attr.buffer for node in self.nodes if node.is_full and node.op == "load"]

    @property
    def passes(self) -> int:
        return len(self.reads) + len(self.stores)


@dataclass(frozen=True)
class Phase:
    """Once earlier sums are complete: make the per-channel `stores`, then `sweep`, if any."""

    stores: tuple[Store, ...]
    sweep: Sweep


@dataclass(frozen=True)
class Fused:
    """What a back end compiles. Channels never depend on each other, in any phase.

    A caller may pass one tensor as both an input and an output, if only that output's own
    element (or channel) depends on it. `scalar_stores` depend on no sum.
    """

    graph: Graph
    phases: tuple[Phase, ...]
    scalar_stores: tuple[Store, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.graph.inputs + self.graph.outputs

    @property
    def sums(self) -> list[Node]:
        return [node for phase in self.phases for node in phase.sweep.sums]

    @property
    def passes(self) -> int:
        return sum(phase.sweep.passes for phase in self.phases)


def fuse(segment: Graph) -> Fused:
    graph = assign_precision(segment)
    times = earliest_times(graph.values)
    last = max(time.phase for time in times.values())
    sums = [node for node in graph.nodes if node.kind is Kind.REDUCTION]
    scalar, channel, full = (
        tuple(store for store in graph.stores if store.value.extent is extent) for extent in Extent
    )
    phases = []
    for index in range(last + 1):
        sweep = Sweep(
            sums=tuple(node for node in sums if times[node].phase == index + 1),
            stores=tuple(store for store in full if times[store.value].phase == index),
        )
        phases.append(Phase(channel if index == last else (), sweep))
    return Fused(graph, tuple(phases), scalar)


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
            lines += ["for each channel:", *arithmetic]
        if sweep:
            body = listing.definitions([*(n for n in sweep.nodes if n.is_full), *sweep.sums])
            passes = "1 pass" if sweep.passes == 1 else f"{sweep.passes} passes"
            lines.append(f"for each element ({passes} over memory):")
            lines += indented(body + listing.stores(sweep.stores))
    if fused.scalar_stores:
        lines += ["once:", *small_values(fused.scalar_stores)]
    return "\n".join([f"segment {fused.graph.name}", *indented(lines)])
