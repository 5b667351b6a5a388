"""Exchanges whose messages a transport adds, against exact fractions and against gathered rows."""

from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mge_syncbn import subgraph
from mge_syncbn.comm.protocol import Delivery
from mge_syncbn.ops import AllReduce
from mge_syncbn.passes.messages import with_additive_messages
from mge_syncbn.passes.partition import Exchange
from tests.calls import (
    GuardedCall,
    InterpretedCall,
    assert_results_close,
    layer_derivative,
    layer_inputs,
    operation_of,
    prepare_layer,
    run_layer,
)
from tests.passes.test_partition import run_on_ranks
from tests.thread_ranks import ThreadRank, on_threads


def about_the_mean(name, term):
    """The sum over the ranks of `term(f, count, mean - centre)`."""

    @subgraph(name, "float64", None, 3)
    def body(inputs, f, c):
        _, count, mean = inputs
        centre = f("/", f(AllReduce(), f("*", count, mean)), f(AllReduce(), count))
        return (centre, f(AllReduce(), term(f, count, f("-", mean, centre)))), (True, True)

    return body


SPREAD = about_the_mean("Spread", lambda f, n, d: f("*", n, f("*", d, d)))
exact = np.vectorize(Fraction)


def totals(op, counts, means, call_type=InterpretedCall):
    shards = [[np.ones((2, means.shape[1])), *pair] for pair in zip(counts, means, strict=True)]
    first, *others = run_on_ranks(op, shards, call_type)[0]
    assert all(np.array_equal(first, other) for other in others)
    return first


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(3, 24), st.integers(-40, 100), st.integers(0, 11))
def test_cancelling_terms_keep_their_digits(seed, ranks, exponent, digits_lost):
    rng = np.random.default_rng(seed)
    counts = 2 ** rng.uniform(-[20, 60, 200][seed % 3], 30, (ranks, 4))
    means = (10.0**digits_lost + rng.normal(size=(ranks, 4))) * rng.normal(size=4) * 10.0**exponent
    centre, spread = totals(SPREAD, counts, means, GuardedCall if seed % 2 else InterpretedCall)
    expected = (exact(counts) * (exact(means) - exact(centre)) ** 2).sum(0).astype(float)
    squares = (counts * means**2).sum(0)
    assert (abs(spread - expected) <= 2.0**-52 * expected + 2.0**-101 * squares).all()


def test_equal_means_have_no_spread():
    rng = np.random.default_rng(0)
    means = np.tile(10 ** rng.uniform(-99, 99, 20000), (5, 1))
    centre, spread = totals(SPREAD, np.floor(rng.uniform(1, 1e6, (5, 20000))), means)
    assert spread.min() == spread[centre == means[0]].max() == 0


@pytest.mark.parametrize(
    "term",
    [
        lambda f, n, d: f("*", n, f("abs", d)),
        lambda f, n, d: f("*", f("*", d, d), f("*", d, d)),
    ],
    ids=["no polynomial", "too high a degree"],
)
def test_other_messages_are_gathered(term):
    op, rng = about_the_mean("Other", term), np.random.default_rng(0)
    counts, means = np.ones((3, 2)), 1e9 + rng.normal(size=(3, 2))
    operation = operation_of(op, [np.ones((2, 2)), counts[0], means[0]], True)
    assert with_additive_messages(operation.steps) is None
    centre, total = totals(op, counts, means)
    ops = {"*": np.multiply, "abs": np.abs}
    expected = term(lambda name, *args: ops[name](*args), counts, means - centre).sum(0)
    np.testing.assert_allclose(total, expected, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("variant", ["plain", "masked", "naive", "in place"])
def test_all_messages_of_a_layer_can_be_added(dtype, variant):
    x = np.ones((2, 3, 4), dtype)
    tensors = {"x": x, "weight": x[0, :, 0], "mask": x[:, 0] > 0 if variant == "masked" else None}
    options = {"naive": {"stats_mode": "N"}, "in place": {"is_invertible": True}}.get(variant, {})
    forward = prepare_layer(tensors, True, **options).operation
    operations = [forward, reverse := layer_derivative(forward).operation]
    if reverse.is_differentiable:
        operations.append(layer_derivative(reverse).operation)
    for operation in operations:
        steps = with_additive_messages(operation.steps)
        sizes = [step.message.span.values for step in steps if isinstance(step, Exchange)]
        assert max(sizes) <= 9 and (len(sizes) == 1 or operation.order == 2)


@pytest.mark.parametrize(
    ("mean", "tolerance"), [(0, 1e-14), (1e8, 1e-14), (1e12, 1e-7), (1e15, 0.1)]
)
def test_a_float64_layer_is_as_accurate_as_with_gathered_rows(mean, tolerance):
    shapes = [(3, 5, 400), (0, 5, 2), (1, 5, 1), (2, 5, 9)]
    shards = [layer_inputs(shape, "float64", mean, seed) for seed, shape in enumerate(shapes)]
    (_, *state), _ = shards[0]
    for (x, *_), _ in shards:
        x[:, 0] = mean + 0.1

    def run(group):
        (x, *_), dy = shards[group.rank]
        return run_layer(x, *state, dy=dy, group=group)

    with mock.patch.object(ThreadRank, "delivery", Delivery.ROWS):
        gathered = on_threads(len(shards), run)
    for actual, expected in zip(on_threads(len(shards), run), gathered, strict=True):
        assert_results_close(actual, expected, tolerance)
