import numpy as np
import pytest
from megengine import Tensor, jit

from mge_syncbn.frontends.megengine.tensors import values_in_transit
from mge_syncbn.module import InPlaceABN, InPlaceABNSync, SyncBatchNorm
from tests.frontends.megengine.steps import (
    batch,
    check_step,
    expected_on_ranks,
    forward_and_backward,
    randomized,
    step,
)
from tests.reference import relative_error


@pytest.mark.parametrize("shape", [(8, 3, 14, 14), (2000, 3), (2, 3, 300, 300)])
@pytest.mark.parametrize(("mean", "tolerance"), [(0, 1e-5), (1e2, 1e-5), (1e4, 1e-5), (1e5, 1e-4)])
def test_means_far_from_zero(backend, shape, mean, tolerance):
    layer = randomized(SyncBatchNorm(3, momentum=0, backend=backend))
    check_step(layer, *batch(shape, mean=mean), tolerance=tolerance)
    layer.eval()
    check_step(layer, *batch(shape, mean=mean), tolerance=tolerance)


def test_a_gradient_far_from_zero(backend):
    x, dy = batch((32, 3, 32, 32))
    check_step(randomized(SyncBatchNorm(3, backend=backend)), x, dy + 100, tolerance=2e-5)


def test_in_place_abn_far_from_zero(backend):
    check_step(randomized(InPlaceABNSync(3, backend=backend)), *batch((8, 3, 14, 14), mean=1e4))


@pytest.mark.parametrize("shape", [(8, 3, 14, 14), (5001, 3)])
@pytest.mark.parametrize("value", [0.1, 1234.567, -98765.4])
def test_constant_channels(backend, shape, value):
    x, dy = batch(shape)
    x[:, 1] = value
    check_step(randomized(SyncBatchNorm(3, backend=backend)), x, dy, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(1 << 21, 1), (1, 1, 1 << 21)])
def test_long_channels(backend, shape):
    check_step(randomized(SyncBatchNorm(1, backend=backend)), *batch(shape, mean=1e4))


def test_identical_calls_give_identical_bits(backend):
    layer = randomized(SyncBatchNorm(16, momentum=0, backend=backend))
    x, dy = map(Tensor, batch((8, 16, 20, 20)))
    # Nothing is read until the end, so each call has others queued behind it.
    first, *rest = [forward_and_backward(layer, x, dy)[:5] for _ in range(300)]
    for results in rest:
        for actual, expected in zip(results, first, strict=True):
            assert actual is expected is None or np.array_equal(actual.numpy(), expected.numpy())


@pytest.mark.parametrize("traces", [False, True])
@pytest.mark.parametrize(("dtype", "bias"), [("float16", 0), ("float16", 0.1), ("float32", 3)])
def test_in_place_abn_with_a_zero_weight(dtype, bias, traces):
    layer, (x, dy) = InPlaceABN(2), batch((4, 2, 5, 5), dtype=dtype)
    layer.weight *= 0
    layer.bias += bias
    run = jit.trace(forward_and_backward) if traces else forward_and_backward
    (expected,) = expected_on_ranks(layer, [x], [dy * 100])
    actual, tolerance = step(layer, x, dy * 100, run=run), 2e-3 if dtype == "float16" else 1e-5
    assert relative_error(actual.dx, expected.dx) < tolerance
    assert relative_error(actual.dweight.ravel(), expected.dweight) < tolerance


def test_a_gpus_parameters_are_read_a_call_later():
    weight = InPlaceABN(1).weight
    assert values_in_transit(weight) is None
    weight += 1
    assert [values_in_transit(weight).item() for _ in range(2)] == [1, 2]
