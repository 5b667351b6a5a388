import copy
import inspect
import io
import pickle

import megengine
import megengine.functional as F
import megengine.module as M
import numpy as np
import pytest
from megengine import Parameter, Tensor
from megengine.autodiff import GradManager
from megengine.core._imperative_rt import bfloat16

from mge_syncbn.activations import ACTIVATIONS
from mge_syncbn.functional import sync_batch_norm
from mge_syncbn.module import InPlaceABN, InPlaceABNSync, NaiveSyncBatchNorm, SyncBatchNorm
from tests.frontends.megengine.steps import (
    STATE,
    as_array,
    assert_matches,
    batch,
    check_step,
    expected_on_ranks,
    randomized,
    state_of,
    step,
)
from tests.reference import batch_norm, relative_error

SHAPE = (4, 3, 5, 6)
LAYERS = [SyncBatchNorm, NaiveSyncBatchNorm, InPlaceABNSync, InPlaceABN]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "shape",
    [(9, 3), (4, 3, 7), SHAPE, (2, 3, 2, 3, 5), (7, 3, 1, 1), (1, 3, 9, 1), (0, 3, 4), (2, 3, 0)],
)
def test_shapes(backend, shape, training):
    layer = randomized(SyncBatchNorm(3, backend=backend))
    layer.train(training)
    check_step(layer, *batch(shape))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"freeze": True},
        {"affine": False},
        {"track_running_stats": False},
        {"affine": False, "track_running_stats": False},
        {"eps": 1.0, "eps_mode": "MAX"},
        {"eps": 0.5, "momentum": 0},
        {"eps": 0, "momentum": 1},
        {"momentum": Tensor(0.25)},
    ],
    ids=str,
)
def test_options(backend, options, training):
    layer = randomized(SyncBatchNorm(3, backend=backend, **options))
    layer.train(training)
    for seed in range(2):
        check_step(layer, *batch(SHAPE, seed))


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    ("activation", "param"),
    [(name, {"leaky_relu": 0.2, "elu": 0.7}.get(name)) for name in ACTIVATIONS],
)
def test_activations(backend, activation, param, has_residual):
    layer = SyncBatchNorm(3, activation=activation, activation_param=param, backend=backend)
    residual = batch(SHAPE, seed=1)[0] if has_residual else None
    check_step(randomized(layer), *batch(SHAPE), residual)
    layer.eval()
    check_step(layer, *batch(SHAPE), residual)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (InPlaceABN, {}),
        (InPlaceABNSync, {"affine": False}),
        (InPlaceABNSync, {"activation": "identity"}),
        (InPlaceABNSync, {"activation": "elu", "activation_param": 1.0}),
        (InPlaceABNSync, {"eps_mode": "max", "eps": 1.0}),
        (NaiveSyncBatchNorm, {}),
        (NaiveSyncBatchNorm, {"stats_mode": "N"}),
    ],
    ids=str,
)
def test_variants(backend, kind, options):
    layer = randomized(kind(3, backend=backend, **options))
    check_step(layer, *batch(SHAPE))
    check_step(layer, *batch((0, 3, 2, 2)))
    layer.eval()
    check_step(layer, *batch(SHAPE))


@pytest.mark.parametrize("is_layer_narrow", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), (bfloat16, 8e-3)])
def test_half_precision(backend, dtype, tolerance, is_layer_narrow):
    layer = randomized(SyncBatchNorm(3, activation="relu", backend=backend))
    for name in STATE * is_layer_narrow:
        getattr(layer, name)._reset(getattr(layer, name).astype(dtype))
    state_dtype = layer.running_var.dtype
    x, dy = (Tensor(array).astype(dtype) for array in batch(SHAPE))
    check_step(layer, x, dy, tolerance=tolerance)
    assert (layer(x).dtype, layer.running_var.dtype) == (x.dtype, state_dtype)


@pytest.mark.parametrize("shape", [(3,), (1, 3, 1, 1), (3, 1, 1)])
def test_functional_keeps_the_shapes_of_small_tensors(backend, shape):
    x, dy = batch(SHAPE)
    values = np.random.default_rng(0).uniform(1, 2, (4, *shape)).astype("float32")
    weight, bias, mean, var = map(Tensor, values)
    with GradManager().attach([weight, bias]) as manager:
        y = sync_batch_norm(Tensor(x), mean, var, weight, bias, True, 0.5, backend=backend)
        manager.backward(y, Tensor(dy))
    expected = batch_norm(x, *values, dy=dy, momentum=0.5)
    for actual, right in zip((weight.grad, bias.grad, mean, var), expected[3:], strict=True):
        assert relative_error(actual.numpy(), right.reshape(shape)) < 1e-5


@pytest.mark.parametrize("present", STATE)
def test_functional_with_one_small_tensor(backend, present):
    x, tensor = batch(SHAPE)[0], Tensor([1.0, 2.0, 3.0])
    expected = batch_norm(x, **{present: tensor.numpy()})._asdict()
    arguments = dict.fromkeys(STATE) | {present: tensor}
    y = sync_batch_norm(Tensor(x), **arguments, training=True, backend=backend)
    assert relative_error(y.numpy(), expected["y"]) < 1e-5
    assert relative_error(tensor.numpy(), expected.get(present, [1, 2, 3])) < 1e-5


