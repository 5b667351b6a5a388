import numpy as np
import pytest
from hypothesis import given, strategies

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.interpreter import interpret
from mge_syncbn.ir.nodes import const, make, read, rounded
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.passes.rewrite import rewrite
from mge_syncbn.passes.simplify import RULES, simplify
from tests.calls import written_graph
from tests.random_graphs import random_graphs
from tests.reference import relative_error

X, W = Buffer("x", DType.FLOAT32, Extent.FULL), Buffer("w", DType.FLOAT32, Extent.CHANNEL)
x, w = read(X), read(W)


@given(random_graphs(most_steps=20), strategies.sampled_from([0, 1, 3]), strategies.booleans())
def test_meaning_is_kept_with_nan_and_on_empty_input(graph, batch, has_nan):
    shape, written = (batch, 4, 5), written_graph(graph)
    inputs = graph.inputs(shape, "float64")
    if has_nan:
        inputs[0][:, 1, 2] = inputs[3][0, 2] = np.nan
    simple = simplify(written)
    for pair in zip(*(interpret(g, inputs, shape) for g in (simple, written)), strict=True):
        assert relative_error(*pair, floor=1) < 1e-12
    assert simplify(simple) == simple


@pytest.mark.parametrize(
    ("written", "simple"),
    [
        (1 * (x - 0) / 1, x),
        (x * (const(2) * 3), x * 6),
        (w - -1 * x, x + w),
        (x**2, x * x),
        (w**-0.5, 1 / make("sqrt", w)),
        (rounded(x, DType.FLOAT32), x),
        (x**-2, (1 / x) * (1 / x)),
    ],
)
def test_rewrites(written, simple):
    assert rewrite([written], RULES) == [simple]


@pytest.mark.parametrize(
    "value",
    [
        x * 0,
        x + 0,
        x - x,
        x / x,
        x * x - w + 2,
        make("sum", x * w, attr=Extent.CHANNEL),
        rounded(x * x, DType.FLOAT16),
    ],
)
def test_what_must_stay(value):
    assert rewrite([value], RULES) == [value]


def test_an_empty_sum_is_zero_whatever_its_factors():
    total = Buffer("total", DType.FLOAT32, Extent.CHANNEL)
    graph = simplify(Graph("g", (X, W), (write(total, make("sum", x / w, attr=Extent.CHANNEL)),)))
    assert interpret(graph, [np.ones((0, 2)), np.array([0, np.nan])], (0, 2))[0].tolist() == [0, 0]
