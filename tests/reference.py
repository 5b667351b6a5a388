"""The layer in float64 NumPy, with gradients derived by hand. It shares no code with the package.

joined = batch_norm(x, weight, bias, dy=dy)
first, second = sync_batch_norm([x0, x1], weight, bias, dys=[dy0, dy1])
"""

import math
from typing import NamedTuple

import numpy as np


class Result(NamedTuple):
    """One rank's results. Per-channel ones are flat, and parameter gradients are local."""

    y: np.ndarray
    dx: np.ndarray
    dresidual: np.ndarray
    dweight: np.ndarray
    dbias: np.ndarray
    running_mean: np.ndarray
    running_var: np.ndarray


def relative_error(actual, expected, floor=0.0):
    """The largest error over the largest expected value, or over `floor` if that is larger.

    Infinities and NaNs must be matched exactly: any other value there is an infinite error.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.inf
        actual, expected = actual[finite], expected[finite]
    error = np.abs(actual - expected).max(initial=0)
    scale = np.abs(expected).max(initial=floor)
    return float(error / scale) if scale else float(error)


def activate(name, z, param=None):
    """An activation's value and slope at `z`."""
    if name in (None, "identity"):
        return z, np.ones_like(z)
    if name == "relu":
        return np.maximum(z, 0), (z > 0) * 1.0
    if name == "leaky_relu":
        slope = np.where(z > 0, 1, 0.01 if param is None else param)
        return z * slope, slope
    if name == "elu":
        alpha, below = 1 if param is None else param, np.minimum(z, 0)
        slope = np.where(z > 0, 1, alpha * np.exp(below))
        return np.where(z > 0, z, alpha * np.expm1(below)), slope
    if name == "relu6":
        return np.clip(z, 0, 6), ((z > 0) & (z < 6)) * 1.0
    if name == "hardswish":
        return z * np.clip(z / 6 + 0.5, 0, 1), np.where(abs(z) < 3, z / 3 + 0.5, z > 0)
    if name == "gelu":
        below = (1 + np.vectorize(math.erf, otypes="d")(z / math.sqrt(2))) / 2
        return z * below, below + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    if name == "gelu_tanh":
        scale = math.sqrt(2 / math.pi)
        tanh = np.tanh(scale * (z + 0.044715 * z**3))
        inner_slope = scale * (1 + 3 * 0.044715 * z**2)
        return z * (1 + tanh) / 2, (1 + tanh + z * (1 - tanh**2) * inner_slope) / 2
    if name == "mish":
        tanh = np.tanh(np.logaddexp(0, z))
        return z * tanh, tanh + z * (1 - tanh**2) / (1 + np.exp(-z))
    assert name == "silu", name
    gate = 1 / (1 + np.exp(-z))
    return z * gate, gate * (1 + z * (1 - gate))


