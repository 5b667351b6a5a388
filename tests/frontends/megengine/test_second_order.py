"""Gradient penalties, against central differences of the reference's first-order gradients."""

import numpy as np
import pytest
from megengine import Tensor
from megengine.autodiff import GradManager

from mge_syncbn.module import InPlaceABNSync, SyncBatchNorm
from tests.frontends.megengine.steps import batch, randomized, state_of
from tests.reference import sync_batch_norm

SHAPE = (3, 2, 4)


def penalty_gradients(layer, x, dy):
    """The gradients of |dx|² + |dweight|² for x, weight and dy."""
    x, dy = Tensor(x), Tensor(dy)
    outer, inner = GradManager().attach([x, layer.weight, dy]), GradManager()
    inner.attach([x, layer.weight])
    with outer:
        with inner:
            inner.backward(layer(x), dy)
        penalty = (x.grad**2).sum() + (layer.weight.grad**2).sum()
        x.grad = layer.weight.grad = None
        outer.backward(penalty)
    return x.grad.numpy(), layer.weight.grad.numpy(), dy.grad.numpy()


def check_penalty(layer, xs, dys, gradients_on_ranks):
    """The weight's gradients are local, so their sum is that of all ranks' penalties."""
    state, rng = state_of(layer), np.random.default_rng(2)
    options = {name: getattr(layer, name) for name in ("training", "activation", "stats_mode")}
    points = [xs, [state.pop("weight")], dys]
    dxs, dweights, ddys = zip(*gradients_on_ranks, strict=True)

    def penalty(xs, weights, dys):
        results = sync_batch_norm(xs, weights[0], **state, dys=dys, **options)
        return sum((result.dx**2).sum() + (result.dweight**2).sum() for result in results)

    for index, gradients in enumerate([dxs, [sum(dweights)], ddys]):
        directions = [rng.normal(size=array.shape) for array in points[index]]
        ends = []
        for distance in (1e-6, -1e-6):
            moved = [a + distance * d for a, d in zip(points[index], directions, strict=True)]
            ends.append(penalty(*points[:index], moved, *points[index + 1 :]))
        slope = sum(map(np.vdot, gradients, directions))
        scale = sum(np.linalg.norm(gradient) for gradient in gradients)
        assert abs(slope - (ends[0] - ends[1]) / 2e-6) < 1e-4 * scale


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_nested_managers(backend, activation, training):
    layer = randomized(SyncBatchNorm(2, activation=activation, backend=backend))
    layer.train(training)
    x, dy = batch(SHAPE)
    check_penalty(layer, [x], [dy], [penalty_gradients(layer, x, dy)])


def test_grouped_managers_each_get_the_first_order(backend):
    layer, (x, dy) = randomized(SyncBatchNorm(2, backend=backend)), batch(SHAPE)
    (expected,) = sync_batch_norm([x], **state_of(layer), dys=[dy])
    x = Tensor(x)
    for_x, for_weight = GradManager().attach(x), GradManager().attach(layer.weight)
    with for_x | for_weight:
        y = layer(x)
        for_x.backward(y, Tensor(dy))
        for_weight.backward(y, Tensor(dy))
    np.testing.assert_allclose(x.grad.numpy(), expected.dx, atol=1e-5)
    np.testing.assert_allclose(layer.weight.grad.numpy().ravel(), expected.dweight, atol=1e-5)


def test_an_outer_manager_also_gets_the_first_order(backend):
    """A loss plus a penalty, where only the outer manager knows the parameters."""
    layer, (x, dy) = randomized(SyncBatchNorm(2, backend=backend)), batch(SHAPE)
    (expected,) = sync_batch_norm([x], **state_of(layer), dys=[dy])
    x, dy = Tensor(x), Tensor(dy)
    with GradManager().attach(layer.parameters()) as outer:
        with GradManager().attach(x) as inner:
            y = layer(x)
            inner.backward(y, dy)
        outer.backward((y * dy).sum() + (x.grad**2).sum())
    of_penalty = 2 * (expected.dx**2).sum((0, 2)) / layer.weight.numpy().ravel()
    actual = [parameter.grad.numpy().ravel() for parameter in (layer.weight, layer.bias)]
    np.testing.assert_allclose(actual, [expected.dweight + of_penalty, expected.dbias], 1e-5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["identity", "leaky_relu", "elu"])
@pytest.mark.parametrize("attached", ["x", "weight"])
def test_in_place_abn_refuses(backend, training, activation, attached):
    layer = randomized(InPlaceABNSync(2, activation=activation, backend=backend))
    layer.train(training)
    x, dy = map(Tensor, batch(SHAPE))
    with GradManager().attach(x if attached == "x" else layer.weight) as outer:
        with GradManager().attach([x, layer.weight]) as inner:
            inner.backward(layer(x), dy)
        with pytest.raises(RuntimeError, match="in-place ABN has no second-order gradients"):
            outer.backward((x.grad**2).sum() + (layer.weight.grad**2).sum())
