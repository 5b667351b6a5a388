"""Arithmetic with about 104 bits, on pairs of float64 nodes. No pass may reassociate it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mge_syncbn.ir.nodes import Node, const

_ZERO = const(0)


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

    def pieces(self) -> tuple[Node, ...]:
        """Four numbers that add up to this one. Each of the first three has 18 bits of `high`.

        So float64 adds those of several numbers exactly, in any order, provided that the sum is
        at most 2^34 times the smallest number.
        """
        first, rest = _split(self.high, self.high * 2.0**35)
        return first, *_split(rest, self.high * 2.0**17), self.low
