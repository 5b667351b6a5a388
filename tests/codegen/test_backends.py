"""The one suite that every back end passes. Kernels are costly to compile, so tests share them."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

from mge_syncbn import subgraph
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.interpreter import interpret
from mge_syncbn.ops import GetVarShape, TypeCvt, WhereGreater
from tests import reference
from tests.calls import (
    TOLERANCES,
    GuardedCall,
    assert_results_close,
    backward,
    decode,
    encode,
    full_derivative,
    layer_inputs,
    operation_of,
    run_layer,
)
from tests.devices import affordable
from tests.random_graphs import RandomGraph
from tests.reference import relative_error
from tests.thread_ranks import on_threads

FIRST, LAST = Layout
both_layouts = pytest.mark.parametrize("layout", Layout, ids=str)

SMALL_SHAPES = [(3, 5, 7, 7), (9, 19), (2, 1, 70), (4, 16, 8), (2, 3, 2, 3, 2)]
EDGES = {
    "row lengths": [(3, 2, row) for row in (*range(1, 19), 31, 32, 33, 63, 64, 65, 67, 129)],
    "channels": [(5, c, 2) for c in (*range(1, 10), 15, 16, 17, 33, 65, 511, 1025, 4096)],
    "batches": [(batch, 5) for batch in (*range(3, 11), 17, 127, 128, 129, 256, 1009)],
    "long rows": [(2, 2, row) for row in (1023, 1024, 2047, 2049, 4095, 4096, 4097, 8193)],
    "folds": [(64 * 7, 3, 1), (4, 3, 16, 16), (997, 3), (2 * 499, 7), (512, 24), (1024, 1)],
    "tiles": [(16, 100, 28, 28), (64, 2050), (3, 4096, 3, 3), (70, 1500, 3)],
    "parts": [(2, 3, 300, 301), (1, 1, 200_003), (70_001, 2), (1, 2, 1500, 1501), (9000, 37)],
}


def check_layer(device, layout, shape, dtype="float32", **options):
    tensors, dy = layer_inputs(shape, dtype, mean=3)
    expected = reference.batch_norm(*map(decode, tensors), dy=decode(dy))
    actual = run_layer(*tensors, dy=dy, layout=layout, device=device, **options)
    assert_results_close(actual, expected, TOLERANCES[dtype])


@both_layouts
@pytest.mark.parametrize("edge", EDGES)
def test_schedule_edges(device, layout, edge):
    shapes = affordable(device, EDGES[edge])
    if not shapes:
        pytest.skip("too large for this device")
    for shape in shapes:
        check_layer(device, layout, shape)


@both_layouts
def test_nothing_before_a_buffer_is_touched(device, layout):
    call_type = functools.partial(GuardedCall, guards_end=False)
    for shape in [*SMALL_SHAPES, (5, 1), (3, 2, 3), (3, 2, 5)]:
        check_layer(device, layout, shape, call_type=call_type)


@both_layouts
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes(device, layout, dtype):
    for shape in affordable(device, [*SMALL_SHAPES, (2, 3, 256, 257)]):
        check_layer(device, layout, shape, dtype)


@both_layouts
def test_empty_tensors(device, layout):
    for shape in [(0, 3), (0, 20, 4, 4), (2, 3, 0), (0, 2000, 0)]:
        check_layer(device, layout, shape)


@both_layouts
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_channel(device, layout, poison):
    (x, *rest), dy = layer_inputs((3, 9, 11))
    clean = run_layer(x, *rest, dy=dy, layout=layout, device=device)
    x[2, 4, 10] = poison
    spoilt = run_layer(x, *rest, dy=dy, layout=layout, device=device)
    assert not np.isfinite(spoilt.y[:, 4]).any()
    assert (spoilt.running_mean[4], spoilt.running_var[4]) == (rest[2][4], rest[3][4])
    for name, axis in [("y", 1), ("dx", 1), ("dweight", 0), ("running_var", 0)]:
        assert np.array_equal(*(np.delete(getattr(r, name), 4, axis) for r in (clean, spoilt)))


@dataclass(frozen=True)
class InPlaceCall(GuardedCall):
    """Outputs take the memory of the inputs that they replace."""

    def _launch(self, program, leg, reads, call):
        own = [array.copy("K") for array in reads]  # the backward pass still needs x
        inputs = {buffer.name: array for buffer, array in zip(leg.reads, own, strict=True)}
        replaced = {"y": "x", "dx": "dy"} | {f"new_{name}": name for name in inputs}
        fresh = GuardedCall._allocate

        class Reusing(GuardedCall):
            def _allocate(self, buffer):
                reused = inputs.get(replaced.get(buffer.name))
                return fresh(self, buffer) if reused is None else reused

        return Reusing(**vars(self))._launch(program, leg, own, call)


@both_layouts
def test_outputs_may_overwrite_inputs(device, layout):
    for shape in affordable(device, [*SMALL_SHAPES, (2, 2, 4099), (2, 3, 200, 201)]):
        check_layer(device, layout, shape, call_type=InPlaceCall)


@both_layouts
def test_repeated_calls_give_the_same_bits(device, layout):
    for shape in affordable(device, [(3, 5, 7, 7), (4, 3, 100, 101)]):
        tensors, dy = layer_inputs(shape)
        results = [run_layer(*tensors, dy=dy, layout=layout, device=device) for _ in range(3)]
        for values in zip(*results, strict=True):
            assert len({value.tobytes() for value in values if value is not None}) <= 1


@both_layouts
@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"), [("float32", 100, 1e-5), ("float64", 1e6, 1e-8)]
)
def test_uneven_and_empty_ranks(device, layout, dtype, mean, tolerance):
    (x, *rest), dy = layer_inputs((7, 6, 5), dtype, mean)
    xs, dys = np.split(x, [2, 2]), np.split(dy, [2, 2])

    def run(group):
        x, dy = xs[group.rank], dys[group.rank]
        return run_layer(x, *rest, dy=dy, layout=layout, device=device, group=group)

    results = on_threads(3, run)
    for pair in zip(results, reference.sync_batch_norm(xs, *rest, dys=dys), strict=True):
        assert_results_close(*pair, tolerance)
    assert len({result.running_var.tobytes() for result in results}) == 1


def check_against_interpreter(call, operation, slots, tolerance):
    graph = operation.graph
    inputs = [decode(slots[operation.slots.index(buffer)]) for buffer in graph.inputs]
    expected = interpret(graph, inputs, call.shape, call.numbers, groups=call.groups)
    for buffer, *pair in zip(graph.outputs, slots[operation.outputs], expected, strict=True):
        assert relative_error(decode(pair[0]), pair[1], floor=1) <= tolerance, (buffer, call.shape)


def check_subgraph(op, call, arrays, dtype):
    rng, inputs = (
        np.random.default_rng(0),
        [a if a.dtype == bool else encode(a, dtype) for a in arrays],
    )
    operation = operation_of(op, inputs, groups=call.groups)
    slots = call.run(operation, inputs)
    check_against_interpreter(call, operation, slots, TOLERANCES[dtype])
    if derivative := full_derivative(operation):
        outputs = zip(slots[operation.outputs], operation.graph.outputs, strict=True)
        cotangents = [encode(rng.normal(size=a.shape), b.dtype.value) for a, b in outputs]
        gradients = backward(call, derivative, slots, cotangents)
        check_against_interpreter(call, derivative.operation, gradients, 4 * TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("seed", "dtype", "layout"),
    [(0, "float32", FIRST), (1, "float16", LAST), (2, "bfloat16", FIRST), (3, "float64", LAST)],
    ids=str,
)
def test_random_graphs_and_their_gradients(device, seed, dtype, layout):
    graph = RandomGraph(seed)
    for shape in affordable(device, [(3, 5, 21), (2, 18, 3), (0, 2, 2), (2, 3, 20_000)]):
        call = GuardedCall(shape, layout, device=device)
        check_subgraph(graph.op, call, graph.inputs(shape, "float64"), dtype)


@subgraph("Assorted", "float32", None, 4)
def assorted(inputs, f, c):
    x, bound, count, number = inputs
    outputs = (
        f("max", f("min", x, bound), f("-", bound)),
        f(WhereGreater(), bound, number, f("exp", x), f("relu", x)),
        f(TypeCvt("int32"), f("//", x, c(0.5))),
        f("+", count, f(GetVarShape(axis=2), x)),
        f(TypeCvt("float16"), f("*", bound, number)),
    )
    return outputs, (False,) * len(outputs)


@both_layouts
def test_special_values_integers_and_per_channel_conditions(device, layout):
    rng = np.random.default_rng(0)
    x = rng.choice([np.nan, np.inf, -np.inf, 0, -1.5, 2.25, 200], (2, 11, 13)).astype("float32")
    bound = np.array([np.nan, np.inf, 1e6, *rng.normal(size=8)], "float32")
    inputs = [x, bound, np.array([2**40], "int64"), np.array([0.25], "float32")]
    operation, call = operation_of(assorted, inputs), GuardedCall(x.shape, layout, device=device)
    results = call.run(operation, inputs)[operation.outputs]
    for actual, expected in zip(results, interpret(operation.graph, inputs, x.shape), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-6 if actual.dtype.kind == "f" else 0)
