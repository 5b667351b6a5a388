"""Reverse-mode differentiation of float64 graphs.

A cotangent may have a smaller extent than its node, and then stands for its broadcast. The
cotangent of a scalar is kept as one share per channel, because no op sums across channels; the
caller adds the shares up.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence

from mge_syncbn.ir.nodes import (
    SIZE,
    Node,
    cast,
    channel_sum,
    make,
    maximum,
    runtime_scalar,
    select,
    stop_gradient,
    walk,
)
from mge_syncbn.ir.types import DType, Extent

# Each rule takes the cotangent, the result and the operands, and gives a cotangent per operand.
# At a tie, max and min follow their first operand.
RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "cast": lambda g, y, a: [g],
    "broadcast": lambda g, y, a: [g],
    "neg": lambda g, y, a: [-g],
    "abs": lambda g, y, a: [select(a > 0, g, select(a < 0, -g, 0))],
    "floor": lambda g, y, a: [g * 0],
    "sqrt": lambda g, y, a: [g / (2 * y)],
    "exp": lambda g, y, a: [g * y],
    "expm1": lambda g, y, a: [g * (y + 1)],
    "log": lambda g, y, a: [g / a],
    "log1p": lambda g, y, a: [g / (1 + a)],
    "sigmoid": lambda g, y, a: [g * (y * (1 - y))],
    "tanh": lambda g, y, a: [g * ((1 - y) * (1 + y))],
    "erf": lambda g, y, a: [g * (make("exp", -a * a) * (2 / math.sqrt(math.pi)))],
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -(g * y) / b],
    "pow": lambda g, y, a, b: [
        g * select(abs(b) > 0, b * a ** (b - 1), 0),
        g * select(abs(a) > 0, y * make("log", a), 0),
    ],
    "max": lambda g, y, a, b: [select(b > a, 0, g), select(b > a, g, 0)],
    "min": lambda g, y, a, b: [select(b < a, 0, g), select(b < a, g, 0)],
    "fma": lambda g, y, a, b, c: [g * b, g * a, g],
    "select": lambda g, y, c, a, b: [None, select(c, g, 0), select(c, 0, g)],
    "sum": lambda g, y, a: [g],
    "sum_sqr": lambda g, y, a: [a * (2 * g)],
    "all_reduce": lambda g, y, a: [make("all_reduce", g)],
}
# Any other op that lacks a rule is an error, not a zero.
NO_GRADIENT = {"stop_gradient", "gt", "sample"}


def _contributions(node: Node, g: Node, forward: Container[Node]) -> Iterator[tuple[Node, Node]]:
    if node.op == "sum_sqr" and make("sum", *node.args) in forward:
        # In a variance, 2 g x nearly cancels against the cotangent of the plain sum. Splitting x
        # at its mean moves that cancellation to the per-channel terms, which are float64.
        (x,) = node.args
        centre = stop_gradient(make("sum", x) / maximum(SIZE, 1))
        yield x, (x - centre) * (2 * g)
        yield x, centre * (2 * g)
        return
    for arg, share in zip(node.args, RULES[node.op](g, node, *node.args), strict=True):
        if share is not None:
            yield arg, channel_sum(share) if node.is_full and not arg.is_full else share


def _total(terms: list[Node]) -> Node:
    """Add the terms, the smallest extents first."""
    return functools.reduce(operator.add, sorted(terms, key=lambda term: term.extent))


def gradients(seeds: Sequence[tuple[Node, Node]], sources: Collection[Node]) -> Mapping[Node, Node]:
    """The cotangent of each source that the seeds, pairs of value and cotangent, depend on."""
    order = walk(value for value, _ in seeds)
    active = set(sources)
    for node in order:
        if node.op not in NO_GRADIENT and node.dtype.is_float and active.intersection(node.args):
            active.add(node)

    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for value, cotangent in seeds:
        share = cast(cotangent, DType.FLOAT64)
        is_scalar = value.extent is Extent.SCALAR
        terms[value].append(share / runtime_scalar("dim", 1) if is_scalar else share)

    forward = set(order)
    for node in reversed(order):
        if node in active and node in terms and node.args:
            for arg, share in _contributions(node, _total(terms[node]), forward):
                terms[arg].append(share)
    return {source: _total(terms[source]) for source in sources if source in terms}
