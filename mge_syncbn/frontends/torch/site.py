"""Where a PyTorch call runs: its device and stream, and the memory order of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mge_syncbn.ir.types import Buffer, Extent, Layout
from mge_syncbn.layer import Description
from mge_syncbn.runtime.cpu import cpu
from mge_syncbn.runtime.kernel import Device, preferred_layout
from mge_syncbn.runtime.operation import Shape

# Symbols are also looked up in what a library links to, so this finds PyTorch's own OpenMP pool.
_OPENMP = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")


def describe(tensor: Tensor) -> Description:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    return tensor.shape, tensor.dtype, tensor.device


def describe_all(tensors: Sequence[Tensor | None]) -> tuple[Description | None, ...]:
    return tuple(
        [
            (t.shape, t.dtype, t.device)
            if isinstance(t, Tensor)
            else t
            if t is None
            else describe(t)
            for t in tensors
        ]
    )


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether channels lie closer together than the points of an image. Sizes may be symbols."""
    image = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    return bool(image and shape[1] > 1 and all(0 < strides[1] < stride for stride in image))


def dense_strides(shape: Shape, is_last: bool) -> Shape:
    axes = list(range(len(shape)))
    order = [0, *axes[2:], 1] if is_last else axes
    sizes = [torch.sym_max(shape[axis], 1) for axis in order]
    return tuple(math.prod(sizes[order.index(axis) + 1 :]) for axis in axes)


def element_count(buffer: Buffer, shape: Shape, ranks: int) -> int:
    if buffer.extent is Extent.FULL:
        return math.prod(shape)
    return (ranks if buffer.gathered else 1) * buffer.span.count(shape[1])


def _same_order(shape: Shape, strides: Shape, others: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


@dataclass(frozen=True, slots=True)
class Site:
    torch_device: torch.device
    device: Device
    stream: Callable[[], int]
    shape: Shape
    strides: Shape
    layout: Layout
    ranks: int
    numbers: tuple[float, ...]

    def dense(self, tensor: Tensor) -> Tensor:
        if _same_order(self.shape, tensor.stride(), self.strides):
            return tensor
        return tensor.new_empty_strided(self.shape, self.strides).copy_(tensor)


def locate(
    shape: Shape,
    strides: Shape,
    torch_device: torch.device,
    threads: int,
    ranks: int,
    numbers: tuple[float, ...],
) -> Site:
    """The site of a call whose first full-size tensor has `strides`. Outputs keep its order."""
    is_last = is_channels_last(shape, strides)
    layout, dense = preferred_layout(shape, is_last), dense_strides(shape, is_last)
    strides = strides if _same_order(shape, strides, dense) else dense

    device: Device
    stream: Callable[[], int]
    if torch_device.type == "cpu":
        device, stream = cpu(threads, _OPENMP), int
    elif torch_device.type == "cuda" and torch.version.cuda:
        from mge_syncbn.runtime.cuda import cuda

        device = cuda(torch_device.index)
        stream = partial(torch._C._cuda_getCurrentRawStream, torch_device.index)
    else:
        raise ValueError(
            f"there are kernels for CPUs and NVIDIA GPUs, not for device {torch_device}"
        )
    return Site(torch_device, device, stream, tuple(shape), strides, layout, ranks, numbers)
