"""Conversion of MegEngine models."""

import pickle

import numpy as np
import pytest
from megengine import Tensor
from megengine import functional as F
from megengine import module as M
from megengine.autodiff import GradManager

from mge_syncbn import module as layers
from mge_syncbn.frontends.megengine import modules
from tests.frontends.conversion import IMAGES, STORED, ConversionTests, kinds


class TestConversion(ConversionTests):
    nn, layers, group_attribute = M, layers, "group"
    functional, modules = F, modules

    def stored_model(self):
        return pickle.loads((STORED / "megengine-model.pkl").read_bytes())

    def step(self, model, images):
        parameters = list(model.parameters())
        with GradManager().attach(parameters) as manager:
            y = model(Tensor(images))
            manager.backward(y, Tensor(np.random.default_rng(1).normal(size=y.shape), "float32"))
        results = [y.numpy(), *(parameter.grad.numpy() for parameter in parameters)]
        for parameter in parameters:
            parameter.grad = None
        return results + list(model.state_dict().values())


def test_containers_of_every_kind():
    model = M.ConvBnRelu2d(3, 3, 1)
    model.others = {"a": [M.BatchNorm1d(3), (M.SyncBatchNorm(3),)], "b": 1}
    before = kinds(model)
    layers.convert_sync_batchnorm(model)
    assert sum(isinstance(module, layers.SyncBatchNorm) for module in model.modules()) == 3
    assert kinds(layers.revert_sync_batchnorm(model)) == before


def test_a_frozen_layer_stays_frozen():
    layer = layers.convert_sync_batchnorm(M.BatchNorm2d(3, freeze=True))
    np.testing.assert_allclose(layer(Tensor(IMAGES)).numpy(), IMAGES, rtol=1e-4)
    assert layer.training and not layer.running_mean.numpy().any()


def test_refusals():
    crowded = M.BatchNorm2d(3)
    crowded.group = 4
    with pytest.raises(TypeError, match=r"layer '0'.*`group`"):
        layers.convert_sync_batchnorm(M.Sequential(crowded))
    with pytest.raises(TypeError, match="eps_mode"):
        layers.revert_sync_batchnorm(layers.SyncBatchNorm(3, eps_mode="max"))
