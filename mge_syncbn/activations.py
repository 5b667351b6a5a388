"""The activations that a layer can apply, and the inverses of those that have one."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mge_syncbn.dsl.dialect import ELEMENTWISE
from mge_syncbn.ir.nodes import Node, make, maximum, minimum, select

_relu6, _silu, _gelu = (ELEMENTWISE[name, 1] for name in ("relu6", "silu", "gelu"))


class Activation(NamedTuple):
    apply: Callable[[Node, Node], Node]
    invert: Callable[[Node, Node], Node] | None = None
    default_param: float = 0.0


def _gelu_tanh(z: Node) -> Node:
    """(1 + tanh u) / 2 is sigmoid(2 u), which is cheaper and cancels nothing."""
    scale = math.sqrt(8 / math.pi)
    square = minimum(z * z, 1e3)  # the sigmoid is flat by then, and an overflow would give NaN
    return z * make("sigmoid", z * (square * (0.044715 * scale) + scale))


def _mish(z: Node) -> Node:
    """z tanh(softplus z), with one exponential. From 20 on the second factor is 1."""
    power = make("exp", minimum(z, 20))
    excess = power * (power + 2)
    return z * (excess * (1 / (excess + 2)))


# The slopes of these are finite even where their operand is not.
PIECEWISE_LINEAR = ("identity", "relu", "relu6", "leaky_relu")

ACTIVATIONS = {
    "identity": Activation(lambda z, _: z, lambda y, _: y),
    "relu": Activation(lambda z, _: select(z <= 0, 0, z)),  # NaN passes, with its gradient
    "relu6": Activation(lambda z, _: _relu6(z)),
    "leaky_relu": Activation(
        lambda z, slope: select(z > 0, z, z * slope),
        lambda y, slope: select(y > 0, y, y * (1 / slope)),
        default_param=0.01,
    ),
    "elu": Activation(
        lambda z, alpha: select(z > 0, z, make("expm1", minimum(z, 0)) * alpha),
        # Far below zero ELU rounds to -alpha, whose inverse would be infinite.
        lambda y, alpha: select(y > 0, y, make("log1p", maximum(y * (1 / alpha), 2.0**-24 - 1))),
        default_param=1.0,
    ),
    "silu": Activation(lambda z, _: _silu(z)),
    "hardswish": Activation(lambda z, _: z * (_relu6(z + 3) * (1 / 6))),
    "gelu": Activation(lambda z, _: _gelu(z)),
    "gelu_tanh": Activation(lambda z, _: _gelu_tanh(z)),
    "mish": Activation(lambda z, _: _mish(z)),
}
