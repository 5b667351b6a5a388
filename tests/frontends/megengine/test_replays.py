"""Traces and DTR run ops again, in an order of their own. Ranks must still meet once, in order."""

import functools

import megengine
import megengine.distributed as dist
import megengine.module as M
import numpy as np
import pytest
from megengine import Tensor, jit
from megengine.autodiff import GradManager

from mge_syncbn.module import InPlaceABNSync, SyncBatchNorm
from tests.frontends.megengine.steps import (
    Result,
    assert_matches,
    batch,
    expected_on_ranks,
    forward_and_backward,
    output_of,
    randomized,
    start_python,
    step,
)
from tests.frontends.megengine.test_trace import EVICT_IMAGES, SHAPES, small_model, train
from tests.ranks import on_ranks
from tests.reference import relative_error

TRACES = [
    {},
    {"symbolic": True},
    {"symbolic": True, "sublinear_memory_config": jit.SublinearMemoryConfig()},
    {"symbolic": True, "dtr_config": EVICT_IMAGES},
]


def check_shard(layer, shapes, run):
    """`shapes` has one for each rank."""
    xs, dys = zip(*(batch(shape, k, mean=1e3) for k, shape in enumerate(shapes)), strict=True)
    rank = dist.get_rank()
    expected = expected_on_ranks(layer, xs, dys)[rank]
    assert_matches(step(layer, xs[rank], dys[rank], run=run), expected, absent=["dresidual"])


def evicting_step(layer, x, dy):
    """A CPU reports no memory in use, so DTR evicts nothing unasked. Only rank 0 asks."""
    with GradManager().attach([x, layer.weight, layer.bias]) as manager:
        y = layer(x)
        if dist.get_rank() == 0:
            for tensor in (y, layer.running_mean, layer.running_var):
                tensor._drop()
        manager.backward(y, dy)
    small = (layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var)
    return Result(y, x.grad, None, *small)


def check_dtr():
    """DTR stays on: MegEngine may crash once it is turned off, with its own layers too."""
    megengine.dtr.evictee_minimum_size = 1
    megengine.dtr.enable()
    for kind in (SyncBatchNorm, InPlaceABNSync):
        check_shard(randomized(kind(3)), SHAPES[: dist.get_world_size()], evicting_step)


def test_dtr_recomputes_what_it_evicted():
    output = output_of(start_python(f"from {__name__} import check_dtr; check_dtr()"))
    assert "drop operation will be ignored" not in output


def check_layers_that_one_rank_ignores(options):
    """Rank 1's graph needs nothing of the first layer, and the other two in reverse order."""
    rank, layers = dist.get_rank(), [SyncBatchNorm(1, track_running_stats=False) for _ in range(3)]

    @jit.trace(**options)
    def run(x):
        first, second, third = layers[0](x), layers[1](x * x), layers[2](-x)
        return third * 2 + second if rank else first + second * 2 + third * 4

    for start in (1.0, 2.0, 3.0):
        assert run(Tensor([[start + 2 * rank]])).item() == pytest.approx([1, -1][rank], abs=1e-3)


def replay_on_two_ranks():
    rank, trainings = dist.get_rank(), []
    for backend in ("auto", "portable"):
        layer = randomized(SyncBatchNorm(3, backend=backend))
        traced = jit.trace(forward_and_backward, symbolic=True)
        for shape in SHAPES[1:]:
            for run in (traced, forward_and_backward):
                check_shard(layer, [SHAPES[0], shape], run)
        with pytest.raises(RuntimeError, match=r"a synchronized layer needs .* capture_as_const"):
            jit.trace(layer, capture_as_const=True)(Tensor(batch(SHAPES[0])[0]))
    for options in TRACES:
        check_layers_that_one_rank_ignores(options)
        model, shard = small_model(SyncBatchNorm), slice(rank, None, 2)
        trace = functools.partial(jit.trace, **options)
        trainings.append(train(model, trace, shard, dist.make_allreduce_cb("mean")))
    check_dtr()
    return trainings


def test_traced_and_evicting_ranks_train_as_one_process_does():
    losses, state = train(small_model(M.BatchNorm2d), lambda function: function)
    for first, second in zip(*on_ranks(2, replay_on_two_ranks), strict=True):
        assert np.mean([first[0], second[0]], axis=0) == pytest.approx(losses, rel=1e-5)
        np.testing.assert_equal(first[1], second[1])
        for name, value in state.items():
            assert relative_error(first[1][name], value) < 1e-5, name
