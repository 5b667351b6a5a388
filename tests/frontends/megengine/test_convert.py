"""Conversion of MegEngine models."""

import pickle

import numpy as np
import pytest
from megengine import Tensor
from megengine import module as M
from megengine.autodiff import GradManager
from megengine.traced_module import trace_module

from mge_syncbn import module as layers
from tests.frontends.conversion import IMAGES, ConversionTests, kinds


class TestConversion(ConversionTests):
    nn, layers, group_attribute = M, layers, "group"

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
    assert kinds(layers.convert_sync_batchnorm(model)).count(layers.SyncBatchNorm) == 3
    assert kinds(layers.revert_sync_batchnorm(model)) == before


def test_a_frozen_layer_stays_frozen():
    layer = layers.convert_sync_batchnorm(M.BatchNorm2d(3, freeze=True))
    np.testing.assert_allclose(layer(Tensor(IMAGES)).numpy(), IMAGES, rtol=1e-4)
    assert layer.training and not layer.running_mean.numpy().any()


def test_a_converted_model_can_be_traced_and_saved():
    model = layers.convert_sync_batchnorm(M.Sequential(M.BatchNorm2d(3), M.ReLU()), fuse=True)
    model.eval()
    traced = pickle.loads(pickle.dumps(trace_module(model, Tensor(IMAGES))))
    np.testing.assert_allclose(traced(Tensor(-IMAGES)).numpy(), np.maximum(-IMAGES, 0), rtol=1e-4)


def test_refusals():
    with pytest.raises(TypeError, match=r"layer '0'.*quantization-aware"):
        layers.convert_sync_batchnorm(M.Sequential(M.qat.ConvBn2d(3, 3, 1)))
    with pytest.raises(TypeError, match="eps_mode"):
        layers.revert_sync_batchnorm(layers.SyncBatchNorm(3, eps_mode="max"))