VIEWS = {
    "transposed": lambda a: Tensor(a.transpose(3, 1, 0, 2).copy()).transpose(2, 1, 3, 0),
    "sliced": lambda a: Tensor(np.repeat(a, 2, axis=3))[..., ::2],
    "reversed": lambda a: Tensor(a[::-1].copy())[::-1],
    "offset": lambda a: Tensor(np.append(np.float32(0), a))[1:].reshape(a.shape),
    "broadcast": lambda a: F.broadcast_to(Tensor(a[:1, :, :, :1]), a.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides_do_not_matter(backend, view):
    layer = randomized(SyncBatchNorm(3, backend=backend))
    layer.weight._reset(Tensor(np.arange(1, 7, dtype="float32"))[::2].reshape(1, 3, 1, 1))
    x, dy = batch(SHAPE)
    expected = expected_on_ranks(layer, [as_array(view(x))], [as_array(view(dy))])[0]
    assert_matches(step(layer, view(x), view(dy)), expected, absent=["dresidual"])


@pytest.mark.parametrize("training", [True, False])
def test_some_columns_of_a_matrix(backend, training):
    layer = randomized(SyncBatchNorm(3, activation="leaky_relu", backend=backend))
    layer.train(training)
    x, dy, residual = (Tensor(batch((9, 7), seed)[0])[:, 1:4] for seed in range(3))
    check_step(layer, x, dy, residual)


@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
@pytest.mark.parametrize("training", [True, False])
def test_backward_sees_the_values_of_the_forward_call(backend, kind, training):
    layer = randomized(kind(3, activation="leaky_relu", backend=backend))
    layer.train(training)
    x, dy = batch(SHAPE)
    (expected,) = expected_on_ranks(layer, [x], [dy])
    leaf = Tensor(x)
    with GradManager().attach(leaf) as manager:
        hidden = leaf * 1
        y = layer(hidden)
        hidden += 5
        y += 5
        layer.weight *= 3
        layer.running_var += 7
        manager.backward(y, Tensor(dy))
    assert relative_error(leaf.grad.numpy(), expected.dx) < 1e-5


def test_queued_calls_keep_their_own_numbers(backend):
    layer, x = SyncBatchNorm(1, backend=backend), Tensor([[-1.0], [1.0]])
    epsilons, outputs = [k % 150 for k in range(400)], []
    for layer.eps in epsilons:
        outputs.append(layer(x))
    assert [y[1].item() for y in outputs] == pytest.approx([(1 + e) ** -0.5 for e in epsilons])


def test_running_statistics_are_new_tensors_outside_the_tape(backend):
    layer, x = SyncBatchNorm(3, backend=backend), Tensor(batch(SHAPE)[0])
    alias = Tensor(layer.running_mean)
    with GradManager().attach(x) as manager:
        layer(x)
        manager.backward((layer.running_mean * x).sum())
    assert not alias.numpy().any()
    assert np.array_equal(x.grad.numpy(), np.broadcast_to(layer.running_mean.numpy(), SHAPE))


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(sync_batch_norm, F.sync_batch_norm), (SyncBatchNorm.__init__, M.SyncBatchNorm.__init__)],
)
def test_signatures_only_add_keywords_to_stock(ours, stock):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(stock)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("stock_kind", [M.SyncBatchNorm, M.BatchNorm2d])
def test_checkpoints_load_both_ways(kind, stock_kind):
    for source, target in ((kind(3), stock_kind(3)), (stock_kind(3), kind(3))):
        randomized(source)(Tensor(batch(SHAPE)[0]))
        file = io.BytesIO()
        megengine.save(source.state_dict(), file)
        target.load_state_dict(megengine.load(io.BytesIO(file.getvalue())))
        np.testing.assert_equal(state_of(target), state_of(source))


@pytest.mark.parametrize(
    ("stock_kind", "shape"),
    [
        (M.SyncBatchNorm, (9, 3)),
        (M.SyncBatchNorm, SHAPE),
        (M.BatchNorm1d, (9, 3)),
        (M.BatchNorm1d, (4, 3, 7)),
        (M.BatchNorm2d, SHAPE),
    ],
)
def test_stands_in_for_stock_layers(backend, stock_kind, shape):
    ours, stock = randomized(SyncBatchNorm(3, backend=backend)), randomized(stock_kind(3))
    for training in (True, False):
        ours.train(training), stock.train(training)
        x = Tensor(batch(shape)[0])
        assert relative_error(ours(x).numpy(), stock(x).numpy()) < 1e-5
        for name, value in state_of(stock).items():
            assert relative_error(state_of(ours)[name], value) < 1e-5


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_whole_and_independent(kind, clone):
    layer = randomized(kind(3, activation="elu", activation_param=0.5, eps_mode="max"))
    check_step(layer, *batch(SHAPE))
    before, twin = state_of(layer), clone(layer)
    assert repr(twin) == repr(layer) and isinstance(twin.weight, Parameter)
    results = check_step(twin, *batch(SHAPE))
    np.testing.assert_equal(state_of(layer), before)
    np.testing.assert_equal(step(layer, *batch(SHAPE)), results)


def test_repr_shows_what_stock_lacks():
    assert repr(SyncBatchNorm(3)) == repr(M.SyncBatchNorm(3))
    assert "stats_mode='N'" in repr(NaiveSyncBatchNorm(3, stats_mode="N"))
    assert "activation='relu'" in repr(SyncBatchNorm(3, activation="relu"))
