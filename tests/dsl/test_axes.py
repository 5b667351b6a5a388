"""Operands and reductions along any axes, against NumPy and finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings

from mge_syncbn import subgraph, subgraph_fn
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ops import (
    MEMBERS,
    AllReduce,
    ChannelWindow,
    Concat,
    GetVarShape,
    Reduce,
    Reshape,
    WhereGreater,
)
from tests.calls import InterpretedCall, backward, full_derivative, operation_of
from tests.passes.test_autodiff import check_against_differences
from tests.random_axes import axes_graphs
from tests.reference import relative_error
from tests.thread_ranks import on_threads


def data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@settings(max_examples=60)
@given(axes_graphs())
def test_random_graphs_mean_what_numpy_computes(graph):
    for shape, groups in [((3, 6, 5, 4, 2), 2), ((1, 4, 1, 3, 1), 2), ((2, 3, 0, 2, 2), 3)]:
        inputs = graph.inputs(shape[: graph.ndim], groups, "float64")
        operation = operation_of(graph.op, inputs, groups=groups)
        call = InterpretedCall(inputs[0].shape, Layout.CHANNELS_FIRST, groups=groups)
        results = call.run(operation, inputs)[operation.outputs]
        for actual, expected in zip(results, graph.evaluate(inputs, groups), strict=True):
            np.testing.assert_allclose(actual.ravel(), expected.ravel(), atol=1e-12)


@settings(max_examples=30)
@given(axes_graphs())
def test_random_graphs_to_second_order(graph):
    inputs = graph.inputs((3, 6, 2, 3, 2)[: graph.ndim], 2, "float64")
    check_against_differences(operation_of(graph.op, inputs, groups=2), [inputs], groups=2)


@subgraph("Means", "float64", None, 1)
def means(inputs, f, c):
    axes = [(2, 3), 1, (MEMBERS, -2, -1), (0, 2), (1, 2, 3)]
    results = [f(Reduce("mean", each), inputs[0]) for each in axes]
    results += [
        f(Reduce("mean"), inputs[0], c((2, 3, 1, 1), "int32")),
        f(Reduce("mean"), inputs[0]),
    ]
    return results, [True] * len(results)


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_results_have_the_shapes_of_a_reduction(is_channels_last):
    x = data(2, 4, 5, 6).transpose(0, 3, 1, 2) if is_channels_last else data(2, 6, 4, 5)
    of_groups = x.reshape(2, 3, -1).mean(2).reshape(2, 3, 1, 1)
    plain = [x.mean(axes, keepdims=True) for axes in [(2, 3), 1, (0, 2), (1, 2, 3)]]
    expected = [*plain[:2], of_groups, *plain[2:], of_groups, x.mean().reshape(1)]
    for actual, right in zip(means(x, channel_groups=3), expected, strict=True):
        assert relative_error(actual, right) < 1e-12


@subgraph("Scale", "float32", None, 2)
def scale(inputs, f, c):
    return (inputs[0] * inputs[1],), (True,)


def test_groups_can_be_an_axis_of_their_own():
    x = data(2, 3, 4, 5, 2)
    for shape in [(2, 3, 1, 1, 1), (1, 3, 4, 1, 1)]:
        np.testing.assert_allclose(scale(x, data(*shape))[0], x * data(*shape))


@pytest.mark.parametrize(
    ("shape", "groups", "message"),
    [
        ((2, 3, 1), 1, "neither broadcasts"),
        ((2, 3, 1), 2, "neither broadcasts"),
        ((6,), 4, "6 channels do not fall into 4 groups"),
        ((6,), 0, "positive int"),
    ],
)
def test_groups_must_be_given_and_fit(shape, groups, message):
    with pytest.raises(ValueError, match=message):
        scale(data(2, 6, 5), data(*shape), channel_groups=groups)


@pytest.mark.parametrize("shape", [(2, 1, 5), (2, 6, 5), (1, 6, 1)])
def test_a_mask_hides_what_it_does_not_choose_and_counts_as_one(shape):
    @subgraph("Masked", "float32", None, 2)
    def masked(inputs, f, c):
        x, mask = inputs
        return (f(WhereGreater(), mask, c(0), x, c(0)), f(Reduce("sum"), mask)), (True, False)

    mask = data(*shape) > 0
    kept, count = masked(np.where(mask, data(2, 6, 5), np.nan), mask)
    np.testing.assert_array_equal(kept, data(2, 6, 5) * mask)
    assert (count.dtype, count.item()) == (np.int32, mask.sum())


@pytest.mark.parametrize("reach", [(-1, 1), (1.5, 1), (1, 2**31)])
def test_a_bad_window_is_refused(reach):
    with pytest.raises(ValueError, match="two counts of channels"):
        subgraph("Bad", "float32", None, 1)(lambda x, f, c: ([f(ChannelWindow(*reach), *x)], [1]))


@subgraph("Conditional", "float64", None, 4)
def conditional(inputs, f, c):
    x, mask, gain, weight = inputs
    channels = f(GetVarShape(), weight)

    def total(value):
        return f(AllReduce(), f(Reduce("sum"), value * mask, channels))

    mean = total(x) / total(c(1))
    variance = total(x * x) / total(c(1)) - mean * mean
    return ((x - mean) * (gain * weight / f("sqrt", variance + 0.1)),), (True,)


@pytest.mark.parametrize("length", [1, 4])
def test_ranks_agree_where_a_batch_of_one_reads_two_ways(length):
    whole = [data(4, 3, length), data(4, 1, length) < 1, data(4, 3, 1, seed=1)]
    weight, dy = data(3), data(4, 3, length, seed=2)

    def run(samples, group=None):
        inputs = [array[samples] for array in whole] + [weight]
        operation = operation_of(conditional, inputs, group is not None)
        call = InterpretedCall(inputs[0].shape, Layout.CHANNELS_FIRST, transport=group)
        slots, derivative = call.run(operation, inputs), full_derivative(operation)
        dx, dgain, _ = backward(call, derivative, slots, [dy[samples]])[
            derivative.operation.outputs
        ]
        return [array.ravel() for array in (*slots[operation.outputs], dx, dgain)]

    shards = [slice(0, 1), slice(1, 1), slice(1, 4)]
    results = on_threads(3, lambda group: run(shards[group.rank], group))
    for parts, expected in zip(zip(*results, strict=True), run(slice(4)), strict=True):
        np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-12)


@pytest.mark.parametrize("channels", [1, 4])
def test_masks_in_a_body_that_is_cut(channels):
    def body(inputs, f, c):
        x, weight, flat = inputs
        mask = f(Reshape(), flat, c((2, channels, 3), dtype="int32"))
        y = f(WhereGreater(), mask, c(0), x * weight, c(0))
        return (y, mask, f(Reduce("sum", 2), mask), f(Concat(0), flat, flat)), (True,) + (
            False,
        ) * 3

    x, weight, mask = data(2, 4, 3), data(4), data(2, channels, 3, seed=1) > 0
    inputs = np.where(mask, x, np.nan), weight, mask.ravel()
    y, *counts = subgraph("Masked", "float32", None, 3)(body)(*inputs)
    np.testing.assert_allclose(y, x * weight[:, None] * mask)
    expected = mask, mask.sum(2, keepdims=True), np.tile(mask.ravel(), 2)
    for actual, right in zip(counts, expected, strict=True):
        assert (actual.dtype, actual.tolist()) == ("int32", right.tolist())
    with pytest.raises(TypeError, match="subgraph_fn takes no bool"):
        subgraph_fn("Masked", "float32", None, 3)(body)(*inputs)
