"""The layer's mathematics, its memory passes and its exchanges, in every variant."""

import numpy as np
import pytest

from mge_syncbn.activations import ACTIVATIONS
from mge_syncbn.frontends.numpy import ArrayCall
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.ops import SAMPLE_POSITIONS
from mge_syncbn.stages import get_sync_bn_ops
from tests import reference
from tests.calls import (
    TOLERANCES,
    GuardedCall,
    InterpretedCall,
    assert_results_close,
    backward,
    decode,
    full_derivative,
    kernels_of,
    layer_derivative,
    layer_inputs,
    prepare_layer,
    run_layer,
)
from tests.reference import relative_error
from tests.thread_ranks import on_threads

INVERTIBLE = [{"is_invertible": True, "activation": a} for a in ("identity", "leaky_relu", "elu")]
VARIANTS = [
    *({"activation": activation} for activation in ACTIVATIONS),
    {"activation": "elu", "activation_param": 0.3},
    {"eps_mode": "MAX", "eps": 1.0},
    {"stats_mode": ""},
    {"stats_mode": "N"},
    *INVERTIBLE,
    {"is_invertible": True, "eps_mode": "max", "eps": 1.0},
]
# What x is measured from follows from its dtype, and from whether the device has float64.
ORIGINS = {"zero": ("float32", True), "sample": ("float64", True), "mean": ("float32", False)}
both_layouts = pytest.mark.parametrize("layout", Layout, ids=str)


def label(options):
    return ",".join(f"{key}={value}" for key, value in options.items())


def run_ranks(xs, rest, dys, residuals=None, call_type=InterpretedCall, **options):
    """Each rank's results, and the directions of rank 0's exchanges."""

    def run(group):
        rank = group.rank
        result = run_layer(
            xs[rank],
            *rest,
            dy=dys[rank],
            residual=residuals and residuals[rank],
            group=group if len(xs) > 1 else None,
            call_type=call_type,
            **options,
        )
        return result, [label.split()[1] for label in group.labels]

    results, exchanges = zip(*on_threads(len(xs), run), strict=True)
    return results, exchanges[0]


def check_ranks(xs, rest, dys, tolerance, residuals=None, **options):
    results, exchanges = run_ranks(xs, rest, dys, residuals, **options)
    meaning = {k: value for k, value in options.items() if k not in ("call_type", "has_float64")}
    expected = reference.sync_batch_norm(xs, *rest, dys=dys, residuals=residuals, **meaning)
    for pair in zip(results, expected, strict=True):
        assert_results_close(*pair, tolerance)
    return results, exchanges


def test_the_factory_is_cached_and_names_its_stages():
    key = ("cpu", "float32", "additive", 4, 8)
    assert get_sync_bn_ops(*key) is get_sync_bn_ops(*key)
    names = [stage.name for stage in get_sync_bn_ops(*key)]
    assert names == ["SyncBnStage0", "SyncBnStage1", "SyncBnStage1Inference"]


def test_the_stages_run_one_by_one():
    (x, weight, bias, *_), _ = layer_inputs((8, 3, 9), mean=1e4)
    stages = get_sync_bn_ops("cpu", "float32", "additive", 3, 3)
    shape, *sums = stages.stage0(x)
    y, mean, var = stages.stage1(x, *sums, 1e-5, weight, bias)
    assert shape.tolist() == [1, 3, 1]
    assert relative_error(y, reference.batch_norm(x, weight, bias).y) < 1e-5
    assert relative_error(stages.stage1_inference(x, mean, var, 1e-5, weight, bias)[0], y) < 1e-6


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("options", VARIANTS, ids=label)
def test_every_variant_on_one_rank_and_with_one_exchange_each_way(options, origin):
    dtype, has_float64 = ORIGINS[origin]
    (x, weight, *rest), dy = layer_inputs((7, 4, 6), dtype, mean=100)
    rest = (np.copysign(abs(weight) + 0.3, weight).astype(dtype), *rest)
    xs = [x[:1], x[1:3, :, :4], x[3:]] + [x[:0]] * (options.get("stats_mode") != "")
    dys = [dy[: len(shard), :, : shard.shape[2]] for shard in xs]
    tolerance = TOLERANCES[dtype] * (10 if options.get("activation") == "elu" else 1)
    options = options | {"has_float64": has_float64}
    assert check_ranks([x], rest, [dy], tolerance, **options)[1] == []
    results, exchanges = check_ranks(xs, rest, dys, tolerance, **options)
    assert exchanges == ["forward", "backward"]
    assert len({r.running_mean.tobytes() + r.running_var.tobytes() for r in results}) == 1


