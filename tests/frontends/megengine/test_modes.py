import pickle
from concurrent.futures import ThreadPoolExecutor

import megengine.functional as F
import megengine.module as M
import numpy as np
import pytest
from megengine import Tensor, amp, jit
from megengine.autodiff import GradManager
from megengine.data import DataLoader, SequentialSampler
from megengine.data.dataset import ArrayDataset
from megengine.traced_module import trace_module
from megengine.utils.module_stats import module_stats

from mge_syncbn import functional, subgraph
from mge_syncbn.distributed import WORLD, new_group
from mge_syncbn.functional import sync_batch_norm
from mge_syncbn.module import InPlaceABN, InPlaceABNSync, NaiveSyncBatchNorm, SyncBatchNorm
from tests.frontends.megengine.steps import (
    batch,
    check_step,
    expected_on_ranks,
    forward_and_backward,
    randomized,
    state_of,
)
from tests.reference import relative_error

SHAPE = (4, 3, 5, 6)


class Block(M.Module):
    def __init__(self, kind=SyncBatchNorm):
        super().__init__()
        self.norm = randomized(kind(3, activation="leaky_relu"))

    def forward(self, x):
        return self.norm(x * 2) + x


class FunctionalBlock(Block):
    def forward(self, x):
        norm = self.norm
        state = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        y = sync_batch_norm(x * 2, *state, training=True, activation="relu", residual=x)
        return functional.sync_batch_norm(y, None, None, training=True, group=WORLD)


@pytest.mark.parametrize(
    "make",
    [
        Block,
        lambda: Block(InPlaceABN),
        lambda: Block(InPlaceABNSync),
        lambda: Block(NaiveSyncBatchNorm),
        FunctionalBlock,
    ],
)
def test_traced_modules_pickle_flatten_and_train(make):
    model, x = make(), Tensor(batch(SHAPE)[0])
    traced = trace_module(make(), x)
    model(x)
    assert len(traced.graph.exprs().as_list()) < 16  # the layer is one of them

    for copy in (pickle.loads(pickle.dumps(traced)), pickle.loads(pickle.dumps(traced.flatten()))):
        copy.load_state_dict(model.state_dict(), strict=False)
        results = []
        for module in (copy, model):
            x, dy = map(Tensor, batch((2, 3, 4, 4), seed=1))
            with GradManager().attach(x) as manager:
                y = module(x)
                manager.backward(y, dy)
            results.append([y.numpy(), x.grad.numpy(), *module.state_dict().values()])
        np.testing.assert_equal(*results)


def test_a_traced_module_keeps_its_sub_group():
    model = M.Sequential(SyncBatchNorm(3, group=new_group([0])))
    traced = trace_module(model, Tensor(batch(SHAPE)[0]))
    assert getattr(pickle.loads(pickle.dumps(traced)), "0").group == new_group([0])


