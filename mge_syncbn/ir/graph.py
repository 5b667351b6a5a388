"""A graph: input buffers, and the values that it stores. Construction verifies it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from mge_syncbn.ir.extents import Extent, joined
from mge_syncbn.ir.nodes import (
    GraphError,
    Node,
    broadcast,
    cast,
    load,
    loaded_buffers,
    substitute,
    walk,
)
from mge_syncbn.ir.types import Buffer, Place, Span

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

    @property
    def loaded(self) -> Node:
        """The value, read back."""
        return load(self.place, self.value.extent)


def write(buffer: Buffer, value: Node, has_gradient: bool = False) -> Store:
    """Store `value` in a tensor, at that tensor's extent and dtype."""
    return Store(Place(buffer), cast(broadcast(value, buffer.extent), buffer.dtype), has_gradient)


def pack(name: str, values: Sequence[Node]) -> list[Store]:
    """Lay `values` end to end. They have one dtype, and one extent besides that of scalars."""
    offsets = [Span()]
    for value in values:
        offsets.append(offsets[-1] + Span.of(value.extent))
    buffer = Buffer(name, values[0].dtype, joined(v.extent for v in values), pack=offsets[-1])
    return [Store(Place(buffer, at), value) for at, value in zip(offsets, values, strict=False)]


def stored_together(name: str, values: Iterable[Node]) -> list[Store]:
    """In as few buffers as can hold them. A full-size value gets one of its own."""
    kinds: dict[object, list[Node]] = {}
    for value in values:
        kind = value if value.is_full else (value.extent or Extent.CHANNEL, value.dtype)
        kinds.setdefault(kind, []).append(value)
    stores = []
    for index, alike in enumerate(kinds.values()):
        own, first = f"{name}_{index}" if index else name, alike[0]
        if first.is_full:
            stores.append(write(Buffer(own, first.dtype, first.extent), first))
        else:
            stores += pack(own, alike)
    return stores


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

    @cached_property
    def uses(self) -> Counter[Node]:
        """How often each node is an operand, or is stored."""
        return Counter([*self.values, *(arg for node in self.nodes for arg in node.args)])

    def with_values(self, values: Iterable[Node]) -> Graph:
        stores = (replace(s, value=value) for s, value in zip(self.stores, values, strict=True))
        return replace(self, stores=tuple(stores))


def graph_of(name: str, stores: Sequence[Store], available: Mapping[Node, Node]) -> Graph:
    """A part of a larger graph. It takes the `available` values from earlier parts."""
    values = substitute((store.value for store in stores), available)
    written = {store.place.buffer for store in stores}
    inputs = tuple(buffer for buffer in loaded_buffers(values) if buffer not in written)
    placed = (Store(store.place, value) for store, value in zip(stores, values, strict=True))
    return Graph(name, inputs, tuple(placed))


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
        fits = value.extent is buffer.extent or (buffer.pack and not value.extent)
        if not fits or value.dtype is not buffer.dtype:
            raise GraphError(f"{graph.name}: {value} cannot be stored in {buffer}")