@pytest.mark.parametrize("options", VARIANTS, ids=label)
def test_inference_has_gradients_and_no_exchange(options):
    (x, *rest), dy = layer_inputs((6, 4, 5), "float64")
    xs, dys = np.split(x, [2]), np.split(dy, [2])
    results, exchanges = check_ranks(xs, rest, dys, 1e-9, training=False, **options)
    assert exchanges == [] and results[0].dweight is not None


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_residuals(activation, training):
    (x, *rest), dy = layer_inputs((6, 4, 5))
    xs, dys, residuals = (np.split(a, [2]) for a in (x, dy, dy[::-1] + x))
    results, _ = check_ranks(
        xs, rest, dys, 1e-5, residuals, activation=activation, training=training
    )
    assert results[0].dresidual is not None


@pytest.mark.parametrize("options", [{"activation": "silu"}, INVERTIBLE[2]], ids=label)
def test_activations_compiled(options):
    (x, *rest), dy = layer_inputs((6, 4, 21))
    residuals = None if "is_invertible" in options else [dy[::-1]]
    check_ranks([x], rest, [dy], 1e-4, residuals, call_type=GuardedCall, **options)


@pytest.mark.parametrize("options", [{}, INVERTIBLE[1]], ids=label)
@pytest.mark.parametrize("absent", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_absent_tensors(absent, options):
    (x, *rest), dy = layer_inputs((6, 4, 5), "float64")
    rest = [None if index in absent else tensor for index, tensor in enumerate(rest)]
    check_ranks(np.split(x, [2]), rest, np.split(dy, [2]), 1e-10, **options)


def layer_operations(is_synchronized=False, has_residual=False, dtype="float32", **options):
    (x, weight, bias, mean, var), _ = layer_inputs((2, 3, 4), dtype)
    tensors = {"x": x, "weight": weight, "bias": bias, "running_mean": mean, "running_var": var}
    tensors["residual"] = x if has_residual else None
    forward = prepare_layer(tensors, is_synchronized, **options).operation
    return forward, layer_derivative(forward).operation


def passes(*operations):
    return sum(kernel.passes for kernel in kernels_of(*operations))


def full_size(buffers):
    return {buffer.name for buffer in buffers if buffer.extent is Extent.FULL}


@pytest.mark.parametrize("is_synchronized", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("options", VARIANTS, ids=label)
def test_eight_passes_and_no_other_full_size_buffer(options, dtype, is_synchronized):
    forward, reverse = layer_operations(is_synchronized, dtype=dtype, **options)
    assert (passes(forward), passes(reverse)) == (3, 5)
    assert full_size(forward.slots) == {"x", "y"}
    assert full_size(reverse.slots) == {"y" if "is_invertible" in options else "x", "dy", "dx"}


@pytest.mark.parametrize("options", VARIANTS, ids=label)
def test_inference_takes_two_passes(options):
    assert passes(layer_operations(training=False, **options)[0]) == 2


@pytest.mark.parametrize("is_synchronized", [False, True])
def test_norm_add_relu_takes_eleven_passes(is_synchronized):
    assert passes(*layer_operations(is_synchronized, True, activation="relu")) <= 11


@pytest.mark.parametrize("is_synchronized", [False, True])
@pytest.mark.parametrize("more", [{"training": False}, {"has_float64": False}], ids=label)
def test_in_place_abn_never_reads_x_again_and_has_no_second_order(more, is_synchronized):
    _, reverse = layer_operations(is_synchronized, **INVERTIBLE[1], **more)
    assert "x" not in full_size(reverse.slots)
    assert not reverse.is_differentiable


def test_in_place_abn_has_finite_gradients_where_it_cannot_invert():
    (x, *_), dy = layer_inputs((9, 2))
    weight, bias = np.float32([0, 1]), np.float32([1, -30])
    result = run_layer(x, weight, bias, dy=dy, call_type=InterpretedCall, **INVERTIBLE[2])
    assert all(np.isfinite(value).all() for value in result if value is not None)


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("activation", ["identity", "silu"])
def test_a_gradient_penalty_on_two_ranks_is_that_of_the_joined_batch(activation, origin):
    dtype, has_float64 = ORIGINS[origin]
    (x, weight, bias, *_), dy = layer_inputs((5, 3, 4), dtype)
    xs, dys = np.split(x, [2]), np.split(dy, [2])

    def run(group):
        tensors = {"x": xs[group.rank], "weight": weight, "bias": bias}
        prepared = prepare_layer(tensors, True, has_float64, activation=activation)
        call = InterpretedCall(tensors["x"].shape, Layout.CHANNELS_FIRST, prepared.numbers, group)
        first = layer_derivative(prepared.operation)
        slots = call.run(prepared.operation, list(tensors.values()))
        slots = backward(call, first, slots, [dys[group.rank]])
        dx, *others = slots[first.operation.outputs]
        second = full_derivative(first.operation)
        slots = backward(call, second, slots, [2 * dx, *map(np.zeros_like, others)])
        names = (first.operation.operands[index].name for index in second.gradients)
        return dict(zip(names, slots[second.operation.outputs], strict=True))

    ranks, rng = on_threads(2, run), np.random.default_rng(1)
    found = {name: np.concatenate([rank[name] for rank in ranks]) for name in ("x", "dy")}
    found["weight"] = sum(rank["weight"] for rank in ranks)
    point = {"x": decode(x), "dy": decode(dy), "weight": decode(weight)}

    def penalty(x, dy, weight):
        return np.square(
            reference.batch_norm(x, weight, bias, dy=dy, activation=activation).dx
        ).sum()

    for name, gradient in found.items():
        step = 1e-6 * rng.normal(size=gradient.shape)
        ahead, behind = (penalty(**point | {name: point[name] + s}) for s in (step, -step))
        assert np.vdot(gradient, step) == pytest.approx((ahead - behind) / 2, rel=1e-4)


@pytest.mark.parametrize("has_float64", [True, False])
def test_the_largest_variant_is_within_the_compile_budget_to_second_order(has_float64):
    _, reverse = layer_operations(True, True, activation="silu", has_float64=has_float64)
    assert full_derivative(reverse).operation.order == 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"eps_mode": "max"}, {"stats_mode": "N"}, INVERTIBLE[1]], ids=label
)
def test_an_empty_batch_has_zero_gradients_without_eps(options, has_float64, ranks):
    (x, *rest), dy = layer_inputs((0, 2, 3))
    results, _ = run_ranks(
        [x] * ranks, rest, [dy] * ranks, eps=0, has_float64=has_float64, **options
    )
    for result in results:
        assert (result.dweight.tolist(), result.dbias.tolist()) == ([0, 0], [0, 0])
        np.testing.assert_equal(result[-2:], rest[-2:])


