"""The layer on PyTorch tensors."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, is_grad_enabled
from torch._C._autograd import CreationMeta, _get_creation_meta

from mge_syncbn.frontends.torch.groups import communicator
from mge_syncbn.frontends.torch.layer_call import eager_call
from mge_syncbn.frontends.torch.modes import is_intercepted, is_traced_to_graph
from mge_syncbn.frontends.torch.traced import normalize_traced
from mge_syncbn.layer import ALONE, Options


def _may_overwrite(x: Tensor) -> bool:
    """Whether autograd would allow it, and would know of it."""
    if x.is_inference():
        return torch.is_inference_mode_enabled()
    if not is_grad_enabled():
        return not x.requires_grad  # reentrant checkpointing will read it again
    if x._base is None:
        return not (x.is_leaf and x.requires_grad)
    return _get_creation_meta(x) == CreationMeta.DEFAULT and _may_overwrite(x._base)


def _copy(statistic: Any) -> Any:
    return statistic.clone() if isinstance(statistic, Tensor) else statistic


def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    count: Tensor | None,
    options: Options,
    group: Any,
) -> Tensor:
    if residual is not None and torch._C._is_any_autocast_enabled():
        residual = residual.to(x.dtype)
    is_frozen = not options.training and is_grad_enabled()
    if is_frozen and not is_traced_to_graph() and _any_requires_grad(x, residual, weight, bias):
        # Backward reads the statistics, which a training call may have updated by then.
        running_mean, running_var = _copy(running_mean), _copy(running_var)
    tensors = (x, residual, weight, bias, running_mean, running_var, None, count)
    peers = communicator(group) if options.training and group is not ALONE else None
    if is_intercepted(x):
        return normalize_traced(tensors, options, peers, options.training and group is None)
    operands = [tensor for tensor in tensors if tensor is not None]
    in_place = options.is_invertible and _may_overwrite(x)
    checked = eager_call(tensors, operands, options, peers.size if peers else 1, in_place)
    (y,) = checked.run(operands, peers)
    if checked.call.is_in_place and not y.requires_grad:
        torch.autograd.graph.increment_version(y)
    return y
