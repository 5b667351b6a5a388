import numpy as np
import pytest
from hypothesis import given, settings

from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.nodes import make, maximum, read, select, stop_gradient
from mge_syncbn.ir.ops import OPS, Kind
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.runtime.operation import Operation
from tests.calls import InterpretedCall, backward, full_derivative, operation_of
from tests.random_graphs import random_graphs
from tests.thread_ranks import on_threads

STEP = 1e-6


def directional_derivatives(operation, inputs, directions, group=None, groups=1):
    """A random linear function of the outputs, then its first and second derivative."""
    call = InterpretedCall(inputs[0].shape, Layout.CHANNELS_FIRST, transport=group, groups=groups)
    slots = call.run(operation, inputs)
    rng = np.random.default_rng(group.rank if group else 0)
    cotangents = [rng.normal(size=output.shape) for output in slots[operation.outputs]]
    totals = np.zeros(3)
    totals[0] = sum(map(np.vdot, slots[operation.outputs], cotangents))
    along = dict(enumerate(directions))  # by operand
    for order in (1, 2):
        derivative = full_derivative(operation)
        if derivative is None:
            break
        slots, operation = backward(call, derivative, slots, cotangents), derivative.operation
        gradients, cotangents = slots[operation.outputs], []
        for gradient, operand in zip(gradients, derivative.gradients, strict=True):
            cotangents.append(np.resize(along.get(operand, 0.0), gradient.shape))
        totals[order] = sum(map(np.vdot, gradients, cotangents))
        along = (
            {k: directions[slot] for k, slot in enumerate(derivative.kept) if slot < len(inputs)}
            if order == 1
            else {}
        )
    return totals


def check_against_differences(operation, shards, groups=1):
    def at(distance):
        def run(group):
            rng, inputs = np.random.default_rng([1, group.rank]), shards[group.rank]
            directions = [rng.normal(size=a.shape) * (a.dtype != bool) for a in inputs]
            moved = [a + distance * d for a, d in zip(inputs, directions, strict=True)]
            return directional_derivatives(operation, moved, directions, group, groups)

        return sum(on_threads(len(shards), run))

    differences = (at(STEP) - at(-STEP)) / (2 * STEP)
    np.testing.assert_allclose(at(0)[1:], differences[:2], rtol=1e-5, atol=1e-5)


@settings(max_examples=40)
@given(random_graphs())
def test_random_graphs_to_second_order(graph):
    inputs = graph.inputs((3, 2, 4), "float64")
    check_against_differences(operation_of(graph.op, inputs), [inputs])


@settings(max_examples=25)
@given(random_graphs(synchronized=True))
def test_random_graphs_to_second_order_on_uneven_ranks(graph):
    shards = [graph.inputs((batch, 2, 3), "float64", seed=batch) for batch in (1, 3)]
    check_against_differences(operation_of(graph.op, shards[0], True), shards)


def elementwise(build, extents=(Extent.FULL,)):
    inputs = tuple(Buffer(f"in{k}", DType.FLOAT64, extent) for k, extent in enumerate(extents))
    out = Buffer("out", DType.FLOAT64, Extent.FULL)
    return Operation(Graph("g", inputs, (write(out, build(*map(read, inputs)), True),)))


@pytest.mark.parametrize(
    "op",
    sorted(
        {op for op in OPS if OPS[op].kind is Kind.ELEMENTWISE and OPS[op].gradient}
        - {"cast", "broadcast", "select"}
    ),
)
def test_each_rule(op):
    extents = [Extent.FULL, Extent.CHANNEL, Extent.SCALAR][: OPS[op].arity]
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0.5, 2, shape) for shape in [(4, 3), (3,), (1,)][: len(extents)]]
    check_against_differences(elementwise(lambda *args: make(op, *args), extents), [inputs])


@pytest.mark.parametrize(
    ("build", "slope"),
    [
        (abs, 0),
        (lambda x: maximum(0, x), 0),
        (lambda x: maximum(x, 0), 1),
        (lambda x: x**1.5, 0),
        (lambda x: x**2.7, 0),
        (lambda x: x**x, 0),
        (lambda x: select(x > 0, x, 3 * x), 3),
        (lambda x: x * stop_gradient(x + 2), 2),
    ],
)
def test_slopes_at_zero(build, slope):
    operation, call = elementwise(build), InterpretedCall((1, 1), Layout.CHANNELS_FIRST)
    derivative = full_derivative(operation)
    slots = backward(call, derivative, call.run(operation, [np.zeros((1, 1))]), [np.ones((1, 1))])
    assert slots[derivative.operation.outputs][0].item() == slope


def test_no_derivative_where_nothing_flows():
    assert full_derivative(elementwise(stop_gradient)) is None
    assert elementwise(abs).derivative((False,), (True,)) is None