def check_accuracy(x, dy, rest, layout, tolerance):
    actual = run_layer(x, *rest, dy=dy, layout=layout, call_type=ArrayCall)
    assert_results_close(actual, reference.batch_norm(x, *rest, dy=dy), tolerance)


@both_layouts
@pytest.mark.parametrize(("mean", "tolerance"), [(1e4, 1e-5), (-1e4, 1e-5), (1e5, 1e-4)])
def test_accuracy_under_a_large_mean(layout, mean, tolerance):
    for shape in [(8, 5, 30, 30), (4, 2, 300, 300), (3, 40)]:
        (x, *rest), dy = layer_inputs(shape, mean=mean)
        check_accuracy(x, dy + 1, rest, layout, tolerance)


@pytest.mark.parametrize(("mean", "tolerance"), [(1e4, 1e-5), (1e5, 1e-4)])
def test_accuracy_under_a_large_mean_across_ranks(mean, tolerance):
    (x, *rest), dy = layer_inputs((9, 5, 100), mean=mean)
    check_ranks(np.split(x, [1, 4]), rest, np.split(dy, [1, 4]), tolerance, call_type=GuardedCall)


@both_layouts
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_accuracy_on_constant_channels(layout, dtype):
    (x, *rest), dy = layer_inputs((7, 6, 331), dtype)
    x[:, :5] = np.reshape([0, 0.1, -3.7, 1234.56, 6e4], (5, 1))
    check_accuracy(x, dy, rest, layout, max(1e-4, TOLERANCES[dtype]))


