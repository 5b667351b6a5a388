"""Cut a graph at its all-reduces into segments that each run without communication.

Sums and all-reduces are the only values that cost more than arithmetic. Each segment saves its
own in packs, from which later segments and the backward pass load them. All else is recomputed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, Store, graph_of, pack, stored_together
from mge_syncbn.ir.nodes import (
    Node,
    broadcast,
    cast,
    const,
    load,
    make,
    substitute,
    uncast,
    walk,
)
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.printer import Listing
from mge_syncbn.ir.types import Buffer, DType, Place
from mge_syncbn.passes.timing import Time, earliest_times

RECOMPUTED = (Kind.ELEMENTWISE, Kind.WINDOW)


@dataclass(frozen=True)
class Exchange:
    message: Buffer
    totals: tuple[Node, ...]  # the all-reduces' results, from the gathered messages
    reduction: Graph | None = None  # stores the totals, if the transport is to work them out

    @property
    def gathered(self) -> Buffer:
        return gathered_from(self.message)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.reduction.outputs if self.reduction else (self.gathered,)

    @property
    def meaning(self) -> str:
        """The totals as text, on which all ranks must agree."""
        listing = Listing()
        return "; ".join([*listing.definitions(walk(self.totals)), *map(listing.name, self.totals)])


def gathered_from(message: Buffer) -> Buffer:
    return replace(message, name=f"all_{message.name}", gathered=True)


def rows_of(message: Sequence[Store]) -> list[Node]:
    """Each value of a message, as all ranks sent it."""
    gathered = gathered_from(message[0].place.buffer)
    return [load(Place(gathered, store.place.offset), store.value.extent) for store in message]


Step = Graph | Exchange


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    saved: Mapping[Node, Node]  # a value, and the load that gives it back afterwards

    @property
    def segments(self) -> list[Graph]:
        return [step for step in self.steps if isinstance(step, Graph)]


def _exchange(
    name: str, collectives: list[Node], times: Mapping[Node, Time]
) -> tuple[list[Store], Exchange, dict[Node, Node]]:
    """The message for `collectives`, and how to compute each from the gathered messages."""
    arrival = times[collectives[0]]

    def is_ready(node: Node) -> bool:
        return times[node] < arrival and node.dtype is DType.FLOAT64

    def local_parts(operand: Node) -> list[Node]:
        nodes = walk([operand], lambda node: is_ready(node) or node.op == "all_reduce")
        return [node for node in nodes if is_ready(node) and node.op != "const"]

    # An operand that is the same on every rank still has to count the ranks.
    parts = {node: local_parts(node.args[0]) for node in collectives}
    one = const(1)
    sent = dict.fromkeys(part for found in parts.values() for part in found or [one])
    message = pack(
        name, [broadcast(part, Extent.CHANNEL) if part.extent else part for part in sent]
    )
    rows = dict(zip(sent, rows_of(message), strict=True))

    totals: dict[Node, Node] = {}
    for node in walk(collectives):
        if node not in parts:
            continue
        (row,) = substitute(node.args, {part: rows[part] for part in parts[node]} | totals)
        totals[node] = make("sum_ranks", row if parts[node] else row * rows[one])
    results = tuple(totals[node] for node in collectives)
    return message, Exchange(message[0].place.buffer, results), totals


def _rereads(value: Node, written: Sequence[Store]) -> dict[Node, Node]:
    """Loads of outputs from earlier sweeps, where they spare `value` a read of other tensors."""

    def tensors_read(rereads: Mapping[Node, Node]) -> int:
        nodes = walk([value], lambda node: not node.is_full or node in rereads)
        return sum(node.is_full and (node.op == "load" or node in rereads) for node in nodes)

    chosen: dict[Node, Node] = {}
    for store in written:
        exact = uncast(store.value)
        if exact.dtype is DType.FLOAT64:
            candidate = chosen | {exact: cast(store.loaded, exact.dtype)}
            chosen = min(chosen, candidate, key=tensors_read)
    return chosen


def _reuse_outputs(graph: Graph, times: Mapping[Node, Time], is_forward: bool) -> dict[Store, Node]:
    """Each store's value, earliest first, reading earlier outputs where that saves passes."""
    full_stores = [store for store in graph.stores if store.value.is_full]
    # Reading a rounded value back must cost no more digits than the other tensors have.
    # Only a gradient may come back from 16 bits, as it would between unfused ops.
    dtypes = {b.dtype for b in graph.inputs + graph.outputs if b.extent is Extent.FULL}
    precise = [
        store
        for store in full_stores
        if store.value.dtype.is_float
        and (store.value.dtype.bytes > 2 or not is_forward)
        and all(other.bytes < store.value.dtype.bytes for other in dtypes - {store.value.dtype})
    ]
    untouched = {node: node for node in graph.nodes if not node.is_full}
    values = {}
    for store in sorted(full_stores, key=lambda store: times[store.value]):
        earlier = [other for other in precise if times[other.value] < times[store.value]]
        (values[store],) = substitute([store.value], untouched | _rereads(store.value, earlier))
    return values | {store: store.value for store in graph.stores if not store.value.is_full}


def partition(graph: Graph, order: int) -> Plan:
    """Plan `graph`, which is a derivative of that `order`.

    Only a derivative could use the last segment's pack, so only a forward pass saves it. At higher
    orders each all-reduce waits for those that it needs, or messages could not be added.
    """
    prefix, is_forward = f"backward{order}" if order else "forward", not order
    times = earliest_times(graph, may_ride=order < 2)
    last = max(time.segment for time in times.values())
    costly = [node for node in graph.nodes if node.args and node.kind not in RECOMPUTED]
    values = _reuse_outputs(graph, times, is_forward)
    steps: list[Step] = []
    saved: dict[Node, Node] = {}
    received: dict[Node, Node] = {}

    for index in range(last + 1):
        # Small outputs wait for the last segment, so that they may overwrite an input.
        outputs = [
            Store(store.place, value)
            for store, value in values.items()
            if index == (times[store.value].segment if value.is_full else last)
        ]
        own = [n for n in costly if times[n].segment == index and (index < last or is_forward)]
        state = stored_together(f"{prefix}_state{index}", own)
        name, available = f"{graph.name}.{index}", saved | received
        if index == last:
            steps.append(graph_of(name, outputs + state, available))
        else:
            due = [n for n in costly if n.op == "all_reduce" and times[n].segment == index + 1]
            due.sort(key=lambda node: node.attr)
            message, exchange, received = _exchange(f"{prefix}_message{index}", due, times)
            steps += [graph_of(name, outputs + state + message, available), exchange]
        saved |= {store.value: store.loaded for store in state}
    return Plan(tuple(steps), saved)
