"""The norms that docs/subgraphs.md writes, against PyTorch's own ops in float64."""

import functools

import pytest
import torch
from torch.nn import functional as F

from tests.frontends.torch.job import jobs_of
from tests.frontends.torch.steps import array, random
from tests.ranks import ROOT
from tests.reference import relative_error
from tests.test_docs import runnable_script

SHAPE, PER_SAMPLE = (4, 20, 3, 7), (4, 20, 1, 1)


@functools.cache
def documented():
    script, names = runnable_script((ROOT / "docs/subgraphs.md").read_text(), lambda _: False), {}
    exec(script, names)
    return names


def conditional_norm(x, gain, shift):
    return F.batch_norm(x, None, None, training=True) * gain + shift


def batch_renorm(x, *parameters):
    weight, bias, running_mean, running_deviation = (p.view(-1, 1, 1) for p in parameters)
    variance, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0, keepdim=True)
    r = ((variance + 1e-5).sqrt() / running_deviation).clamp(1 / 3, 3).detach()
    d = ((mean - running_mean) / running_deviation).clamp(-5, 5).detach()
    return (F.batch_norm(x, None, None, training=True) * r + d) * weight + bias


def layer_norm_2d(x, weight, bias):
    return F.layer_norm(x.movedim(1, -1), SHAPE[1:2], weight, bias, 1e-6).movedim(-1, 1)


def outcome(function, inputs, dy):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    y = y[0] if isinstance(y, tuple) else y
    return [y, *torch.autograd.grad(y, inputs[:3], dy.to(y.dtype))]


def inputs_of(*shapes):
    return [random(SHAPE) + 1000, *(random(s, seed=k).abs() for k, s in enumerate(shapes, 2))]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("stock", "shapes"),
    [(conditional_norm, [PER_SAMPLE] * 2), (batch_renorm, [20] * 4), (layer_norm_2d, [20] * 2)],
)
def test_values_and_gradients_at_a_large_mean(stock, shapes, layout):
    (x, *rest), dy = inputs_of(*shapes), random(SHAPE, seed=1)
    actual = outcome(documented()[stock.__name__], [x.to(memory_format=layout), *rest], dy)
    expected = outcome(stock, [tensor.double() for tensor in (x, *rest)], dy)
    assert max(map(relative_error, map(array, actual), map(array, expected))) < 1e-5


def conditional_norm_with_one_sample_on_a_rank(rank):
    inputs, dy, own = (
        inputs_of(PER_SAMPLE, PER_SAMPLE),
        random(SHAPE, seed=1),
        [slice(1), slice(1, 4)][rank],
    )
    actual = outcome(documented()["conditional_norm"], [tensor[own] for tensor in inputs], dy[own])
    expected = outcome(conditional_norm, [tensor.double() for tensor in inputs], dy)
    for ours, right in zip(actual, expected, strict=True):
        assert relative_error(array(ours), array(right[own])) < 1e-5


failures, test_on_every_rank = jobs_of({2: [conditional_norm_with_one_sample_on_a_rank]})
