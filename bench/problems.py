"""The layers besides plain batch norm: their settings, and their right results in float64 NumPy."""

import math
from dataclasses import replace

import numpy as np

from bench.settings import Shape
from mge_syncbn.cli.reference import ACTIVATIONS, EPS, Array, Case, Problem, make_problem

# AlexNet's, but for alpha: with 1e-4, a wrong window would pass the check.
LRN = {"size": 5, "alpha": 0.5, "beta": 0.75, "k": 2.0}
LRN_KINDS = ("lrn", "cross-map")


def groups_of(channels: int) -> int:
    return math.gcd(32, channels)


def padding_mask(shape: Shape) -> Array:
    """With one channel. Samples fill from all to half of the last axis."""
    if len(shape) == 2:
        return (np.arange(shape[0]) % 4 < 3)[:, None]
    batch, _, *inner = shape
    lengths = np.linspace(inner[-1], inner[-1] / 2, batch).reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(inner[-1]) < lengths, (batch, 1, *inner)).copy()


def _standardized(kind: str, case: Case, inputs: dict[str, Array]) -> dict[str, Array]:
    """The axes are sample, group, channel in its group, and position."""
    batch, channels = case.shape[:2]
    groups = groups_of(channels) if kind == "group" else channels
    x, dz = (inputs[k].reshape(batch, groups, channels // groups, -1) for k in ("x", "dy"))
    weight, bias = (inputs[k].reshape(groups, -1, 1) for k in ("weight", "bias"))
    axes, counted = (2, 3), np.ones((1, 1, *x.shape[2:]))
    if kind == "masked":
        axes, counted = (0, 3), padding_mask(case.shape).reshape(batch, 1, 1, -1)

    def per_counted(array: Array) -> Array:
        return array.sum(axes, np.float64, keepdims=True) / counted.sum(axes, keepdims=True)

    hat = x - per_counted(x * counted)
    deviation = np.sqrt(per_counted(hat**2 * counted) + EPS)
    hat /= deviation
    y = hat * weight + bias
    if case.activation:
        y, slope = ACTIVATIONS[case.activation](y)
        dz = dz * slope
    dhat = dz * weight.astype(np.float64)
    dx = (dhat - counted * (per_counted(dhat) + hat * per_counted(dhat * hat))) / deviation
    return {"y": y, "dx": dx, "dweight": (dz * hat).sum((0, 3)), "dbias": dz.sum((0, 3), float)}


def _local_response(inputs: dict[str, Array]) -> dict[str, Array]:
    size, alpha, beta, k = LRN.values()
    x, dy = (inputs[name].astype(np.float64) for name in ("x", "dy"))

    def window_mean(array: Array) -> Array:
        padded = np.pad(array, [(0, 0), (size // 2,) * 2, *[(0, 0)] * (x.ndim - 2)])
        return sum(padded[:, first : first + x.shape[1]] for first in range(size)) / size

    scale = k + alpha * window_mean(x * x)
    gain = scale**-beta
    through_window = 2 * alpha * beta * x * window_mean(dy * x * gain / scale)
    return {"y": x * gain, "dx": dy * gain - through_window}


def problem_for(kind: str, case: Case) -> Problem:
    """Its inputs hold only the parameters and statistics that this kind of layer has."""
    if kind == "batch":
        return make_problem(case)
    inputs = dict(make_problem(replace(case, activation=None)).inputs)
    if kind in LRN_KINDS:
        return Problem({name: inputs[name] for name in ("x", "dy")}, _local_response(inputs))
    if kind != "masked":
        del inputs["running_mean"], inputs["running_var"]
    return Problem(inputs, _standardized(kind, case, inputs))
