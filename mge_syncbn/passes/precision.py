"""Choose the precision of a segment's arithmetic.

Graphs are written in float64. Arithmetic on small values stays there, as it costs little.
Full-size arithmetic drops to float32 unless a float64 tensor or an integer takes part, with care
in the two places where that would cancel digits: subtracting a mean, and summing squares.
"""

import functools
from collections.abc import Sequence

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.nodes import (
    Node,
    cast,
    const,
    finite_or_zero,
    is_finite,
    is_input,
    make,
    maximum,
    minimum,
    rounded,
    select,
    size_of,
    summed,
    uncast,
)
from mge_syncbn.ir.ops import SAMPLE_POSITIONS, Kind
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.integers import compute_in_integers
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES, fold_constants, skip_exact_casts

WIDE, NARROW = DType.FLOAT64, DType.FLOAT32

# Where a sample is above HUGE, elements are scaled by SHRINK. Float32 then holds the square of
# that sample, and a run of the squares of the largest numbers.
HUGE, SHRINK = 2.0**24, 2.0**-72
# The largest number that each 16-bit dtype rounds to zero.
ROUNDS_TO_ZERO = {DType.FLOAT16: 2.0**-25, DType.BFLOAT16: 2.0**-134}


def _fits_narrow(node: Node) -> bool:
    source = uncast(node)
    return node.op == "const" or (source.dtype.is_float and source.dtype.bytes <= NARROW.bytes)


def _samples(tensor: Node, kept: Extent) -> list[Node]:
    return [make("sample", tensor, attr=(kept, position)) for position in SAMPLE_POSITIONS]


def pivot(tensor: Node, kept: Extent) -> Node:
    """The median of three elements. One outlier cannot move it."""
    a, b, c = _samples(tensor, kept)
    return finite_or_zero(maximum(minimum(a, b), minimum(maximum(a, b), c)))


def _moments(value: Node, kept: Extent, lanes: DType) -> tuple[Node, Node]:
    """The sum and the sum of squares of `value`, good enough to take a variance from."""
    source = uncast(value)
    if source.op != "load" or not source.is_full:
        wide = cast(value, WIDE)
        return summed(wide, kept), summed(wide * wide, kept)
    # About a pivot a constant channel sums to exactly zero, and float32 is plenty for halves.
    exact = cast(source, lanes if source.dtype.bytes < NARROW.bytes else WIDE)
    origin = pivot(exact, kept)
    if source.dtype is DType.BFLOAT16 and lanes is NARROW:
        largest = functools.reduce(maximum, map(abs, _samples(exact, kept)))
        scale = select(largest > HUGE, const(SHRINK, NARROW), 1)
        offset, unit = make("fma", exact, scale, -origin * scale), 1 / cast(scale, WIDE)
        first, second = summed(offset, kept) * unit, summed(offset * offset, kept) * (unit * unit)
    else:
        offset = exact - origin
        first, second = summed(offset, kept), summed(offset * offset, kept)
    origin = cast(origin, WIDE)
    total = first + size_of(Extent.FULL - kept) * origin
    return total, select(is_finite(second), second + origin * (first + total), second)


def _harmless(remainder: Node) -> Node:
    """Adding it turns no infinity into NaN, and no -0 into +0."""
    return -select(is_finite(rounded(remainder, NARROW)), 0 - remainder, 0)


