"""Run an operation on PyTorch's memory: check the operands, allocate, and start the program."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mge_syncbn.frontends.names import restart_counts
from mge_syncbn.ir.types import DType
from mge_syncbn.runtime.cpu import cpu
from mge_syncbn.runtime.kernel import Device, preferred_layout
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call, Form, Leg, Program

DTYPES = {dtype: getattr(torch, dtype.value) for dtype in DType}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Symbols are also looked up in what a library links to, so this finds PyTorch's own OpenMP pool.
_OPENMP = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")


def device_and_stream(tensor: Tensor) -> tuple[Device, int]:
    if tensor.is_cpu:
        return cpu(torch.get_num_threads(), _OPENMP), 0
    if tensor.is_cuda and torch.version.cuda:
        from mge_syncbn.runtime.cuda import cuda

        return cuda(tensor.device.index), torch.cuda.current_stream(tensor.device).cuda_stream
    raise ValueError(f"there are kernels for CPUs and NVIDIA GPUs, not for device {tensor.device}")


def _is_dense(tensor: Tensor, is_last: bool) -> bool:
    if not is_last:
        return tensor.is_contiguous()
    if memory_format := _CHANNELS_LAST.get(tensor.ndim):
        return tensor.is_contiguous(memory_format=memory_format)
    return tensor.movedim(1, -1).is_contiguous()


class Allocator:
    """Makes a call's tensors, real or fake, in the memory order of its first full-size operand.

    A compiler may give an op other strides than it was traced with, and asks the fake op again.
    """

    __slots__ = ("_like", "_shape", "_source", "is_last")

    def __init__(self, operation: Operation, operands: Sequence[Tensor], call: Call) -> None:
        self._source, self._shape = operands[0], call.shape
        self._like, self.is_last = None, False
        if operation.first_full is not None:
            first = operands[operation.first_full]
            self.is_last = not first.is_contiguous() and bool(first.stride(1) == 1)
            self._like = first if _is_dense(first, self.is_last) else None

    def empty(self, form: Form) -> Tensor:
        dtype, is_full, per_channel, fixed = form
        if not is_full:
            return self._source.new_empty(per_channel * self._shape[1] + fixed, dtype=DTYPES[dtype])
        if self._like is not None:
            return torch.empty_like(self._like, dtype=DTYPES[dtype])
        axes = [*range(len(self._shape))]
        order = [0, *axes[2:], 1] if self.is_last else axes
        device = self._source.device
        return torch.empty_permuted(self._shape, order, dtype=DTYPES[dtype], device=device)


def _misfit(operation: Operation, index: int, tensor: Tensor, device: torch.device) -> Exception:
    """Front ends check shapes and dtypes first, but autograd and graphs pass on whatever comes."""
    name = operation.operands[index].name
    if operation.order:
        return RuntimeError(
            "a tensor kept for backward has changed its size, dtype or device since the forward "
            "call: was the model cast or moved in between, or did a saved-tensor hook give back "
            "another tensor?"
        )
    if tensor.device != device:
        return ValueError(f"{name} is on device {tensor.device}, but the input is on {device}")
    return ValueError(f"{name} has another shape or dtype than this graph was traced for")


def _check_storage(operation: Operation, index: int, tensor: Tensor) -> None:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise RuntimeError(
            f"{operation.operands[index].name} has no memory for a kernel to use: its storage was "
            "freed or shrunk"
        )


def _as_kernels_take_them(
    operation: Operation, operands: Sequence[Tensor], call: Call, allocator: Allocator
) -> list[Tensor]:
    """Each operand itself if a kernel can read it where it lies, and otherwise a copy."""
    shape, device, is_last, ready = call.shape, operands[0].device, allocator.is_last, [*operands]
    for index, form in enumerate(operation.forms):
        dtype, is_full, per_channel, fixed = form
        tensor = operands[index]
        if (
            (tensor.shape != shape if is_full else tensor.numel() != per_channel * shape[1] + fixed)
            or tensor.dtype is not DTYPES[dtype]
            or tensor.device != device
        ):
            raise _misfit(operation, index, tensor, device)
        end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
        if (
            tensor.untyped_storage().nbytes() < end
            or not (_is_dense(tensor, True) if is_full and is_last else tensor.is_contiguous())
            or tensor.is_neg()  # such a view holds the opposite numbers
            or not tensor.data_ptr()  # some of autograd's zero gradients take no memory
        ):
            _check_storage(operation, index, tensor)
            if index in operation.updates.values() and tensor.stride() == (0,) and shape[1] > 1:
                raise ValueError("running statistics whose channels share memory cannot be updated")
            ready[index] = allocator.empty(form).copy_(tensor if is_full else tensor.reshape(-1))
    return ready


def _launch_leg(
    allocator: Allocator,
    overwrites: dict[int, int],
    stream: int,
    program: Program,
    leg: Leg,
    reads: list[Tensor],
    call: Call,
) -> list[Tensor]:
    writes = [
        reads[overwrites[slot]] if slot in overwrites else allocator.empty(form)
        for slot, form in zip(leg.slots, leg.forms, strict=True)
    ]
    program.start(leg, [*map(Tensor.data_ptr, reads + writes)], call, stream)
    return writes


def launch(
    operation: Operation, call: Call, operands: Sequence[Tensor], in_place: bool = False
) -> Sequence[Tensor]:
    """All the slots. Updates are written over their operands, and `in_place`, y over x."""
    restart_counts()
    allocator = Allocator(operation, operands, call)
    ready = _as_kernels_take_them(operation, operands, call, allocator)
    overwrites = operation.updates | {len(operands): 0} if in_place else operation.updates
    device, stream = device_and_stream(operands[0])
    program = operation.program(device, preferred_layout(call.shape, allocator.is_last), call)
    slots = program.run(call, ready, partial(_launch_leg, allocator, overwrites, stream))
    for index in overwrites.values():
        if ready[index] is not operands[index]:
            operands[index].copy_(ready[index].view_as(operands[index]))
    return slots
