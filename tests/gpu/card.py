"""A real GPU for tests, reached through PyTorch."""

import ctypes
import functools
import traceback
from importlib.util import find_spec

import numpy as np
import pytest

from mge_syncbn.codegen.abi import Argument, Entry
from mge_syncbn.ir.extents import MAX_NDIM
from mge_syncbn.runtime.cuda import cuda
from mge_syncbn.runtime.cuda.device import Gpu
from mge_syncbn.runtime.kernel import Kernel

DEVICE = "cuda"  # "cpu" in a rehearsal
UNKNOWN_ERROR = 999
MARGIN = 256  # bytes on both sides of a buffer, which no kernel may change


@functools.cache
def has_card():
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def require_card():
    if not has_card():
        pytest.skip("needs an NVIDIA GPU, and PyTorch built for it")


def _bytes(buffer, words):
    rows = words[Argument.ROWS] if buffer.gathered else 1
    return rows * buffer.count(words[:MAX_NDIM], words[Argument.GROUPS]) * buffer.dtype.bytes


class CopyingKernel:
    """Runs a kernel on copies of host buffers, which keep their alignment and their aliases."""

    def __init__(self, kernel: Kernel, fused):
        self.kernel, self.fused, self.entry = kernel, fused, Entry(self._checked_run)

    def _checked_run(self, *arguments):
        """ctypes would print an exception and go on."""
        try:
            return self._run(*arguments)
        except Exception:
            traceback.print_exc()
            return UNKNOWN_ERROR

    def _run(self, table, arguments, stream, context):
        import torch

        buffers = self.fused.buffers + self.kernel.workspace
        addresses = list((ctypes.c_uint64 * len(buffers)).from_address(table))
        words = list((ctypes.c_int64 * Argument.NUMBERS).from_address(arguments))
        hosts, copies = {}, {}
        for address, buffer in zip(addresses, buffers, strict=True):
            memory = (ctypes.c_uint8 * _bytes(buffer, words)).from_address(address)
            hosts[address] = host = np.frombuffer(memory, np.uint8)
            padded = np.pad(host, (MARGIN + address % 16, MARGIN), constant_values=0xFF)
            copies[address] = torch.from_numpy(padded).to(DEVICE, copy=True)

        moved = [copies[address].data_ptr() + MARGIN + address % 16 for address in addresses]
        table = np.array(moved, np.uint64).tobytes()
        status = Entry(self.kernel.address)(table, arguments, stream, context)
        for address, copy in copies.items():
            before, inside, after = np.split(copy.cpu().numpy(), [MARGIN + address % 16, -MARGIN])
            assert before.min() == after.min() == 0xFF, "a kernel wrote outside a buffer"
            hosts[address][:] = inside
        return status


class CopyingGpu(Gpu):
    """The first GPU, as a device for NumPy arrays."""

    def __init__(self, tuning):
        require_card()
        super().__init__(cuda(0).driver, tuning)
        self.callbacks = []  # programs hold only their addresses

    def compile(self, fused):
        copying = CopyingKernel(super().compile(fused), fused)
        self.callbacks.append(copying)
        return copying.kernel._replace(address=ctypes.cast(copying.entry, ctypes.c_void_p).value)
