"""The layer on PyTorch tensors."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mge_syncbn.comm.torch import communicator
from mge_syncbn.frontends.torch.call import Call
from mge_syncbn.frontends.torch.site import describe, locate
from mge_syncbn.layer import Description, Options, Prepared, prepare
from mge_syncbn.runtime.operation import Shape

ALONE: Any = "alone"  # the group of a layer whose statistics are local


@lru_cache(maxsize=1024)
def _prepare(
    tensors: tuple[Description | None, ...],
    options: Options,
    strides: Shape,
    threads: int,
    ranks: int,
) -> tuple[Prepared, Call]:
    prepared = prepare(tensors, options, ranks > 1)
    shape, _, device = tensors[0] or ((), None, None)
    if options.training and ranks == 1 and math.prod(shape) == shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {shape}"
        )
    shapes = [tensor[0] for tensor in tensors if tensor is not None]
    shapes += [shape, *(shapes[operand] for operand in prepared.updated)]
    site = locate(shape, strides, device, threads, ranks, prepared.numbers)
    return prepared, Call(prepared.operation, site, shapes)


def _may_overwrite(x: Tensor) -> bool:
    """Autograd forbids writing to a leaf that needs a gradient, and to views of one."""
    base = x if x._base is None else x._base
    is_protected = base.is_leaf and base.requires_grad
    return not is_protected and (torch.is_inference_mode_enabled() or not x.is_inference())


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
    if residual is not None and torch.is_autocast_enabled(x.device.type):
        residual = residual.to(x.dtype)
    tensors = (x, residual, weight, bias, running_mean, running_var, None, count)
    described = (describe(x), *[None if t is None else describe(t) for t in tensors[1:]])
    peers = communicator(group) if options.training and group is not ALONE else None
    ranks = peers.size if peers else 1
    prepared, call = _prepare(described, options, x.stride(), torch.get_num_threads(), ranks)

    operands = [tensor for tensor in tensors if tensor is not None]
    statistics = [operands[index] for index in prepared.updated]
    targets = [tensor.contiguous() for tensor in statistics]
    if count is not None and options.momentum is None:
        operands[-1] = count.clone()  # every channel reads it, while one thread writes the new one
    in_place = options.is_invertible and call.site.is_dense(x) and _may_overwrite(x)
    y = call(operands, peers, [x if in_place else None, *targets])[0]
    if in_place and not y.requires_grad:
        torch.autograd.graph.increment_version(y)
    for tensor, target in zip(statistics, targets, strict=True):
        if target is not tensor:
            tensor.copy_(target)
    return y
