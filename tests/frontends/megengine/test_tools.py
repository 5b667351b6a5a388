"""A converted MegEngine model is still itself to other tools."""

import copy
import io
import pickle

import numpy as np
import pytest
from megengine import Tensor, jit
from megengine import module as M
from megengine.quantization import quantize_qat
from megengine.traced_module import optimize, trace_module
from megengine.utils.bn_fusion import fold_weight_bias, fuse_conv_bn_relu_module
from megengine.utils.network import Network

from mge_syncbn.module import SyncBatchNorm, convert_sync_batchnorm
from tests.frontends.conversion import IMAGES


class Unit(M.Module):
    """As YOLOX writes it."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = M.Conv2d(3, 3, 1), M.BatchNorm2d(3), M.ReLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def folded_forward(self, x):
        return self.act(self.conv(x))


@pytest.fixture
def pair():
    """A stock model in eval mode, and its converted copy."""
    stock = M.Sequential(Unit(), M.ConvBnRelu2d(3, 3, 1))
    stock(Tensor(IMAGES))
    stock.eval()
    return stock, convert_sync_batchnorm(copy.deepcopy(stock))


def assert_same(model, stock):
    found, expected = (each(Tensor(IMAGES)).numpy() for each in (model, stock))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_optimizer_groups_find_every_norm(pair):
    model = M.Sequential(pair[1], SyncBatchNorm(3))
    assert sum(isinstance(module, M.BatchNorm2d) for module in model.modules()) == 3


def test_folding_by_exact_class(pair):
    stock, model = pair
    (unit,) = (module for module in model.modules() if type(module) is Unit)
    conv, bn = unit.conv, unit.bn
    state = (bn.weight, bn.bias, bn.running_mean, bn.running_var)
    conv.weight[...], conv.bias[...] = fold_weight_bias(conv.weight, conv.bias, *state)
    del unit.bn
    unit.forward = unit.folded_forward
    assert_same(model, stock)


@pytest.mark.parametrize("training", [False, True])
def test_fuse_conv_bn_relu_module(pair, training):
    stock, unit = (model[0] for model in pair)
    for model in pair:
        model.train(training)
    assert_same(fuse_conv_bn_relu_module(unit.conv, unit.bn, unit.act), stock)


def test_a_traced_module_is_saved_and_folded(pair):
    stock, model = pair
    traced = pickle.loads(pickle.dumps(trace_module(model, Tensor(IMAGES))))
    assert_same(traced, stock)
    norm = getattr(traced, "0").bn
    assert isinstance(norm, SyncBatchNorm) and isinstance(norm, M.BatchNorm2d)
    folded = optimize(traced.flatten())
    assert_same(folded, stock)
    assert not folded.graph.get_module_by_type(M.BatchNorm2d).as_list()


class Doubled(M.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


def test_a_traced_module_saves_a_subclass():
    model = convert_sync_batchnorm(M.Sequential(Doubled(3)))
    assert_same(pickle.loads(pickle.dumps(trace_module(model, Tensor(IMAGES)))), Doubled(3))


def test_a_dump_has_stocks_ops(pair):
    def ops_of(model):
        traced, file = jit.trace(model.__call__, capture_as_const=True), io.BytesIO()
        traced(Tensor(IMAGES))
        traced.dump(file, enable_fuse_conv_bias_nonlinearity=True)
        return [op.type for op in Network.load(io.BytesIO(file.getvalue())).all_oprs]

    assert ops_of(pair[1]) == ops_of(pair[0])


def test_quantization_aware_training_before_or_after(pair):
    stock, model = (quantize_qat(model, inplace=False) for model in pair)
    late = convert_sync_batchnorm(copy.deepcopy(stock))
    for each in (model, late):
        reference = copy.deepcopy(stock)
        each.train()
        reference.train()
        assert isinstance(each[1].bn, SyncBatchNorm) and isinstance(each[1], M.qat.ConvBnRelu2d)
        assert_same(each, reference)
