"""PyTorch's tensors, as the checks of the core need to see them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mge_syncbn.ir.types import DType
from mge_syncbn.layer import Description

DTYPES = {dtype: getattr(torch, dtype.value) for dtype in DType}


def describe(tensor: Tensor) -> Description:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    return tensor.shape, tensor.dtype, tensor.device


def describe_all(tensors: Iterable[Tensor | None]) -> list[Description | None]:
    return [None if tensor is None else describe(tensor) for tensor in tensors]
