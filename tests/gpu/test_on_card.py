"""The PyTorch layer on a real GPU, against float64 on the same GPU. Skipped without one.

`rehearsal` runs them on the simulator, with small tensors.
"""

import copy
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from tests.calls import TOLERANCES
from tests.gpu.card import DEVICE, has_card
from tests.ranks import ROOT

if not has_card():
    pytest.skip("needs an NVIDIA GPU, and PyTorch built for it", allow_module_level=True)

import torch
from torch import distributed as dist
from torch import nn

from mge_syncbn import torch as fused
from mge_syncbn.comm.verdicts import VERDICTS_AT_ONCE
from mge_syncbn.torch import InPlaceABN, SyncBatchNorm, convert_sync_batchnorm, sync_batch_norm

IS_REHEARSAL = DEVICE == "cpu"
SPLIT = (16, 3, 6, 6) if IS_REHEARSAL else (16, 24, 56, 56)  # several parts in both layouts
fails_in_a_rehearsal = pytest.mark.xfail(IS_REHEARSAL, reason="no card", raises=AssertionError)
both_layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def inputs(shape, dtype="float32", layout=torch.contiguous_format, seed=0, device=DEVICE):
    """x and dy."""
    generator = torch.Generator(device).manual_seed(seed)
    x, dy = torch.randn((2, *shape), generator=generator, device=device)
    return [t.to(getattr(torch, dtype), memory_format=layout, copy=True) for t in (x + 3, dy)]


def layers(channels, device=DEVICE, **options):
    """Ours, and PyTorch's in float64."""
    ours = SyncBatchNorm(channels, **options)
    with torch.no_grad():
        ours.weight.copy_(torch.linspace(0.5, 2, channels))
        ours.bias.copy_(torch.linspace(-1, 1, channels))
    exact = nn.BatchNorm2d(channels, **options)
    exact.load_state_dict(ours.state_dict())
    return ours.to(device), exact.to(device, torch.float64)


def step(layer, x, dy):
    """y, dx, dweight, dbias and the buffers."""
    x = x.detach().requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy)
    return [y.detach(), *gradients, *layer.buffers()]


def assert_close(actual, expected, dtype="float32"):
    for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        error = (found.double() - wanted).abs().max().item()
        assert error <= TOLERANCES[dtype] * wanted.abs().max().item(), index


def assert_equal(actual, expected):
    assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))


def check(shape, dtype="float32", layout=torch.contiguous_format, device=DEVICE, **options):
    shape = SPLIT if IS_REHEARSAL else shape
    ours, exact = layers(shape[1], device, **options)
    x, dy = inputs(shape, dtype, layout, device=device)
    assert_close(step(ours, x, dy), step(exact, x.double(), dy.double()), dtype)


@both_layouts
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_full_sizes(dtype, layout):
    for shape in [(32, 64, 112, 112), (32, 2048, 7, 7), (16, 3, 224, 224), (8, 97, 35, 35)]:
        check(shape, dtype, layout)


@both_layouts
def test_few_for_the_sanitizer(layout):
    """Every variant, whole and in parts, and the counter of the whole grid."""
    for shape in [(2, 8, 4, 4), (16, 3, 48, 48), (33, 5, 17, 17), (512, 8, 7, 7)]:
        check(shape, "float16", layout, momentum=None)


@both_layouts
def test_other_norms_for_the_sanitizer(layout):
    """Kernels that loop over samples, and those that read neighbouring channels."""
    makers = (
        lambda library: library.GroupNorm(3, 6),
        lambda library: library.InstanceNorm2d(6, affine=True),
        lambda library: library.LocalResponseNorm(4, alpha=0.5),
    )
    for make in makers:
        ours, exact = make(fused).to(DEVICE), make(nn).to(DEVICE, torch.float64)
        for shape in [(2, 6, 4, 4), (3, 6, 17, 17), (2, 6, 96, 96)][: 1 if IS_REHEARSAL else None]:
            x, dy = inputs(shape, "float32", layout)
            assert_close(step(ours, x, dy), step(exact, x.double(), dy.double()))


