"""How the gradient of a broadcast is summed.

Nobody wrote these sums, so their order is the compiler's to choose. A body's own sums stay as
they are written.
"""

from collections.abc import Iterable

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.nodes import (
    Node,
    broadcast,
    finite_or_zero,
    is_input,
    make,
    maximum,
    repeated,
    rounded,
    size_of,
    stop_gradient,
    summed,
    uncast,
    unless_empty,
)
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES

# Added to a value and taken off again, this many spreads leave it only its leading digits.
COARSENING = 2.0**12
MOMENTS = ("sum", "sum_sqr")


class GradientSums:
    def __init__(self, forward: Iterable[Node]) -> None:
        self.forward = dict.fromkeys(forward)
        operands = (arg for node in self.forward if node.is_full for arg in node.args)
        self._extents = dict.fromkeys(arg.extent for arg in operands if not arg.is_full)

    def unbroadcast(self, share: Node, over: Extent, kept: Extent) -> Node:
        """`share`, which stands for its broadcast to `over`, summed along what is not `kept`.

        Full-size terms are first summed to the finest extent in use, so that one sweep does all.
        """
        if over in kept:
            return share
        finer = [extent for extent in self._extents if kept in extent and over is Extent.FULL]
        first = max(finer, key=lambda extent: len(extent.axes), default=kept)
        return self.unbroadcast(self._factored(share, over, first), over & first, kept)

    def _factored(self, share: Node, over: Extent, kept: Extent) -> Node:
        """Factors that are constant along the sum leave it, which exposes equal sums."""
        (term,) = rewrite([share], RULES)
        outer = []
        while term.extent not in kept and (
            term.op in ("neg", "broadcast")
            or (term.op in ("mul", "div") and term.args[1].extent in kept)
        ):
            outer += [term] * (term.op != "broadcast")
            term = term.args[0]
        lacking = over - kept - term.extent
        total = repeated(self._sum(term, kept), lacking)
        for step in reversed(outer):
            total = make(step.op, total, *step.args[1:])
        is_plain = not lacking and all(step.op == "neg" for step in outer)
        return total if is_plain else unless_empty(total, over - kept)

    def _sum(self, term: Node, kept: Extent) -> Node:
        if (known := summed(term, kept)) in self.forward or not term.is_full:
            return known
        match term:
            # A masked `g` counts, so that fusing the op that masks it changes no bit of the sum.
            case Node(op="mul", args=(g, Node(op="sub", args=(x, centre)))) if (
                is_input(g)
                and g.is_full
                and x.is_full
                and centre.extent in kept
                and all(summed(x, kept, moment) in self.forward for moment in MOMENTS)
            ):
                return _covariance(g, x, broadcast(centre, kept))
        return summed(term, kept, "sum_in_runs")


def _covariance(g: Node, x: Node, centre: Node) -> Node:
    """The sum of `g * (x - centre)`, to which the mean of `g` adds only rounding errors.

    So `g` is measured from a typical value, and the forward sum of `x` gives that value's part.
    """
    kept, others = centre.extent, Extent.FULL - centre.extent
    typical, origin = make("typical", g, attr=kept), stop_gradient(_short_origin(x, centre))
    products = summed((g - typical) * (x - origin), kept, "sum_in_runs")
    of_typical = typical * (summed(x, kept) - size_of(others) * origin)
    of_origin = (origin - centre) * summed(g, kept, "sum_in_runs")
    return unless_empty(products + of_typical + of_origin, others)


def _short_origin(x: Node, centre: Node) -> Node:
    """Near `centre`, with no digits finer than those of `x`: they would bias every rounding."""
    if uncast(x).dtype is DType.FLOAT64:
        return centre
    count = maximum(size_of(Extent.FULL - centre.extent), 1)
    mean, square = (summed(x, centre.extent, moment) / count for moment in MOMENTS)
    far = rounded(make("sqrt", abs(square - mean * mean)) * COARSENING, DType.FLOAT32)
    near = rounded(centre + far, DType.FLOAT32) - far
    return rounded(finite_or_zero(near), DType.FLOAT32)
