"""The grids that the native entry point chooses for a large card, at real sizes. No kernel runs."""

import functools

import numpy as np
import pytest

from mge_syncbn.codegen.abi import Entry, pack_settings, pack_shape
from mge_syncbn.codegen.gpu.entry import Function
from mge_syncbn.codegen.gpu.schedule import PARTIAL_SUMS, Tuning
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.passes.partition import Exchange
from mge_syncbn.runtime.cuda.device import Gpu
from tests.calls import kernels_of, layer_derivative, layer_inputs, prepare_layer
from tests.gpu.simulator import LAUNCH_FAILED, Launch, Simulator

FIRST, LAST = Layout
MULTIPROCESSORS = 132


class Recorder(Simulator):
    def __init__(self):
        super().__init__(MULTIPROCESSORS)
        self.names, self.refuses = [], False

    def load(self, module, names):
        self.names += names
        return {name: Function(self.names.index(name), 2) for name in names}

    def launch(self, handle, *arguments):
        self.launches.append(Launch(self.names[handle], arguments[:2], arguments[7]))
        assert not self.refuses


@functools.cache
def large_card():
    return Gpu(Recorder(), Tuning())


@functools.cache
def operations(dtype, is_synchronized=False, training=True):
    (x, *small), _ = layer_inputs((2, 3, 4), dtype)
    tensors = dict(zip(("weight", "bias", "running_mean", "running_var"), small, strict=True))
    forward = prepare_layer({"x": x, **tensors}, is_synchronized, training=training).operation
    return forward, layer_derivative(forward).operation


def launches_of(operation, shape, layout, offset=0, stream=0, expected_status=0):
    """`offset` moves the last full-size buffer of each kernel."""
    device = large_card()
    device.driver.launches.clear()
    for fused in kernels_of(operation, layout=layout):
        kernel, buffers = device.compile(fused), fused.buffers
        addresses = np.zeros(len(buffers + kernel.workspace), np.uint64)
        addresses[max(k for k, b in enumerate(buffers) if b.extent is Extent.FULL)] = offset
        arguments = pack_shape(shape) + pack_settings(1, 1, device.workers, 0, 0, (0, 0, 0))
        assert Entry(kernel.address)(addresses.tobytes(), arguments, stream, 0) == expected_status
    assert not device.driver.contexts
    return device.driver.launches


@pytest.mark.parametrize("layout", Layout, ids=str)
@pytest.mark.parametrize("is_synchronized", [False, True])
def test_two_launches_and_one_collective_each_way(layout, is_synchronized):
    for operation in operations("float32", is_synchronized):
        assert sum(isinstance(step, Exchange) for step in operation.steps) == is_synchronized
        assert len(launches_of(operation, (32, 64, 56, 56), layout)) == 2
        for small in [(0, 64, 56, 56), (8, 512, 7, 7), (64, 256)]:
            assert len(launches_of(operation, small, layout)) == 1 + is_synchronized


def test_inference_is_one_launch():
    assert len(launches_of(operations("float32", training=False)[0], (32, 64, 56, 56), FIRST)) == 1


@pytest.mark.parametrize("layout", Layout, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 64, 96, 2048, 50_000])
def test_large_tensors_fill_the_card_within_the_workspace(layout, channels):
    for elements in (1 << 25, 1 << 33):
        shape = (elements // (channels * 256), channels, 16, 16)
        for launch in launches_of(operations("float16")[0], shape, layout):
            tiles, parts = launch.grid
            assert tiles * parts >= MULTIPROCESSORS
            assert parts == 1 or parts * channels <= PARTIAL_SUMS


@pytest.mark.parametrize(
    ("shape", "layout", "offset", "kernel"),
    [
        ((32, 64, 56, 56), FIRST, 0, "rows_x8"),
        ((32, 64, 35, 35), FIRST, 0, "rows_x8"),
        ((32, 2048, 7, 7), FIRST, 0, "columns_x8"),
        ((32, 2048, 7, 7), FIRST, 2, "rows_x8"),
        ((32, 3, 224, 224), LAST, 0, "columns_x8"),
        ((32, 100, 28, 28), LAST, 0, "columns_x8"),
        ((32, 64, 56, 56), LAST, 8, "columns_x1"),
        ((3, 3, 5, 5), LAST, 0, "columns_x1"),
    ],
)
def test_the_kernel_suits_shape_and_alignment(shape, layout, offset, kernel):
    launches = launches_of(operations("float16")[0], shape, layout, offset)
    assert {launch.kernel for launch in launches} == {kernel}


def test_launches_go_to_the_given_stream():
    launches = launches_of(operations("float32")[0], (32, 64, 56, 56), FIRST, stream=1 << 40)
    assert [launch.stream for launch in launches] == [1 << 40] * 2


def test_a_failed_launch_is_the_last_and_is_reported(monkeypatch):
    monkeypatch.setattr(large_card().driver, "refuses", True)
    forward, shape = operations("float32")[0], (32, 64, 56, 56)
    assert len(launches_of(forward, shape, FIRST, expected_status=LAUNCH_FAILED)) == 1
