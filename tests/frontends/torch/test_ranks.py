"""Real processes. Each `check_` function runs on every rank of a job."""

import copy
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.autograd import grad
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mge_syncbn.comm.torch import SavedGroup
from mge_syncbn.frontends.torch.launch import _Bound
from mge_syncbn.torch import (
    InPlaceABN,
    InPlaceABNSync,
    NaiveSyncBatchNorm,
    SyncBatchNorm,
    convert_sync_batchnorm,
    sync_batch_norm,
)
from tests import semantics
from tests.frontends.torch import steps
from tests.frontends.torch.job import jobs_of
from tests.frontends.torch.steps import array, check_case, expected_step, random, step, trained
from tests.random_graphs import RandomGraph
from tests.ranks import HANG_SECONDS, ROOT
from tests.reference import relative_error


@contextmanager
def collectives():
    """The labels of the messages sent meanwhile."""
    labels, run = [], _Bound.run

    def counted(bound, call, operands):
        slots = run(bound, call, operands)  # raises for operands that must be copied first
        if call.transport:
            labels.append(bound._program.label(call))
        return slots

    with mock.patch.object(_Bound, "run", counted):
        yield labels


def check_shards(layer, rank, shapes, dtype=torch.float32, mean=0, run=None, tolerance=None):
    xs = [random(shape, dtype, seed=k) + mean + k for k, shape in enumerate(shapes)]
    dys = [random(shape, dtype, seed=9 + k) for k, shape in enumerate(shapes)]
    expected = expected_step(layer, xs, dys)[rank]
    x = xs[rank].movedim(1, -1).contiguous().movedim(-1, 1) if rank else xs[rank]
    actual = step(layer, x, dys[rank], run=run)
    steps.assert_close(actual, expected, tolerance or steps.TOLERANCES[dtype])


UNEVEN = [(1, 3, 4, 5), (6, 3, 2, 3)]


def check_small_cases(rank):
    for case in semantics.cases(ranks=2).values():
        with collectives() as sent:
            if rank not in case.idle:
                check_case(case, rank)
        assert len(sent) == 2 * case.training


def check_uneven_and_empty_shards(rank):
    for shapes in (UNEVEN, [(0, 3, 4, 5), (6, 3, 2, 3)], [(2, 3, 7), (2, 3, 0)]):
        layer = trained(SyncBatchNorm(3, momentum=None))
        check_shards(layer, rank, shapes, mean=1e4)
        states = [None, None]
        dist.all_gather_object(states, layer.state_dict())
        assert_close(*states, rtol=0, atol=0)
    check_shards(trained(SyncBatchNorm(3)), rank, UNEVEN, torch.bfloat16)


def check_variants(rank):
    for layer in (
        SyncBatchNorm(3, activation="relu"),
        InPlaceABNSync(3, activation_param=0.5),
        NaiveSyncBatchNorm(3),
        NaiveSyncBatchNorm(3, stats_mode="N"),
    ):
        for training in (True, False):
            with collectives() as sent:
                check_shards(trained(layer).train(training), rank, UNEVEN)
            assert len(sent) == 2 * training
    with collectives() as sent:
        check_shards(trained(InPlaceABN(3, activation_param=0.5)), 0, [UNEVEN[rank]])
        check_shards(
            SyncBatchNorm(3, track_running_stats=False, affine=False).eval(), 0, [UNEVEN[rank]]
        )
    assert not sent
    with pytest.raises(ValueError, match="empty batch"):
        NaiveSyncBatchNorm(3)(torch.empty(0, 3))


def check_second_order(rank):
    whole, dy = (random((5, 3, 4), torch.float64, seed) for seed in (0, 1))
    rows = slice(0, 1) if rank else slice(1, 5)

    def penalty_gradients(norm, x, dy):
        x, weight = x.clone().requires_grad_(), random((3,), torch.float64).requires_grad_()
        (dx,) = grad(F.silu(norm(x, None, None, weight, None, True)), x, dy, create_graph=True)
        return grad(dx.square().sum(), (x, weight))

    dx, dweight = penalty_gradients(sync_batch_norm, whole[rows], dy[rows])
    dist.all_reduce(dweight)
    joined = penalty_gradients(F.batch_norm, whole, dy)
    assert_close((dx, dweight), (joined[0][rows], joined[1]))


def check_ddp(rank):
    alone = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten()),
        *(nn.Linear(16, 5, bias=False), nn.BatchNorm1d(5, momentum=None), nn.Linear(5, 1)),
    )
    model = convert_sync_batchnorm(copy.deepcopy(alone), fuse=True)
    run = DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, alone)]
    for seed in range(3):
        x, target = random((8, 2, 4, 4), seed=seed), random((8, 1), seed=seed)
        rows = slice(0, 3) if rank else slice(3, 8)
        # The wrapper averages over ranks.
        (F.mse_loss(run(x[rows]), target[rows], reduction="sum") * 2 / 8).backward()
        F.mse_loss(alone(x), target).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model.state_dict(), alone.state_dict())


def check_compiled_collectives_keep_their_order(rank):
    group = dist.new_group([0, 1])
    layers = [SyncBatchNorm(c, track_running_stats=False, process_group=group) for c in (1, 2, 3)]

    def branches(x):
        outputs = [layer(x[:, : layer.num_features]) for layer in layers]
        return outputs[2].sum(1) * outputs[0].sum(1)  # the second is unused

    found, orders = [], []
    compiled = (
        torch.compile(branches, fullgraph=True, backend=b) for b in ("aot_eager", "inductor")
    )
    for run in (branches, *compiled):
        x = random((2 + rank, 3, 4), seed=rank).requires_grad_()
        with collectives() as sent:
            y = run(x)
            found.append((y, grad(y.sum(), x)))
        orders.append(sent)
    assert_close(found[1:], found[:1] * 2)
    assert len(sent) == 5 and orders == [sent] * 3


