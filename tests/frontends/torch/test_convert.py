"""Conversion of PyTorch models."""

import pytest
import torch
from torch import nn

from mge_syncbn import torch as layers
from tests.frontends.conversion import IMAGES, ConversionTests, kinds
from tests.frontends.torch.steps import array, check_step, random


class TestConversion(ConversionTests):
    nn, layers, group_attribute = nn, layers, "process_group"

    def step(self, model, images):
        y = model(torch.from_numpy(images))
        gradients = torch.autograd.grad(y, list(model.parameters()), random(y.shape))
        return list(map(array, (y, *gradients, *model.state_dict().values())))


def test_containers_of_every_kind():
    model = nn.ModuleDict({"a": nn.ModuleList([nn.BatchNorm1d(3), None]), "b": nn.BatchNorm3d(3)})
    model.alias, before = [model["b"]], kinds(model)
    layers.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model["a"][0]) is type(model.alias[0]) is layers.SyncBatchNorm
    assert kinds(layers.revert_sync_batchnorm(model)) == before


def test_a_frozen_layer_stays_frozen():
    layer = nn.BatchNorm2d(3, bias=False)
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
    assert type(used[0]) is layers.SyncBatchNorm and used[0].activation == "elu"
    assert type(layers.revert_sync_batchnorm(used)[0]) is nn.BatchNorm2d


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_parametrized_layers_are_refused():
    parametrized = nn.utils.parametrize.register_parametrization(
        nn.BatchNorm1d(3), "weight", nn.ELU()
    )
    for layer in (torch.jit.script(nn.BatchNorm1d(3)), parametrized):
        with pytest.raises(TypeError, match="cannot convert layer '0'"):
            layers.convert_sync_batchnorm(nn.Sequential(layer))


@pytest.mark.parametrize(
    "layer",
    [
        layers.SyncBatchNorm(3, activation="relu"),
        layers.InPlaceABN(3, activation="identity"),
        layers.NaiveSyncBatchNorm(3),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_stock_converter_may_not_change_what_a_layer_computes(layer):
    model = nn.Sequential(layers.SyncBatchNorm(3), layer)
    with pytest.raises(TypeError, match=f"would turn {type(layer).__name__}.* into a plain"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert list(map(type, model)) == [nn.SyncBatchNorm, type(layer)]
