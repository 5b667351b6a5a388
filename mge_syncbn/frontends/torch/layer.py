"""The layer on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from mge_syncbn.frontends.torch import graph_ops, private
from mge_syncbn.frontends.torch.autograd import Route, apply
from mge_syncbn.frontends.torch.callers import NOBODY, Caller
from mge_syncbn.frontends.torch.groups import live_group
from mge_syncbn.frontends.torch.in_place import latest_values, may_overwrite
from mge_syncbn.frontends.torch.launch import launch
from mge_syncbn.frontends.torch.step_op import through_op
from mge_syncbn.frontends.torch.stock import normalize_with_stock_ops
from mge_syncbn.frontends.torch.tensors import describe, describe_all
from mge_syncbn.frontends.torch.transports import OverTorch, traced_transport, transport_for
from mge_syncbn.frontends.torch.watchers import is_exporting, is_watched, needs_stock_ops
from mge_syncbn.layer import (
    ALONE,
    Options,
    check_options,
    check_tensors,
    must_keep_input,
    prepare_unchecked,
)
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call

Tensors = Sequence[Any]  # following ROLES, with None for those that are absent


def _dtypes(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else tensor.dtype for tensor in tensors]


def _is_as_usual(tensors: Tensors, options: Options) -> bool:
    """A quick test that most right calls pass, and no wrong one but for its devices."""
    x, residual, weight, bias, mean, var, _, _ = tensors
    shape = x.shape
    if len(shape) < 2 or options.stats_mode == "" or options.num_features not in (None, shape[1]):
        return False
    flat = (shape[1],)
    for tensor in (weight, bias, mean, var):
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.shape == flat):
            return False
    return flat != (0,) and (residual is None or describe(residual)[0] == shape)


def _run(
    tensors: Tensors, options: Options, transport: OverTorch | None, caller: str, route: Route
) -> Tensor:
    if route is not launch or not _is_as_usual(tensors, options):
        check_tensors(describe_all(tensors), options, transport is not None)
        flat = (t if t is None or t.ndim == 1 else t.view(-1) for t in tensors[2:6])
        tensors = (*tensors[:2], *flat, *tensors[6:])
    operation, numbers = prepare_unchecked(_dtypes(tensors), options, transport is not None)
    x, operands = tensors[0], [tensor for tensor in tensors if tensor is not None]
    shape = x.shape
    if not options.training:
        if is_grad_enabled() and True in [operand.requires_grad for operand in operands[:-2]]:
            # Backward reads the statistics, which a training call may have updated by then.
            operands[-2:] = operands[-2].clone(), operands[-1].clone()
    elif transport is None and type(count := x.numel()) is int and count == shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {shape}"
        )
    elif private.is_in_backward():
        # Checkpointing is running the layer again, and its statistics have seen this batch.
        for index in operation.updates.values():
            operands[index] = operands[index].clone()

    call = Call(shape, numbers, transport, caller)
    if options.is_invertible:
        return _run_in_place(operation, call, operands, route, tensors, options)
    return apply(operation, call, operands, route)[0]


def _run_in_place(
    operation: Operation,
    call: Call,
    operands: list[Tensor],
    route: Route,
    tensors: Tensors,
    options: Options,
) -> Tensor:
    x, overwrites = operands[0], may_overwrite(operands[0])
    is_recorded = is_grad_enabled() and any(operand.requires_grad for operand in operands)
    # A traced graph will meet other weights, and its tracer must see the write.
    if route is launch and not (
        is_recorded and must_keep_input(tensors[2:4], latest_values, options, x.dtype)
    ):
        (y,) = apply(operation, call, operands, launch, overwrites)
        if overwrites and not is_recorded:
            torch.autograd.graph.increment_version(y)
        return y
    dtypes, is_synchronized = _dtypes(tensors), call.transport is not None
    operation, _ = prepare_unchecked(dtypes, options, is_synchronized, keeps_input=True)
    (y,) = apply(operation, call, [x.clone() if overwrites else x, *operands[1:]], route)
    return x.copy_(y) if overwrites else y


def _run_from_graph(*arguments: Any) -> Tensor:
    x, residual, weight, bias, mean, var, count, *options, group, ranks, caller, anchor, _ = (
        arguments
    )
    tensors = (x, residual, weight, bias, mean, var, None, count)
    route = graph_ops.route_for(group, caller, anchor)
    return _run(tensors, Options(*options), traced_transport(group, ranks, x.device), "", route)


# Exported programs hold these schemas. The options are the fields of `Options`.
for _name, _x in (("layer", "Tensor x"), ("layer_in_place", "Tensor(x!) x")):
    graph_ops.define(
        f"{_name}({_x}, Tensor? residual, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
        "Tensor(b!)? running_var, Tensor(c!)? count, bool training, float? momentum, float eps, "
        "str eps_mode, str? activation, float? activation_param, str? stats_mode, "
        f"bool is_invertible, bool momentum_weighs_new, int? num_features, {graph_ops.PEERS}) "
        "-> Tensor",
        _run_from_graph,
    )


def _run_watched(tensors: Tensors, options: Options, group: Any, caller: Caller) -> Tensor:
    x = tensors[0]
    if isinstance(x, torch.fx.Proxy):
        raise RuntimeError(
            "torch.fx cannot trace into this layer, and would fix its mode if it could: make it a "
            "leaf with Tracer.is_leaf_module, or call revert_sync_batchnorm first"
        )
    describe(x)  # refuses what is no tensor
    peers, mode = None if group is ALONE else live_group(group), needs_stock_ops(tensors)
    if mode and peers is not None:
        raise RuntimeError(f"under {mode} this layer cannot reach other ranks: use eval mode")
    updates = options.training and any(tensor is not None for tensor in tensors[4:])
    if mode or (is_exporting() and not updates and peers is None):
        return normalize_with_stock_ops(tensors, check_options(options))
    if not (is_dynamo_compiling() or is_exporting()):
        return _run(tensors, options, transport_for(peers, x.device), caller.text, through_op)
    ops = torch.ops.mge_syncbn
    op = ops.layer_in_place.default if options.is_invertible else ops.layer.default
    others = graph_ops.peer_arguments(group, peers, caller.encoded)
    return op(*tensors[:6], tensors[7], *options, *others)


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
    caller: Caller = NOBODY,
) -> Tensor:
    if isinstance(residual, Tensor) and residual.dtype != x.dtype:
        is_cast = torch.is_autocast_enabled(x.device.type)
        residual = residual.to(x.dtype) if is_cast else residual
    tensors = (x, residual, weight, bias, running_mean, running_var, None, count)
    if not options.training:
        group = ALONE
    if is_watched(x):
        return _run_watched(tensors, options, group, caller)
    transport = None if group is ALONE else transport_for(live_group(group), x.device)
    return _run(tensors, options, transport, caller.text, launch)