@np.errstate(all="ignore")
def sync_batch_norm(
    xs,
    weight=None,
    bias=None,
    running_mean=None,
    running_var=None,
    *,
    dys=None,
    residuals=None,
    masks=None,
    training=True,
    momentum=0.9,
    eps=1e-5,
    eps_mode="additive",
    activation=None,
    activation_param=None,
    stats_mode=None,
    is_invertible=False,
):
    """A `Result` for each shard. `momentum` weighs the old value; statistics default to (0, 1).

    `stats_mode` selects the naive layer, and `is_invertible` the scale of in-place ABN.
    """
    xs = [np.asarray(x, np.float64) for x in xs]
    dys = [np.asarray(dy, np.float64) for dy in dys or map(np.zeros_like, xs)]
    residuals = [np.asarray(r, np.float64) for r in residuals or [0] * len(xs)]
    channels, axes = xs[0].shape[1], (0, *range(2, xs[0].ndim))

    def per_channel(value, default):
        value = np.full(channels, default) if value is None else value
        return np.asarray(value, np.float64).reshape((1, channels) + (1,) * (len(axes) - 1))

    scale, bias, scale_slope = per_channel(weight, 1), per_channel(bias, 0), 1
    if is_invertible and weight is not None:
        scale, scale_slope = np.abs(scale) + eps, np.where(scale < 0, -1, 1)
    mean, var = running_mean, running_var = (
        per_channel(running_mean, 0),
        per_channel(running_var, 1),
    )

    # The statistics are weighted averages: `shares` holds the weight of one element of each rank.
    masks = masks or [np.ones_like(x[:, :1]) for x in xs]
    masks = [mask.reshape(x[:, :1].shape) for mask, x in zip(masks, xs, strict=True)]
    counts = np.array([mask.sum() for mask in masks], np.float64)
    is_naive = stats_mode is not None and len(xs) > 1
    weights = counts
    if is_naive:
        weights = np.array([len(x) if stats_mode == "N" else 1 for x in xs]) * (counts > 0)
    shares = weights / max(weights.sum(), 1) / np.maximum(counts, 1)
    shares = [share * mask for share, mask in zip(shares, masks, strict=True)]

    def total(values):
        return sum(value.sum(axes, keepdims=True) for value in values)

    if training:
        mean = total(x * share for x, share in zip(xs, shares, strict=True))
        mean += total((x - mean) * share for x, share in zip(xs, shares, strict=True))
        var = total((x - mean) ** 2 * share for x, share in zip(xs, shares, strict=True))
        count = counts.sum()
        correction = 1 if is_naive else count / (count - 1)
        new_mean = momentum * running_mean + (1 - momentum) * mean
        new_var = momentum * running_var + (1 - momentum) * var * correction
        updates = np.isfinite(new_mean) & np.isfinite(new_var) & (count > 0)
        running_mean = np.where(updates, new_mean, running_mean)
        running_var = np.where(updates, new_var, running_var)

    is_max = eps_mode.lower() == "max"
    deviation = np.sqrt(np.maximum(var, eps) if is_max else var + eps)
    hats = [(x - mean) / deviation for x in xs]
    zs = [hat * scale + bias + residual for hat, residual in zip(hats, residuals, strict=True)]
    ys, slopes = zip(*(activate(activation, z, activation_param) for z in zs), strict=True)
    dzs = [dy * slope for dy, slope in zip(dys, slopes, strict=True)]
    products = [dz * hat for dz, hat in zip(dzs, hats, strict=True)]
    through_mean, through_var = total(dzs), total(products) * ((var >= eps) if is_max else 1)

    results = []
    for y, dz, hat, product, share in zip(ys, dzs, hats, products, shares, strict=True):
        dhat = dz - share * (through_mean + hat * through_var) if training else dz
        small = (total([product]) * scale_slope, total([dz]), running_mean, running_var)
        results.append(Result(y, dhat * scale / deviation, dz, *map(np.ravel, small)))
    return results


def batch_norm(x, *parameters, dy=None, residual=None, mask=None, **options):
    """`sync_batch_norm` on one rank."""
    dys, residuals, masks = (None if value is None else [value] for value in (dy, residual, mask))
    return sync_batch_norm([x], *parameters, dys=dys, residuals=residuals, masks=masks, **options)[
        0
    ]


def group_norm(x, groups, weight, bias, *, dy, residual=0, activation=None, eps=1e-5):
    """With a group for each channel it is an instance norm. It has no running statistics."""
    x, dy, residual = (np.asarray(a, np.float64) for a in (x, dy, residual))
    weight, bias = (np.reshape(a, (-1,) + (1,) * (x.ndim - 2)) for a in (weight, bias))

    def as_channels(array):
        return array.reshape(1, len(x) * groups, math.prod(x.shape[1:]) // groups)

    def total(array):
        return array.sum((0, *range(2, x.ndim)))

    if not x.size:
        return Result(x, x, x, total(x), total(x), None, None)
    hat = batch_norm(as_channels(x), eps=eps).y.reshape(x.shape)
    y, slope = activate(activation, hat * weight + bias + residual)
    dz = dy * slope
    dx = batch_norm(as_channels(x), dy=as_channels(dz * weight), eps=eps).dx.reshape(x.shape)
    return Result(y, dx, dz, total(dz * hat), total(dz), None, None)


def local_response_norm(x, dy, size, k, alpha, beta):
    """y and dx. `alpha` weighs the window's sum."""
    x, dy = np.asarray(x, np.float64), np.asarray(dy, np.float64)
    distance = np.subtract.outer(*[np.arange(x.shape[1])] * 2)
    band = (distance <= size // 2) & (-distance <= (size - 1) // 2)
    base = k + alpha * np.einsum("cd,nd...->nc...", band, x * x)
    through_base = np.einsum("cd,nc...->nd...", band, dy * x * base ** (-beta - 1))
    return x * base**-beta, dy * base**-beta - 2 * alpha * beta * x * through_base
