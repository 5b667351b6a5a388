import gc
import math
import weakref

import pytest

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, Store, write
from mge_syncbn.ir.nodes import GraphError, cast, const, make, read, select, substitute, walk
from mge_syncbn.ir.printer import format_graph
from mge_syncbn.ir.types import Buffer, DType, Place

X, Y, Z = (Buffer(name, DType.FLOAT32, Extent.FULL) for name in "xyz")
W = Buffer("w", DType.FLOAT16, Extent.CHANNEL)
x, w = read(X), read(W)


def test_equal_expressions_are_one_object():
    assert x * w + 1 is x * w + 1.0
    assert const(math.nan) is const(math.nan)
    assert const(0.0) is not const(-0.0)
    assert const(1) is not const(1, DType.FLOAT32)


def test_unused_nodes_are_freed():
    reference = weakref.ref(x * 0.123456)
    gc.collect()
    assert reference() is None


def test_types_are_inferred():
    assert repr(w * 2) == "<mul: float64[channel]>"
    assert repr(x > w) == "<gt: bool[full]>"
    assert (
        repr(make("sum", cast(x, DType.FLOAT32), attr=Extent.CHANNEL)) == "<sum: float64[channel]>"
    )
    assert repr(make("all_reduce", const(1))) == "<all_reduce: float64[scalar]>"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("tan", x), "no op 'tan'"),
        (lambda: make("add", x), "no op 'add' with 1"),
        (lambda: make("size"), "no op 'size'"),
        (lambda: x + cast(x, DType.FLOAT32), "operands alike"),
        (lambda: -cast(x, DType.FLOAT16), "float32 or float64"),
        (lambda: select(x, x, x), "needs a condition"),
        (lambda: make("sum", w, attr=Extent.CHANNEL), "cannot take a channel"),
        (lambda: make("all_reduce", x), "cannot take a full"),
        (lambda: Graph("g", (X,), (write(X, x),)), "share a name"),
        (lambda: Graph("g", (X,), (write(Y, x), write(Y, -x))), "one place"),
        (lambda: Graph("g", (X,), (write(Y, x * w),)), "w is read before"),
        (lambda: Graph("g", (X,), (write(Y, read(Z)), write(Z, x))), "z is read before"),
        (lambda: Graph("g", (X,), (Store(Place(Y), x),)), "cannot be stored"),
        (lambda: Graph("g", (X,), (write(W, x),)), "cannot be stored"),
    ],
)
def test_what_is_ill_formed_cannot_be_built(build, message):
    with pytest.raises(GraphError, match=message):
        build()


def test_walk_and_substitute_take_chains_deeper_than_the_stack():
    def chain(value):
        for _ in range(3000):
            value = value * value
        return value

    order = {node: index for index, node in enumerate(walk([chain(x)]))}
    assert len(order) == 3002
    assert all(order[arg] < order[node] for node in order for arg in node.args)
    assert substitute([chain(x)], {x: w}) == [chain(w)]


def test_graphs_that_differ_in_name_alone_are_equal():
    assert len({Graph(name, (X,), (write(Y, -x),)) for name in "ab"}) == 1


def test_printer():
    graph = Graph("centre", (X,), (write(Y, x - make("sum", x, attr=Extent.CHANNEL) * 0.5),))
    assert format_graph(graph).splitlines() == [
        "graph centre",
        "  in  x: float32[full]",
        "  out y: float32[full]",
        "  %0: float64[full] = cast x",
        "  %1: float64[channel] = sum %0",
        "  %2: float64[channel] = mul %1, 0.5",
        "  %3: float64[full] = sub %0, %2",
        "  %4: float32[full] = cast %3",
        "  y <- %4",
    ]


def test_python_cannot_branch_on_a_node():
    with pytest.raises(TypeError, match="use `select`"):
        max(const(2), const(1))
