"""Real MPI ranks. A launch takes seconds, so each one runs many cases."""

import copy
import time

import numpy as np
import pytest
from megengine import Tensor, jit

from mge_syncbn import distributed
from mge_syncbn.module import InPlaceABN, InPlaceABNSync, NaiveSyncBatchNorm, SyncBatchNorm
from tests import semantics
from tests.frontends.megengine.steps import (
    assert_matches,
    batch,
    check_step,
    expected_on_ranks,
    forward_and_backward,
    randomized,
    step,
)
from tests.frontends.megengine.test_second_order import check_penalty, penalty_gradients
from tests.frontends.megengine.test_semantics import check_case
from tests.megengine_group import stand_in_group
from tests.ranks import on_ranks, try_on_ranks

BACKENDS = ("auto", "portable")
UNEVEN = [(3, 3, 4, 5), (1, 3, 1, 1), (6, 3, 2, 7), (2, 3, 3, 3)]
SOME_EMPTY = [(0, 3, 4, 5), (4, 3, 2, 2), (2, 3, 0, 3), (1, 3, 1, 2)]


def check_shards(layer, shapes, members, mean=0.5, has_residual=False, constant_on=()):
    """Returns the bits of the running statistics, which all members must share."""
    rank = distributed.get_rank()
    own = members.index(rank)
    xs, dys = zip(*(batch(shapes[k], k, mean + k) for k in members), strict=True)
    residuals = [batch(shapes[k], 9)[0] for k in members] if has_residual else None
    expected = expected_on_ranks(layer, xs, dys, residuals)[own]
    actual = step(
        layer,
        xs[own],
        dys[own],
        residuals and residuals[own],
        x_needs_gradient=rank not in constant_on,
    )
    absent = ["dresidual"] * (not has_residual) + ["dx"] * (rank in constant_on)
    assert_matches(actual, expected, absent=absent)
    return actual.running_mean.tobytes() + actual.running_var.tobytes()


def synchronized_layers(backend):
    world = list(range(distributed.get_world_size()))

    def layer(kind=SyncBatchNorm, **options):
        return randomized(kind(3, backend=backend, **options))

    return [
        check_shards(layer(), UNEVEN, world),
        check_shards(layer(), UNEVEN, world, mean=1e4),
        check_shards(copy.deepcopy(layer()), SOME_EMPTY, world, mean=1e4),
        check_shards(layer(), UNEVEN, world, constant_on=[1]),
        check_shards(layer(activation="relu"), SOME_EMPTY, world, has_residual=True),
        check_shards(layer(InPlaceABNSync), UNEVEN, world),
        check_shards(layer(InPlaceABNSync), SOME_EMPTY, world, mean=1e4),
        check_shards(layer(NaiveSyncBatchNorm), UNEVEN, world, mean=1e4),
        check_shards(layer(NaiveSyncBatchNorm, stats_mode="N"), SOME_EMPTY, world),
    ]


def one_rank_alone(backend):
    """Any collective here would find no partner."""
    arrays = batch(UNEVEN[0])
    check_step(randomized(InPlaceABN(3, backend=backend)), *arrays)
    check_step(randomized(SyncBatchNorm(3, freeze=True, backend=backend)), *arrays)
    for layer in (SyncBatchNorm(3, backend=backend), InPlaceABNSync(3, backend=backend)):
        layer.eval()
        check_step(randomized(layer), *arrays)
    with pytest.raises(ValueError, match="cannot weigh an empty batch"):
        NaiveSyncBatchNorm(3, backend=backend)(Tensor(batch(SOME_EMPTY[0])[0]))


def penalty_case(backend):
    layer = randomized(SyncBatchNorm(3, activation="silu", backend=backend))
    return layer, *zip(*(batch(shape, k) for k, shape in enumerate(UNEVEN[:2])), strict=True)


def traced_on_one_rank_only():
    rank, layer = distributed.get_rank(), randomized(SyncBatchNorm(3))
    run = jit.trace(forward_and_backward) if rank else forward_and_backward
    for seed in range(3):
        xs, dys = zip(*(batch(UNEVEN[0], 2 * seed + k) for k in range(2)), strict=True)
        expected = expected_on_ranks(layer, xs, dys)[rank]
        assert_matches(step(layer, xs[rank], dys[rank], run=run), expected, absent=["dresidual"])


