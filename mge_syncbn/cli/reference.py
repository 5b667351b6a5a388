"""Seeded inputs and their right results in float64 NumPy, which owe nothing to the compiler."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

Array = NDArray[Any]

EPS, BATCH_WEIGHT, LEAKY_SLOPE = 1e-5, 0.1, 0.01  # the layers' defaults
TOLERANCES = {
    DType.FLOAT64: 1e-10,
    DType.FLOAT32: 1e-5,
    DType.FLOAT16: 2e-3,
    DType.BFLOAT16: 2e-2,
}
# Rounding may put a value this near zero on either side of an activation's kink, so dy is 0 there.
KINK = 0.05


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: DType = DType.FLOAT32
    layout: Layout = Layout.CHANNELS_FIRST
    training: bool = True
    activation: str | None = None
    has_residual: bool = False
    offset: float = 1.0  # the mean of x, whose standard deviation is 1
    power: int = 2  # of the deviation that x is divided by: 1 is L1 batch norm


@dataclass(frozen=True)
class Problem:
    """Full-size `inputs` are float32 arrays whose values the case's dtype holds exactly."""

    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]

    def errors(self, results: Mapping[str, Array]) -> dict[str, float]:
        """Each result's largest error over its largest right value. NaN counts as infinite."""
        errors = {}
        for name, result in results.items():
            expected = self.expected[name]
            error = _magnitude(result.reshape(expected.shape) - expected) / _magnitude(expected)
            errors[name] = error if math.isfinite(error) else math.inf
        return errors


def _magnitude(array: Array) -> float:
    return max(float(array.max()), -float(array.min()), sys.float_info.min)


def in_layout(array: Array, layout: Layout) -> Array:
    if layout is Layout.CHANNELS_FIRST:
        return array
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def _representable(array: Array, dtype: DType) -> Array:
    if dtype is DType.BFLOAT16:
        return (array.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
    return array.astype(np.float16).astype(np.float32) if dtype is DType.FLOAT16 else array


def _silu(z: Array) -> tuple[Array, Array]:
    gate = 1 / (1 + np.exp(-z))
    return z * gate, gate * (1 + z * (1 - gate))


# The value and the slope.
ACTIVATIONS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "leaky_relu": lambda z: (np.maximum(z, z * LEAKY_SLOPE), np.where(z > 0, 1, LEAKY_SLOPE)),
    "silu": _silu,
}


def make_problem(case: Case) -> Problem:
    random = np.random.default_rng(0)
    channels, axes = case.shape[1], (0, *range(2, len(case.shape)))
    count = math.prod(case.shape) // channels

    def noise() -> Array:
        return random.standard_normal(case.shape, np.float32)

    def per_channel(middle: float) -> Array:
        values = random.uniform(middle - 0.5, middle + 0.5, channels).astype(np.float32)
        return values.astype(np.float64).reshape(channels, *[1] * (len(axes) - 1))

    def average(array: Array) -> Array:
        return array.mean(axes, np.float64, keepdims=True)[0]

    # dy leans on x and has a mean, so that the gradient through the statistics is not small.
    spread = noise()
    x = _representable(spread + case.offset, case.dtype)
    dy = _representable(noise() + (spread + 1) / 2, case.dtype)
    weight, bias, old_mean, old_var = map(per_channel, (1, 0, case.offset, 1))
    small = {"weight": weight, "bias": bias, "running_mean": old_mean, "running_var": old_var}
    inputs = {"x": x, "dy": dy} | {name: a.astype(np.float32).ravel() for name, a in small.items()}

    mean = average(x) if case.training else old_mean
    hat = x - mean
    var = average(np.abs(hat) ** case.power) if case.training else old_var
    deviation = (var + EPS) ** (1 / case.power)
    hat /= deviation
    y, dz = hat * weight + bias, dy
    if case.has_residual:
        inputs["residual"] = _representable(noise(), case.dtype)
        y += inputs["residual"]
    if case.activation:
        dy[np.abs(y) < KINK] = 0
        y, slope = ACTIVATIONS[case.activation](y)
        dz = dy * slope

    along_one, along_hat = average(dz), average(dz * hat)
    expected = {"y": y, "dresidual": dz, "dweight": along_hat * count, "dbias": along_one * count}
    expected |= {"running_mean": old_mean, "running_var": old_var}
    if case.training:
        direction = hat if case.power == 2 else np.sign(hat) - average(np.sign(hat))
        dz = dz - along_one - direction * along_hat
        expected["running_mean"] = old_mean + BATCH_WEIGHT * (mean - old_mean)
        expected["running_var"] = old_var + BATCH_WEIGHT * (var * count / (count - 1) - old_var)
    return Problem(inputs, expected | {"dx": dz * (weight / deviation)})