def test_trace_module_refuses_to_look_inside_a_subgraph():
    square = subgraph("Square", "float32", None, 1)(lambda x, f, c: ([f("*", *x, *x)], [True]))

    class Square(M.Module):
        def forward(self, x):
            return square(x)[0]

    with pytest.raises(RuntimeError, match="register_as_builtin"):
        trace_module(Square(), Tensor(batch(SHAPE)[0]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_autocast_gives_float16_and_keeps_float32_state(backend, dtype):
    layer = randomized(SyncBatchNorm(3, backend=backend))
    (x, dy), residual = batch(SHAPE, dtype="float16"), batch(SHAPE, 1, dtype="float16")[0]
    with amp.autocast():
        check_step(layer, x.astype(dtype), dy, residual.astype("float32"), tolerance=1e-3)
        assert layer(Tensor(x.astype(dtype))).dtype == np.float16
    assert layer.running_var.dtype == np.float32


def test_a_grad_scaler_sees_overflows_and_recovers(backend):
    layer, (x, dy) = randomized(SyncBatchNorm(3, backend=backend)), batch(SHAPE, dtype="float16")
    manager, scaler = GradManager().attach(layer.parameters()), amp.GradScaler(2.0**16)
    (expected,) = expected_on_ranks(layer, [x], [dy])
    for _ in range(5):
        with amp.autocast(), manager:
            scaler.backward(manager, (layer(Tensor(x)).astype("float32") * Tensor(dy)).sum())
        if layer.weight.grad is not None:
            break
    assert scaler.scale_factor < 2.0**16
    assert relative_error(layer.weight.grad.numpy().ravel(), expected.dweight) < 1e-3


def nhwc(array):
    return Tensor(array, format="nhwc")


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
@pytest.mark.parametrize("converted", ["x", "layer", "both"])
def test_nhwc_format(backend, kind, converted, traced):
    layer = randomized(kind(3, backend=backend))
    if converted != "x":
        amp.convert_module_format(layer)
    wrap = Tensor if converted == "layer" else nhwc
    formats = [wrap(batch(SHAPE)[0]).format, layer.running_var.format]

    def weighted(layer, x, dy, residual):
        with GradManager().attach([x, *layer.parameters()]) as manager:
            y = layer(x)
            manager.backward((y * dy).sum())
        assert [y.format, layer.running_var.format] == formats
        gradients = layer.weight.grad, layer.bias.grad
        layer.weight.grad = layer.bias.grad = None
        return y, x.grad, None, *gradients, layer.running_mean, layer.running_var

    run = jit.trace(weighted) if traced else weighted
    for shape in (SHAPE, (2, 3, 3, 3), (3, 3, 1, 1)):
        check_step(layer, *map(wrap, batch(shape)), run=run)


@pytest.mark.parametrize("formats", [(nhwc, nhwc), (nhwc, Tensor), (Tensor, nhwc)])
def test_a_residual_may_have_another_format(backend, formats):
    layer = randomized(SyncBatchNorm(3, activation="relu", backend=backend))
    (x, dy), (residual, _) = batch(SHAPE), batch(SHAPE, 1)
    check_step(layer, formats[0](x), formats[0](dy), formats[1](residual))


def test_five_axes_in_nhwc_format(backend):
    check_step(randomized(SyncBatchNorm(3, backend=backend)), *map(nhwc, batch((2, 3, 4, 5, 6))))


def test_an_nhwc_model_matches_the_plain_one(backend):
    results = []
    for wrap in (Tensor, nhwc):
        model = M.Sequential(
            M.Conv2d(3, 4, 3, bias=False),
            randomized(SyncBatchNorm(4, activation="relu", backend=backend)),
            M.Conv2d(4, 2, 1, bias=False),
        )
        for conv in (model[0], model[2]):
            conv.weight._reset(Tensor(batch(conv.weight.shape)[1]))
        if wrap is nhwc:
            amp.convert_module_format(model)
        with GradManager().attach(model.parameters()) as manager:
            y = model(wrap(batch(SHAPE)[0]))
            manager.backward((y * y).sum())
        results.append([y.numpy(), *(p.grad.numpy() for p in model.parameters())])
    assert max(map(relative_error, *results)) < 1e-5


def test_module_stats_counts_it_as_stock():
    def totals(kind):
        x = batch(SHAPE)[0]
        return module_stats(M.Sequential(kind(3)), inputs=(x,), logging_to_stdout=False)[0]

    assert totals(SyncBatchNorm) == totals(M.SyncBatchNorm)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("device", ["cpu1", "cpu0:1", "multithread2:0", "cpu:default"])
def test_other_comp_nodes(backend, device, traced):
    layer = randomized(SyncBatchNorm(3, backend=backend), device)
    run = jit.trace(forward_and_backward) if traced else forward_and_backward
    for seed in range(3):
        x, dy = (Tensor(array, device=device) for array in batch((8, 3, 40, 40), seed))
        check_step(layer, F.exp(F.sin(x)), dy, run=run)
    assert layer(x).device == layer.running_var.device == x.device


@pytest.mark.parametrize("traced", [False, True])
def test_shapes_that_depend_on_data(backend, traced):
    layer = randomized(SyncBatchNorm(3, backend=backend))

    def on_chosen_rows(x, dy, mask):
        with GradManager().attach(x) as manager:
            y = layer(x[mask])
            manager.backward(y, dy[mask])
        return y, x.grad

    run = jit.trace(on_chosen_rows) if traced else on_chosen_rows
    for seed in range(3):
        x, dy = batch((20, 3), seed)
        mask = x[:, 0] > (0 if seed < 2 else 99)
        (expected,) = expected_on_ranks(layer, [x[mask]], [dy[mask]])
        y, dx = run(Tensor(x), Tensor(dy), Tensor(mask))
        assert relative_error(y.numpy(), expected.y) < 1e-5
        assert relative_error(dx.numpy()[mask], expected.dx) < 1e-5


def test_a_symbolic_trace_of_an_unknown_shape_is_refused_by_name():
    layer = SyncBatchNorm(3)
    x, _ = batch((20, 3))
    with pytest.raises(ValueError, match="symbolic=False"):
        jit.trace(lambda x, mask: layer(x[mask]), symbolic=True)(Tensor(x), Tensor(x[:, 0] > 0))


def test_a_data_loader_forks_workers_between_steps():
    layer, (x, dy) = randomized(SyncBatchNorm(3)), batch((16, 3, 64, 64))
    dataset = ArrayDataset(x, dy)
    loader = DataLoader(dataset, SequentialSampler(dataset, 8), num_workers=2, timeout=60)
    assert len([check_step(layer, *arrays) for _ in range(2) for arrays in loader]) == 4


def test_a_call_from_another_thread_fails_as_megengines_own_ops_do():
    layer, x = randomized(SyncBatchNorm(3)), Tensor(batch(SHAPE)[0])
    before = state_of(layer)
    with ThreadPoolExecutor(1) as pool:
        for function in (F.relu, layer):
            assert isinstance(pool.submit(function, x).exception(), Exception)
    np.testing.assert_equal(state_of(layer), before)
    check_step(layer, *batch(SHAPE))
