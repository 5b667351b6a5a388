"""The layer in PyTorch's own ops, for exported models and for transforms that need them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mge_syncbn.frontends.torch.in_place import may_overwrite
from mge_syncbn.frontends.torch.tensors import describe_all
from mge_syncbn.layer import Options, buffers_for, check_tensors
from mge_syncbn.variants import BATCH_NORM, GROUP_NORM

_ACTIVATIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "identity": lambda z, _: z,
    "relu": lambda z, _: F.relu(z),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "silu": lambda z, _: F.silu(z),
    "relu6": lambda z, _: F.relu6(z),
    "hardswish": lambda z, _: F.hardswish(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "mish": lambda z, _: F.mish(z),
}


def normalize_with_stock_ops(tensors: Sequence[Any], options: Options) -> Tensor:
    """No stock op takes a mask, so in training there must be none."""
    x, residual, *_, count = tensors
    if not torch.jit.is_tracing():  # which makes sizes tensors
        check_tensors(describe_all(tensors), options, is_synchronized=False)
        buffers_for([None if tensor is None else tensor.dtype for tensor in tensors], options)
    weight, bias, mean, var = (t if t is None or t.ndim == 1 else t.view(-1) for t in tensors[3:7])
    momentum = options.momentum
    if count is not None:
        count.add_(1)
        momentum = 1 / float(count) if momentum is None else momentum
    if options.is_invertible and weight is not None:
        weight = torch.where(weight < 0, -weight, weight) + options.eps
    overwrites = options.is_invertible and may_overwrite(x)
    kept = x.clone() if overwrites else x
    if options.norm == GROUP_NORM:
        z = F.group_norm(x, options.groups, weight, bias, options.eps)
    else:
        norm = F.batch_norm if options.norm == BATCH_NORM else F.instance_norm
        z = norm(kept, mean, var, weight, bias, options.training, momentum or 0.0, options.eps)
    if residual is not None:
        z = z + residual
    y = _ACTIVATIONS[str(options.activation)](z, options.activation_param)
    return x.copy_(y) if overwrites else y
