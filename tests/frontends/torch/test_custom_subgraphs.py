"""Custom gradients, and bodies that are cut into regions, on PyTorch tensors."""

from random import Random

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

from mge_syncbn import subgraph, subgraph_fn
from mge_syncbn.ops import Concat, GetVarShape, Reduce, Subtensor
from tests.frontends.torch.steps import random


def leaves(*shapes):
    return [random(shape, torch.float64, k).requires_grad_() for k, shape in enumerate(shapes)]


@subgraph("Centred", "float64", None, 3, custom_grad=True)
def centred(inputs, f, c):
    """Its gradients are the true ones, left for the compiler to sum to their inputs' shapes."""
    x, weight, power = inputs

    def mean(value):
        return f(Reduce("mean"), value, f(GetVarShape(), weight))

    z, growth = x - mean(x), f("exp", power)
    dy, dgrowth = yield z * weight * growth, growth
    count = f(Reduce("product", axis=0), f(GetVarShape(), x))
    yield (
        (dy - mean(dy)) * weight * growth,
        dy * z * growth,
        (dy * z * weight + dgrowth / count) * growth,
    )


@subgraph("Reversal", "float32", None, 2, custom_grad=True)
def reversal(inputs, f, c):
    x, strength = inputs
    (dy,) = yield (x,)
    yield -dy * strength, None


def test_a_custom_gradient_to_second_order():
    inputs = leaves((3, 2, 2), (2,), ())
    assert gradcheck(centred, inputs)
    assert gradgradcheck(centred, inputs)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_gradient_replaces_the_true_one(compiled):
    def loss(x):
        return reversal(x, 3.0)[0].sum()

    (x,) = leaves((2, 3))
    loss = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss
    assert_close(loss(x), x.sum())
    assert_close(grad(loss(x), x)[0], torch.full_like(x, -3))


@subgraph_fn("ChannelNorm", "float64", None, 2)
def channel_norm(inputs, f, c):
    x, weight = inputs
    y = x / f("sqrt", f(Reduce("mean", axis=1), x * x)) * weight
    first = f(Subtensor([(0, False, True, False, False)]), y, c(1, "int32"))
    return (f(Concat(0), y, f("tanh", first)), y), (True, False)


@pytest.mark.parametrize("compiled", [False, True])
def test_regions(compiled):
    x, weight = inputs = leaves((2, 3, 4), (4,))
    y = x / (x * x).mean(1, keepdim=True).sqrt() * weight
    expected = torch.cat([y, y[:1].tanh()])
    op = torch.compile(channel_norm, backend="aot_eager") if compiled else channel_norm
    actual, detached = op(x, weight)
    assert not detached.requires_grad
    assert_close(actual, expected)
    assert_close(*(grad(each.exp().sum(), inputs) for each in (actual, expected)))


STOCK = {"+": torch.add, "*": torch.mul, "max": torch.maximum, "tanh": torch.tanh}


def stock_f(op, *operands):
    if isinstance(op, Reduce):
        return getattr(torch, op.mode)(*operands, op.axis, keepdim=True)
    return STOCK[op](*operands)


@pytest.mark.parametrize("seed", range(8))
def test_random_bodies_on_random_shapes(seed):
    chooser = Random(seed)
    full = [chooser.choice([1, 2, 3]) for _ in range(chooser.randint(1, 6))]
    others = ([chooser.choice([1, size]) for size in full] for _ in range(2))
    inputs = leaves(full, *(shape[chooser.randint(0, len(full)) :] for shape in others))

    def body(inputs, f, c):
        values, choose = [*inputs[1:], f("*", *inputs[:2])], Random(seed).choice
        for _ in range(6):
            op = choose([*STOCK, "sum", "mean"])
            if op in STOCK:
                values.append(f(op, values[-1], *[choose(values[:-1])] * (op != "tanh")))
            else:
                values.append(f(Reduce(op, axis=choose(range(len(full)))), values[-1]))
        return [values[-1], f("+", values[-3], inputs[2])], [True, True]

    both = subgraph_fn("Random", "float64", None, 3)(body)(*inputs), body(inputs, stock_f, None)[0]
    assert_close(*map(tuple, both))
    assert_close(*(grad(sum(y.sin().sum() for y in outputs), inputs) for outputs in both))