class Narrowing:
    """A segment's full-size elementwise nodes in float32."""

    def __init__(self, segment: Graph) -> None:
        self._uses = segment.uses
        # Nodes that equal `exact * factor + rest`: an input less a float32, then small terms.
        self._centred: dict[Node, tuple[Node, Node | None, Node]] = {}

    def __call__(self, node: Node, args: Sequence[Node]) -> Node:
        """`args` are the operands, already converted."""
        if node.op == "cast":
            return cast(args[0], NARROW if node.dtype is WIDE else node.dtype)
        if (
            node.op in ("add", "sub", "mul")
            and (centred := self._centre(node.op, args)) is not None
        ):
            return centred
        narrow = [cast(arg, NARROW) if arg.dtype is WIDE else arg for arg in args]
        # A product is left unrounded only where it cannot be cancelling against a rounded twin.
        if node.op == "add" and [arg.op for arg in args].count("mul") == 1:
            k = int(args[1].op == "mul")
            if node.args[k].op == "mul" and args[k].is_full and self._uses[node.args[k]] == 1:
                return make("fma", *args[k].args, narrow[1 - k])
        return node.with_args(narrow)

    def _centre(self, op: str, args: Sequence[Node]) -> Node | None:
        data, small = sorted(args, key=lambda arg: not arg.is_full)
        if small.is_full or not data.is_full:
            return None
        if op != "mul" and is_input(data) and not _fits_narrow(small):
            # x - mean: the leading digits cancel exactly, then the remainder is applied.
            high, low = cast(small, NARROW), small - rounded(small, NARROW)
            exact = make(op, *(high if arg is small else data for arg in args))
            is_subtracted = op == "sub" and args[1] is small
            return self._affine(exact, None, _harmless(-low if is_subtracted else low))
        # No float32 lies nearer the mean than `high`, so the remainder is never larger than
        # x - mean. It can therefore join the bias, at no cost in accuracy.
        match op, self._centred.get(data):
            case _, (_, _, rest) if rest.extent | small.extent is Extent.FULL:
                return None
            case "mul", (exact, None, low):
                return self._affine(exact, cast(small, NARROW), _harmless(low * small))
            case "add", (exact, Node() as factor, rest):
                return make("fma", exact, factor, cast(rest + small, NARROW))
        return None

    def _affine(self, exact: Node, factor: Node | None, rest: Node) -> Node:
        addend = cast(rest, NARROW)
        node = exact + addend if factor is None else make("fma", exact, factor, addend)
        self._centred[node] = exact, factor, rest
        return node


def _unrounded(value: Node) -> tuple[Node, DType] | None:
    """What a float32 was before it was rounded to 16 bits, and their dtype."""
    match value:
        case Node(
            op="cast", args=(Node(op="cast", args=(Node(dtype=DType.FLOAT32) as z,)) as half,)
        ):
            if value.dtype is NARROW and half.dtype in ROUNDS_TO_ZERO:
                return z, half.dtype
    return None


def skip_roundings(node: Node) -> Node | None:
    """Exactly those that a test of the sign, or the same rounding afterwards, would hide."""
    match node.op, node.args:
        case "leq" | "gt", (value, zero) if zero is const(0, NARROW) and (
            found := _unrounded(value)
        ):
            return make(node.op, found[0], ROUNDS_TO_ZERO[found[1]])
        case "cast", (Node(op="select", args=(condition, *choices)) as chosen,):
            found_in = [_unrounded(choice) for choice in choices]
            plain = (
                f[0] if f and f[1] is node.dtype else c
                for f, c in zip(found_in, choices, strict=True)
            )
            if (again := select(condition, *plain)) is not chosen:
                return cast(again, node.dtype)
    return None


def drop_gradient_marks(node: Node) -> Node | None:
    return node.args[0] if node.op in ("stop_gradient", "custom_gradient") else None


def _lanes(segment: Graph) -> DType:
    elements = [node for node in segment.nodes if node.is_full]
    tensors = [node for node in elements if node.op == "load" or node in segment.values]
    has_integers = any(node.dtype in (DType.INT32, DType.INT64) for node in elements)
    return WIDE if has_integers or any(node.dtype is WIDE for node in tensors) else NARROW


def assign_precision(segment: Graph) -> Graph:
    segment = segment.with_values(rewrite(segment.values, (drop_gradient_marks, *RULES)))
    lanes, narrow = _lanes(segment), Narrowing(segment)
    squared = {(*node.args, node.extent) for node in segment.nodes if node.op == "sum_sqr"}

    new: dict[Node, Node] = {}
    for node in segment.nodes:
        args = [new[arg] for arg in node.args]
        if node.kind is Kind.REDUCTION and (*node.args, node.extent) in squared:
            new[node] = _moments(args[0], node.extent, lanes)[node.op == "sum_sqr"]
        elif node.kind is Kind.REDUCTION:
            new[node] = summed(
                args[0] if node.op == "sum_in_runs" else cast(args[0], WIDE), node.extent
            )
        elif node.is_full and args and lanes is NARROW:
            new[node] = narrow(node, args)
        elif node.kind is Kind.SAMPLE:
            sampled = pivot(args[0], node.extent) if node.op == "typical" else node.with_args(args)
            new[node] = cast(sampled, node.dtype)
        else:
            new[node] = node.with_args(args)
    cleanup = (fold_constants, skip_exact_casts, skip_roundings, compute_in_integers)
    return segment.with_values(rewrite((new[value] for value in segment.values), cleanup))
