"""Ranks that disagree, run out of data, or lie on several hosts. Each check runs on every rank."""

import copy
import functools
import gc
import pickle
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from bench.stand_in import as_on_a_card
from mge_syncbn.comm.verdicts import VERDICTS_AT_ONCE
from mge_syncbn.frontends.torch import transports
from mge_syncbn.frontends.torch.transports import transport_for
from mge_syncbn.frontends.torch.wire import FIRST_ROOM
from mge_syncbn.passes.headers import Header
from mge_syncbn.runtime.cpu import cpu
from mge_syncbn.torch import (
    InPlaceABNSync,
    NaiveSyncBatchNorm,
    SyncBatchNorm,
    active_group,
    convert_sync_batchnorm,
    inplace_abn,
    inplace_abn_sync,
    joinable,
    set_active_group,
)
from tests.frontends.torch import test_ranks
from tests.frontends.torch.job import jobs_of, leave_job
from tests.frontends.torch.steps import assert_unchanged, random, state_of, trained
from tests.frontends.torch.test_ranks import check_shards
from tests.hosts import on_another_host
from tests.passes.test_messages import about_the_mean
from tests.ranks import HANG_SECONDS

CPU = torch.device("cpu")


def on_each_transport(check):
    """Runs `check(rank, group)` through the mailbox, and then through gloo."""

    @functools.wraps(check)
    def run(rank):
        for is_one_host in (True, False):
            group = dist.new_group()
            with on_another_host(not is_one_host):
                assert transport_for(group, CPU).has_mailbox == is_one_host
            check(rank, group)

    return run


def assert_refused(layer, x, *words):
    state = state_of(layer)
    with pytest.raises(RuntimeError) as raised:
        layer(x)
    assert all(word in str(raised.value) for word in words), raised.value
    assert_unchanged(layer, state)


@on_each_transport
def check_layers_of_one_width_are_told_apart(rank, group):
    x = random((4, 3, 2))
    model = nn.ModuleDict({"left": nn.BatchNorm1d(3), "right": nn.BatchNorm1d(3)})
    left, right = convert_sync_batchnorm(model, group).values()
    assert_refused([left, right][rank], x, "left", "right", "rank 0", "rank 1")
    compiled = torch.compile([left, right][rank], fullgraph=True, backend="aot_eager")
    assert_refused(compiled, x, "left", "right")

    layers = [SyncBatchNorm(3, process_group=group) for _ in range(2)]
    assert_refused(layers[rank], x, "test_exchange.py", "number 2")
    first = SyncBatchNorm(3, process_group=group)
    second = SyncBatchNorm(3, process_group=group)
    assert_refused([first, second][rank], x, "test_exchange.py")
    check_shards(first, rank, [(2, 3, 2)] * 2)


@on_each_transport
def check_other_widths_variants_and_directions(rank, group):
    def layer(width=3, kind=SyncBatchNorm, **options):
        return kind(width, process_group=group, **options)

    x = random((4, 3))
    for wide in (5, 2 * FIRST_ROOM):
        width = [3, wide][rank]
        assert_refused(layer(width), random((4, width)), "3 channels", f"{wide} channels")
    assert_refused(layer(kind=[SyncBatchNorm, NaiveSyncBatchNorm][rank]), x, "stats_mode")
    assert_refused(layer(activation=["relu", "silu"][rank]), x, "relu", "silu")
    assert_refused(layer(), x.to([torch.float32, torch.bfloat16][rank]), "float32", "bfloat16")

    plain = layer(affine=False)
    y = plain(x.clone().requires_grad_(rank == 0))
    with pytest.raises(RuntimeError, match=r"(forward.*backward|backward.*forward) pass"):
        y.sum().backward() if rank == 0 else plain(x)


class Trainer:
    def __init__(self, rank, build):
        if rank == 0:
            self.model = build()
        dist.barrier()
        if rank != 0:
            self.model = build()


@on_each_transport
def check_extra_layers_on_one_rank_raise_no_alarm(rank, group):
    def network():
        return nn.Sequential(*(SyncBatchNorm(3, process_group=group) for _ in range(2)))

    if rank == 0:
        extra = network()
    model = Trainer(rank, network).model
    for _ in range(2):
        if rank == 0:
            extra.eval()(random((4, 3)))
            model, extra = copy.deepcopy(model), network()
            convert_sync_batchnorm(nn.Sequential(extra, model), group)
        check_shards(model[1], rank, [(2, 3), (3, 3)])


@on_each_transport
def check_fusion_on_one_rank_only(rank, group):
    stock = nn.Sequential(trained(nn.BatchNorm1d(3)), nn.SiLU())
    model = convert_sync_batchnorm(copy.deepcopy(stock), group, fuse=rank == 0)
    x, rows = random((6, 3, 2)).requires_grad_(), slice(3 * rank, 3 * rank + 3)
    (expected,) = torch.autograd.grad(stock(x).square().sum(), x)
    assert_close(torch.autograd.grad(model(x[rows]).square().sum(), x)[0][rows], expected[rows])