@both_layouts
def test_a_mask_for_the_sanitizer(layout):
    """With no gradient in the padding, the rest is as if it were cut off."""
    (x, dy), (ours, exact) = inputs(SPLIT, layout=layout), layers(SPLIT[1])
    width = SPLIT[3] - 3
    mask = (torch.arange(SPLIT[3], device=DEVICE) < width).expand_as(x[:, :1])
    dy[..., width:] = 0
    ours.register_forward_pre_hook(lambda _, x, __: (x, {"mask": mask}), with_kwargs=True)
    y, dx, *small = step(ours, x, dy)
    expected = step(exact, x[..., :width].double(), dy[..., :width].double())
    assert_close([y[..., :width], dx[..., :width], *small], expected)


def test_in_place_abn():
    (x, dy), layer = inputs(SPLIT), InPlaceABN(SPLIT[1], activation="identity").to(DEVICE)
    exact = nn.BatchNorm2d(SPLIT[1]).to(DEVICE, torch.float64)
    nn.init.constant_(exact.weight, 1 + layer.eps)
    overwritten = x.requires_grad_().clone()
    y = layer(overwritten)
    assert y.data_ptr() == overwritten.data_ptr()
    assert_close([y, *torch.autograd.grad(y, x, dy)], step(exact, x.double(), dy.double())[:2])


