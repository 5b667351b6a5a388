"""Algebraic rewrites. They are exact, but for the rounding of powers.

So `x * 0` and `x - x` stay, for NaN's sake, and nothing is reassociated.
"""

from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.interpreter import apply_elementwise, convert
from mge_syncbn.ir.nodes import (
    Node,
    broadcast,
    cast,
    const,
    make,
    repeated,
    summed,
    uncast,
    unless_empty,
)
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.rewrite import Rule, rewrite

LARGEST_EXPANDED_POWER = 8


def _equals(node: Node, value: float) -> bool:
    return node is const(value, node.dtype)


def fold_constants(node: Node) -> Node | None:
    if node.kind is not Kind.ELEMENTWISE or any(arg.op != "const" for arg in node.args):
        return None
    if node.op in ("broadcast", "custom_gradient"):
        return None
    value = apply_elementwise(node, [convert(arg.attr, arg.dtype) for arg in node.args])
    return const(float(value), node.dtype)


def drop_identities(node: Node) -> Node | None:
    match node.op, node.args:
        case "add", (a, b) if _equals(b, -0.0):  # adding +0 turns -0 into +0
            return a
        case "sub", (a, b) if _equals(b, 0):
            return a
        case "mul" | "div", (a, b) if _equals(b, 1):
            return a
        case "mul", (a, b) if _equals(b, -1):
            return -a
        case "neg", (Node(op="neg", args=(a,)),):
            return a
        case "select", (Node(op="const", attr=chosen), a, b):
            return broadcast(a if chosen else b, node.extent)
    return None


def order_operands(node: Node) -> Node | None:
    """Put the larger operand first and constants last, so that other rules look in one place."""
    if node.op not in ("add", "mul"):
        return None
    a, b = node.args
    in_order = (len(a.extent.axes), a.op != "const") >= (len(b.extent.axes), b.op != "const")
    return None if in_order else make(node.op, b, a)


def absorb_negation(node: Node) -> Node | None:
    match node.op, node.args:
        case "add", (a, Node(op="neg", args=(b,))):
            return a - b
        case "sub", (a, Node(op="neg", args=(b,))):
            return a + b
    return None


def skip_exact_casts(node: Node) -> Node | None:
    """Widening a float or a mask loses nothing, so the next op may start from the original."""
    match node.op, node.args:
        case "cast", (Node(op="cast", args=(source,)) as wide,):
            if (source.dtype.is_float or source.dtype is DType.BOOL) and wide.dtype.is_float:
                return cast(source, node.dtype) if wide.dtype.bytes > source.dtype.bytes else None
        case "gt", (Node(op="cast", args=(Node(dtype=DType.BOOL) as mask,)), zero):
            return mask if _equals(zero, 0) else None
    return None


def expand_constant_powers(node: Node) -> Node | None:
    if node.op != "pow" or node.args[1].op != "const":
        return None
    base, power = node.args[0], node.args[1].attr
    if not (2 * power).is_integer() or abs(power) > LARGEST_EXPANDED_POWER:
        return None
    if abs(power) > 1 and not power.is_integer():
        return None  # as sqrt(x) * x, its slope at zero would be 0 * inf
    if power == -0.5:
        return 1 / base**0.5
    if power < 0:
        return (1 / base) ** -power  # no step on this way leaves the range before the result does
    if power == 0:
        return broadcast(const(1, node.dtype), node.extent)
    if power == 0.5:
        return make("sqrt", base)
    if power == 1:
        return base
    half = base ** (power // 2)
    return half * half if power % 2 == 0 else base ** (power - 1) * base


def sum_broadcasts(node: Node) -> Node | None:
    match node.op, node.args:
        case "sum", (Node(op="broadcast", args=(small,)),):
            lacking = node.args[0].extent - node.extent - small.extent
            total = repeated(summed(small, node.extent), lacking)
            return broadcast(unless_empty(total, lacking), node.extent)
    return None


def merge_small_operands(node: Node) -> Node | None:
    """`(x + p) - q` as `x + (p - q)`, which would lose a tiny guard `q`. It is not among `RULES`.

    It suits a recovered input, whose mean `p` is added only to be taken off again.
    """
    if node.op not in ("add", "sub") or not node.is_full:
        return None
    inner, q = node.args
    if inner.op not in ("add", "sub") or q.is_full or inner.args[1].is_full:
        return None
    x, p = inner.args
    if uncast(x).op == "load":
        return None  # centring an input is exact, and must not be undone
    return x + make(node.op, p if inner.op == "add" else -p, q)


RULES: tuple[Rule, ...] = (
    fold_constants,
    order_operands,
    drop_identities,
    absorb_negation,
    skip_exact_casts,
    expand_constant_powers,
    sum_broadcasts,
)


def simplify(graph: Graph) -> Graph:
    return graph.with_values(rewrite(graph.values, RULES))