def two_ranks():
    rank, statistics, penalties = distributed.get_rank(), [], []
    for backend in BACKENDS:
        if rank == 0:
            one_rank_alone(backend)
        for case in semantics.cases(ranks=2).values():
            check_case(case, rank, backend)
        statistics += synchronized_layers(backend)
        with stand_in_group() as collectives:
            through_megengine = synchronized_layers(backend)
        assert len(collectives) == 2 * len(through_megengine)
        assert through_megengine == statistics[-len(through_megengine) :]
        layer, xs, dys = penalty_case(backend)
        penalties.append(penalty_gradients(layer, xs[rank], dys[rank]))
        layer.weight.grad = None
        with stand_in_group():
            np.testing.assert_equal(penalty_gradients(layer, xs[rank], dys[rank]), penalties[-1])
    traced_on_one_rank_only()
    return statistics, penalties


def test_two_ranks():
    statistics, penalties = zip(*on_ranks(2, two_ranks), strict=True)
    assert statistics[0] == statistics[1]
    for backend, gradients in zip(BACKENDS, zip(*penalties, strict=True), strict=True):
        check_penalty(*penalty_case(backend), gradients)


def world_and_overlapping_groups():
    rank, size = distributed.get_rank(), distributed.get_world_size()
    statistics = {}
    for members in (list(range(size)), [0, 1], [2, 1], [size - 1, 0, 1], [2]):
        group = distributed.new_group(members)
        for backend in BACKENDS if rank in members else ():
            layer = copy.deepcopy(randomized(SyncBatchNorm(3, group=group, backend=backend)))
            statistics[str(members), backend] = [
                check_shards(layer, shapes, members, mean=1e3) for shapes in (UNEVEN, SOME_EMPTY)
            ]
    return statistics


def test_four_ranks_and_sub_groups():
    results = on_ranks(4, world_and_overlapping_groups)
    assert len(results[1]) == 8
    for statistics in results:
        for key in statistics.keys() & results[1].keys():
            assert statistics[key] == results[1][key]


def beside_the_scripts_own_mpi_calls():
    from mpi4py import MPI

    rank, layer = distributed.get_rank(), SyncBatchNorm(1)
    x = Tensor([[1.0 + 2 * rank]])
    outputs = []
    for index in range(500):
        outputs.append(layer(x))
        assert MPI.COMM_WORLD.allreduce(index) == 2 * index
    time.sleep(0.3 * rank)  # so that rank 0 finalizes with exchanges still in its queue
    outputs += [layer(x), layer(x)]
    MPI.Finalize()
    return [y.item() for y in outputs]


@pytest.mark.parametrize("thread_level", ["multiple", "funneled"])
def test_a_script_may_use_mpi_itself_and_finalize_it(thread_level):
    env = {"MPI4PY_RC_THREAD_LEVEL": thread_level}
    first, second = on_ranks(2, beside_the_scripts_own_mpi_calls, env=env)
    np.testing.assert_allclose([first, second], [[-0.999995] * 502, [0.999995] * 502], atol=1e-6)


def layers_of_different_widths():
    channels = 3 + distributed.get_rank()
    step(SyncBatchNorm(channels), *batch((4, channels, 2)))
    print("returned")


def test_ranks_that_disagree_about_the_layer_end_the_job():
    finished = try_on_ranks(2, layers_of_different_widths)
    assert finished.returncode != 0 and "returned" not in finished.stdout
    for words in ("3 channels", "4 channels", "forward", "rank"):
        assert words in finished.stderr


def layers_of_one_width(backend):
    if distributed.get_rank() == 0:
        SyncBatchNorm(3)
    common = SyncBatchNorm(3, backend=backend)
    layers = [SyncBatchNorm(3, backend=backend) for _ in range(2)]
    step(common, *batch((4, 3, 2)))
    print("agreed", flush=True)
    step(layers[distributed.get_rank()], *batch((4, 3, 2)))
    print("returned")


@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_of_one_width_are_told_apart(backend):
    finished = try_on_ranks(2, layers_of_one_width, backend)
    assert finished.returncode != 0 and finished.stdout.split() == ["agreed"] * 2
    assert "built at test_ranks.py" in finished.stderr and "number 2" in finished.stderr


def fail_in_the_queue_and_exit():
    x = Tensor(np.ones((2, 1, 3), "float32"))
    SyncBatchNorm(1)(x)
    if distributed.get_rank() == 1:
        _ = x @ x  # MegEngine reports these shapes only when it is next waited for


def test_a_failure_that_only_the_exit_uncovers_ends_the_job():
    finished = try_on_ranks(2, fail_in_the_queue_and_exit)
    assert finished.returncode != 0
    assert "work that rank 1 had queued failed" in finished.stderr
