"""The operators that a subgraph's `f` accepts."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mge_syncbn.ir.nodes import SIZE, Node, make, maximum, minimum, runtime_scalar, select
from mge_syncbn.ir.types import DType

CHANNELS = runtime_scalar("dim", 1)


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Constant:
    value: float | tuple[int, ...]  # a number, or a shape
    dtype: DType


@dataclass(frozen=True)
class Reduce:
    """`f(Reduce("sum"), x, shape)` reduces to a per-channel `shape`; also "sum_sqr" and "mean".

    `f(Reduce("product", axis=0), shape)` multiplies a shape's sizes.
    """

    mode: str = "sum"
    axis: int | None = None


@dataclass(frozen=True)
class GetVarShape:
    """A value's shape, or its size along `axis`."""

    axis: int | None = None


@dataclass(frozen=True)
class TypeCvt:
    """A value rounded to `dtype`."""

    dtype: Any


@dataclass(frozen=True)
class AllReduce:
    """The sum of a scalar or per-channel value over all ranks. It has a gradient."""


@dataclass(frozen=True)
class WhereGreater:
    """`f(WhereGreater(), a, b, x, y)` is `x` where `a > b`, and `y` elsewhere."""


def _floor_divide(a: Node, b: Node) -> Node:
    # MegEngine's way to count a channel's elements. Cancelling keeps it exact in float32 too.
    if a is SIZE * CHANNELS and b is CHANNELS:
        return SIZE
    return make("floor", a / b)


ELEMENTWISE: dict[tuple[object, int], Callable[..., Node]] = {
    ("-", 1): operator.neg,
    ("abs", 1): abs,
    ("relu", 1): lambda a: maximum(0, a),
    ("exp", 1): lambda a: make("exp", a),
    ("log1p", 1): lambda a: make("log1p", a),
    ("+", 2): operator.add,
    ("additive", 2): operator.add,
    ("-", 2): operator.sub,
    ("*", 2): operator.mul,
    ("/", 2): operator.truediv,
    ("//", 2): _floor_divide,
    ("**", 2): operator.pow,
    ("max", 2): maximum,
    ("min", 2): minimum,
    ("fma3", 3): lambda a, b, c: a * b + c,
    ("fma4", 4): lambda a, b, c, d: a * b + c * d,
    (WhereGreater(), 4): lambda a, b, x, y: select(a > b, x, y),
}
