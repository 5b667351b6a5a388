import numpy as np
import pytest
from hypothesis import example, given, settings

from mge_syncbn import subgraph
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.interpreter import interpret
from mge_syncbn.ops import AllReduce, GetVarShape, Reduce, TypeCvt
from mge_syncbn.passes.fuse import format_fused
from tests.calls import (
    GuardedCall,
    InterpretedCall,
    backward,
    kernels_of,
    operation_of,
    written_graph,
)
from tests.random_graphs import RandomGraph, random_graphs
from tests.reference import relative_error
from tests.thread_ranks import on_threads


def run_on_ranks(op, shards, call_type=InterpretedCall):
    """Each rank's outputs, and the number of exchanges."""

    def run(group):
        inputs = shards[group.rank]
        operation = operation_of(op, inputs, True)
        call = call_type(
            max((a.shape for a in inputs), key=len), Layout.CHANNELS_FIRST, transport=group
        )
        return call.run(operation, inputs)[operation.outputs], len(group.labels)

    outputs, exchanges = zip(*on_threads(len(shards), run), strict=True)
    return outputs, exchanges[0]


def check_random_graph(graph, call_type):
    shards = [graph.inputs((batch, 5, 3), "float64", seed=batch) for batch in (2, 0, 3)]
    written = written_graph(graph)

    def interpret_whole(group):
        inputs = shards[group.rank]
        return interpret(written, inputs, inputs[0].shape, all_reduce=group.all_reduce)

    planned, _ = run_on_ranks(graph.op, shards, call_type)
    for outputs in zip(
        planned, on_threads(3, interpret_whole), graph.evaluate_on_ranks(shards), strict=True
    ):
        for actual, whole, expected in zip(*outputs, strict=True):
            assert relative_error(actual, whole, floor=1) < 1e-11
            assert relative_error(actual.ravel(), expected.ravel(), floor=1) < 1e-11


@settings(max_examples=60)
@given(random_graphs(most_steps=20, synchronized=True))
@example(RandomGraph(791, 10, synchronized=True))
def test_plans_mean_what_their_graphs_do(graph):
    check_random_graph(graph, InterpretedCall)


@pytest.mark.parametrize("seed", range(3))
def test_compiled_plans(seed):
    check_random_graph(RandomGraph(seed, 12, synchronized=True), GuardedCall)


def test_a_long_chain_of_all_reduces_takes_one_exchange():
    @subgraph("Chain", "float64", None, 2)
    def chain(inputs, f, c):
        total = w = inputs[1]
        for _ in range(30):
            total = f("/", f(AllReduce(), f("+", total, w)), f(AllReduce(), f("abs", total)))
        return (total,), (True,)

    ws = np.random.default_rng(0).uniform(1, 2, (3, 5))
    outputs, exchanges = run_on_ranks(chain, [[np.ones((2, 5)), w] for w in ws], GuardedCall)
    total = ws
    for _ in range(30):
        total = np.broadcast_to((total + ws).sum(0) / total.sum(0), ws.shape)
    assert exchanges == 1
    assert relative_error([output for (output,) in outputs], total) < 1e-13


def test_a_sweep_between_all_reduces_takes_a_second_exchange():
    @subgraph("Deviation", "float64", None, 1)
    def deviation(inputs, f, c):
        def mean(value):
            total = f(AllReduce(), f(Reduce("sum", axis=0), value))
            return f("/", total, f(AllReduce(), f(GetVarShape(axis=0), value)))

        return (mean(f("abs", f("-", inputs[0], mean(inputs[0])))),), (True,)

    x = np.random.default_rng(0).normal(size=(6, 3))
    outputs, exchanges = run_on_ranks(deviation, [[part] for part in np.split(x, [1, 1])])
    assert exchanges == 2
    assert relative_error(outputs, [[abs(x - x.mean(0)).mean(0)]] * 3) < 1e-14


def test_an_empty_rank_has_zero_parameter_gradients_though_its_mean_is_nan():
    @subgraph("Scale", "float32", None, 2)
    def scale(inputs, f, c):
        x, w = inputs
        return (f("*", w, f("/", x, f(Reduce("mean", axis=0), x))),), (True,)

    inputs = [np.ones((0, 2)), np.ones(2)]
    operation, call = operation_of(scale, inputs), InterpretedCall((0, 2), Layout.CHANNELS_LAST)
    derivative = operation.derivative((False, True), (True,))
    slots = backward(call, derivative, call.run(operation, inputs), inputs)
    assert slots[derivative.operation.outputs][0].tolist() == [0, 0]


@pytest.mark.parametrize(("dtype", "passes"), [("float32", 5), ("float16", 6)])
def test_an_output_is_read_back_only_if_that_loses_no_digits(dtype, passes):
    @subgraph("Both", "float32", None, 2)
    def both(inputs, f, c):
        total = f("+", *inputs)
        centred = f("-", total, f(Reduce("mean", axis=0), total))
        return (centred, f(TypeCvt(dtype), total)), (True, True)

    a, b = inputs = list(np.random.default_rng(0).normal(size=(2, 9, 4)).astype("float32"))
    (kernel,) = kernels_of(operation_of(both, inputs))
    assert kernel.passes == passes
    for call_type in (InterpretedCall, GuardedCall):
        ((centred, _),), _ = run_on_ranks(both, [inputs], call_type)
        assert relative_error(centred, a + b - (a + b).mean(0)) < 1e-6


def test_the_fused_listing():
    @subgraph("Centre", "float64", None, 1)
    def centre(inputs, f, c):
        return (f("-", inputs[0], f(Reduce("mean", axis=0), inputs[0])),), (True,)

    (kernel,) = kernels_of(operation_of(centre, [np.ones((2, 2))]))
    assert format_fused(kernel).splitlines()[4:] == [
        "  for each element (1 pass over memory):",
        "    %0: float64[channel] = sum in0",
        "  for each channel:",
        "    %1: float64[channel] = div %0, size(position)",
        "    forward_state0[0] <- %0",
        "  for each element (2 passes over memory):",
        "    %2: float64[full] = sub in0, %1",
        "    out0 <- %2",
    ]
