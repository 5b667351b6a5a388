"""PyTorch's tracers and transforms. They see its own ops only, not a kernel given addresses."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing
from torch.nn import Parameter

from mge_syncbn.frontends.torch.private import (
    count_dispatch_modes,
    is_in_forward_mode,
    is_in_transform,
)


def is_watched(tensor: Tensor) -> bool:
    """Whether anything besides plain autograd may want to see what is done with `tensor`."""
    return (
        is_dynamo_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not Parameter)
        or tensor.is_meta
        or count_dispatch_modes() > 0
        or is_tracing()
        or is_in_transform()
        or is_in_forward_mode()
    )


def refuse_proxy(x: Tensor) -> None:
    if isinstance(x, torch.fx.Proxy):
        raise RuntimeError(
            "torch.fx cannot trace into this layer: make it a leaf with Tracer.is_leaf_module, "
            "or for a batch norm call revert_sync_batchnorm first"
        )


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the trace, where PyTorch 2.11 would say yes under torch.compile too."""
    return bool(torch.compiler.is_exporting())


def needs_stock_ops(tensors: Iterable[Tensor | None]) -> str | None:
    """The name of the active mode, if it is one that a custom op cannot serve."""
    if is_tracing():
        return "torch.jit.trace"
    if is_in_transform():
        return "torch.func"
    if is_in_forward_mode():
        for tensor in tensors:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                return "forward-mode differentiation"
    return None
