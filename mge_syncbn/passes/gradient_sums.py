"""How the gradient of a broadcast is summed.

Nobody wrote these sums, so their order is the compiler's to choose. A body's own sums stay as
they are written.
"""

from collections.abc import Container

from mge_syncbn.ir.nodes import (
    SIZE,
    Node,
    broadcast,
    finite_or_zero,
    make,
    maximum,
    rounded,
    stop_gradient,
    uncast,
    unless_empty,
)
from mge_syncbn.ir.ops import IN_RUNS
from mge_syncbn.ir.types import DType, Extent
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES

# Added to a value and taken off again, this many spreads leave it only its leading digits.
COARSENING = 2.0**12


def sum_over_channel(share: Node, forward: Container[Node]) -> Node:
    """Per-channel factors leave the sum, which exposes sums that are the same."""
    (term,) = rewrite([share], RULES)
    outer = []
    while term.is_full and (
        term.op in ("neg", "broadcast") or (term.op in ("mul", "div") and not term.args[1].is_full)
    ):
        outer += [term] * (term.op != "broadcast")
        term = term.args[0]
    total = _sum(term, forward) if term.is_full else term * SIZE
    for step in reversed(outer):
        total = make(step.op, total, *step.args[1:])
    is_plain = term.is_full and all(step.op == "neg" for step in outer)
    return total if is_plain else unless_empty(total)


def _sum(term: Node, forward: Container[Node]) -> Node:
    if (known := make("sum", term)) in forward:
        return known
    match term:
        case Node(op="mul", args=(g, Node(op="sub", args=(x, centre)))) if (
            _is_input(g)
            and g.is_full
            and x.is_full
            and not centre.is_full
            and all(make(moment, x) in forward for moment in ("sum", "sum_sqr"))
        ):
            return _covariance(g, x, centre)
    return make("sum", term, attr=IN_RUNS)


def _is_input(g: Node) -> bool:
    """A masked one counts, so that fusing the op that masks it changes no bit of the sum."""
    if g.op == "select":
        return all(arg.op == "const" or _is_input(arg) for arg in g.args[1:])
    return uncast(g).op == "load"


def _covariance(g: Node, x: Node, centre: Node) -> Node:
    """The sum of `g * (x - centre)`, to which the mean of `g` adds only rounding errors.

    So `g` is measured from a typical value, and the forward sum of `x` gives that value's part.
    """
    typical, origin = make("typical", g), stop_gradient(_short_origin(x, centre))
    products = make("sum", (g - typical) * (x - origin), attr=IN_RUNS)
    of_typical = typical * (make("sum", x) - SIZE * origin)
    return unless_empty(products + of_typical + (origin - centre) * make("sum", g, attr=IN_RUNS))


def _short_origin(x: Node, centre: Node) -> Node:
    """Near `centre`, with no digits finer than those of `x`: they would bias every rounding."""
    if uncast(x).dtype is DType.FLOAT64:
        return centre
    mean, square = (make(moment, x) / maximum(SIZE, 1) for moment in ("sum", "sum_sqr"))
    far = rounded(make("sqrt", abs(square - mean * mean)) * COARSENING, DType.FLOAT32)
    near = rounded(broadcast(centre, Extent.CHANNEL) + far, DType.FLOAT32) - far
    return rounded(finite_or_zero(near), DType.FLOAT32)
