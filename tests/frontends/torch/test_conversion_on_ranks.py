"""Converted models and mapillary's functions on real ranks."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close

from mge_syncbn import torch as layers
from tests.frontends.torch.job import jobs_of
from tests.frontends.torch.steps import random

torchvision, timm = map(pytest.importorskip, ("torchvision", "timm"))


def check_a_hook_on_one_rank_changes_no_exchange(rank):
    shortcut = nn.Sequential(nn.Conv2d(3, 3, 1), nn.SyncBatchNorm(3))
    block = torchvision.models.resnet.BasicBlock(3, 3, downsample=shortcut)
    model = nn.Sequential(block, timm.layers.BatchNormAct2d(3)).double()
    alone = copy.deepcopy(model)
    alone[0].downsample[1] = nn.BatchNorm2d(3).double()
    layers.convert_sync_batchnorm(model)
    for module in (block.relu, shortcut, model[1].act) if rank else ():
        module.register_forward_hook(lambda *_: None)
    x, dy = (random((4, 3, 5, 5), torch.float64, seed).requires_grad_() for seed in (0, 1))
    rows = slice(2 * rank, 2 * rank + 2)
    expected, found = alone(x), nn.parallel.DistributedDataParallel(model)(x[rows])
    expected.backward(dy)
    expected_dx, x.grad = x.grad[rows], None
    found.backward(dy[rows])
    assert_close((found, x.grad[rows]), (expected[rows], expected_dx))


def check_only_active_ranks_take_part(rank):
    layer, x = layers.InPlaceABNSync(3), random((4, 3, 5), seed=rank)
    assert layers.active_group(False) is None and layers.active_group(True) is dist.group.WORLD
    local = layers.inplace_abn(x.clone(), layer.weight, layer.bias, None, None)
    joined = layers.inplace_abn_sync(x.clone(), layer.weight, layer.bias, None, None)
    assert_close(joined, layer(x.clone()))
    assert not torch.allclose(local, joined, atol=1e-3)
    layers.set_active_group(nn.Sequential(layer), layers.active_group(rank == 1))
    if rank == 1:
        assert_close(layer(x.clone()), local)


failures, test_on_every_rank = jobs_of(
    {2: [check_a_hook_on_one_rank_changes_no_exchange, check_only_active_ranks_take_part]}
)
