"""A graph: input buffers, and the values that it stores. Construction verifies it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from mge_syncbn.ir.nodes import GraphError, Node, broadcast, cast, walk
from mge_syncbn.ir.types import Buffer, Place

# Values of a graph, each with an expression that gets it back from the graph's outputs.
Recovery = tuple[tuple[Node, Node], ...]


@dataclass(frozen=True)
class CustomGradient:
    """The `gradients` of some `inputs`, written in terms of stand-ins for the outputs' cotangents.

    It takes the place of autodiff for stored values that `custom_gradient` nodes mark.
    """

    inputs: tuple[Node, ...]
    cotangents: tuple[Node, ...]
    gradients: tuple[Node, ...]


@dataclass(frozen=True)
class Store:
    place: Place
    value: Node
    has_gradient: bool = False


def write(buffer: Buffer, value: Node, has_gradient: bool = False) -> Store:
    """Store `value` in a tensor, at that tensor's extent and dtype."""
    return Store(Place(buffer), cast(broadcast(value, buffer.extent), buffer.dtype), has_gradient)


@dataclass(frozen=True)
class Graph:
    """Graphs that differ only in name are equal, and share their compiled code."""

    name: str = field(compare=False)
    inputs: tuple[Buffer, ...]
    stores: tuple[Store, ...]

    def __post_init__(self) -> None:
        verify(self)

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.place.buffer for store in self.stores))

    @property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.values)

    def with_values(self, values: Iterable[Node]) -> Graph:
        stores = (replace(s, value=value) for s, value in zip(self.stores, values, strict=True))
        return replace(self, stores=tuple(stores))


def verify(graph: Graph) -> None:
    """Check what the typing rules of single nodes cannot see."""
    buffers = graph.inputs + graph.outputs
    if len({buffer.name for buffer in buffers}) != len(buffers):
        raise GraphError(f"{graph.name}: two buffers share a name")
    if len({store.place for store in graph.stores}) != len(graph.stores):
        raise GraphError(f"{graph.name}: two values are stored in one place")
    readable = set(graph.inputs)
    seen: set[Node] = set()
    for store in graph.stores:
        buffer, value = store.place.buffer, store.value
        for node in walk([value], seen.__contains__):
            if node.op == "load" and node.attr.buffer not in readable:
                raise GraphError(
                    f"{graph.name}: {node.attr} is read before anything is stored in it"
                )
            seen.add(node)
        if value.is_full:
            readable.add(buffer)
        fits = not value.is_full if buffer.pack else value.extent is buffer.extent
        if not fits or value.dtype is not buffer.dtype:
            raise GraphError(f"{graph.name}: {value} cannot be stored in {buffer}")
