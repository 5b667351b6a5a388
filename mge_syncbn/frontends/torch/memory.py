"""The memory order of a call's tensors, and what is done about operands that lie otherwise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mge_syncbn.frontends.torch.tensors import DTYPES
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.types import Buffer
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call


class Misfit(ValueError):
    """Operands do not fit their operation. Nothing has run."""


def is_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and bool(tensor.stride(1) == 1)


def is_dense(tensor: Tensor, is_last: bool) -> bool:
    return (tensor.movedim(1, -1) if is_last else tensor).is_contiguous()


class Allocator:
    """Makes tensors, real or fake, in the memory order of a call's first full-size operand.

    A compiler may give an op other strides than it was traced with, and asks the fake op again.
    """

    def __init__(self, operation: Operation, operands: Sequence[Tensor], call: Call) -> None:
        self._source, self._call = operands[0], call
        first = None if operation.first_full is None else operands[operation.first_full]
        self.is_last = first is not None and is_channels_last(first)
        self._like = first if first is not None and is_dense(first, self.is_last) else None

    def empty(self, buffer: Buffer) -> Tensor:
        dtype, shape = DTYPES[buffer.dtype], self._call.shape
        if buffer.extent is not Extent.FULL:
            return self._source.new_empty(buffer.count(shape, self._call.groups), dtype=dtype)
        if self._like is not None:
            return torch.empty_like(self._like, dtype=dtype)
        axes = [*range(len(shape))]
        order = [0, *axes[2:], 1] if self.is_last else axes
        return torch.empty_permuted(shape, order, dtype=dtype, device=self._source.device)


def _check(
    operation: Operation, index: int, tensor: Tensor, call: Call, device: torch.device
) -> None:
    """Front ends check shapes and dtypes first, but autograd and graphs pass on whatever comes."""
    buffer = operation.operands[index]
    name, count = buffer.name, buffer.count(call.shape, call.groups)
    is_flat = tensor.numel() == count and tensor.ndim <= 1
    has_size = tensor.shape == call.shape if buffer.extent is Extent.FULL else is_flat
    if not has_size or tensor.dtype is not DTYPES[buffer.dtype] or tensor.device != device:
        if operation.order:
            raise RuntimeError(
                "a tensor kept for backward has changed its size, dtype or device since the "
                "forward call: was the model cast or moved in between, or did a saved-tensor hook "
                "give back another tensor?"
            )
        raise Misfit(f"{name} has another shape, dtype or device than this graph was traced for")
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise RuntimeError(f"{name} has no memory to read: its storage was freed or shrunk")
    if index in operation.updates.values() and tensor.stride() == (0,) and count > 1:
        raise ValueError("running statistics whose channels share memory cannot be updated")


def conformed(operation: Operation, operands: Sequence[Tensor], call: Call) -> list[Tensor]:
    """Each operand itself if a kernel can read it where it lies, and otherwise a copy."""
    for index, tensor in enumerate(operands):
        _check(operation, index, tensor, call, operands[0].device)
    allocator = Allocator(operation, operands, call)

    def conform(buffer: Buffer, tensor: Tensor) -> Tensor:
        # Some of autograd's zero gradients have no memory.
        is_plain = not tensor.is_neg() and tensor.data_ptr()
        if is_plain and is_dense(tensor, buffer.extent is Extent.FULL and allocator.is_last):
            return tensor
        return allocator.empty(buffer).copy_(tensor)

    return [*map(conform, operation.operands, operands)]
