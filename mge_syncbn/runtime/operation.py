"""A graph together with its plan and its derivatives, of any order. Front ends run these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from mge_syncbn.codegen.jit import compiling
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.graph import Graph, Recovery, write
from mge_syncbn.ir.nodes import Node, load, loaded_buffers, read, substitute
from mge_syncbn.ir.types import Buffer, Place
from mge_syncbn.passes.autodiff import gradients
from mge_syncbn.passes.partition import Exchange, partition
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES, merge_small_operands, simplify
from mge_syncbn.runtime.budget import check_budget
from mge_syncbn.runtime.kernel import Device
from mge_syncbn.runtime.program import Carriage, Program

Shape = tuple[int, ...]
Flags = tuple[bool, ...]  # one for each operand, or for each output


@dataclass(frozen=True)
class Source:
    """What an operation was made from. Its derivatives have the same source."""

    recipe: str = field(compare=False)  # JSON, from which any process can make it again
    subject: str  # what labels and errors call it
    detail: str = ""  # what else ranks must agree on
    refusal: str = ""  # why it has no second derivative, if it has none


@dataclass(frozen=True, eq=False)
class Derivative:
    """Its operation takes the `kept` slots of the forward call, then the cotangents."""

    operation: Operation
    kept: tuple[int, ...]
    cotangents: tuple[int, ...]  # the forward outputs whose gradients it takes
    gradients: tuple[int, ...]  # the forward operand that each of its outputs belongs to


class Operation:
    """A graph that is ready to compile and to differentiate.

    A call fills `slots`: its `operands`, then the graph's outputs, then the packs it saves.

    The operands are the packs of earlier calls that hold `known` values, then the graph's inputs.
    `updates` maps the last outputs to the last inputs, whose new values they are. The other
    outputs are its `results`. `path` holds the arguments of each `derivative` that led here from
    the source.
    """

    def __init__(
        self,
        graph: Graph,
        source: Source | None = None,
        *,
        updates: Mapping[Buffer, Buffer] = MappingProxyType({}),
        recovery: Recovery = (),
        known: Mapping[Node, Node] = MappingProxyType({}),
        path: tuple[tuple[Flags, Flags], ...] = (),
    ) -> None:
        self.graph, self.source = simplify(graph), source or Source("", graph.name)
        self.path, self.order = path, len(path)
        self.direction = ("forward", "backward", "higher-order backward")[min(self.order, 2)]
        self.has_gradient = tuple(store.has_gradient for store in graph.stores)
        self.is_differentiable = not (path and self.source.refusal)
        self._known, self._recovery = dict(known), recovery
        self._derivatives: dict[tuple[Flags, Flags], Derivative | None] = {}
        self._programs: dict[tuple[Device | None, Layout, Carriage], Program] = {}

        values = substitute(self.graph.values, self._known)
        packs = [buffer for buffer in loaded_buffers(values) if buffer not in graph.inputs]
        self.operands = (*packs, *graph.inputs)
        extents = [buffer.extent for buffer in self.operands]
        self.first_full = extents.index(Extent.FULL) if Extent.FULL in extents else None
        bound = replace(self.graph, inputs=self.operands).with_values(values)
        # Second derivatives are rare, so they recompute what a backward call could have saved.
        self.plan = partition(bound, self.order)
        check_budget(self.plan, graph.name, self.direction)

        self.steps = tuple(step for step in self.plan.steps if step.outputs)
        messages = {step.message for step in self.steps if isinstance(step, Exchange)}
        made = (b for segment in self.plan.segments for b in segment.outputs if b not in messages)
        self.slots = tuple(dict.fromkeys((*self.operands, *graph.outputs, *made)))
        self.outputs = slice(len(self.operands), len(self.operands) + len(graph.outputs))
        self.results = slice(self.outputs.start, self.outputs.stop - len(updates))
        self.updates = dict(zip(*map(self._indices, (updates, updates.values())), strict=True))

    def _indices(self, buffers: Iterable[Buffer]) -> tuple[int, ...]:
        return tuple(map(self.slots.index, buffers))

    def program(self, device: Device | None, layout: Layout, carriage: Carriage) -> Program:
        key = (device, layout, carriage)
        if key not in self._programs:
            with compiling:
                self._programs.setdefault(key, Program(self, *key))
        return self._programs[key]

    def derivative(self, wanted: Flags, given: Flags) -> Derivative | None:
        """The gradients of the `wanted` operands from those of the `given` outputs, if any flow."""
        key = (wanted, given)
        if key not in self._derivatives:
            with compiling:
                self._derivatives.setdefault(key, self._differentiate(*key))
        return self._derivatives[key]

    def _differentiate(self, wanted: Flags, given: Flags) -> Derivative | None:
        graph, prefix = self.graph, f"d{self.order + 1}_" if self.order else "d"
        # Ranks must send matching messages, whichever gradients each one happens to need.
        everything = any(node.op == "all_reduce" for node in graph.nodes)
        seeded = [k for k, has in enumerate(self.has_gradient) if has and (given[k] or everything)]
        cotangents = [
            replace(graph.outputs[k], name=prefix + graph.outputs[k].name) for k in seeded
        ]
        sources = {
            load(Place(buffer), buffer.extent): index
            for index, buffer in enumerate(self.operands)
            if buffer.dtype.is_float and not buffer.pack and (wanted[index] or everything)
        }
        seeds = [(graph.values[k], read(b)) for k, b in zip(seeded, cotangents, strict=True)]
        found = gradients(seeds, sources)
        if not found:
            return None

        values, known = rewrite(found.values(), RULES), self._known_afterwards()
        if all(not lost.dtype.is_float for lost, _ in self._recovery):
            values = substitute(values, self._recovered({}))  # no gradient flows through conditions
        else:
            values, known = substitute(values, known | self._recovered(known)), {}
            values = rewrite(values, (*RULES, merge_small_operands))
        stores = tuple(
            write(Buffer(prefix + b.name, b.dtype, b.extent), value, True)
            for b, value in zip((source.attr.buffer for source in found), values, strict=True)
        )
        # Tensors under a known value still count as inputs: the next derivative flows to them.
        loaded = loaded_buffers(values)
        inputs = (*(buffer for buffer in self.slots if buffer in loaded), *cotangents)
        backward = Graph(graph.name, inputs, stores)
        path = (*self.path, (wanted, given))
        operation = Operation(backward, self.source, known=known, path=path)
        kept = self._indices(buffer for buffer in operation.operands if buffer not in cotangents)
        return Derivative(operation, kept, tuple(seeded), tuple(map(sources.__getitem__, found)))

    def _known_afterwards(self) -> dict[Node, Node]:
        """The values of the graph that some pack in `slots` holds, and the loads of them."""
        nodes = self.graph.nodes
        bound = substitute(nodes, self._known)
        loads = {node: self.plan.saved.get(b, b) for node, b in zip(nodes, bound, strict=True)}
        return {
            node: value
            for node, value in loads.items()
            if node.args and value.op == "load" and value.attr.buffer in self.slots
        }

    def _recovered(self, known: Mapping[Node, Node]) -> dict[Node, Node]:
        lost = rewrite((value for value, _ in self._recovery), RULES)
        found = rewrite((expression for _, expression in self._recovery), RULES)
        return dict(zip(lost, substitute(found, known), strict=True))
