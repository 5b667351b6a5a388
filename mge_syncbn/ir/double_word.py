"""Arithmetic with about 104 bits, on pairs of float64 nodes. No pass may reassociate it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mge_syncbn.ir.nodes import Node, const, select

_ZERO = const(0)
# A sum over 2^16 ranks still fits a mantissa, and three pieces have more bits than a double word.
PIECES, PIECE_BITS = 4, 36
_CYCLE = PIECES * PIECE_BITS
_UNITS = [2.0**exponent for exponent in range(862, -1022, -_CYCLE)]  # as high as `pieces` can go


def _split(value: Node, magnitude: Node) -> tuple[Node, Node]:
    """`value` rounded to the last place of the larger `magnitude`, and the exact remainder."""
    head = (value + magnitude) - magnitude
    return head, value - head


def _exact_sum(a: Node, b: Node) -> DoubleWord:
    total = a + b
    of_b = total - a
    return DoubleWord(total, (a - (total - of_b)) + (b - of_b))


def _exact_product(a: Node, b: Node) -> DoubleWord:
    """Float64 holds the products of half mantissas."""
    product, (a1, a2), (b1, b2) = a * b, _split(a, a * 2.0**27), _split(b, b * 2.0**27)
    return DoubleWord(product, (((a1 * b1 - product) + a1 * b2) + a2 * b1) + a2 * b2)


@dataclass(frozen=True)
class DoubleWord:
    high: Node
    low: Node = _ZERO  # what rounding to `high` left out

    def __add__(self, other: DoubleWord) -> DoubleWord:
        total = _exact_sum(self.high, other.high)
        return _exact_sum(total.high, total.low + (self.low + other.low))

    def __mul__(self, factor: Node) -> DoubleWord:
        if factor.op == "const" and abs(math.frexp(factor.attr)[0]) == 0.5:  # a power of two
            return DoubleWord(self.high * factor, self.low * factor)
        product = _exact_product(self.high, factor)
        return _exact_sum(product.high, product.low + self.low * factor)

    def pieces(self) -> list[Node]:
        """Numbers that add up to this one, and that plain float64 sums over ranks do not spoil.

        The number is cut at fixed binary places, and the cuts are dealt to the pieces in turn. So
        each piece's sum is exact, but for cuts a whole cycle below the highest, which do not count.
        """
        unit = const(_UNITS[-1])
        for larger in reversed(_UNITS[:-1]):
            unit = select(abs(self.high) >= larger, larger, unit)
        high, low, pieces = self.high, self.low, [_ZERO] * PIECES
        for cut in range(PIECES - 1, -PIECES, -1):
            magnitude = unit * (1.5 * 2.0 ** (52 + cut * PIECE_BITS))
            (of_high, high), (of_low, low) = _split(high, magnitude), _split(low, magnitude)
            pieces[cut] += of_high + of_low
        return pieces