def check_in_place_abn_may_keep_x_on_one_rank_only(rank):
    layer = trained(InPlaceABNSync(3, activation_param=0.5))
    with mock.patch("mge_syncbn.frontends.torch.layer.must_keep_input", lambda *_: rank == 0):
        check_shards(layer, rank, [(2, 3, 4), (3, 3, 4)])


def check_equal_blocks_share_a_compiled_graph(rank):
    blocks = convert_sync_batchnorm(nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(3))))
    first, *others = (torch.compile(block, fullgraph=True, backend="aot_eager") for block in blocks)
    check_shards(blocks[0], rank, [(2, 3)] * 2, run=first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for block, run in zip(blocks[1:], others, strict=True):
            check_shards(block, rank, [(2, 3)] * 2, run=run)


@on_each_transport
def check_join(rank, group):
    width = FIRST_ROOM  # its message outgrows the room while a rank stands in
    for counts, is_first in (((0, 2), False), ((3, 2), True), ((2, 2), False)):
        torch.manual_seed(0)
        alone = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
        model = convert_sync_batchnorm(copy.deepcopy(alone.double()), group)
        wrapper = DistributedDataParallel(model, process_group=group)
        listed = [joinable(model), wrapper] if is_first else [wrapper, joinable(wrapper)]
        with Join(listed):
            for step in range(counts[rank]):
                wrapper.zero_grad()
                wrapper(random((3, 2), torch.float64, 2 * step + rank)).sin().sum().backward()
        for step in range(max(counts)):
            seeds = [2 * step + k for k in range(2) if step < counts[k]]
            batch = torch.cat([random((3, 2), torch.float64, seed) for seed in seeds])
            alone.zero_grad()
            (alone(batch).sin().sum() / 2).backward()
        assert_close(model.state_dict(), alone.state_dict())
        if counts[rank] == max(counts):
            assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)))


def check_join_with_sub_groups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3, 4], [5], [6, 7])]
    group = next(group for group in groups if isinstance(group, dist.ProcessGroup))
    layer = SyncBatchNorm(1, momentum=None, process_group=group)
    wrapper = DistributedDataParallel(layer, broadcast_buffers=False)
    with on_another_host(rank < 5), Join([wrapper, joinable(wrapper)]):
        for _ in range(1 + rank % 2):
            wrapper(torch.tensor([[rank - 1.0], [rank + 1.0]])).sum().backward()
    if rank % 2:  # the mean of its group's ranks, and then its own alone
        first = sum(dist.get_process_group_ranks(group)) / group.size()
        assert layer.running_mean.item() == pytest.approx((first + rank) / 2)
    dist.barrier(dist.new_group())


