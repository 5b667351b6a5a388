"""Conversion of PyTorch models."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from mge_syncbn import torch as layers
from mge_syncbn.frontends.torch import modules
from tests.frontends.conversion import IMAGES, STORED, ConversionTests, kinds
from tests.frontends.torch.steps import array, check_step, random


class TestConversion(ConversionTests):
    nn, layers, group_attribute = nn, layers, "process_group"
    functional, modules = nn.functional, modules

    def stored_model(self):
        return torch.load(STORED / "torch-model.pt", weights_only=False)

    def step(self, model, images):
        y = model(torch.from_numpy(images))
        gradients = torch.autograd.grad(y, list(model.parameters()), random(y.shape))
        return list(map(array, (y, *gradients, *model.state_dict().values())))


def test_containers_of_every_kind():
    model = nn.ModuleDict({"a": nn.ModuleList([nn.BatchNorm1d(3), None]), "b": nn.BatchNorm3d(3)})
    model.alias, before = [model["b"]], kinds(model)
    layers.SyncBatchNorm.convert_sync_batchnorm(model)
    assert all(isinstance(m, layers.SyncBatchNorm) for m in (model["a"][0], model.alias[0]))
    assert kinds(layers.revert_sync_batchnorm(model)) == before


def test_a_frozen_layer_stays_frozen():
    layer = nn.BatchNorm2d(3)
    layer.bias = None
    layer(torch.from_numpy(IMAGES))
    layers.convert_sync_batchnorm(layer.eval().requires_grad_(False))
    check_step(layer, torch.from_numpy(IMAGES))
    assert layer.num_batches_tracked == 1 and not layer.weight.requires_grad


def test_a_lazy_layer_is_ours_from_its_first_call():
    def model():
        return nn.Sequential(nn.LazyBatchNorm2d(), nn.ELU(0.5))

    unused, used = (layers.convert_sync_batchnorm(model(), fuse=True) for _ in range(2))
    assert kinds(layers.revert_sync_batchnorm(unused)) == kinds(model())
    TestConversion().assert_same_function(used, unused)
    assert isinstance(used[0], layers.SyncBatchNorm) and isinstance(used[0], nn.BatchNorm2d)
    assert type(layers.revert_sync_batchnorm(used)[0]) is nn.BatchNorm2d


def test_the_tensors_decide_the_width():
    lazy, pruned = map(layers.convert_sync_batchnorm, (nn.LazyBatchNorm2d(), nn.BatchNorm2d(5)))
    lazy.load_state_dict(nn.BatchNorm2d(3).state_dict())
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(pruned, name).data = getattr(pruned, name).data[:3]
    for layer in (lazy, pruned):
        check_step(layer, torch.from_numpy(IMAGES))


def test_a_parametrized_layer_stays_so():
    def model():
        return parametrize.register_parametrization(nn.BatchNorm2d(3), "weight", nn.Tanh())

    layer = layers.convert_sync_batchnorm(model())
    assert isinstance(layer, layers.SyncBatchNorm)
    TestConversion().assert_same_function(layer, model())
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layers.revert_sync_batchnorm(layer)) is nn.BatchNorm2d


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    with pytest.raises(TypeError, match="cannot convert layer '0'"):
        layers.convert_sync_batchnorm(nn.Sequential(torch.jit.script(nn.BatchNorm1d(3))))
    model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(2), layers.SyncBatchNorm(3))
    expected = layers.convert_sync_batchnorm(model)(torch.from_numpy(IMAGES))
    with pytest.raises(RuntimeError, match="call revert_sync_batchnorm first"):
        torch.jit.script(model)
    scripted = torch.jit.script(layers.revert_sync_batchnorm(model))
    torch.testing.assert_close(scripted(torch.from_numpy(IMAGES)), expected)
