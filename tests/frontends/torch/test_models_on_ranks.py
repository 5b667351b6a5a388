"""Converted models on two ranks, under DDP and FSDP2, eager and compiled, beside one process."""

import copy
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from mge_syncbn.torch import convert_sync_batchnorm
from tests.frontends.torch.job import jobs_of
from tests.frontends.torch.steps import random

torchvision, timm = map(pytest.importorskip, ("torchvision", "timm"))


def check_losses(rank, alone, wrap, sizes, channels=3, tolerance=1e-7):
    """The default dtype is float64, because training magnifies float32's rounding."""
    dtype = next(alone.parameters()).dtype
    model = convert_sync_batchnorm(copy.deepcopy(alone))
    run = wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in (model, alone)]
    for seed, size in enumerate(sizes):
        images, labels = random((4, channels, size, size), dtype, seed), torch.arange(4)
        loss = F.cross_entropy(run(images.chunk(2)[rank]), labels.chunk(2)[rank])
        expected = F.cross_entropy(alone(images), labels)
        (loss + expected).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        assert_close(total / 2, expected, rtol=tolerance, atol=0)
    assert_close(*(dict(each.named_buffers()) for each in (model, alone)), rtol=1e-3, atol=1e-3)


def resnet18():
    return torchvision.models.resnet18(num_classes=4).double()


def compiled_ddp(model, backend, **options):
    return torch.compile(DistributedDataParallel(model, **options), backend=backend)


def check_resnet18_under_compiled_ddp(rank):
    check_losses(rank, resnet18(), partial(compiled_ddp, backend="aot_eager"), (40, 40))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(192, 192, 3, padding=1, bias=False), nn.BatchNorm2d(192)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


def check_inductor_with_split_graphs_and_changing_sizes(rank):
    alone = nn.Sequential(Block(), Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    wrap = partial(compiled_ddp, backend="inductor", bucket_cap_mb=1)
    check_losses(rank, alone, wrap, (4, 4, 6, 5), channels=192, tolerance=1e-4)


def check_compiled_blocks_under_fsdp2(rank):
    def wrap(model):
        for stage in model.blocks:
            stage.compile(backend="aot_eager")
            fully_shard(stage)
        return fully_shard(model)

    alone = timm.create_model("test_efficientnet", num_classes=4).double()
    alone.blocks = alone.blocks[:3]
    alone.conv_head = nn.Conv2d(32, alone.conv_head.out_channels, 1, bias=False).double()
    check_losses(rank, alone, wrap, (32, 48, 40))


def check_a_hook_on_one_rank_changes_no_exchange(rank):
    shortcut = nn.Sequential(nn.Conv2d(3, 3, 1), nn.SyncBatchNorm(3))
    block = torchvision.models.resnet.BasicBlock(3, 3, downsample=shortcut)
    model = nn.Sequential(block, timm.layers.BatchNormAct2d(3)).double()
    alone = copy.deepcopy(model)
    alone[0].downsample[1] = nn.BatchNorm2d(3).double()
    convert_sync_batchnorm(model)
    for module in (block.relu, shortcut, model[1].act) if rank else ():
        module.register_forward_hook(lambda *_: None)
    x, dy = (random((4, 3, 5, 5), torch.float64, seed).requires_grad_() for seed in (0, 1))
    rows = slice(2 * rank, 2 * rank + 2)
    expected, found = alone(x), nn.parallel.DistributedDataParallel(model)(x[rows])
    expected.backward(dy)
    expected_dx, x.grad = x.grad[rows], None
    found.backward(dy[rows])
    assert_close((found, x.grad[rows]), (expected[rows], expected_dx))


failures, test_on_every_rank = jobs_of(
    {
        2: [
            check_resnet18_under_compiled_ddp,
            check_inductor_with_split_graphs_and_changing_sizes,
            check_compiled_blocks_under_fsdp2,
            check_a_hook_on_one_rank_changes_no_exchange,
        ]
    }
)