def check_compiled_shapes_and_checkpoints(rank):
    layer = trained(SyncBatchNorm(3, activation="elu"))
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for shapes in (UNEVEN, [(0, 3, 4, 5), (4, 3, 5, 6)]):
        check_shards(layer, rank, shapes, run=run)
    layer = trained(SyncBatchNorm(3, track_running_stats=False))

    def region(x):
        return checkpoint(layer, x, use_reentrant=False)

    for run in (region, torch.compile(region, fullgraph=True, backend="aot_eager")):
        with collectives() as sent:
            check_shards(layer, rank, UNEVEN, run=run)
        assert len(sent) == 3


def check_a_graph_traced_for_one_rank_is_refused(rank):
    layer, x = SyncBatchNorm(3), random((4, 3))
    with mock.patch.object(dist, "is_initialized", lambda: False):
        program = torch.export.export(layer, (x,))
    with pytest.raises(RuntimeError, match="traced for 1 rank"):
        program.module()(x)


def check_subgraphs_with_all_reduce(rank):
    for seed in range(3):
        graph = RandomGraph(seed, synchronized=True)
        shards = [graph.inputs((2 + k, 3, 4), "float64", seed=k) for k in range(2)]
        inputs = [torch.from_numpy(a).requires_grad_() for a in shards[rank]]
        outputs = graph.op(*inputs)
        for actual, expected in zip(outputs, graph.evaluate_on_ranks(shards)[rank], strict=True):
            assert relative_error(array(actual), expected, floor=1) < 1e-5

        def loss(factor, graph=graph, shards=shards):
            moved = [[a * factor for a in shard] for shard in shards]
            return sum(each[0].sum() for each in graph.evaluate_on_ranks(moved))

        gradients = grad(outputs[0].sum(), inputs, materialize_grads=True)
        slope = sum((g * a).sum() for g, a in zip(gradients, inputs, strict=True)).detach()
        dist.all_reduce(slope)
        assert slope == pytest.approx((loss(1 + 1e-6) - loss(1 - 1e-6)) / 2e-6, rel=1e-4, abs=1e-4)


def check_sub_groups(rank):
    outer, last = dist.new_group([0, 2]), dist.new_group([1, 2])
    for group, ranks in ((outer, [0, 2]), (last, [1, 2])):
        layer = convert_sync_batchnorm(trained(nn.BatchNorm2d(3)), process_group=group)
        if rank in ranks:
            check_shards(layer, ranks.index(rank), UNEVEN)
        else:
            with pytest.raises(ValueError, match=f"rank {rank} is not in"):
                layer(random((4, 3)))
    check_shards(trained(SyncBatchNorm(3)), rank, [*UNEVEN, (0, 3, 1, 1)])
    with pytest.raises(TypeError, match="ProcessGroup"):
        SyncBatchNorm(3, process_group=[0, 1])(random((4, 3)))


def check_copies_keep_their_group(rank):
    dist.new_group([0, 2])
    group = dist.new_group([0, 2])
    world = copy.deepcopy(SyncBatchNorm(3, process_group=dist.group.WORLD))
    check_shards(world, rank, [*UNEVEN, (2, 3, 1, 1)])
    layer = trained(InPlaceABNSync(3, activation_param=0.5, group=group))
    saved = [pickle.dumps(layer)]
    dist.broadcast_object_list(saved)
    if rank == 1:
        with pytest.raises(ValueError, match=r"ranks \[0, 2\], and rank 1"):
            pickle.loads(saved[0])(random((4, 3)))
        return
    for twin in (copy.deepcopy(layer), pickle.loads(saved[0])):
        assert twin.process_group is group
        check_shards(twin, rank // 2, UNEVEN)
    twin.process_group = SavedGroup("loaded before the group was made", (0, 2))
    check_shards(twin, rank // 2, UNEVEN)
    run = torch.compile(twin, fullgraph=True, backend="aot_eager")
    check_shards(twin, rank // 2, UNEVEN, run=run)
    dist.destroy_process_group(group)
    assert copy.deepcopy(layer).process_group.ranks == ()


JOBS = {
    2: [
        check_small_cases,
        check_uneven_and_empty_shards,
        check_variants,
        check_second_order,
        check_ddp,
        check_compiled_collectives_keep_their_order,
        check_compiled_shapes_and_checkpoints,
        check_a_graph_traced_for_one_rank_is_refused,
        check_subgraphs_with_all_reduce,
    ],
    3: [check_sub_groups, check_copies_keep_their_group],
}


failures, test_on_every_rank = jobs_of(JOBS)


def test_a_saved_group_is_local_in_a_single_process():
    layer = trained(SyncBatchNorm(3, process_group=SavedGroup("1", (2, 3))))
    check_shards(pickle.loads(pickle.dumps(layer)), 0, UNEVEN[:1])


def test_the_example_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--standalone", "--local-addr", "127.0.0.1"]
    finished = subprocess.run(
        [*launcher, *loopback, ROOT / "examples" / "torch_ddp.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert finished.returncode == 0, finished.stderr
    rows = [line.split() for line in finished.stdout.splitlines()[1:]]
    ours, alone = ([float(row[column]) for row in rows] for column in (1, 2))
    assert ours == pytest.approx(alone, abs=1e-3) and ours[-1] < ours[0] / 2
