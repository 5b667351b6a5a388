"""Fusion of PyTorch models."""

import pickle
import sys
import weakref
from typing import ClassVar

import pytest
import torch
from torch import nn

from mge_syncbn import torch as layers
from mge_syncbn.frontends.torch import modules
from tests.frontends.fusion import IMAGES, FusionTests
from tests.frontends.random_blocks import import_text, random_blocks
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
# Syntax that MegEngine's Python lacks, by the version that brought it.
NEWER_FORWARDS = {
    (3, 12): {
        "def same[T](y: T) -> T: return y|return same(F.relu(self.bn(x)))": ["relu"],
        "type Image = nn.Module|return F.relu(self.bn(x))": [""],
        "y = self.bn(x)|return F.relu(y) * len(f'{f'{y.ndim}'}')": [""],
    },
    (3, 14): {
        "y = self.bn(x)|return F.relu(y), t'{y}'.values[0]": [""],
        "def same(y: Undefined): return y|return same(F.relu(self.bn(x)))": ["relu"],
    },
    (3, 15): {
        "return [*(F.relu(norm(x)), x * 2) for norm in (self.bn, self.other)]": ["relu", "relu"],
        "return [*{**{k: F.relu(self.bn(x))} for k in 'a'}.values()]": ["relu"],
    },
}
for version, forwards in NEWER_FORWARDS.items():
    TORCH_FORWARDS |= forwards if sys.version_info >= version else {}

DEFERRING_BLOCK = """
lazy from torch.nn import functional as F
lazy import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.other = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

    def forward[T](self, x: OnlyWhenTypeChecking) -> T:
        y = self.other(F.relu(self.bn(x)))
        return y * torch.sigmoid(y)
"""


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

    @pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
    def test_lazy_imports_and_annotations(self, tmp_path, calls):
        self.assert_same(*self.pair(import_text(tmp_path, "late", DEFERRING_BLOCK).Block()), 2e-5)
        assert calls == ["", "", "relu", ""]  # conversion resolves no lazy import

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
