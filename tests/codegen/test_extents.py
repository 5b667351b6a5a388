"""Every back end on masks, windows, and sums over any axes."""

import numpy as np
import pytest

from mge_syncbn.ir.extents import Layout
from mge_syncbn.lrn import local_response_norm, power_for
from tests import reference
from tests.calls import (
    TOLERANCES,
    GuardedCall,
    assert_results_close,
    backward,
    decode,
    kernels_of,
    layer_derivative,
    layer_inputs,
    operation_of,
    prepare_layer,
    run_layer,
)
from tests.codegen.test_backends import FIRST, LAST, both_layouts, check_subgraph
from tests.devices import affordable
from tests.random_axes import AxesGraph
from tests.reference import relative_error

# Short and long rows, few and many channels, nothing at all, and enough for threads to share.
SHAPES = [(3, 6, 5), (2, 36, 3, 7), (9, 18, 1), (1, 6, 70), (0, 6, 3), (2, 6, 0)]
LARGE = [(3, 6, 9001), (5, 96, 21, 21), (1, 1026, 130)]


def shapes_for(device):
    return SHAPES + affordable(device, LARGE)


@both_layouts
def test_masked_batch_norm(device, layout):
    for shape in shapes_for(device):
        tensors, dy = layer_inputs(shape, mean=1000)
        mask = np.random.default_rng(0).random(dy[:, 0].shape) < 0.7
        expected = reference.batch_norm(*map(decode, tensors), dy=decode(dy), mask=mask)
        actual = run_layer(*tensors, dy=dy, mask=mask, layout=layout, device=device)
        assert_results_close(actual, expected, TOLERANCES["float32"])


@both_layouts
@pytest.mark.parametrize("norm", ["GroupNorm", "InstanceNorm"])
def test_norms_of_each_sample(device, layout, norm):
    for shape in shapes_for(device):
        if norm == "InstanceNorm" and shape[2:] == (1,):
            continue  # the right dx is zero, beside which any error is large
        (x, weight, bias, *_), dy = layer_inputs(shape, mean=1000)
        options = {"norm": norm, "groups": 3 if norm == "GroupNorm" else 1}
        groups = 3 if norm == "GroupNorm" else shape[1]
        expected = reference.group_norm(x, groups, weight, bias, dy=dy)
        actual = run_layer(x, weight, bias, dy=dy, layout=layout, device=device, **options)
        assert_results_close(actual, expected, TOLERANCES["float32"])


@both_layouts
@pytest.mark.parametrize(("size", "beta", "guards_end"), [(4, 0.75, False), (21, 0.6, True)])
def test_windows(device, layout, size, beta, guards_end):
    for shape in shapes_for(device):
        (x, *_), dy = layer_inputs(shape)
        inputs = [x, *np.float32([[2], [0.5], [beta]])]
        operation = operation_of(local_response_norm(size, power_for(2, 0.5, beta)), inputs)
        call = GuardedCall(shape, layout, device=device, guards_end=guards_end)
        slots = call.run(operation, inputs)
        derivative = operation.derivative((True, False, False, False), (True,))
        (dx,) = backward(call, derivative, slots, [dy])[derivative.operation.outputs]
        expected = reference.local_response_norm(x, dy, size, 2, 0.5, beta)
        assert max(map(relative_error, (*slots[operation.outputs], dx), expected)) < 1e-5


@pytest.mark.parametrize(
    ("seed", "ndim", "dtype", "layout"),
    [(3, 4, "float32", FIRST), (8, 3, "float16", LAST)],
    ids=str,
)
def test_random_graphs_and_their_gradients(device, seed, ndim, dtype, layout):
    graph = AxesGraph(seed, ndim)
    for shape in [(3, 6, 5, 4), (2, 20, 19, 2), (0, 4, 2, 2)]:
        call = GuardedCall(shape[:ndim], layout, device=device, groups=2)
        check_subgraph(graph.op, call, graph.inputs(shape[:ndim], 2, "float64"), dtype)


@pytest.mark.parametrize("layout", Layout, ids=str)
@pytest.mark.parametrize(
    "options", [{"mask": True}, {"norm": "GroupNorm"}, {"norm": "InstanceNorm"}]
)
def test_each_norm_takes_eight_passes(layout, options):
    (x, weight, bias, *_), _ = layer_inputs((2, 4, 3))
    tensors = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "mask": x[:, 0] > 0 if "mask" in options else None,
    }
    forward = prepare_layer(
        tensors, norm=options.get("norm", "SyncBatchNorm"), activation="silu"
    ).operation
    kernels = kernels_of(forward, layer_derivative(forward).operation, layout=layout)
    assert sum(kernel.passes for kernel in kernels) == 8