def check_a_dropped_wrapper_goes_at_once(rank):
    """In a cycle it would outlive its group, and PyTorch 2.11 could hang at exit."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
    wrapper = DistributedDataParallel(convert_sync_batchnorm(model))
    joinable(wrapper)
    wrapper = pickle.loads(pickle.dumps(copy.deepcopy(wrapper)))
    with Join([wrapper, layers := joinable(wrapper)]):
        for _ in range(1 + rank):
            wrapper(random((4, 3))).sum().backward()
    gc.disable()
    dropped, wrapper = weakref.ref(wrapper), None
    is_gone = dropped() is None
    gc.enable()
    assert is_gone
    with pytest.raises(RuntimeError, match="no longer exists"):
        _ = layers.join_device


def check_only_active_ranks_take_part(rank):
    layer, x = InPlaceABNSync(3), random((4, 3, 5), seed=rank)
    assert active_group(False) is None and active_group(True) is dist.group.WORLD
    local = inplace_abn(x.clone(), layer.weight, layer.bias, None, None)
    joined = inplace_abn_sync(x.clone(), layer.weight, layer.bias, None, None)
    assert_close(joined, layer(x.clone()))
    assert not torch.allclose(local, joined, atol=1e-3)
    set_active_group(nn.Sequential(layer), active_group(rank == 1))
    if rank == 1:
        assert_close(layer(x.clone()), local)


def check_a_changed_timeout_holds(rank):
    group = dist.new_group(timeout=timedelta(seconds=HANG_SECONDS))
    layer, x = SyncBatchNorm(3, process_group=group), random((4, 3))
    layer(x)
    with mock.patch.object(transports, "timeout_of", lambda *_: timedelta(seconds=0.25)):
        if rank == 0:
            assert_refused(layer, x, "rank 1 did not come within 0.25 s")
    dist.barrier()


def check_fake_tensors_send_nothing(rank):
    layer = SyncBatchNorm(3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(torch.empty(2 + rank, 3)).shape == (2 + rank, 3)


def check_a_gpu_reads_its_verdicts_later(rank):
    """With a GPU's wire and a CPU's kernels."""
    x, group = random((4, 3)), dist.new_group()
    with as_on_a_card(cpu(1)):
        for width, others in ((3, 0), (2 * FIRST_ROOM, 0), (3, VERDICTS_AT_ONCE - 1)):
            common = SyncBatchNorm(3, process_group=group)
            odd = trained(SyncBatchNorm([3, width][rank], process_group=group))
            odd.layer_name, state = f"number {rank}", state_of(odd)
            assert all(common(x).isfinite().all() for _ in range(others))
            assert odd(random((4, odd.num_features))).isnan().all()
            assert_unchanged(odd, state)
            later = []
            with pytest.raises(RuntimeError, match=f"layer number {rank}.* number {1 - rank}"):
                later.extend(common(x) for _ in range(2 * VERDICTS_AT_ONCE))
            assert_close(later, [common(x)] * len(later))
            group = dist.new_group()


def check_a_gpu_that_stands_in_hears_of_a_disagreement(rank):
    group = dist.new_group([0, 1, 2])
    if rank > 2:
        return
    layer, x = SyncBatchNorm(3, process_group=group), random((4, 3))
    layer.layer_name = f"number {rank}"
    with as_on_a_card(cpu(1)), pytest.raises(RuntimeError, match=r"number 0.* 1|number 1.* 0"):
        for _ in range(1 + 2 * VERDICTS_AT_ONCE):
            layer(x) if rank < 2 else transport_for(group, CPU).stand_in()


@on_each_transport
def check_a_first_call_in_inference_mode(rank, group):
    layer = SyncBatchNorm(3, process_group=group)
    with torch.inference_mode():
        layer(random((4, 3)))
    check_shards(layer, rank, [(2, 3), (3, 3)])


def check_an_interrupted_collective_raises(rank):
    layer = trained(SyncBatchNorm(3, process_group=dist.new_group()))
    state, interrupted = state_of(layer), mock.Mock(side_effect=KeyboardInterrupt)
    patch = mock.patch.object(dist, "all_reduce", interrupted)
    with on_another_host(), patch, pytest.raises(KeyboardInterrupt):
        layer(random((4, 3)))
    assert_unchanged(layer, state)
    check_shards(layer, rank, [(2, 3), (3, 3)])


def check_every_kind_of_message_between_hosts(rank):
    """Several in one call, and rows that cannot be added, in memory that held other messages."""
    distance = about_the_mean("Distance", lambda f, n, d: f("*", n, f("abs", d)))
    with on_another_host():
        test_ranks.check_uneven_and_empty_shards(rank)
        test_ranks.check_second_order(rank)
        test_ranks.check_subgraphs_with_all_reduce(rank)
        for width in (3, FIRST_ROOM, 3):
            counts, means = (random((2, width), torch.float64, seed).abs() for seed in (0, 1))
            centre, total = distance(counts, counts[rank], means[rank])
            assert_close(centre[0], (counts * means).sum(0) / counts.sum(0))
            assert_close(total[0], (counts * (means - centre).abs()).sum(0))
    assert not transport_for(dist.group.WORLD, CPU).has_mailbox


def check_eight_ranks_on_two_hosts(rank):
    shapes = [((3 * k) % 4, 600, 2 + k) for k in range(8)]
    neighbours, lengths, all_reduce = dist.new_group(range(5)), [], dist.all_reduce

    def measured(tensor, group):
        lengths.append(len(tensor))
        all_reduce(tensor, group=group)

    with on_another_host(rank >= 5), mock.patch.object(dist, "all_reduce", measured):
        for dtype in (torch.float32, torch.float64):
            layer, states = trained(SyncBatchNorm(600, dtype=dtype)), [None] * 8
            check_shards(layer, rank, shapes, dtype, mean=100, tolerance=1e-5)
            dist.all_gather_object(states, layer.state_dict())
            assert_close(states, states[:1] * 8, rtol=0, atol=0)
        assert lengths[:3] == [Header.END + FIRST_ROOM, Header.END + 1201, Header.END + 1201]
        assert max(lengths) == Header.END + 9 * 600 + 5  # float64 input, whatever the ranks
        lengths.clear()
        if rank < 5:
            check_shards(SyncBatchNorm(600, process_group=neighbours), rank, shapes[:5])
        assert not lengths


failures, test_on_every_rank = jobs_of(
    {
        2: [
            check_layers_of_one_width_are_told_apart,
            check_other_widths_variants_and_directions,
            check_extra_layers_on_one_rank_raise_no_alarm,
            check_fusion_on_one_rank_only,
            check_in_place_abn_may_keep_x_on_one_rank_only,
            check_equal_blocks_share_a_compiled_graph,
            check_join,
            check_a_dropped_wrapper_goes_at_once,
            check_only_active_ranks_take_part,
            check_a_changed_timeout_holds,
            check_fake_tensors_send_nothing,
            check_a_gpu_reads_its_verdicts_later,
            check_every_kind_of_message_between_hosts,
            check_a_first_call_in_inference_mode,
            check_an_interrupted_collective_raises,
        ],
        8: [
            check_a_gpu_that_stands_in_hears_of_a_disagreement,
            check_join_with_sub_groups,
            check_eight_ranks_on_two_hosts,
        ],
    }
)


def test_nothing_of_ours_keeps_a_destroyed_world(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    world = weakref.ref(active_group(True))
    transport_for(world(), CPU)
    leave_job()
    assert world() is None


def test_joinable_needs_a_wrapper():
    with pytest.raises(TypeError, match="one DistributedDataParallel, and found 0"):
        joinable(SyncBatchNorm(3))
