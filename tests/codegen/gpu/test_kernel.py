"""What only the GPU skeleton can get wrong, on the simulator. The back-end suite has the rest."""

import functools
import itertools
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mge_syncbn.codegen.gpu.block import ARRIVALS_TAG
from mge_syncbn.codegen.gpu.schedule import THREADS, Tuning
from mge_syncbn.codegen.gpu.sweeps import RUN
from mge_syncbn.comm.protocol import Delivery
from mge_syncbn.frontends.numpy import ArrayCall
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.runtime.cuda import CudaError
from tests.calls import GuardedCall, layer_inputs, prepare_layer, run_layer
from tests.codegen.test_backends import InPlaceCall, check_layer
from tests.gpu.simulator import simulated_gpu

both_layouts = pytest.mark.parametrize("layout", Layout, ids=str)
shared_gpu = functools.cache(simulated_gpu)


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(3, 40), st.integers(1, 40), st.integers(1, 300)),
    layout=st.sampled_from(Layout),
    guards_end=st.booleans(),
)
def test_any_shape(shape, layout, guards_end):
    call_type = functools.partial(GuardedCall, guards_end=guards_end)
    check_layer(shared_gpu(), layout, shape, "float16", call_type=call_type)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((6, 16, 7, 7), "nchw"),  # short rows, of which eight make whole vectors
        ((16, 3, 255), "nchw"),  # too wide to fold
        ((64, 7, 35), "nchw"),  # folded into nearly a whole block
        ((3, 8, 255), "nchw"),
        ((40, 127, 2), "nhwc"),  # the most channels that fold
        ((40, 129, 2), "nhwc"),
        ((40, 136, 2), "nhwc"),  # a last tile that is narrower
    ],
)
def test_the_limits_of_vector_columns(shape, layout):
    check_layer(shared_gpu(), Layout(layout), shape, "float16")


@both_layouts
def test_sums_that_outlast_a_run(layout):
    check_layer(simulated_gpu(Tuning(whole_steps=1 << 40)), layout, (5, 1, RUN * THREADS * 2))


@pytest.mark.parametrize("junk", [0, 1, -1, ARRIVALS_TAG - 1, ARRIVALS_TAG, ARRIVALS_TAG + 4])
def test_the_workspace_may_hold_anything_and_keeps_no_count(junk):
    workspaces = []

    class JunkCall(GuardedCall):
        def _allocate(self, buffer):
            array = super()._allocate(buffer)
            if "workspace" in buffer.name:
                workspaces.append(array.view(np.int64))
                workspaces[-1][:] = junk
            return array

    check_layer(shared_gpu(), Layout.CHANNELS_FIRST, (8, 1, 512), call_type=JunkCall)
    assert shared_gpu().driver.launches[-1].grid == (1, 4)
    for words in workspaces:
        assert not np.isin(words[words != junk], ARRIVALS_TAG + np.arange(5)).any()


@pytest.mark.parametrize("is_synchronized", [False, True])
def test_every_channel_reads_the_count_before_it_is_updated(is_synchronized):
    class OneRank:
        size, delivery, address = 1, Delivery.ROWS, 0

        def exchange(self, message, label, rows):
            return message

    (x, _, _, mean, var), _ = layer_inputs((2, 12, 256))
    tensors = {"x": x, "running_mean": mean, "running_var": var, "count": np.array([3])}
    prepared = prepare_layer(tensors, is_synchronized, momentum=None)
    operation = prepared.operation
    call = InPlaceCall(x.shape, Layout.CHANNELS_FIRST, prepared.numbers, OneRank(), shared_gpu())
    _, count, new_mean, _ = call.run(operation, list(tensors.values()))[operation.outputs]
    assert count == 4
    np.testing.assert_allclose(new_mean, (3 * mean + x.mean((0, 2))) / 4, atol=1e-6)


@both_layouts
def test_offsets_have_64_bits(layout):
    """Only the last tile's first block runs. It starts in the tensor's last sample."""
    shape = (2**8 + 1, 8, 2**20)

    class SparseCall(ArrayCall):
        def _allocate(self, buffer):
            assert buffer.extent is Extent.FULL
            array = np.frombuffer(mmap.mmap(-1, 2 * np.prod(shape), mmap.MAP_PRIVATE), np.float16)
            if layout is Layout.CHANNELS_FIRST:
                return array.reshape(shape)
            return array.reshape(shape[0], shape[2], shape[1]).swapaxes(1, 2)

    device = simulated_gpu(multiprocessors=1 << 12)
    device.driver.blocks = lambda tiles, parts: [(tiles - 1, 0)]
    ones = np.ones(shape[1], np.float32)
    y = SparseCall(shape, layout)._allocate(prepare_layer({"x": ones[None]}).operation.operands[0])
    y[-1] = 3
    options = {"training": False, "eps": 0, "call_type": SparseCall}
    y = run_layer(y, ones, ones, ones, ones, layout=layout, device=device, **options).y
    assert set(np.unique(y[-1, -1]).tolist()) == {0, 3}


def without(line, occurrence):
    def edit(text):
        count = itertools.count()
        return "\n".join(
            kept for kept in text.splitlines() if line not in kept or next(count) != occurrence
        )

    return edit


BARRIER = 'call void @"llvm.nvvm.barrier0"'


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(without(BARRIER, 1), id="no barrier before operands are read"),
        pytest.param(without(BARRIER, 4), id="no barrier before lanes are overwritten"),
        pytest.param(without(BARRIER, 8), id="no barrier between levels of the tree"),
        pytest.param(without("cmpxchg", 0), id="no start of the count"),
    ],
)
def test_the_simulator_finds_a_planted_fault(edit):
    check_layer(shared_gpu(), Layout.CHANNELS_LAST, (512, 8))
    with pytest.raises(AssertionError, match="'y': "):
        check_layer(simulated_gpu(edit=edit), Layout.CHANNELS_LAST, (512, 8))


def test_the_simulator_finds_a_misaligned_access():
    device = simulated_gpu(edit=lambda text: text.replace("align 16\n", "align 32\n"))
    with pytest.raises(CudaError, match="misaligned"):
        check_layer(device, Layout.CHANNELS_LAST, (512, 8))
