"""Graphs as stable text."""

from collections.abc import Iterable

from mge_syncbn.ir.graph import Graph, Store
from mge_syncbn.ir.nodes import Node


class Listing:
    """Names nodes in the order that they are first printed."""

    def __init__(self) -> None:
        self._names: dict[Node, str] = {}

    def name(self, node: Node) -> str:
        if node.op == "const":
            return repr(node.attr)
        if node.op == "load":
            return str(node.attr)
        if not node.args:
            return f"size({node.attr!s})" if node.op == "size" else f"{node.op}{node.attr}"
        return self._names.setdefault(node, f"%{len(self._names)}")

    def definitions(self, nodes: Iterable[Node]) -> list[str]:
        return [self._definition(node) for node in nodes if node.args]

    def stores(self, stores: Iterable[Store]) -> list[str]:
        return [f"{store.place} <- {self.name(store.value)}" for store in stores]

    def _definition(self, node: Node) -> str:
        operands = [self.name(arg) for arg in node.args]
        if node.op == "sample":
            operands.append(f"at {node.attr[1]:.3f}")
        if node.op == "window":
            operands.append("from -{} to {}".format(*node.attr))
        typed_name = f"{self.name(node)}: {node.dtype}[{node.extent!s}]"
        return f"{typed_name} = {node.op} {', '.join(operands)}"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def format_signature(graph: Graph) -> list[str]:
    return [f"in  {b}" for b in graph.inputs] + [f"out {b}" for b in graph.outputs]


def format_graph(graph: Graph) -> str:
    listing = Listing()
    body = format_signature(graph) + listing.definitions(graph.nodes) + listing.stores(graph.stores)
    return "\n".join([f"graph {graph.name}", *indented(body)])
