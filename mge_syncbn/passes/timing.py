"""When each value can first be computed. Fusion cuts only where this time moves on."""

from typing import NamedTuple

from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.nodes import Node
from mge_syncbn.ir.ops import Kind


class Time(NamedTuple):
    segment: int = 0  # exchanges between ranks that must have finished
    phase: int = 0  # sweeps over memory since then that must have finished


def earliest_times(graph: Graph, may_ride: bool = False) -> dict[Node, Time]:
    """With `may_ride`, an all-reduce of arithmetic on earlier ones rides in their exchange."""
    times: dict[Node, Time] = {}
    # The first exchange that can carry all that is needed to compute a value for every rank.
    carried_by: dict[Node, int] = {}
    stored = {store.place: store.value for store in graph.stores}
    for node in graph.nodes:
        time = max((times[arg] for arg in node.args), default=Time())
        carried_by[node] = max((carried_by[arg] for arg in node.args), default=0)
        if node.kind is Kind.REDUCTION:
            time = Time(time.segment, time.phase + 1)
            carried_by[node] = time.segment
        elif node.op == "load" and node.attr in stored:
            segment, phase = times[stored[node.attr]]
            time = Time(segment, phase + 1)
        elif node.op == "all_reduce":
            time = Time((carried_by[node] if may_ride else time.segment) + 1)
        times[node] = time
    return times
