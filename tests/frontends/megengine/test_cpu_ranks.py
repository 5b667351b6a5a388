"""MegEngine's own distributed interface on CPU ranks. A launch takes seconds, so each runs much."""

import os
import time

import megengine.distributed as dist
import megengine.functional as F
import megengine.module as M
import numpy as np
import pytest
from megengine import Tensor, jit, random
from megengine.autodiff import GradManager
from megengine.core._imperative_rt import bfloat16
from megengine.data import SequentialSampler
from megengine.data.dataset import ArrayDataset
from megengine.distributed import group_barrier, launcher, make_allreduce_cb
from megengine.functional import distributed as collectives

from tests.cli.test_run import listening_addresses
from tests.frontends.megengine.steps import assert_matches, step
from tests.ranks import on_ranks, run_script, try_on_ranks
from tests.reference import sync_batch_norm

SHAPE = (6, 2, 6, 1)


def draw(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(-9, 9, shape).astype("float32")


def only_on_root(value, count):
    return [value, *[None] * (count - 1)]


# What each rank gets from the inputs of all, and the keywords that each is tried with.
AXES = [{}, {"axis": 2}]
DEFINITIONS = {
    "all_reduce_sum": (lambda xs: [sum(xs)] * len(xs), [{}]),
    "all_reduce_max": (lambda xs: [np.max(xs, axis=0)] * len(xs), [{}]),
    "all_reduce_min": (lambda xs: [np.min(xs, axis=0)] * len(xs), [{}]),
    "broadcast": (lambda xs: [xs[0]] * len(xs), [{}]),
    "reduce_sum": (lambda xs: only_on_root(sum(xs), len(xs)), [{}]),
    "all_gather": (lambda xs, axis=0: [np.concatenate(xs, axis)] * len(xs), AXES),
    "gather": (lambda xs, axis=0: only_on_root(np.concatenate(xs, axis), len(xs)), AXES),
    "scatter": (lambda xs, axis=0: np.split(xs[0], len(xs), axis), AXES),
    "reduce_scatter_sum": (lambda xs, axis=0: np.split(sum(xs), len(xs), axis), AXES),
    "all_to_all": (
        lambda xs, split_axis=0, concat_axis=0: [
            np.concatenate(pieces, concat_axis)
            for pieces in zip(*(np.split(x, len(xs), split_axis) for x in xs), strict=True)
        ],
        [{}, {"split_axis": 2, "concat_axis": 1}],
    ),
}


def check_collective(name, group, keywords, format):
    """The gradient is held to differences of the definition, which is linear near the inputs."""

    def define(xs):
        return DEFINITIONS[name][0](xs, **keywords)

    own = group.rank
    xs = [draw(rank).astype("float64") + rank / 8 for rank in range(group.size)]
    ys = define(xs)
    dys = [None if y is None else draw(10 + rank, y.shape) for rank, y in enumerate(ys)]

    def loss(step):
        moved = define([x + step * (rank == own) for rank, x in enumerate(xs)])
        return sum((y * dy).sum() for y, dy in zip(moved, dys, strict=True) if y is not None)

    steps = np.eye(xs[own].size).reshape(-1, *SHAPE) / 16
    expected = np.reshape([(loss(step) - loss(0)) * 16 for step in steps], SHAPE)

    x = Tensor(xs[own], dtype="float32", format=format)
    with GradManager().attach(x) as manager:
        y = getattr(collectives, name)(x, group, **keywords)
        manager.backward(y, None if y is None else Tensor(dys[own], format=y.format))
    assert (y is None) == (ys[own] is None)
    for tensor, value in ((y, ys[own]), (x.grad, expected)):
        if tensor is not None:
            np.testing.assert_array_equal(tensor.numpy(), value, err_msg=f"{name} {keywords}")
    assert x.grad is not None or not expected.any()


def check_other_tensors(rank):
    for dtype in ("int8", "uint8", "int32", "float16", bfloat16):
        x = Tensor(rank + 1).astype(dtype)
        total, largest = collectives.all_reduce_sum(x), collectives.all_reduce_max(x)
        assert (total.shape, total.dtype, total.item(), largest.item()) == ((), x.dtype, 6, 3)
        assert collectives.all_gather(x).tolist() == [1, 2, 3]
    assert collectives.all_reduce_sum(Tensor([2**24 + 1])).item() == 3 * (2**24 + 1)
    assert collectives.all_gather(Tensor(np.zeros((0, 2)))).shape == (0, 2)
    assert collectives.all_reduce_sum(Tensor([1.0]), device="cpu1").device == "cpu1"

    x = Tensor(rank + 1.0)
    with GradManager().attach(x) as outer:
        with GradManager().attach(x) as inner:
            inner.backward(collectives.all_gather(x).sum() ** 3)
        slope, x.grad = x.grad, None
        outer.backward(slope)
    assert (slope.item(), x.grad.item()) == (3 * 3 * 6**2, 9 * 6 * 6)


def check_send_and_receive(rank):
    x = Tensor([1.0, 2.0])
    with GradManager().attach(x) as manager:
        if rank == 2:
            collectives.remote_send(x * 3, 0)
            manager.backward()
            assert x.grad.tolist() == [18, 36]
        elif rank == 0:
            received = collectives.remote_recv(2)
            manager.backward((received**2).sum())
            assert received.tolist() == [3, 6]


def check_traced_collectives(rank):
    for symbolic in (False, True):

        @jit.trace(symbolic=symbolic)
        def step(x):
            collectives.all_reduce_max(x * rank)  # used by no rank
            return collectives.all_reduce_sum(x * 2) + collectives.broadcast(x)

        for start in range(3):
            assert step(Tensor([start + rank + 0.0])).item() == 7 * start + 6
    for option in ("without_host", "capture_as_const", "record_only"):

        @jit.trace(**{option: True})
        def refused(x, option=option):
            with pytest.raises(RuntimeError, match=f"all_reduce_sum needs .* {option}"):
                collectives.all_reduce_sum(x)
            return x

        refused(Tensor([1.0]))


def run_every_collective():
    rank = dist.get_rank()
    pair = dist.new_group([2, 0])
    for name, (_, variants) in DEFINITIONS.items():
        for keywords in variants:
            check_collective(name, dist.WORLD, keywords, "default")
    # These come last: MegEngine matches the ranks' GradManagers by how many each has used.
    for name in DEFINITIONS if rank != 1 else ():
        # It also tells the receivers of these two nothing of the root's format.
        check_collective(name, pair, {}, "default" if name in ("broadcast", "scatter") else "nhwc")
    check_other_tensors(rank)
    check_send_and_receive(rank)
    check_traced_collectives(rank)
    return rank, dist.get_world_size()


def test_collectives_and_their_gradients():
    assert on_ranks(3, run_every_collective) == [(0, 3), (1, 3), (2, 3)]


def dropout_mask():
    return F.dropout(F.ones(64), 0.5).numpy().tobytes()


def check_barrier_and_store(rank, folder):
    if rank == 1:
        time.sleep(0.3)
        (folder / "late").touch()
    group_barrier()
    assert (folder / "late").exists()

    client = dist.get_client()
    client.user_set(f"from {rank}", {"rank": rank, "bytes": b"\0\1"})
    theirs = client.user_pop(f"from {1 - rank}")
    assert (theirs["rank"], theirs["bytes"].data) == (1 - rank, b"\0\1")
    os.environ["MGE_SYNCBN_TIMEOUT"] = "0.05"
    with pytest.raises(TimeoutError, match="no rank set 'from"):
        client.user_get(f"from {1 - rank}")
    del os.environ["MGE_SYNCBN_TIMEOUT"]


def check_launcher(rank):
    server, model = dist.Server(), M.Linear(1, 1)

    @launcher(n_gpus=2, port=server.py_server_port)
    def worker(drawn, given, *, again):
        assert given is model
        return dist.get_rank(), drawn.tolist(), again, dropout_mask()

    random.seed(7)
    first, second = worker(np.array([rank]), model, again=[rank])
    assert (first[:3], second[:3]) == ((0, [0], [0]), (1, [0], [0]))
    assert first[3] != second[3]
    assert launcher(lambda: rank or exit(0))() == [None, 1]
    assert listening_addresses() <= {"0100007F"}
    with pytest.raises(ValueError, match="asks for 4 ranks, but the job has 2"):
        launcher(n_gpus=4)(print)()

    dist.init_process_group("localhost", server.py_server_port, 2, rank, rank)
    with pytest.raises(ValueError, match=f"told rank 0 of 8, but .* rank {rank} of 2"):
        dist.init_process_group("localhost", server.py_server_port, 8, 0, 0)


def check_stock_layer(rank):
    layer = M.SyncBatchNorm(1)
    y = layer(Tensor([[1.0 + 2 * rank]]))
    assert y.item() == pytest.approx(2 * rank - 1, abs=1e-4)
    # MegEngine's own path goes wrong only now and then.
    for seed in range(40):
        xs, dys = draw(seed, (2, 2, 2, 16, 8, 8))
        actual = step(M.SyncBatchNorm(16), xs[rank], dys[rank])
        assert_matches(actual, sync_batch_norm([*xs], dys=[*dys])[rank], absent=["dresidual"])


def train(rank):
    model = M.Linear(3, 2)
    if dist.get_world_size() > 1:
        dist.bcast_list_(model.parameters())
    callbacks = make_allreduce_cb("MEAN") if dist.get_world_size() > 1 else None
    with GradManager().attach(model.parameters(), callbacks) as manager:
        manager.backward(model(F.full((1, 3), rank + 1.0)).sum())
    assert model.weight.grad.tolist() == [[1.5] * 3] * 2
    return model.weight.tolist()


def run_as_a_script_would(folder):
    rank, mask = dist.get_rank(), dropout_mask()
    samples = [k for (k,) in SequentialSampler(ArrayDataset(np.arange(8)))]
    check_barrier_and_store(rank, folder)
    check_stock_layer(rank)
    weight = train(rank)
    check_launcher(rank)
    return samples, mask, weight


def test_what_a_training_script_asks_of_megengine(tmp_path):
    results = on_ranks(2, run_as_a_script_would, tmp_path, env={"TEST_PID": str(os.getpid())})
    samples, masks, weights = zip(*results, strict=True)
    assert [len(each) for each in samples] == [4, 4]
    assert sorted(samples[0] + samples[1]) == list(range(8))
    assert masks[0] != masks[1]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("first", ["", "import mge_syncbn"])
def test_under_another_launcher_the_import_is_enough(tmp_path, first):
    script = tmp_path / "train.py"
    script.write_text(
        f"{first}\n"
        "from megengine import Tensor\n"
        "from megengine.distributed import get_rank, launcher\n"
        "from megengine.functional.distributed import all_reduce_sum\n"
        "import mge_syncbn\n"
        "print(launcher(lambda: (get_rank(), all_reduce_sum(Tensor(2)).item()))(), flush=True)\n"
    )
    finished = run_script(2, script, plain_mpiexec=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("[(0, 4), (1, 4)]") == 2


def reduce_other_shapes():
    collectives.all_reduce_sum(F.ones((2, 3) if dist.get_rank() else (3, 2)))


def test_ranks_that_bring_other_shapes_end_the_job():
    finished = try_on_ranks(2, reduce_other_shapes)
    assert finished.returncode != 0
    assert "shape (2, 3)" in finished.stderr and "shape (3, 2)" in finished.stderr
