"""PyTorch's tracers and transforms. They see its own ops only, not a kernel given addresses."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter


def is_intercepted(tensor: Tensor) -> bool:
    """Whether anything besides plain autograd may want to see what is done with `tensor`."""
    return bool(
        is_dynamo_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not Parameter)
        or tensor.is_meta
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the trace, where PyTorch 2.11 would say yes under torch.compile too."""
    return bool(torch.compiler.is_exporting())


def is_traced_to_graph() -> bool:
    return bool(is_dynamo_compiling() or is_exporting() or _is_tracing())


def needs_stock_ops(tensors: tuple[Tensor | None, ...]) -> str | None:
    """The name of the active mode, if it is one that a custom op cannot serve."""
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if _are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                return "forward-mode differentiation"
    return None