@both_layouts
@pytest.mark.parametrize("position", [0, *SAMPLE_POSITIONS])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_accuracy_with_outliers_first_or_where_the_pivot_looks(layout, position, dtype):
    (x, *rest), dy = layer_inputs((1, 2, 131072), dtype)
    start = int(position * 131072)
    x[:, :, start : start + 8] = 3000
    actual = run_layer(x, *rest, dy=dy, layout=layout)
    expected = reference.batch_norm(x, *rest, dy=dy)
    assert_results_close(actual, expected, TOLERANCES[dtype])
    assert relative_error(actual.running_var, expected.running_var) < 1e-5


@both_layouts
def test_accuracy_with_2_to_the_25_values_in_a_channel(layout):
    """Copies of a batch have its statistics, so the reference can stay small."""
    (x, *rest), dy = layer_inputs((1, 1, 2**16), mean=1e4)
    dy += 1
    copies = 2**9
    big_x, big_dy = (np.repeat(array, copies, 0) for array in (x, dy))
    actual = run_layer(big_x, *rest, dy=big_dy, layout=layout, call_type=ArrayCall)
    small = reference.batch_norm(x, *rest, dy=dy)
    expected = small._replace(dweight=small.dweight * copies, dbias=small.dbias * copies)
    assert_results_close(actual._replace(y=actual.y[-1:], dx=actual.dx[-1:]), expected, 1e-5)


@pytest.mark.parametrize(
    ("shards", "options", "y", "running"),
    [
        ([[1000, 1000.3]], {}, [-0.999778, 0.999778], (100.015, 0.9045)),
        ([[0], [4, 4, 4]], {}, [-1.732048, *[0.577349] * 3], (0.3, 1.3)),
        ([[0], [4, 4, 4]], {"stats_mode": "N"}, [-1.732048, *[0.577349] * 3], (0.3, 1.2)),
        ([[0], [4, 4, 4]], {"stats_mode": ""}, [-0.999999, *[0.999999] * 3], (0.2, 1.3)),
        ([[1], [3]], {}, [-0.999995, 0.999995], (0.2, 1.1)),
        ([[], [1, 3]], {}, [-0.999995, 0.999995], (0.2, 1.1)),
        ([[], []], {}, [], (0, 1)),
        ([[], []], {"stats_mode": "N"}, [], (0, 1)),
        ([[5], []], {}, [0], (0, 1)),
        ([[1, np.inf]], {}, [np.nan] * 2, (0, 1)),
        ([[1, 3]], {"training": False}, [0.999995, 2.999985], (0, 1)),
    ],
    ids=str,
)
def test_small_cases(shards, options, y, running):
    xs = [np.float32(shard).reshape(-1, 1) for shard in shards]
    results, _ = run_ranks(xs, np.float32([[1], [0], [0], [1]]), xs, **options)
    np.testing.assert_allclose(np.concatenate([r.y[:, 0] for r in results]), y, atol=2e-6)
    for result, x in zip(results, xs, strict=True):
        np.testing.assert_allclose(np.ravel(result[-2:]), running, rtol=1e-5)
        if not x.size:
            assert (result.dweight.tolist(), result.dbias.tolist()) == ([0], [0])


def test_the_factory_takes_only_its_eps_modes():
    x, one = np.arange(8.0).reshape(4, 2), np.ones(2)
    _, _, inference = get_sync_bn_ops("cpu", "float64", "MAX", 2, 2)
    np.testing.assert_allclose(inference(x, one, one, 4.0, one, one)[0], (x - 1) / 2 + 1)
    with pytest.raises(ValueError, match="unknown eps_mode 'min'"):
        get_sync_bn_ops("cpu", "float64", "min", 2, 2)
