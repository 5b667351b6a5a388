"""Algebraic rewrites. None of them turns a NaN into a number, so `x * 0` and `x - x` stay."""

from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.interpreter import apply_elementwise, convert
from mge_syncbn.ir.nodes import (
    Node,
    broadcast,
    cast,
    channel_sum,
    const,
    make,
    uncast,
    unless_empty,
)
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.rewrite import Rule, rewrite

LARGEST_EXPANDED_POWER = 8


def _equals(node: Node, value: float) -> bool:
    return node.op == "const" and node.attr == value


def fold_constants(node: Node) -> Node | None:
    if node.kind is not Kind.ELEMENTWISE or any(arg.op != "const" for arg in node.args):
        return None
    if node.op == "broadcast":
        return None
    value = apply_elementwise(node, [convert(arg.attr, arg.dtype) for arg in node.args])
    return const(float(value), node.dtype)


def drop_identities(node: Node) -> Node | None:
    match node.op, node.args:
        case "add" | "sub", (a, b) if _equals(b, 0):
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
    in_order = (a.extent, a.op != "const") >= (b.extent, b.op != "const")
    return None if in_order else make(node.op, b, a)


def absorb_negation(node: Node) -> Node | None:
    match node.op, node.args:
        case "add", (a, Node(op="neg", args=(b,))):
            return a - b
        case "sub", (a, Node(op="neg", args=(b,))):
            return a + b
    return None


def skip_exact_casts(node: Node) -> Node | None:
    """Widening a float loses nothing, so a second cast may start from the original."""
    match node.op, node.args:
        case "cast", (Node(op="cast", args=(source,)) as wide,):
            if source.dtype.is_float and wide.dtype.is_float:
                return cast(source, node.dtype) if wide.dtype.bytes > source.dtype.bytes else None
    return None


def expand_constant_powers(node: Node) -> Node | None:
    if node.op != "pow" or node.args[1].op != "const":
        return None
    base, power = node.args[0], node.args[1].attr
    if not (2 * power).is_integer() or abs(power) > LARGEST_EXPANDED_POWER:
        return None
    if power > 1 and not power.is_integer():
        return None  # as sqrt(x) * x, its slope at zero would be 0 * inf
    if power < 0:
        return 1 / base**-power
    if power == 0:
        return broadcast(const(1, node.dtype), node.extent)
    if power == 0.5:
        return make("sqrt", base)
    if power == 1:
        return base
    half = base ** (power // 2)
    return half * half if power % 2 == 0 else base ** (power - 1) * base


def merge_small_operands(node: Node) -> Node | None:
    """`(x + p) - q` is `x + (p - q)`: once per channel, and in float64, not once per element."""
    if node.op not in ("add", "sub") or not node.is_full:
        return None
    inner, q = node.args
    if inner.op not in ("add", "sub") or q.is_full or inner.args[1].is_full:
        return None
    x, p = inner.args
    if uncast(x).op == "load":
        return None  # centring an input is exact, and must not be undone
    return x + make(node.op, p if inner.op == "add" else -p, q)


def hoist_out_of_sums(node: Node) -> Node | None:
    """Per-channel factors leave a sum. That exposes sums which are the same."""
    if node.op != "sum" or node.args[0].dtype is not DType.FLOAT64:
        return None
    (term,) = node.args
    outer = []
    while term.op == "neg" or (term.op in ("mul", "div") and not term.args[1].is_full):
        outer.append(term)
        term = term.args[0]
    if not outer and term.op != "broadcast":
        return None
    total = broadcast(channel_sum(term.args[0] if term.op == "broadcast" else term), node.extent)
    for step in reversed(outer):
        total = make(step.op, total, *step.args[1:])
    return unless_empty(total) if any(step.op != "neg" for step in outer) else total


RULES: tuple[Rule, ...] = (
    fold_constants,
    order_operands,
    drop_identities,
    absorb_negation,
    skip_exact_casts,
    expand_constant_powers,
    merge_small_operands,
    hoist_out_of_sums,
)


def simplify(graph: Graph) -> Graph:
    return graph.with_values(rewrite(graph.values, RULES))
