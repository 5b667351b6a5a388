import numpy as np
import pytest
from hypothesis import given

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.interpreter import interpret
from mge_syncbn.ir.nodes import read, rounded, select, size_of, summed, walk
from mge_syncbn.ir.ops import SAMPLE_POSITIONS
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.passes.precision import assign_precision
from mge_syncbn.passes.simplify import simplify
from tests.calls import written_graph
from tests.random_graphs import random_graphs
from tests.reference import relative_error


def run(build, data):
    x = Buffer("x", DType.of(data.dtype), Extent.FULL)
    value = build(read(x))
    out = Buffer("out", x.dtype if value.is_full else DType.FLOAT64, value.extent)
    return interpret(assign_precision(Graph("g", (x,), (write(out, value),))), [data], data.shape)[
        0
    ]


@given(random_graphs())
def test_float32_keeps_the_meaning(graph):
    written, inputs = written_graph(graph, "float32"), graph.inputs((3, 4, 5))
    narrow = assign_precision(simplify(written))
    for pair in zip(*(interpret(g, inputs, (3, 4, 5)) for g in (narrow, written)), strict=True):
        assert relative_error(*pair, floor=1) < 1e-5


@given(random_graphs())
def test_elements_are_narrow_unless_a_tensor_is_wide(graph):
    def dtypes(dtype):
        narrow = assign_precision(written_graph(graph, dtype))
        stored = [value for value in narrow.values if value.is_full]
        return {node.dtype for node in walk(stored, lambda n: not n.is_full) if node.is_full}

    assert DType.FLOAT64 not in dtypes("float16")
    assert DType.FLOAT32 not in dtypes("float64")


@pytest.mark.parametrize("sign", [1, -1])
def test_subtracting_a_mean_loses_no_digits(sign):
    data = (1e5 + np.random.default_rng(0).normal(size=(100, 3))).astype("float32")

    def centre(x):
        mean = summed(x, Extent.CHANNEL) / size_of(Extent.POSITION)
        return x - mean if sign > 0 else mean - x

    assert relative_error(run(centre, data), sign * (data - data.mean(0, "float64"))) < 2e-7


@pytest.mark.parametrize("position", SAMPLE_POSITIONS)
def test_an_outlier_where_the_pivot_looks_does_no_harm(position):
    data = np.random.default_rng(0).normal(size=(10_000, 1)).astype("float16")
    data[int(position * len(data))] = 60_000
    total = run(
        lambda x: summed(x, Extent.CHANNEL) + summed(x, Extent.CHANNEL, "sum_sqr") * 0, data
    )
    assert relative_error(total, data.sum(0, "float64")) < 1e-7


def test_the_squares_of_an_infinity_sum_to_infinity():
    data = np.array([[np.inf, np.inf, np.nan], *[[-1, 0, 1]] * 9], "float32")
    np.testing.assert_equal(
        run(lambda x: summed(x, Extent.CHANNEL, "sum_sqr"), data), [np.inf, np.inf, np.nan]
    )


@pytest.mark.parametrize(
    ("dtype", "smallest"), [(DType.FLOAT16, 2.0**-24), (DType.BFLOAT16, 2.0**-133)]
)
def test_skipping_a_hidden_rounding_changes_no_bit(dtype, smallest):
    halves = np.float32(smallest) * np.float32([-1.5, -0.5, 0, 0.5, 1, 1.5])
    data = np.float32([[*halves, *np.nextafter(halves, np.float32(1)), np.nan, 1.001, 7e4, 3.4e38]])
    x, out = Buffer("x", DType.FLOAT32, Extent.FULL), Buffer("out", dtype, Extent.FULL)
    z = rounded(read(x), dtype)
    written = Graph("g", (x,), (write(out, select(z <= 0, -3, z)),))
    narrow = assign_precision(written)
    assert [node.dtype for node in narrow.nodes if node.op == "cast"] == [dtype]
    np.testing.assert_array_equal(
        *(interpret(each, [data], data.shape) for each in (narrow, written))
    )
