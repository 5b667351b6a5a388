"""The op table. A primitive's row is all that the interpreter, autodiff and the back ends know."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np


class Kind(Enum):
    LEAF = auto()
    ELEMENTWISE = auto()
    REDUCTION = auto()  # to a smaller extent, once every element has been seen
    SAMPLE = auto()  # full-size to a smaller extent, by reading a few elements
    WINDOW = auto()  # full-size, from the elements of neighbouring channels
    COLLECTIVE = auto()


# From the nodes of the cotangent, the result and the operands: a cotangent or None per operand.
Gradient = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Op:
    kind: Kind
    arity: int
    gradient: Gradient | None = None  # None if no gradient flows through the op
    meaning: Callable[..., Any] | None = None  # on NumPy arrays
    # On the code builder's values. A name is that of a function in codegen/elementary.py, or else
    # of an LLVM intrinsic. The portable route uses MegEngine's Elemwise mode of the op's own name.
    code: Callable[..., Any] | str | None = None
    cost: int = 1  # roughly, in instructions


def _elementwise(
    arity: int,
    meaning: Callable[..., Any],
    code: Callable[..., Any] | str | None,
    gradient: Gradient | None,
    cost: int = 1,
) -> Op:
    return Op(Kind.ELEMENTWISE, arity, gradient, meaning, code, cost)


def _function(meaning: Callable[..., Any], code: str, gradient: Gradient, cost: int = 1) -> Op:
    """Of one operand. `gradient` gives that operand's cotangent alone."""
    return _elementwise(1, meaning, code, lambda g, y, a: [gradient(g, y, a)], cost)


def _unchanged(gradient: Gradient | None) -> Op:
    return _elementwise(1, lambda a: a, lambda a: a, gradient)


def _quotient_gradient(g: Any, y: Any, a: Any, b: Any) -> list[Any]:
    """A reciprocal spares each element a second division, for which a GPU spills registers."""
    is_reciprocal = b.is_full and a.op == "const" and a.attr == 1
    return [g / b, -(g * y) * y if is_reciprocal else -(g * y) / b]


def _power_gradient(g: Any, y: Any, a: Any, b: Any) -> list[Any]:
    return [
        g * (abs(b) > 0).select(b * a ** (b - 1), 0),
        g * (abs(a) > 0).select(y * a.apply("log"), 0),
    ]


