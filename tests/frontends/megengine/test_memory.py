"""Memory as the operating system counts it, so each measurement has a process of its own."""

import json
import re
from pathlib import Path

import megengine
import numpy as np
import pytest
from megengine import Tensor

from mge_syncbn import subgraph
from mge_syncbn.module import SyncBatchNorm
from tests.frontends.megengine.steps import forward_and_backward, output_of, start_python


def megabytes(field):
    megengine._full_sync()
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_tensors(format):
    """The most that one step holds at a time, in tensors of the input's size."""
    layer = SyncBatchNorm(16, activation="relu")
    x, dy = (Tensor(np.ones((8, 16, 256, 256), "float32"), format=format) * 2 for _ in range(2))
    forward_and_backward(layer, x[:1, :, :8], dy[:1, :, :8])
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    results = forward_and_backward(layer, x, dy)
    assert results.y.format == results.dx.format == format
    return (megabytes("VmHWM") - before) / 32


def growth(backend, steps):
    """Megabytes gained over `steps` of changing shapes and momentums, once the caches are full."""
    layer, rng = SyncBatchNorm(4, backend=backend), np.random.default_rng(0)
    values = np.ones((16, 4, 32, 32), "float32")

    def run(count):
        for _ in range(count):
            rows, height, width = rng.integers(0, (17, 33, 33))
            x = Tensor(values[:rows, :, :height, :width])
            layer.momentum = rng.uniform()
            forward_and_backward(layer, x, x.detach()).dweight.numpy()
        return megabytes("VmRSS")

    before = run(2200)
    return run(steps) - before


@subgraph("SquarePlusOne", "float32", None, 1)
def square_plus_one(inputs, f, c):
    return (f("+", f("*", *inputs, *inputs), c(1)),), (True,)


def growth_with_widths(backend):
    """Megabytes gained over 500 new lengths, once the caches are full."""

    def run(lengths):
        for length in lengths:
            (y,) = square_plus_one(Tensor(np.full(length, 2, "float32")), backend=backend)
            np.testing.assert_array_equal(y.numpy(), np.full(length, 5))
        return megabytes("VmRSS")

    before = run(range(2, 1100))
    return run(range(1100, 1600)) - before


def measured(call):
    code = f"from {__name__} import *; print('measured', {call})"
    return json.loads(output_of(start_python(code)).rpartition("measured")[2])


def test_a_step_holds_only_y_and_dx_and_memory_stays_flat():
    *peaks, gained = measured(
        "[peak_tensors('default'), peak_tensors('nhwc'), growth('auto', 1000)]"
    )
    assert peaks == pytest.approx([2, 2], abs=0.3)
    assert gained < 4  # one op kept per step would be 35


def test_memory_stays_flat_over_the_lengths_of_a_subgraphs_input():
    gained = measured("[growth_with_widths('auto'), growth_with_widths('portable')]")
    assert max(gained) < 2  # one op kept per length would be 10


QUEUED_AT_EXIT = """
import numpy as np
from megengine import Tensor
from mge_syncbn import subgraph
from mge_syncbn.module import InPlaceABNSync
from tests.frontends.megengine.steps import forward_and_backward

x = Tensor(np.ones((8, 16, 64, 64), "float32"))
for backend in ("auto", "portable", "auto"):
    layer = InPlaceABNSync(16, backend=backend)
    for _ in range(8):
        x = forward_and_backward(layer, x, x.detach()).dx
print("queued")
"""


def test_a_clean_exit_with_work_still_queued():
    assert output_of(start_python(QUEUED_AT_EXIT)).endswith("queued\n")
