"""Training steps of a MegEngine layer, and what the float64 reference expects of them.

layer = randomized(SyncBatchNorm(3))
check_step(layer, *batch((4, 3, 5, 5)))
"""

import os
import subprocess
import sys

import numpy as np
from megengine import Tensor
from megengine.autodiff import GradManager

from mge_syncbn.module import InPlaceABNSync
from tests.ranks import HANG_SECONDS, ROOT
from tests.reference import Result, relative_error, sync_batch_norm

STATE = ("weight", "bias", "running_mean", "running_var")
TOLERANCE = 1e-5


def batch(shape, seed=0, mean=0.5, dtype="float32"):
    """An input and the gradient of its output."""
    x, dy = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    return (x + np.float32(mean)).astype(dtype), dy.astype(dtype)


def randomized(layer, device=None):
    rng = np.random.default_rng(1)
    for name in STATE:
        if (tensor := getattr(layer, name)) is not None:
            signs = 1 if name == "running_var" else rng.choice([-1, 1], tensor.shape)
            values = signs * rng.uniform(0.5, 1.5, tensor.shape)
            tensor._reset(Tensor(values, dtype=tensor.dtype, device=device))
    return layer


def as_array(tensor):
    return None if tensor is None else tensor.astype("float32").numpy()


def state_of(layer):
    return {name: as_array(getattr(layer, name)) for name in STATE}


def forward_and_backward(layer, x, dy, residual=None, x_needs_gradient=True):
    """A `Result` of tensors. It reads no values, so it can be traced."""
    sources = (x if x_needs_gradient else None, residual, layer.weight, layer.bias)
    with GradManager().attach([source for source in sources if source is not None]) as manager:
        y = layer(x) if residual is None else layer(x, residual)
        manager.backward(y, dy)
    gradients = [None if source is None else source.grad for source in sources]
    for source in sources:
        if source is not None:
            source.grad = None
    return Result(y, *gradients, layer.running_mean, layer.running_var)


def step(layer, *arrays, run=forward_and_backward, **options):
    """A `Result` of arrays, from x, dy and perhaps a residual, as arrays or tensors."""
    tensors = [a if a is None or isinstance(a, Tensor) else Tensor(a) for a in arrays]
    return Result(*map(as_array, run(layer, *tensors, **options)))


def expected_on_ranks(layer, xs, dys, residuals=None):
    """Call this before the step, which changes the layer."""
    momentum = getattr(layer.momentum, "item", lambda: layer.momentum)()
    extras = ("eps_mode", "activation", "activation_param", "stats_mode")
    return sync_batch_norm(
        xs,
        **state_of(layer),
        dys=dys,
        residuals=residuals,
        training=(layer.training and not layer.freeze) or layer.running_mean is None,
        momentum=momentum,
        eps=layer.eps,
        is_invertible=isinstance(layer, InPlaceABNSync),
        **{name: getattr(layer, name) for name in extras},
    )


def assert_matches(actual, expected, tolerance=TOLERANCE, absent=()):
    for name, value, right in zip(Result._fields, actual, expected, strict=True):
        assert (value is None) == (name in absent), f"{name} is {value}"
        if value is not None:
            error = relative_error(value.ravel() if right.ndim == 1 else value, right)
            assert error <= tolerance, f"{name} is off by {error:.1e}"


def check_step(layer, x, dy, residual=None, tolerance=TOLERANCE, **options):
    arrays = [as_array(a) if isinstance(a, Tensor) else a for a in (x, dy, residual)]
    (expected,) = expected_on_ranks(layer, *([a] for a in arrays if a is not None))
    absent = ["dresidual"] * (residual is None)
    absent += ["dweight", "dbias"] * (layer.freeze or not layer.affine)
    absent += ["running_mean", "running_var"] * (layer.running_mean is None)
    actual = step(layer, x, dy, residual, **options)
    assert_matches(actual, expected, tolerance, absent)
    return actual


def start_python(code, *arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    """All that a process printed. It must end, and end well."""
    try:
        output, _ = process.communicate(timeout=HANG_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
