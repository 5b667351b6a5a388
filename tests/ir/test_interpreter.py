import numpy as np
import pytest
from hypothesis import given

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.interpreter import convert, interpret
from mge_syncbn.ir.nodes import make, read
from mge_syncbn.ir.types import Buffer, DType
from tests.calls import written_graph
from tests.random_graphs import random_graphs
from tests.reference import relative_error


@given(random_graphs())
def test_it_agrees_with_plain_numpy(graph):
    inputs = graph.inputs((3, 4, 5), "float64")
    outputs = interpret(written_graph(graph), inputs, (3, 4, 5))
    for actual, expected in zip(outputs, graph.evaluate(inputs), strict=True):
        assert relative_error(actual.ravel(), expected.ravel(), floor=1) < 1e-12


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (1 + 2**-8, "bfloat16", 1),
        (1 + 3 * 2**-8, "bfloat16", 1 + 2**-6),
        (3.4e38, "bfloat16", np.inf),
        (np.nan, "bfloat16", np.nan),
        (65520, "float16", np.inf),
        (-2.9, "int32", -2),
        (2**31 - 1.0, "int32", 2**31 - 1),
        (2.0**31, "int32", -(2**31)),
        (np.nan, "int64", -(2**63)),
    ],
)
def test_conversions(value, dtype, expected):
    np.testing.assert_equal(convert(value, DType(dtype)).item(), expected)


def test_sample_reads_along_a_channel_and_is_zero_on_an_empty_one():
    x, out = Buffer("x", DType.FLOAT64, Extent.FULL), Buffer("s", DType.FLOAT64, Extent.CHANNEL)
    graph = Graph("g", (x,), (write(out, make("sample", read(x), attr=(Extent.CHANNEL, 0.7))),))
    data = np.arange(12.0).reshape(2, 2, 3)
    assert interpret(graph, [data], data.shape)[0].tolist() == [7, 10]
    assert interpret(graph, [data[:0]], (0, 2, 3))[0].tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2"), "float16", "torch.float16"])
def test_spellings_of_a_dtype(dtype):
    assert DType.of(dtype) is DType.FLOAT16
