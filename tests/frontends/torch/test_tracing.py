"""torch.compile, torch.export and the other tracers, on one rank."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mge_syncbn.layer import Options
from mge_syncbn.torch import InPlaceABNSync, NaiveSyncBatchNorm, SyncBatchNorm, sync_batch_norm
from tests.frontends.torch.steps import check_step, needs_torchscript, random, trained
from tests.ranks import HANG_SECONDS, ROOT

SHAPE = (4, 3, 5, 6)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = trained(SyncBatchNorm(3, momentum=None))
        self.fused = trained(SyncBatchNorm(3, activation="silu"))
        self.in_place = trained(InPlaceABNSync(3, activation_param=0.3))
        self.naive = trained(NaiveSyncBatchNorm(3, affine=False, activation="elu"))
        self.mean, self.var = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))

    def forward(self, x):
        y = self.fused(self.plain(x).sin(), x)
        y = self.plain(self.naive(self.in_place(y * 2)))
        return sync_batch_norm(y.cos(), self.mean, self.var, training=self.training)


def assert_same_step(run, model, twin, x):
    found = []
    for call, module in ((run, model), (twin, twin)):
        leaf = x.clone().requires_grad_()
        y = call(leaf)
        gradients = torch.autograd.grad(y, [leaf, *module.parameters()], random(x.shape, seed=1))
        found.append((y, gradients, module.state_dict()))
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_dynamic_shapes_compile_once(training):
    model, twin = Everything().train(training), Everything().train(training)
    run = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(run, model, twin, random(SHAPE))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((7, 3, 2, 9), (2, 3, 8, 4)):
            assert_same_step(run, model, twin, random(shape))
    assert model.plain.num_batches_tracked == 6 * training


def test_compiled_dtypes_layouts_and_modes():
    layer = trained(SyncBatchNorm(3))
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    transposed = random((4, 5, 3), torch.bfloat16).transpose(1, 2)
    for x in (random((6, 3)), transposed, random((2, 3, 2, 3, 8))[..., ::2]):
        check_step(layer, x, run=run)
    with torch.inference_mode():
        assert run(transposed).stride() == transposed.stride()
    assert layer.num_batches_tracked == 4


def test_compiled_checkpointing_updates_the_statistics_once():
    def region(x):
        return checkpoint(layer, x, use_reentrant=False)

    layer = trained(SyncBatchNorm(3, activation="relu"))
    check_step(layer, random(SHAPE), run=torch.compile(region, fullgraph=True, backend="aot_eager"))
    assert layer.num_batches_tracked == 1


def test_compiled_autocast_and_a_batch_size_that_depends_on_data():
    def positive_rows(x):
        rows = x[x[:, 0] > 0]
        with torch.autocast("cpu", torch.bfloat16):
            return layer(rows.bfloat16(), rows)

    layer, x = trained(SyncBatchNorm(3)), random((20, 3)).requires_grad_()
    run = torch.compile(positive_rows, fullgraph=True, backend="aot_eager")
    assert_close(*((y, *torch.autograd.grad(y, x, y)) for y in (run(x), positive_rows(x))))


def test_a_tensor_subclass_is_kept_and_has_second_order():
    class Tagged(torch.Tensor):
        pass

    layer, x = SyncBatchNorm(3), random(SHAPE).requires_grad_()
    y = layer(x.as_subclass(Tagged))
    assert type(y) is Tagged and torch.equal(y, layer(x))
    found = []
    for output in (y, layer(x)):
        (dx,) = torch.autograd.grad(output, x, random(SHAPE, seed=1), create_graph=True)
        found.append(torch.autograd.grad(dx.square().sum(), x)[0].as_subclass(torch.Tensor))
    assert_close(*found)


def test_the_backward_op_checks_what_it_is_given():
    class Shortening(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            if op.overloadpacket is torch.ops.mge_syncbn.step and not arguments[2]:
                arguments = (arguments[0], [kept[1:] for kept in arguments[1]], *arguments[2:])
            return op(*arguments, **keywords or {})

    with Shortening(), pytest.raises(RuntimeError, match="changed its size"):
        SyncBatchNorm(3)(random(SHAPE)).sum().backward()


def check_in_another_process(program, x, y, folder, prologue):
    torch.export.save(program, folder / "model.pt2")
    torch.save((x, y), folder / "example.pt")
    script = (
        f"import sys, torch; {prologue}; x, y = torch.load('example.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y)"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=HANG_SECONDS)


def test_a_graph_names_its_operations_by_content(tmp_path):
    """So PyTorch's caches and decomposed programs serve another process."""
    layer, x = trained(SyncBatchNorm(3, activation="silu")), random(SHAPE)
    program = torch.export.export(layer, (x,)).run_decompositions()
    check_in_another_process(program, x, layer(x), tmp_path, "import mge_syncbn.torch")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_in_place_abn_gives_one_answer(backend):
    def block(x):
        hidden = layer(x) * 2 + x
        return layer(hidden) + hidden

    layer, found = trained(InPlaceABNSync(3, activation_param=0.3)), []
    for run in (block, torch.compile(block, fullgraph=True, backend=backend)):
        x = random(SHAPE).requires_grad_()
        y = run(x * 1)
        found.append((y, torch.autograd.grad(y, [x, layer.weight], random(SHAPE, seed=1))))
    assert_close(*found)


def test_a_bad_call_is_named_under_compile():
    with pytest.raises(Exception, match="3 channels, but the layer has 2"):
        torch.compile(SyncBatchNorm(2), fullgraph=True, backend="aot_eager")(random(SHAPE))


