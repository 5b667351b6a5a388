"""Fusion of PyTorch models."""

import pickle
import weakref
from typing import ClassVar

import pytest
import torch
from torch import nn

from mge_syncbn import torch as layers
from mge_syncbn.frontends.torch import modules
from tests.frontends.fusion import IMAGES, FusionTests
from tests.frontends.random_blocks import random_blocks
from tests.frontends.torch.steps import array, random

X = torch.from_numpy(IMAGES)
TORCH_FORWARDS = {
    "return self.bn(x).add_(x).relu_()": ["add, relu"],
    "y = self.bn(x)|y.add_(x)|return y.relu()": ["add, relu"],
    "y = self.bn(x)|alias = y|F.relu(y, inplace=True)|return alias": ["relu"],
    "return nn.init.torch.add(self.bn(x), x, alpha=2)": [""],
    "return F.gelu(self.bn(x), approximate='tanh')": ["gelu_tanh"],
    "return F.elu(self.bn(x), 0.5), F.mish(self.other(x))": ["elu", "mish"],
    "return F.hardswish(self.bn(x)), F.hardtanh(self.other(x))": ["hardswish", ""],
    "return F.relu(self.bn(x) + x[:1])": [""],
    "return F.relu(self.bn(x) + x.double())": [""],
    "return F.relu(x.transpose(2, 3) + self.bn(x)).transpose(2, 3).view(-1)": [""],
    "return F.relu(F.dropout(self.bn(x), 0.5))": [""],
    "r = x * 2|y = F.relu(self.bn(x) + r)|r.add_(1)|return y": ["add, relu"],
    "r = x * 2|y = F.silu(self.bn(x) + r)|r.add_(1)|return y": ["add, silu"],
    "with F.torch.enable_grad(): y = self.bn(x); return F.relu(y)": ["relu"],
    "return F.silu(self.bn(x)).mul_(2)": ["silu"],
}


class TestFusion(FusionTests):
    nn, layers, modules = nn, layers, modules
    imports: ClassVar = {
        "nn": "torch import nn",
        "functional": "torch.nn import functional",
        "in_place": "inplace=True",
    }
    narrow_dtypes = ("float16", "bfloat16")

    def step(self, model, images=IMAGES, dtype="float32"):
        torch.manual_seed(0)
        x = torch.tensor(images, dtype=getattr(torch, dtype), requires_grad=True)
        outputs = model(x)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        loss = sum((y * random(y.shape, y.dtype, k)).sum() for k, y in enumerate(outputs))
        gradients = torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)
        return list(map(array, (*outputs, *gradients, *model.state_dict().values())))

    @pytest.mark.parametrize("forward", TORCH_FORWARDS)
    def test_its_own_forwards(self, block, calls, forward):
        self.assert_same(*self.pair(block(forward)), 2e-5)
        assert calls[len(calls) // 2 :] == TORCH_FORWARDS[forward]

    def test_relu_passes_the_gradient_at_nan(self, block):
        images = IMAGES.copy()
        images[0, 0, 0, 0] = float("nan")
        unfused, fused = self.pair(block("return F.relu(self.bn(x) + x)").eval())
        self.assert_same(unfused, fused, images=images)

    def test_global_and_backward_hooks(self, calls):
        model, seen = self.pair(self.chain())[1], []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
            self.step(model)
        model[1].register_full_backward_hook(lambda m, *_: seen.append(m))
        self.step(model)
        assert seen == [*model, model, model[1]] and calls == ["", "", "", "relu"]

    def test_a_replica_runs_its_own_children_and_is_freed_at_once(self):
        model = self.pair(self.chain())[1]
        replica = model._replicate_for_data_parallel()
        replica[3] = nn.Identity()
        assert self.step(replica)[0].min() < 0 == self.step(model)[0].min()
        remains = weakref.ref(replica)
        del replica
        assert remains() is None

    def test_a_converted_graph_module_can_be_pickled(self):
        unfused, fused = self.pair(nn.Sequential(torch.fx.symbolic_trace(self.chain())))
        self.assert_same(unfused, pickle.loads(pickle.dumps(fused)))

    def test_graph_breaks_between_a_norm_and_what_follows(self, block):
        pause = "F.torch._dynamo.graph_break()"
        forward = f"y = self.bn(x)|{pause}|y = self.chain(y + x)|return y if y.sum() > 0 else x"
        unfused, fused = self.pair(block(forward))
        torch.compiler.reset()
        self.assert_same(unfused, torch.compile(fused, backend="eager"), 2e-5)

    def test_compiled_blocks(self, tmp_path, seeds=range(3)):
        for kind in random_blocks(tmp_path, seeds, **self.imports):
            torch.compiler.reset()
            unfused, fused = self.pair(kind())
            compiled = torch.compile(fused, backend="eager", fullgraph=True)
            with torch.no_grad():
                torch.testing.assert_close(compiled(X), unfused(X))
