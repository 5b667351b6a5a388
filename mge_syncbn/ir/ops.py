"""The op table: each op's arity and kind, and the meaning of the elementwise ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np


class Kind(Enum):
    LEAF = auto()
    ELEMENTWISE = auto()
    REDUCTION = auto()  # full-size to per-channel, once every element has been seen
    SAMPLE = auto()  # full-size to per-channel, by reading one element
    COLLECTIVE = auto()


@dataclass(frozen=True)
class Op:
    kind: Kind
    arity: int
    meaning: Callable[..., Any] | None = None


def _elementwise(arity: int, meaning: Callable[..., Any]) -> Op:
    return Op(Kind.ELEMENTWISE, arity, meaning)


# Where `sample` may read, as fractions of a channel's elements. The golden ratio keeps them off
# the corners and borders of images, where padding makes values unlike the rest.
SAMPLE_POSITIONS = (0.6180339887, 0.2360679775, 0.8541019662)

OPS: dict[str, Op] = {
    "load": Op(Kind.LEAF, 0),  # attr: a Place
    "const": Op(Kind.LEAF, 0),  # attr: the value
    "number": Op(Kind.LEAF, 0),  # attr: an index into the call's run-time numbers
    "dim": Op(Kind.LEAF, 0),  # attr: an axis of the full-size shape
    "size": Op(Kind.LEAF, 0),  # this rank's elements per channel
    "cast": _elementwise(1, lambda a: a),  # attr: the new dtype
    "broadcast": _elementwise(1, lambda a: a),  # attr: the new extent
    "stop_gradient": _elementwise(1, lambda a: a),
    "neg": _elementwise(1, np.negative),
    "abs": _elementwise(1, np.abs),
    "floor": _elementwise(1, np.floor),
    "sqrt": _elementwise(1, np.sqrt),
    "exp": _elementwise(1, np.exp),
    "expm1": _elementwise(1, np.expm1),
    "log": _elementwise(1, np.log),
    "log1p": _elementwise(1, np.log1p),
    "sigmoid": _elementwise(1, lambda a: 1 / (1 + np.exp(-a))),
    "tanh": _elementwise(1, np.tanh),
    "erf": _elementwise(1, np.vectorize(math.erf, otypes=[float])),
    "add": _elementwise(2, np.add),
    "sub": _elementwise(2, np.subtract),
    "mul": _elementwise(2, np.multiply),
    "div": _elementwise(2, np.divide),
    "pow": _elementwise(2, np.power),
    "max": _elementwise(2, np.maximum),
    "min": _elementwise(2, np.minimum),
    "gt": _elementwise(2, np.greater),
    "fma": _elementwise(3, lambda a, b, c: a * b + c),
    "select": _elementwise(3, np.where),
    "sum": Op(Kind.REDUCTION, 1),
    "sum_sqr": Op(Kind.REDUCTION, 1),
    "sample": Op(Kind.SAMPLE, 1),  # attr: one of SAMPLE_POSITIONS; zero for an empty channel
    "all_reduce": Op(Kind.COLLECTIVE, 1),
    # What is left of an all-reduce after the exchange: its operand, evaluated on each rank's row
    # of the gathered packs, added in rank order.
    "sum_ranks": Op(Kind.COLLECTIVE, 1),
}
