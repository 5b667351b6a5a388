"""The operators that a subgraph's `f` accepts."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from mge_syncbn.ir.nodes import Node, make, maximum, minimum, select, size_of
from mge_syncbn.ir.ops import FUNCTIONS
from mge_syncbn.ir.types import DType

MEMBERS = "members"  # as an axis of `Reduce`: the channels within each group


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Cotangent:
    """The gradient of an output, which a body with `custom_grad` is sent."""

    index: int


@dataclass(frozen=True)
class Constant:
    value: float | tuple[int, ...]  # a number, or a shape
    dtype: DType


@dataclass(frozen=True)
class Reduce:
    """`f(Reduce("sum"), x, shape)` reduces to `shape`; also "sum_sqr" and "mean".

    `f(Reduce("sum", axis), x)` reduces an axis, or a tuple of them, to size 1.
    `f(Reduce("product", axis=0), shape)` multiplies a shape's sizes.
    """

    mode: str = "sum"
    axis: Any = None


@dataclass(frozen=True)
class ChannelWindow:
    """Each element's sum with those of up to `before` earlier and `after` later channels."""

    before: int
    after: int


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


@dataclass(frozen=True)
class Broadcast:
    """`f(Broadcast(), x, shape)`"""


@dataclass(frozen=True)
class Reshape:
    """`f(Reshape(), x, shape)`. The size along `axis` is whatever the others leave."""

    axis: int | None = None


@dataclass(frozen=True)
class RemoveAxis:
    """A value without an axis of size 1."""

    axis: int


@dataclass(frozen=True)
class Dimshuffle:
    """A value with its axes in the order `pattern`."""

    pattern: Any


@dataclass(frozen=True)
class Concat:
    axis: int = 0


@dataclass(frozen=True)
class Subtensor:
    """Each item is `(axis, has_begin, has_end, has_step, has_index)`. Those numbers follow x."""

    items: Any


@dataclass(frozen=True)
class Elemwise:
    """One of MegEngine's modes. If `ELEMENTWISE` lacks it, MegEngine itself runs it."""

    mode: str


Rearrangement = Broadcast | Reshape | RemoveAxis | Dimshuffle | Concat | Subtensor

# By the names that MegEngine's classes, and the text of a body, have for them.
CLASSES: dict[str, type] = {
    op.__name__: op
    for op in (
        *get_args(Rearrangement),
        Reduce,
        ChannelWindow,
        GetVarShape,
        TypeCvt,
        AllReduce,
        WhereGreater,
        Elemwise,
    )
}

SUMS = ("sum", "sum_sqr", "mean")  # the modes of Reduce that kernels compute


def _floor_divide(a: Node, b: Node) -> Node:
    # MegEngine's way to count a channel's elements. Cancelling keeps it exact in float32 too.
    if a.op == b.op == "size" and b.attr in a.attr:
        return size_of(a.attr - b.attr)
    return make("floor", a / b)


def _relu6(a: Node) -> Node:
    return minimum(6, maximum(0, a))  # in this order, the slope is 0 at both kinks


def _softplus(a: Node) -> Node:
    """Written with choices, because `abs` and `max` would give it no slope at zero."""
    return select(a > 0, a, 0) + make("log1p", make("exp", select(a > 0, -a, a)))


# These give integers of integers.
_WHOLE: dict[tuple[object, int], Callable[..., Node]] = {
    **{(name, 1): partial(make, name) for name in ("abs", "floor", "stop_gradient")},
    ("-", 1): operator.neg,
    ("relu", 1): lambda a: maximum(0, a),
    ("relu6", 1): _relu6,
    ("square", 1): lambda a: a * a,
    ("ceil", 1): lambda a: -make("floor", -a),
    ("+", 2): operator.add,
    ("additive", 2): operator.add,
    ("-", 2): operator.sub,
    ("*", 2): operator.mul,
    ("//", 2): _floor_divide,
    ("max", 2): maximum,
    ("min", 2): minimum,
    ("lt", 2): lambda a, b: select(a < b, 1, 0),
    ("leq", 2): lambda a, b: select(a <= b, 1, 0),
    ("eq", 2): lambda a, b: select(a <= b, select(a >= b, 1, 0), 0),
    ("switch_gt0", 2): lambda a, x: select(a > 0, x, 0),
    ("abs_grad", 2): lambda a, x: select(a > 0, x, -x),
    ("prelu", 2): lambda a, slope: select(a < 0, a * slope, a),
    ("cond_leq_mov", 3): lambda a, b, x: select(a <= b, x, 0),
    ("cond_lt_mov", 3): lambda a, b, x: select(a < b, x, 0),
    ("fma3", 3): lambda a, b, c: a * b + c,
    ("fma4", 4): lambda a, b, c, d: a * b + c * d,
    (WhereGreater(), 4): lambda a, b, x, y: select(a > b, x, y),
}

ELEMENTWISE: dict[tuple[object, int], Callable[..., Node]] = {
    **_WHOLE,
    **{(name, 1): partial(make, name) for name in FUNCTIONS},
    ("softplus", 1): _softplus,
    ("logsigmoid", 1): lambda a: -_softplus(-a),
    ("silu", 1): lambda a: a * make("sigmoid", a),
    ("gelu", 1): lambda a: a * (make("erf", a * math.sqrt(0.5)) * 0.5 + 0.5),
    ("hsigmoid", 1): lambda a: _relu6(a + 3) / 6,
    ("h_swish", 1): lambda a: a * (minimum(maximum(a + 3, 0), 6) / 6),
    ("/", 2): operator.truediv,
    ("**", 2): operator.pow,
    ("sigmoid_grad", 2): lambda y, g: y * (1 - y) * g,
    ("tanh_grad", 2): lambda y, g: (1 - y * y) * g,
}


def result_dtype(op: object, count: int, of_operands: DType) -> DType:
    return of_operands if of_operands.is_float or (op, count) in _WHOLE else DType.FLOAT32
