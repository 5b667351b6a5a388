"""Whatever a body does, the result is an answer or a GraphError that points at a line."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mge_syncbn import GraphError, subgraph
from mge_syncbn.dsl.dialect import ELEMENTWISE
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ops import AllReduce, GetVarShape, Reduce, TypeCvt
from mge_syncbn.passes.fuse import fuse
from tests.calls import (
    GuardedCall,
    InterpretedCall,
    backward,
    decode,
    full_derivative,
    operation_of,
    segments_of,
)

SHAPE = (3, 2, 5)
INPUTS = [np.linspace(-2, 2, 30, dtype="f2").reshape(SHAPE), np.float32([0.5, -3]), np.int32([7])]

dtypes = st.sampled_from(["float16", "bfloat16", "float32", "float64", "int32", "int64"])
# Hypothesis refuses to draw subnormal numbers once MegEngine has them flushed to zero.
extremes = st.sampled_from([0.5, -0.5, 1e300, 1e-40, 5e-324, 2**63])
numbers = st.floats(allow_subnormal=False) | st.integers(-9, 9) | extremes
junk = st.none() | st.text(max_size=4) | st.integers() | st.lists(numbers, max_size=7)
positions = st.integers(0, 9)  # counted back from the newest value


def applications(ops):
    return ops.flatmap(
        lambda op: st.tuples(st.just(op[0]), st.lists(positions, min_size=op[1], max_size=op[1]))
    )


valid_steps = st.one_of(
    *[applications(st.sampled_from(list(ELEMENTWISE)))] * 3,
    st.tuples(st.builds(TypeCvt, dtypes), st.tuples(positions)),
    st.tuples(
        st.builds(Reduce, st.sampled_from(["sum", "sum_sqr", "mean"])),
        st.tuples(positions, st.none()),
    ),
    st.tuples(st.just("c"), st.tuples(numbers)),
)
any_ops = st.one_of(
    junk,
    st.just(AllReduce()),
    st.builds(TypeCvt, dtypes | junk),
    st.builds(GetVarShape, st.integers(-4, 4) | junk),
    st.builds(Reduce, st.sampled_from(["sum", "product"]) | junk, st.just(0) | junk),
)
any_steps = st.one_of(
    valid_steps,
    st.tuples(any_ops, st.lists(positions | st.none(), min_size=1, max_size=2)),
    st.tuples(st.just("c"), st.tuples(numbers | junk, dtypes | junk)),
)


def build(name, steps):
    def body(inputs, f, c):
        values, target = inputs[::-1], c((1, 2, 1), "int32")
        for op, args in steps:
            if op == "c":
                values.append(c(*args))
            else:
                values.append(
                    f(op, *(target if k is None else values[~(k % len(values))] for k in args))
                )
        return values[-3:], [True] * 3

    return subgraph(name, "float32", None, 3)(body)


@settings(max_examples=200)
@given(st.text(), st.lists(any_steps, max_size=5))
def test_malformed_graphs(name, steps):
    try:
        operation = operation_of(build(name, steps), INPUTS, is_synchronized=True)
    except GraphError as error:
        assert str(error).startswith(f"{__file__}:")
        return
    if operation:
        derivative = full_derivative(operation)
        for segment in segments_of(operation, *[derivative.operation] if derivative else []):
            assert {b for each in fuse(segment) for b in each.graph.outputs} >= {*segment.outputs}


@settings(max_examples=15)
@given(st.text(), st.lists(valid_steps, min_size=6, max_size=14), st.sampled_from(Layout))
def test_extreme_graphs_compile_and_agree_with_the_interpreter(name, steps, layout):
    operation = operation_of(build(name, steps), INPUTS)
    calls = [call_type(SHAPE, layout) for call_type in (GuardedCall, InterpretedCall)]
    slots = [call.run(operation, INPUTS) for call in calls]
    for actual, expected in zip(*(each[operation.outputs] for each in slots), strict=True):
        np.testing.assert_allclose(decode(actual), decode(expected), rtol=2e-2, atol=1e-3)
    if derivative := full_derivative(operation):
        backward(calls[0], derivative, slots[0], slots[0][operation.outputs])


@pytest.mark.parametrize(
    "name",
    ["", 'a"b\\00\n; }', "llvm.trap", "entry", "\0\ud800", "é" * 9999],
    ids=lambda name: ascii(name[:9]),
)
def test_a_name_is_only_text(name):
    op = subgraph(name, "float32", None, 1)(lambda xs, f, c: ([f("*", *xs, c(len(name)))], [True]))
    assert op(np.ones((2, 2)))[0].tolist() == [[len(name)] * 2] * 2


def chain(step, length):
    @subgraph("Long", "float32", None, 1)
    def body(inputs, f, c):
        (x,) = (value,) = inputs
        for _ in range(length):
            value = step(f, value, x)
        return (value,), (True,)

    return body


def power(f, value, x):
    return f("**", value, x)


def recentre(f, value, x):
    return f("-", x, f(Reduce("mean", axis=0), value))


def recentre_and_fold(f, value, x):
    return f("abs", f("-", value, f(AllReduce(), f(Reduce("mean", axis=0), value))))


@pytest.mark.parametrize(
    ("step", "length"), [(power, 500), (recentre, 250), (recentre_and_fold, 120)]
)
def test_a_graph_that_would_take_minutes_to_compile_is_refused(step, length):
    op = chain(step, length)
    with pytest.raises(GraphError, match=rf"^{op.record.line}: .*forward pass.*too large"):
        operation_of(op, [np.ones((2, 2))], is_synchronized=True)


def test_so_is_such_a_gradient():
    operation = operation_of(chain(power, 80), [np.ones((2, 2))])
    with pytest.raises(GraphError, match="backward pass of 'Long' is too large"):
        full_derivative(operation)


def test_the_deepest_chain_runs():
    x = np.full((2, 3), 1.001)
    np.testing.assert_allclose(chain(lambda f, v, x: f("*", v, x), 511)(x)[0], x**512)
