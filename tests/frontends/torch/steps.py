"""One step of a layer, and what the float64 reference makes of the same step."""

import numpy as np
import pytest
import torch

from mge_syncbn import torch as layers
from tests import reference, semantics
from tests.reference import Result, relative_error

TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
STATE = ("weight", "bias", "running_mean", "running_var")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch dropped it")


def array(tensor):
    return None if tensor is None else tensor.detach().double().numpy().copy()


def random(shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def trained(layer):
    """The layer, with parameters and statistics that differ between channels."""
    values = random((4, layer.num_features), seed=7)
    values[0] += values[0].sign() / 2
    values[3] = values[3].abs() + 0.5
    for name, value in zip(STATE, values, strict=True):
        if getattr(layer, name) is not None:
            getattr(layer, name).data.copy_(value)
    return layer


def expected_step(layer, xs, dys, residuals=None, masks=None):
    """Each rank's `Result`, from the layer's state before the step."""
    return reference.sync_batch_norm(
        list(map(array, xs)),
        *(array(getattr(layer, name)) for name in STATE),
        dys=list(map(array, dys)),
        residuals=residuals and list(map(array, residuals)),
        masks=masks,
        training=layer.training or layer.running_mean is None,
        momentum=1 - (layer.momentum or 1 / (1 + layer.num_batches_tracked.item())),
        eps=layer.eps,
        activation=layer.activation,
        activation_param=layer.activation_param,
        stats_mode=layer.stats_mode,
        is_invertible=layer.is_invertible,
    )


def step(layer, x, dy, residual=None, run=None):
    """`run` stands in for calling the layer."""
    x, residual = (t if t is None else t.detach().requires_grad_() for t in (x, residual))
    layer.zero_grad()
    given = x.clone() if layer.is_invertible else x
    y = (layer if run is None else run)(given, *[residual] * (residual is not None))
    sources = (x, residual, layer.weight, layer.bias)
    y.backward(dy)
    gradients = (None if source is None else source.grad for source in sources)
    assert x.grad is not None
    return Result(*map(array, (y, *gradients, layer.running_mean, layer.running_var)))


def assert_close(actual, expected, tolerance):
    pairs = zip(Result._fields, actual, expected, strict=True)
    errors = {name: relative_error(a, e) for name, a, e in pairs if a is not None}
    assert max(errors.values()) <= tolerance, errors


def check_step(layer, x, dy=None, residual=None, run=None, tolerance=None):
    dy = random(x.shape, x.dtype, seed=1) if dy is None else dy
    (expected,) = expected_step(layer, [x], [dy], None if residual is None else [residual])
    assert_close(step(layer, x, dy, residual, run), expected, tolerance or TOLERANCES[x.dtype])


def check_case(case, rank):
    """A row of the table of small cases."""
    layer = getattr(layers, case.layer)(1, **case.options).train(case.training)
    for name, value in case.state.items():
        getattr(layer, name).data.fill_(value)
    x = torch.from_numpy(case.x(rank)).requires_grad_(rank not in case.constant_on)
    y = layer(x.clone())
    y.backward(torch.from_numpy(case.dy(rank)))
    found = (y, x.grad, layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var)
    semantics.check(case, rank, semantics.Observed(*map(array, found)))


def state_of(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_unchanged(module, state):
    for name, value in module.state_dict().items():
        np.testing.assert_array_equal(array(value), array(state[name]), name)


def saved_by(function):
    """What `function` returns, and the tensors that autograd keeps for it."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(), saved
