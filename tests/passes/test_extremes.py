"""No pass changes a result by more than rounding, however extreme the values."""

import numpy as np
import pytest

from mge_syncbn import subgraph
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.interpreter import interpret
from mge_syncbn.ops import Reduce, TypeCvt
from mge_syncbn.passes.simplify import simplify
from tests import reference
from tests.calls import (
    GuardedCall,
    InterpretedCall,
    assert_results_close,
    decode,
    encode,
    layer_inputs,
    operation_of,
    run_layer,
    written_graph,
)
from tests.random_graphs import ExtremeGraph

SHAPE = (2, 64, 2)
both_layouts = pytest.mark.parametrize("layout", Layout)


def agree(a, b, tolerance):
    """Float32's smallest numbers count as zero, because MegEngine has them flushed."""
    with np.errstate(all="ignore"):
        return np.isclose(np.ravel(a), np.ravel(b), tolerance, 1e-37, equal_nan=True)


def test_simplifying_keeps_every_value():
    for seed in range(300):
        graph = ExtremeGraph(seed, steps=2 + seed % 5)
        written, inputs = written_graph(graph), graph.inputs(SHAPE, "float64")
        for pair in zip(
            *(interpret(g, inputs, SHAPE) for g in (simplify(written), written)), strict=True
        ):
            assert agree(*pair, 1e-12).all(), seed


@pytest.mark.parametrize(("call_type", "count"), [(InterpretedCall, 400), (GuardedCall, 12)])
def test_a_result_that_no_precision_changes_is_kept(call_type, count):
    compared = []
    for seed in range(count):
        graph = ExtremeGraph(seed, steps=2 + seed % 5)
        inputs = graph.inputs(SHAPE)
        operation = operation_of(graph.op, inputs)
        outputs = call_type(SHAPE, Layout.CHANNELS_FIRST).run(operation, inputs)[operation.outputs]
        meanings = (
            graph.evaluate_in(inputs, *d) for d in (("f8", "f8"), ("f4", "f8"), ("f4", "f4"))
        )
        for actual, wide, mixed, narrow in zip(outputs, *meanings, strict=True):
            is_settled = agree(mixed, wide, 1e-5) & agree(narrow, wide, 1e-5)
            assert agree(actual, wide, 1e-4)[is_settled].all(), seed
            compared.append(is_settled.mean())
    assert np.mean(compared) > 0.8


def run(expression, *inputs):
    def body(values, f, c):
        return [expression(f, c, *values)], [True]

    return subgraph("Extreme", "float32", None, len(inputs))(body)(*inputs)[0]


def mean(f, value):
    return f(Reduce("mean", axis=0), value)


def test_a_guard_stays_a_guard():
    def guarded(f, c, x, p):
        return f("/", c(1), f("+", f("-", f("*", x, x), p), c(1e-8)))

    assert run(guarded, np.ones((2, 3), "f4"), np.ones(3, "f4")) == pytest.approx(1e8)


def test_a_finite_mean_stays_finite():
    x, w = np.full((5000, 1), 1e37, "f4"), np.float32([1e-30])
    assert run(lambda f, c, x, w: mean(f, f("*", x, w)), x, w) == pytest.approx(1e7)
    assert run(lambda f, c, x: mean(f, x), x) == pytest.approx(1e37)


def test_a_rounded_output_does_not_feed_another():
    @subgraph("Centred", "float32", None, 2)
    def centred(inputs, f, c):
        total = f("+", *inputs)
        return (total, f("-", total, mean(f, total))), (True, True)

    total, y = centred(np.float16([[60000], [60000]]), np.float16([[6000], [6004]]))
    assert (total.ravel().tolist(), y.ravel().tolist()) == ([np.inf] * 2, [-2, 2])


def test_a_product_that_the_body_rounds_is_rounded():
    x = np.full((2, 2), 1 + 2**-12, "f4")
    excess = run(lambda f, c, x, p: f(TypeCvt("float32"), x * x) + p, x, -x * x)
    assert not excess.any()


def test_integers_stay_exact():
    x, odd = np.float32([[2**24, 1], [2**30, 3]]), np.int32([1, 2**24 + 1])
    total = run(lambda f, c, x, odd: f("+", f(TypeCvt("int32"), x), odd), x, odd)
    assert total.tolist() == (x.astype("int32") + odd).tolist()


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a,
        lambda a, b: -a + b * 3 - 1,
        lambda a, b: (a + 1) // b + a // 7,
        lambda a, b: abs(a) + (a > b) + (a <= b + 1) * 2,
    ],
)
def test_int64_keeps_every_digit(expression):
    a = np.int64([2**53 + 1, -(2**61) - 1, 2**60 + 1, -7, 2**60 + 1])
    b = np.int64([3, 2**40 + 1, -(2**60), 2, 2**60])
    assert run(lambda f, c, a, b: expression(a, b), a, b).tolist() == expression(a, b).tolist()
    assert run(lambda f, c, a, b: f("max", b, a), a, b).tolist() == np.maximum(a, b).tolist()


@both_layouts
@pytest.mark.parametrize("dy_mean", [0, 100])
@pytest.mark.parametrize("x_mean", [-1, 1000])
def test_the_mean_of_dy_stays_out_of_the_weight_gradient(x_mean, dy_mean, layout):
    inputs, dy = layer_inputs((64, 4, 48, 48), mean=x_mean)
    inputs[0][:, 0] -= inputs[0][:, 0].mean() - 1e-3
    dy += dy_mean
    expected = reference.batch_norm(*inputs, dy=dy)
    assert_results_close(run_layer(*inputs, dy=dy, layout=layout), expected, 1e-5)


@both_layouts
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float32", 1e-5)])
@pytest.mark.parametrize("spread", [3e7, 3e18, 1e30])
def test_a_spread_whose_square_float32_cannot_hold(spread, dtype, tolerance, layout):
    (x, weight, bias, *_), dy = layer_inputs((8, 3, 9, 9), dtype)
    dy, x = encode(decode(dy) + decode(x), dtype), encode(decode(x) * spread, dtype)
    expected = reference.batch_norm(decode(x), weight, bias, dy=decode(dy))
    assert_results_close(run_layer(x, weight, bias, dy=dy, layout=layout), expected, tolerance)


@pytest.mark.parametrize(("dtype", "outlier"), [("bfloat16", 1e30), ("float64", 1e200)])
def test_a_variance_that_overflows_shows_in_the_output(dtype, outlier):
    (x, *others), _ = layer_inputs((50, 2), dtype)
    x[0, 0] = encode(outlier, dtype)
    assert np.isnan(decode(run_layer(x, *others).y)).all(0).tolist() == [True, False]
