"""Masks, the norms of each sample, and subgraphs along any axes, by both routes."""

import pickle

import numpy as np
import pytest
from megengine import Tensor, amp, jit
from megengine import module as M
from megengine.autodiff import GradManager
from megengine.traced_module import trace_module

from mge_syncbn import module as layers
from mge_syncbn.ir.extents import Layout
from tests import reference
from tests.calls import InterpretedCall, backward, full_derivative, operation_of
from tests.frontends.megengine.steps import assert_matches, batch, randomized, state_of
from tests.random_axes import MASK, AxesGraph
from tests.reference import Result, relative_error

both_routes = pytest.mark.parametrize("backend", ["auto", "portable"])
SHAPES = [(3, 6, 5, 4), (1, 6, 2, 19), (0, 6, 2, 2), (2, 6, 3, 3)]


def differentiate(run, sources, dys):
    with GradManager().attach(sources) as manager:
        ys = run()
        manager.backward(ys, dys)
    gradients = [source.grad for source in sources]
    for source in sources:
        source.grad = None
    return [*ys, *gradients]


def stepper(layer, is_traced):
    """From arrays to y, dx and the parameters' gradients."""

    def step(x, dy, **others):
        return differentiate(
            lambda: [layer(x, **others)], [x, *list(layer.parameters())[::-1]], [dy]
        )

    run = jit.trace(step) if is_traced else step
    return lambda *arrays, **others: [
        tensor.numpy()
        for tensor in run(*map(Tensor, arrays), **{k: Tensor(v) for k, v in others.items()})
    ]


routes = pytest.mark.parametrize(
    ("backend", "is_traced"), [("auto", False), ("portable", False), ("auto", True)]
)


@routes
def test_masked_batch_norm_with_nan_in_the_padding(backend, is_traced):
    layer = randomized(layers.SyncBatchNorm(6, backend=backend, activation="silu"))
    step = stepper(layer, is_traced)
    for shape in SHAPES:
        x, dy = batch(shape, mean=100)
        mask = batch(x[:, :1].shape, seed=1)[0] > 0
        expected = reference.batch_norm(
            x, **state_of(layer), dy=dy * mask, mask=mask, activation="silu"
        )
        y, dx, dweight, dbias = step(np.where(mask, x, np.float32("nan")), dy * mask, mask=mask)
        statistics = layer.running_mean.numpy(), layer.running_var.numpy()
        actual = Result(np.where(mask, y, expected.y), dx, None, dweight, dbias, *statistics)
        assert_matches(actual, expected, 3e-5, absent=["dresidual"])


@routes
@pytest.mark.parametrize(("name", "args"), [("GroupNorm", (2, 6)), ("InstanceNorm", (6,))])
def test_norms_of_each_sample_at_a_large_mean(backend, is_traced, name, args):
    stock, layer = (
        getattr(M, name)(*args),
        getattr(layers, name)(*args, activation="silu", backend=backend),
    )
    stock.weight[...], stock.bias[...] = weight, bias = batch((6,))
    layer.load_state_dict(stock.state_dict())
    step = stepper(pickle.loads(pickle.dumps(layer)), is_traced)
    for shape in SHAPES:
        x, dy = batch(shape, mean=1000)
        y, dx, _, *rest = reference.group_norm(x, args[0], weight, bias, dy=dy, activation="silu")
        assert max(map(relative_error, step(x, dy), (y, dx, *rest))) < 1e-5


@both_routes
def test_groups_of_a_matrix(backend):
    x, dy = batch((5, 12))
    y, dx, _, *rest = reference.group_norm(x, 3, np.ones(12), np.zeros(12), dy=dy)
    actual = stepper(layers.GroupNorm(3, 12, backend=backend), False)(x, dy)
    assert max(map(relative_error, actual, (y, dx, *rest))) < 1e-5


@routes
@pytest.mark.parametrize("size", [4, 15])
def test_windows(backend, is_traced, size):
    step = stepper(layers.CrossMapLRN2d(size, 0.5 * size, 0.6, 2, backend=backend), is_traced)
    for x, dy in map(batch, SHAPES):
        assert (
            max(
                map(
                    relative_error,
                    step(x, dy),
                    reference.local_response_norm(x, dy, size, 2, 0.5, 0.6),
                )
            )
            < 1e-5
        )


@pytest.mark.parametrize(
    ("name", "args"),
    [("GroupNorm", (2, 6)), ("InstanceNorm", (6,)), ("LocalResponseNorm", (3, 1.5, 0.2))],
)
def test_each_is_the_stock_layer_in_either_format_and_in_a_traced_module(name, args):
    x, layer = Tensor(batch(SHAPES[0])[0]), getattr(layers, name)(*args)
    expected = getattr(M, name)(*args)(x).numpy()
    assert relative_error(trace_module(M.Sequential(layer), x)(x).numpy(), expected) < 1e-5
    x.format = "nhwc"
    y = layer(x)
    assert y.format == "nhwc" and relative_error(y.numpy(), expected) < 1e-5


def check_random_graph(seed, ndim, backend):
    graph = AxesGraph(seed, ndim)
    for shape in [(3, 6, 5, 4, 2), (1, 4, 2, 1, 3)]:
        arrays = graph.inputs(shape[:ndim], 2)
        expected = graph.evaluate(arrays, 2)
        dys = [batch(y.shape)[1] for y in expected]
        operation = operation_of(graph.op, arrays, groups=2)
        call, derivative = (
            InterpretedCall(shape[:ndim], Layout.CHANNELS_FIRST, groups=2),
            full_derivative(operation),
        )
        expected += backward(call, derivative, call.run(operation, arrays), dys)[
            derivative.operation.outputs
        ]
        tensors = [*map(Tensor, arrays)]
        assert MASK not in derivative.gradients

        def run(tensors=tensors, dys=dys):
            ys = graph.op(*tensors, backend=backend, channel_groups=2)
            return [y.reshape(dy.shape) for y, dy in zip(ys, dys, strict=True)]

        actual = differentiate(run, [tensors[k] for k in derivative.gradients], [*map(Tensor, dys)])
        for tensor, right in zip(actual, expected, strict=True):
            assert relative_error(tensor.numpy().ravel(), right.ravel(), floor=1) < 2e-5


@both_routes
@pytest.mark.parametrize(("seed", "ndim"), [(3, 4), (8, 3)])
def test_random_graphs_and_their_gradients(seed, ndim, backend):
    check_random_graph(seed, ndim, backend)


@pytest.mark.parametrize("seed", range(20))
def test_more_random_graphs_on_the_portable_route(seed):
    check_random_graph(seed, 2 + seed % 4, "portable")


@pytest.mark.parametrize(("name", "args"), [("GroupNorm", (3, 6)), ("InstanceNorm", (6,))])
def test_autocast_leaves_the_dtype_as_it_does_for_the_stock_layer(name, args):
    x = Tensor(batch(SHAPES[0])[0])
    with amp.autocast():
        ours, stock = (getattr(each, name)(*args)(x) for each in (layers, M))
    assert ours.dtype == stock.dtype
