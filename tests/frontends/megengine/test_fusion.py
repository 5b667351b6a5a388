"""Fusion of MegEngine models."""

from typing import ClassVar

import numpy as np
import pytest
from megengine import Tensor, amp, jit
from megengine import module as M
from megengine.autodiff import GradManager
from megengine.core._imperative_rt import bfloat16

from mge_syncbn import module as layers
from mge_syncbn.frontends.megengine import modules
from tests.frontends.fusion import IMAGES, FusionTests


class TestFusion(FusionTests):
    nn, layers, modules = M, layers, modules
    imports: ClassVar = {
        "nn": "megengine import module",
        "functional": "megengine import functional",
        "in_place": "",
    }
    narrow_dtypes = ("float16", bfloat16)

    def step(self, model, images=IMAGES, dtype="float32"):
        x, rng = Tensor(images, dtype), np.random.default_rng(1)
        sources = [x, *model.parameters()]
        with GradManager().attach(sources) as manager:
            outputs = model(x)
            outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
            manager.backward(outputs, [Tensor(rng.normal(size=y.shape), y.dtype) for y in outputs])
        results = [y.numpy() for y in outputs]
        for source in sources:
            results.append(np.zeros(source.shape) if source.grad is None else source.grad.numpy())
            source.grad = None
        return results + list(model.state_dict().values())

    @pytest.mark.parametrize("dtype", ["float16", "float32"])
    @pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "silu", "hswish", "gelu"])
    def test_autocast_gives_the_same_dtypes(self, block, name, dtype):
        models = self.pair(block(f"return F.{name}(self.bn(x) + x)"))
        with amp.autocast():
            expected, found = (model(Tensor(IMAGES, dtype)).numpy() for model in models)
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, atol=4e-3)

    @pytest.mark.parametrize("symbolic", [False, True])
    def test_a_trace_is_fused(self, block, calls, symbolic):
        unfused, fused = self.pair(block("return F.relu(self.bn(x) + x)"))
        traced = jit.trace(fused.__call__, symbolic=symbolic)
        for images in (IMAGES, -IMAGES):
            found = traced(Tensor(images)).numpy()
            np.testing.assert_array_equal(found, unfused(Tensor(images)).numpy())
        assert calls[0] == "add, relu"

    def test_its_own_blocks_are_fused(self, calls):
        self.step(self.pair(M.Sequential(M.ConvBnRelu2d(3, 3, 1, bias=False)))[1])
        assert calls == ["relu"]

    @pytest.mark.parametrize(
        ("mode", "fused"), [("FUSE_ADD_RELU", "add, relu"), ("add", "add"), ("mul", "")]
    )
    def test_elemwise_modules(self, block, calls, mode, fused):
        stock = block("return self.join(self.bn(x * x), x)")
        stock.join = M.Elemwise(mode)
        self.assert_same(*self.pair(stock))
        assert calls == ["", fused]
