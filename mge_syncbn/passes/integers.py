"""Arithmetic on int64, which has more digits than the float64 that graphs are written in."""

from mge_syncbn.ir.nodes import Node, cast, const, make, select, walk
from mge_syncbn.ir.ops import COMPARISONS
from mge_syncbn.ir.types import DType

INTEGER = DType.INT64


def _source(node: Node) -> Node | None:
    """The integer that `node` was made from."""
    match node:
        case Node(op="const") if node.attr.is_integer() and abs(node.attr) < 2.0**63:
            return const(node.attr, INTEGER)
        case Node(op="cast", dtype=DType.FLOAT64, args=(Node(dtype=DType.INT32 | DType.INT64),)):
            return cast(node.args[0], INTEGER)
    return None


def _sources(node: Node) -> list[Node]:
    """Those of all its operands, or none."""
    found = [source for source in map(_source, node.args) if source is not None]
    return found if len(found) == len(node.args) else []


def _exact(node: Node, args: list[Node | None]) -> Node | None:
    """Sums and products may wrap on the way to a result that fits. Other ops may not see that."""
    match node.op, args:
        case "select", [_, Node() as a, Node() as b]:
            test = node.args[0]
            compared = _sources(test) if test.op in COMPARISONS else []
            return select(make(test.op, *compared) if compared else test, a, b)
        case "neg" | "add" | "sub" | "mul" | "broadcast", _ if None not in args:
            return node.with_args(arg for arg in args if arg is not None)
        case "floor", _ if node.args[0].op == "div" and _sources(node.args[0]):
            return make("floor_div", *_sources(node.args[0]))
    match node.op, _sources(node):
        case "floor", [a]:
            return a
        case "abs", [a]:
            return select(a > -a, a, -a)
        case "max" | "min", [a, b]:
            return select(a > b if node.op == "max" else a < b, a, b)
    return _source(node)


def compute_in_integers(node: Node) -> Node | None:
    if node.op != "cast" or node.dtype is not INTEGER or not node.args[0].dtype.is_float:
        return None
    exact: dict[Node, Node | None] = {}
    for each in walk(node.args, lambda each: each.op == "cast"):
        exact[each] = _exact(each, [exact.get(arg) for arg in each.args])
    return exact[node.args[0]]