@fails_in_a_rehearsal
def test_two_launches_each_way_and_no_wait():
    (x, dy), (layer, _) = inputs(SPLIT), layers(SPLIT[1])
    step(layer, x, dy)
    torch.cuda.synchronize()
    kernels = getattr(torch.profiler.ProfilerActivity, DEVICE.upper())
    with torch.profiler.profile(activities=[kernels]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(layer, x, dy)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    on_card = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert on_card == ["rows_x4"] * 4


@both_layouts
def test_streams_and_threads_run_side_by_side(layout):
    def run(seed, stream):
        with torch.cuda.stream(stream):
            (x, dy), (layer, _) = inputs(SPLIT, layout=layout, seed=seed), layers(SPLIT[1])
            for _ in range(1 if IS_REHEARSAL else 50):
                results = step(layer, x, dy)
        torch.cuda.synchronize()
        return results

    seeds = range(4)
    alone = [run(seed, None) for seed in seeds]
    with ThreadPoolExecutor(len(seeds)) as pool:
        together = list(pool.map(run, seeds, [torch.cuda.Stream() for _ in seeds]))
    for pair in zip(together, alone, strict=True):
        assert_equal(*pair)


@fails_in_a_rehearsal
@both_layouts
def test_a_captured_graph_replays_on_new_data(layout):
    (x, dy), (layer, _) = inputs(SPLIT, layout=layout), layers(SPLIT[1])
    eager, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
    step(copy.deepcopy(layer), x, dy)
    with torch.cuda.graph(graph):
        captured = step(layer, x, dy)
    for seed in range(1, 4):
        x.copy_(inputs(SPLIT, seed=seed)[0])
        graph.replay()
        assert_equal(captured, step(eager, x, dy))


def test_kernels_load_during_capture():
    (x, _), graph = inputs(SPLIT), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = sync_batch_norm(x, None, None, training=True, activation="elu")  # only used here
    graph.replay()
    assert_close(
        [y], [nn.functional.elu(nn.functional.batch_norm(x.double(), None, None, training=True))]
    )


@both_layouts
@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_a_converted_block_trains_like_the_stock_one(layout, mode):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    stock.to(DEVICE, torch.float64, memory_format=layout)
    ours = convert_sync_batchnorm(copy.deepcopy(stock), fuse=True)
    run = ours if mode == "eager" else torch.compile(ours, fullgraph=True, mode=mode)
    for seed in range(4):
        x, dy = inputs((4, 3, 10, 10), "float64", layout, seed)[0], inputs((4, 8, 8, 8))[1]
        found = step(run, x, dy.double())
        assert_close(found, step(stock, x, dy.double()), "float64")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_with_a_residual_then_frozen(dtype):
    (x, dy), (residual, _) = inputs(SPLIT, dtype), inputs(SPLIT, seed=1)
    ours, exact = layers(SPLIT[1])
    ours.activation = "silu"
    for training in (True, False):
        with torch.autocast(DEVICE, x.dtype):
            y = ours.train(training)(x.requires_grad_(), residual)
        wide = x.detach().double().requires_grad_()
        wanted = nn.functional.silu(exact.train(training)(wide) + residual.to(x.dtype))
        found = [y, *torch.autograd.grad(y, x, dy)]
        assert_close(found, [wanted, *torch.autograd.grad(wanted, wide, dy.double())], dtype)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    check(SPLIT, device="cuda:1")
    assert torch.cuda.current_device() == 0


@both_layouts
def test_more_than_two_to_the_31_elements(layout):
    """Copies of one batch have that batch's statistics."""
    shape, copies = ((1, 8, 4, 4), 3) if IS_REHEARSAL else ((1, 8, 1024, 1024), 257)
    torch.cuda.empty_cache()
    if not IS_REHEARSAL and torch.cuda.mem_get_info()[0] < 28 << 30:
        pytest.skip("needs 28 GiB of free memory")
    (ours, exact), small = layers(shape[1]), inputs(shape, "float16")
    large = [t.expand(copies, -1, -1, -1).contiguous(memory_format=layout) for t in small]
    y, dx, dweight, dbias = step(ours, *large)[:4]
    expected = step(exact, *(t.double() for t in small))[:4]
    for index in (0, copies - 2, copies - 1):
        found = [y[index, None], dx[index, None], dweight / copies, dbias / copies]
        assert_close(found, expected, "float16")


def check_uneven_shards(rank):
    """Three steps, in which the first rank has few, half and none of the samples."""
    ours, exact = layers(SPLIT[1])
    for cut in (3, 8, 0):
        x, dy = inputs(SPLIT, seed=cut)
        own = slice(cut, None) if rank else slice(cut)
        y, dx, dweight, dbias, *buffers = step(ours, x[own], dy[own])
        for gradient in (dweight, dbias):
            dist.all_reduce(gradient)
        expected = step(exact, x.double(), dy.double())
        assert_close([dweight, dbias, *buffers], expected[2:])
        if len(y):
            assert_close([y, dx], [tensor[own] for tensor in expected[:2]])


def check_a_disagreement(rank):
    (x, _), (common, _) = inputs((2, 3, 4, 4)), layers(3)
    width = [3, 600][rank]  # one rank also asks for more room
    odd, fresh = layers(width)
    assert odd(inputs((2, width, 4, 4))[0]).isnan().all()
    assert_close([odd.running_var], [fresh.running_var])
    with pytest.raises(RuntimeError, match=r"3 channels.* 600 channels|600 channels.* 3 channels"):
        for _ in range(2 * VERDICTS_AT_ONCE):
            assert common(x).isfinite().all()


def check_graphs(rank):
    """One rank replays a captured graph, and then those of torch.compile. The other is eager."""
    (x, dy), (ours, _) = inputs(SPLIT, seed=rank), layers(SPLIT[1], track_running_stats=False)
    expected, graph = step(ours, x, dy), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(ours, x, dy)
    for _ in range(3):
        assert_equal(step(ours, x, dy) if rank else graph.replay() or captured, expected)
    run = ours if rank else torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_equal(step(run, x, dy), expected)


def run_rank(rank, backend, rendezvous):
    torch.cuda.set_device(rank % max(torch.cuda.device_count(), 1))
    store = dist.FileStore(rendezvous, 2)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    check_uneven_shards(rank)
    check_a_disagreement(rank)
    if backend == "nccl":
        check_graphs(rank)
        torch.compiler.reset()  # NCCL waits for the graphs that hold its launches to be freed
        gc.collect()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_two_ranks(backend, tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}

    def start(rank):
        code = f"from {__name__} import run_rank; run_rank{rank, backend, str(tmp_path / 'store')}"
        rehearsing = "from tests.gpu.rehearsal import simulated_card\nwith simulated_card(): "
        command = [sys.executable, "-c", rehearsing * IS_REHEARSAL + code]
        # NCCL lets ranks share a card if it takes them to be on different hosts.
        environment = os.environ | loopback | {"NCCL_HOSTID": f"rank{rank}"}
        return subprocess.run(command, env=environment, cwd=ROOT, timeout=120).returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == [0, 0]
