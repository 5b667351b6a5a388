"""Choose the precision of a segment's arithmetic.

Graphs are written in float64. Per-channel arithmetic stays there, as it costs next to nothing.
Per-element arithmetic drops to float32 unless a float64 tensor takes part, with care in the two
places where that would cancel digits: subtracting a mean, and summing squares.
"""

from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.nodes import (
    SIZE,
    Node,
    cast,
    is_finite,
    make,
    maximum,
    minimum,
    rounded,
    select,
    uncast,
)
from mge_syncbn.ir.ops import SAMPLE_POSITIONS, Kind
from mge_syncbn.ir.types import DType, Extent
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES, fold_constants, skip_exact_casts

WIDE, NARROW = DType.FLOAT64, DType.FLOAT32


def _fits_narrow(node: Node) -> bool:
    return node.op == "const" or uncast(node).dtype.bytes <= NARROW.bytes


def _finite_or_zero(value: Node) -> Node:
    return select(is_finite(value), value, 0)


def pivot(tensor: Node) -> Node:
    """The median of three elements of each channel. One outlier cannot move it."""
    a, b, c = (make("sample", tensor, attr=position) for position in SAMPLE_POSITIONS)
    return _finite_or_zero(maximum(minimum(a, b), minimum(maximum(a, b), c)))


def _moments(value: Node, lanes: DType) -> tuple[Node, Node]:
    """The sum and the sum of squares of `value`, good enough to take a variance from."""
    source = uncast(value)
    if source.op != "load":
        wide = cast(value, WIDE)
        return make("sum", wide), make("sum", wide * wide)
    # About a pivot a constant channel sums to exactly zero, and float32 is plenty for halves.
    exact = cast(source, lanes if source.dtype.bytes < NARROW.bytes else WIDE)
    origin = pivot(exact)
    offset = exact - origin
    first, second = make("sum", offset), make("sum", offset * offset)
    origin = cast(origin, WIDE)
    total = first + SIZE * origin
    return total, select(is_finite(second), second + origin * (first + total), second)


def _narrow(node: Node, args: list[Node]) -> Node:
    """A full-size elementwise `node` in float32, given its already converted operands."""
    if node.op == "cast":
        return cast(args[0], NARROW if node.dtype is WIDE else node.dtype)
    if node.op in ("add", "sub"):
        data, small = sorted(args, key=lambda arg: not arg.is_full)
        if uncast(data).op == "load" and not small.is_full and not _fits_narrow(small):
            # x - mean: the leading digits cancel exactly, then the remainder is applied.
            high, low = cast(small, NARROW), _finite_or_zero(small - rounded(small, NARROW))
            if args[0] is data:
                return make(node.op, make(node.op, data, high), cast(low, NARROW))
            return make(node.op, high, data) + cast(low, NARROW)
    return node.with_args(cast(arg, NARROW) if arg.dtype is WIDE else arg for arg in args)


def drop_stop_gradient(node: Node) -> Node | None:
    return node.args[0] if node.op == "stop_gradient" else None


def fuse_multiply_add(node: Node) -> Node | None:
    if node.op == "add" and node.is_full:
        for product, addend in (node.args, node.args[::-1]):
            if product.op == "mul" and product.is_full:
                return make("fma", *product.args, addend)
    return None


def assign_precision(segment: Graph) -> Graph:
    segment = segment.with_values(rewrite(segment.values, (drop_stop_gradient, *RULES)))
    tensors = [b for b in segment.inputs + segment.outputs if b.extent is Extent.FULL]
    lanes = WIDE if any(buffer.dtype is WIDE for buffer in tensors) else NARROW
    squared = {node.args[0] for node in segment.nodes if node.op == "sum_sqr"}

    new: dict[Node, Node] = {}
    for node in segment.nodes:
        args = [new[arg] for arg in node.args]
        if node.kind is Kind.REDUCTION and node.args[0] in squared:
            new[node] = _moments(args[0], lanes)[node.op == "sum_sqr"]
        elif node.is_full and args and lanes is NARROW:
            new[node] = _narrow(node, args)
        elif node.kind is Kind.SAMPLE:
            new[node] = cast(node.with_args(args), node.dtype)
        else:
            new[node] = node.with_args(args)
    cleanup = (fold_constants, skip_exact_casts, fuse_multiply_add)
    return segment.with_values(rewrite((new[value] for value in segment.values), cleanup))