def _extremum(meaning: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Op:
    """NaN if either operand is. At a tie, the gradient follows the first."""
    return _elementwise(
        2,
        meaning,
        lambda a, b: a.is_nan().select(a, beats(a, b).select(a, b)),
        lambda g, y, a, b: [beats(b, a).select(0, g), beats(b, a).select(g, 0)],
    )


# Where `sample` may read, as fractions of the elements to choose from. The golden ratio keeps them
# off the corners and borders of images, where padding makes values unlike the rest.
SAMPLE_POSITIONS = (0.6180339887, 0.2360679775, 0.8541019662)

# Subgraphs can apply each of these by its name.
FUNCTIONS: dict[str, Op] = {
    "abs": _function(np.abs, "fabs", lambda g, y, a: (a > 0).select(g, (a < 0).select(-g, 0))),
    "floor": _function(np.floor, "floor", lambda g, y, a: g * 0),
    "sqrt": _function(np.sqrt, "sqrt", lambda g, y, a: g / (2 * y)),
    "exp": _function(np.exp, "exp", lambda g, y, a: g * y, cost=25),
    "expm1": _function(np.expm1, "expm1", lambda g, y, a: g * (y + 1), cost=30),
    "log": _function(np.log, "log", lambda g, y, a: g / a, cost=35),
    "log1p": _function(np.log1p, "log1p", lambda g, y, a: g / (1 + a), cost=40),
    "sigmoid": _function(
        lambda a: 1 / (1 + np.exp(-a)), "sigmoid", lambda g, y, a: g * (y * (1 - y)), cost=30
    ),
    "tanh": _function(np.tanh, "tanh", lambda g, y, a: g * ((1 - y) * (1 + y)), cost=30),
    "erf": _function(
        np.vectorize(math.erf, otypes=[float]),
        "erf",
        lambda g, y, a: g * ((-a * a).apply("exp") * (2 / math.sqrt(math.pi))),
        cost=40,
    ),
    "stop_gradient": _unchanged(None),
}

COMPARISONS: dict[str, Op] = {
    "gt": _elementwise(2, np.greater, operator.gt, None),
    "leq": _elementwise(2, np.less_equal, operator.le, None),
}

ON_INTEGERS = {"broadcast", "neg", "add", "sub", "mul", "floor_div", "select", *COMPARISONS}

OPS: dict[str, Op] = {
    "load": Op(Kind.LEAF, 0),  # attr: a Place
    "const": Op(Kind.LEAF, 0),  # attr: the value
    "number": Op(Kind.LEAF, 0),  # attr: an index into the call's run-time numbers
    "size": Op(Kind.LEAF, 0),  # attr: an extent, whose elements on this rank it counts
    "cast": _elementwise(1, lambda a: a, None, lambda g, y, a: [g]),  # attr: the new dtype
    "broadcast": _unchanged(lambda g, y, a: [g]),  # attr: the new extent
    "custom_gradient": _unchanged(None),  # attr: a CustomGradient, and which of its outputs this is
    **FUNCTIONS,
    **COMPARISONS,
    "neg": _elementwise(1, np.negative, operator.neg, lambda g, y, a: [-g]),
    "add": _elementwise(2, np.add, operator.add, lambda g, y, a, b: [g, g]),
    "sub": _elementwise(2, np.subtract, operator.sub, lambda g, y, a, b: [g, -g]),
    "mul": _elementwise(2, np.multiply, operator.mul, lambda g, y, a, b: [g * b, g * a]),
    "div": _elementwise(2, np.divide, operator.truediv, _quotient_gradient),
    "floor_div": _elementwise(2, np.floor_divide, "floor_divide", None, cost=25),  # for int64 only
    "pow": _elementwise(2, np.power, "power", _power_gradient, cost=80),
    "max": _extremum(np.maximum, operator.gt),
    "min": _extremum(np.minimum, operator.lt),
    "fma": _elementwise(
        3,
        lambda a, b, c: np.asarray(a, np.float64) * b + c,  # float32 products are not rounded
        "fmuladd",
        lambda g, y, a, b, c: [g * b, g * a, g],
    ),
    "select": _elementwise(
        3,
        np.where,
        lambda c, a, b: c.select(a, b),
        lambda g, y, c, a, b: [None, c.select(g, 0), c.select(0, g)],
    ),
    # The attr of a sum is the extent that it keeps.
    "sum": Op(Kind.REDUCTION, 1, lambda g, y, a: [g]),
    "sum_sqr": Op(Kind.REDUCTION, 1, lambda g, y, a: [a * (2 * g)]),
    # A back end may add up these terms in their own dtype, a short run at a time.
    "sum_in_runs": Op(Kind.REDUCTION, 1, lambda g, y, a: [g]),
    # attr: the extent that it keeps, and one of SAMPLE_POSITIONS. Zero if there is no element.
    "sample": Op(Kind.SAMPLE, 1),
    # A finite value amid the elements, to measure them from. Each back end picks its own.
    "typical": Op(Kind.SAMPLE, 1),
    # attr: how many channels before and after an element's own it adds, where there are such.
    "window": Op(Kind.WINDOW, 1, lambda g, y, a: [y.applied_to(g, y.attr[::-1])], cost=40),
    # attr: a tuple, by which every rank orders the parts of its message.
    "all_reduce": Op(Kind.COLLECTIVE, 1, lambda g, y, a: [y.applied_to(g, (*y.attr, 0))]),
    # What is left of an all-reduce after the exchange: its operand, evaluated on each rank's row
    # of the gathered packs, added in rank order.
    "sum_ranks": Op(Kind.COLLECTIVE, 1, cost=25),
}
