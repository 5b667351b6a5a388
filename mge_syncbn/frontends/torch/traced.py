"""The layer as PyTorch's tracers and transforms see it: stock ops, or else our custom ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mge_syncbn.frontends.torch.custom_ops import normalize_with_custom_ops
from mge_syncbn.frontends.torch.groups import OverTorch
from mge_syncbn.frontends.torch.modes import is_exporting, needs_stock_ops
from mge_syncbn.frontends.torch.site import describe, describe_all
from mge_syncbn.layer import ROLES, Options, check_options, check_tensors
from mge_syncbn.stages import UPDATED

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


def _normalize_with_stock_ops(tensors: tuple[Any, ...], options: Options) -> Tensor:
    x, residual, weight, bias, mean, var, *_ = tensors
    if not torch.jit.is_tracing():  # which makes sizes tensors
        check_tensors(describe_all(tensors), options, is_synchronized=False)
    if options.is_invertible and weight is not None:
        weight = torch.where(weight < 0, -weight, weight) + options.eps
    z = F.batch_norm(x, mean, var, weight, bias, options.training, 0.0, options.eps)
    if residual is not None:
        z = z + residual
    return _ACTIVATIONS[str(options.activation)](z, options.activation_param)


def normalize_traced(
    tensors: tuple[Any, ...], options: Options, peers: OverTorch | None, spans_world: bool
) -> Tensor:
    """`tensors` follows `ROLES`."""
    if isinstance(tensors[0], torch.fx.Proxy):
        raise RuntimeError(
            "torch.fx cannot trace into this layer, and would fix its mode if it could: make it a "
            "leaf with Tracer.is_leaf_module, or call revert_sync_batchnorm first"
        )
    if not isinstance(tensors[0], Tensor):
        describe(tensors[0])  # raises
    mode = needs_stock_ops(tensors)
    by_role = dict(zip(ROLES, tensors, strict=True))
    updates = options.training and any(by_role[role] is not None for role in UPDATED)
    if (mode or is_exporting()) and not updates and peers is None:
        return _normalize_with_stock_ops(tensors, check_options(options))
    if mode:
        raise RuntimeError(
            f"under {mode} this layer can neither update running statistics nor reach other "
            "ranks: use eval mode, or track_running_stats=False on one rank"
        )
    return normalize_with_custom_ops(tensors, options, peers, spans_world)