def test_export_in_eval_needs_only_pytorch(tmp_path):
    model, x, other = Everything().eval(), random(SHAPE), random((7, 3, 5, 6))
    for strict in (True, False):
        batch = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(model, (x,), dynamic_shapes=batch, strict=strict)
        targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
        assert targets.count(torch.ops.aten.batch_norm.default) == 6
        assert not any("mge_syncbn" in str(target) for target in targets)
    without_us = "sys.modules['mge_syncbn'] = None"
    check_in_another_process(program, other, model(other), tmp_path, without_us)


def test_export_in_training_keeps_our_ops():
    layer = trained(SyncBatchNorm(3))
    check_step(layer, random(SHAPE), run=torch.export.export(layer, (random(SHAPE),)).module())


def test_meta_and_fake_tensors():
    def shapes():
        x = torch.empty(SHAPE, memory_format=torch.channels_last, requires_grad=True)
        y = SyncBatchNorm(3)(x)
        y.sum().backward()
        return y.shape, y.stride(), x.grad.shape

    real = shapes()
    for mode in (torch.device("meta"), FakeTensorMode()):
        with mode:
            assert shapes() == real


def test_dispatch_modes_see_the_layer():
    layer, x = trained(SyncBatchNorm(3)), random(SHAPE)
    with FlopCounterMode(display=False):
        check_step(layer, x)
    assert_close(make_fx(layer)(x * 2 + 1)(x), layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_jit_trace_records_stock_ops():
    model, x = Everything(), random(SHAPE)
    layer = trained(SyncBatchNorm(3, activation="relu"))
    check_step(layer, x, run=torch.jit.trace(layer, x + 1, check_trace=False))
    with torch.no_grad():
        assert_close(torch.jit.trace(model.eval(), x[:2] + 1)(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_jit_script_is_refused():
    with pytest.raises(RuntimeError, match="revert_sync_batchnorm"):
        torch.jit.script(nn.Sequential(SyncBatchNorm(3)))


def test_fx_takes_the_layer_for_a_leaf():
    model = nn.Sequential(trained(SyncBatchNorm(3)))
    check_step(model[0], random(SHAPE), run=torch.fx.symbolic_trace(model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms():
    x, direction = random(SHAPE), random(SHAPE, seed=1)
    for layer in (Everything().eval(), trained(SyncBatchNorm(3, track_running_stats=False))):
        assert_close(torch.vmap(layer)(torch.stack([x, direction]))[1], layer(direction))
        _, expected = torch.autograd.functional.vjp(layer, x, direction)
        assert_close(torch.func.vjp(layer, x)[1](direction)[0], expected, rtol=1e-4, atol=1e-4)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent
        assert_close((tangent * direction).sum(), (expected * x.cos()).sum(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_func_grad_updates_the_buffers_that_it_is_given(momentum):
    found = []
    for kind in (SyncBatchNorm, nn.BatchNorm2d):
        layer = trained(kind(3, momentum=momentum))

        def loss(x, buffers, layer=layer):
            return torch.func.functional_call(layer, buffers, x).sin().sum()

        buffers = dict(layer.named_buffers())
        found.append((torch.func.grad(loss)(random(SHAPE), buffers), buffers))
    assert_close(*found)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_batched_gradients(training, activation):
    layer, x = trained(SyncBatchNorm(3, activation=activation)).train(training), random((4, 3, 2))
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(layer, x, vectorize=True), jacobian(layer, x), rtol=1e-4, atol=1e-5)


def test_stock_ops_get_the_same_checks():
    layer, x = SyncBatchNorm(7, affine=False, track_running_stats=False), random((2, *SHAPE))
    with pytest.raises(ValueError, match="3 channels, but the layer has 7"):
        torch.func.vmap(layer)(x)
    with pytest.raises(TypeError, match="residual has dtype"):
        torch.func.vmap(SyncBatchNorm(3).eval())(x, x.double())


def test_a_subclass_keeps_its_frozen_statistics_through_a_training_call():
    class Image(torch.Tensor):
        pass

    layer, x = trained(SyncBatchNorm(3)), random(SHAPE).requires_grad_()
    (expected,) = torch.autograd.grad(layer.eval()(x).sum(), x)
    y = layer(x.as_subclass(Image))
    layer.train()(x.as_subclass(Image))
    assert_close(torch.autograd.grad(y.sum(), x)[0].as_subclass(torch.Tensor), expected)


def test_the_schema_that_exported_programs_hold():
    ops = torch.ops.mge_syncbn
    peers = ["group", "ranks", "caller", "anchor", "release"]
    for op in (ops.layer, ops.layer_in_place):
        assert [argument.name for argument in op.default._schema.arguments] == [
            *("x", "residual", "mask", "weight", "bias", "running_mean", "running_var", "count"),
            *Options._fields,
            *peers,
        ]
    names = [argument.name for argument in ops.subgraph.default._schema.arguments]
    assert names == ["body", "inputs", "numbers", "channel_groups", *peers]


@pytest.mark.parametrize("strict", [False, True])
def test_an_eval_export_keeps_its_sizes_dynamic(strict):
    layer = trained(SyncBatchNorm(3, activation="relu")).eval()
    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim("height")}
    inputs = random(SHAPE), random(SHAPE, seed=1)
    program = torch.export.export(layer, inputs, dynamic_shapes=(sizes, sizes), strict=strict)
    x, residual = random((2, 7, 3, 9, 6))
    assert_close(program.module()(x, residual), layer(x, residual))
