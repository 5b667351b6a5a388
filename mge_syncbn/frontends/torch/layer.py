"""The layer on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from mge_syncbn.frontends.torch import graph_ops
from mge_syncbn.frontends.torch.autograd import Route, apply, requires_grad
from mge_syncbn.frontends.torch.callers import NOBODY, Caller
from mge_syncbn.frontends.torch.groups import live_group
from mge_syncbn.frontends.torch.in_place import (
    latest_values,
    may_overwrite,
    note_overwrite,
    set_aside,
)
from mge_syncbn.frontends.torch.launch import launch, launch_in_place
from mge_syncbn.frontends.torch.lowering import in_stock_ops
from mge_syncbn.frontends.torch.memory import Misfit
from mge_syncbn.frontends.torch.step_op import through_op
from mge_syncbn.frontends.torch.stock import normalize_with_stock_ops
from mge_syncbn.frontends.torch.tensors import describe, describe_all
from mge_syncbn.frontends.torch.transports import OverTorch, traced_transport, transport_for
from mge_syncbn.frontends.torch.watchers import (
    is_exporting,
    is_watched,
    needs_stock_ops,
    refuse_proxy,
)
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
from mge_syncbn.variants import BATCH_NORM

Tensors = Sequence[Any]  # following ROLES, with None for those that are absent


def _checked(tensors: Tensors, options: Options, transport: OverTorch | None) -> Tensors:
    """The same, with the mask and those that have a value for each channel made flat."""
    check_tensors(describe_all(tensors), options, transport is not None)
    flat = (t if t is None or t.ndim == 1 else t.view(-1) for t in tensors[3:7])
    mask = None if tensors[2] is None else tensors[2].reshape(-1)
    return (*tensors[:2], mask, *flat, *tensors[7:])


def _run(
    tensors: Tensors,
    options: Options,
    transport: OverTorch | None,
    caller: str,
    route: Route | None,
) -> Tensor:
    """Without a `route`, PyTorch's own ops compute the graph."""
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    operation, numbers = prepare_unchecked(dtypes, options, transport is not None)
    x, operands = tensors[0], [tensor for tensor in tensors if tensor is not None]
    shape, is_local_batch = x.shape, transport is None and options.norm == BATCH_NORM
    if not options.training:
        if is_grad_enabled() and True in map(requires_grad, operands):
            # Backward reads the statistics, which a training call may have updated by then.
            operands[-2:] = operands[-2].clone(), operands[-1].clone()
    elif is_local_batch and type(count := x.numel()) is int and count == shape[1] > 0:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {shape}"
        )

    call = Call(shape, numbers, transport, caller, options.groups)
    if route is None:
        return in_stock_ops(operation, call, operands)[0]
    if options.is_invertible:
        keeping, _ = prepare_unchecked(dtypes, options, transport is not None, keeps_input=True)
        return _run_in_place(operation, keeping, call, operands, route, tensors, options)
    return apply(operation, call, operands, route)[0]


def _run_in_place(
    forgetting: Operation,
    keeping: Operation,
    call: Call,
    operands: list[Tensor],
    route: Route,
    tensors: Tensors,
    options: Options,
) -> Tensor:
    x, _, mask, weight, bias, *_ = tensors
    overwrites = may_overwrite(x)
    is_recorded = is_grad_enabled() and True in map(requires_grad, operands)
    if overwrites and route is launch:
        note_overwrite(x, call.caller)
    # A traced graph will meet other weights, and its tracer must see the write.
    if route is launch and not (
        is_recorded and must_keep_input(mask, weight, bias, latest_values, options, x.dtype)
    ):
        (y,) = apply(forgetting, call, operands, launch_in_place if overwrites else launch)
        if overwrites and not is_recorded:
            torch.autograd.graph.increment_version(y)
        return y
    (y,) = apply(keeping, call, [set_aside(x) if overwrites else x, *operands[1:]], route)
    return x.copy_(y) if overwrites else y


def _run_from_graph(*arguments: Any) -> Tensor:
    tensors: Tensors = (*arguments[:7], None, arguments[7])  # with no tensor for the momentum
    *options, group, ranks, caller, anchor, _ = arguments[8:]
    settings, transport = Options(*options), traced_transport(group, ranks, tensors[0].device)
    route = graph_ops.route_for(group, caller, anchor)
    return _run(_checked(tensors, settings, transport), settings, transport, "", route)


# Exported programs hold these schemas. The options are the fields of `Options`.
for _name, _x in (("layer", "Tensor x"), ("layer_in_place", "Tensor(x!) x")):
    graph_ops.define(
        f"{_name}({_x}, Tensor? residual, Tensor? mask, Tensor? weight, Tensor? bias, "
        "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? count, bool training, "
        "float? momentum, float eps, str eps_mode, str? activation, float? activation_param, "
        "str? stats_mode, bool is_invertible, bool momentum_weighs_new, int? num_features, "
        f"str norm, int groups, {graph_ops.PEERS}) -> Tensor",
        _run_from_graph,
    )


def _run_watched(tensors: Tensors, options: Options, group: Any, caller: Caller) -> Tensor:
    x = tensors[0]
    refuse_proxy(x)
    describe(x)  # refuses what is no tensor
    peers, mode = None if group is ALONE else live_group(group), needs_stock_ops(tensors)
    if mode and peers is not None:
        raise RuntimeError(f"under {mode} this layer cannot reach other ranks: use eval mode")
    updates = options.training and any(tensor is not None for tensor in tensors[5:])
    is_masked = options.training and tensors[2] is not None
    if mode and is_masked:
        if torch.jit.is_tracing():  # it would fix the sizes that the graph was traced with
            raise RuntimeError("under torch.jit.trace this layer takes a mask only in eval mode")
        return _run(_checked(tensors, options, None), options, None, "", None)
    if mode or (is_exporting() and not (updates or is_masked) and peers is None):
        return normalize_with_stock_ops(tensors, check_options(options))
    if not (is_dynamo_compiling() or is_exporting()):
        transport = transport_for(peers, x.device)
        return _run(
            _checked(tensors, options, transport), options, transport, caller.text, through_op
        )
    ops = torch.ops.mge_syncbn
    op = ops.layer_in_place.default if options.is_invertible else ops.layer.default
    others = graph_ops.peer_arguments(group, peers, caller.encoded)
    return op(*tensors[:7], tensors[8], *options, *others)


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
    mask: Tensor | None = None,
) -> Tensor:
    if residual is not None and isinstance(residual, Tensor) and residual.dtype != x.dtype:
        is_cast = torch.is_autocast_enabled(x.device.type)
        residual = residual.to(x.dtype) if is_cast else residual
    tensors = (x, residual, mask, weight, bias, running_mean, running_var, None, count)
    if not options.training:
        group = ALONE
    if is_watched(x):
        return _run_watched(tensors, options, group, caller)
    peers = None if group is ALONE else live_group(group)
    transport = None if peers is None else transport_for(peers, x.device)
    # The native op checks the rest, far sooner than Python could.
    channels = x.shape[1] if x.ndim >= 2 and mask is None and options.stats_mode != "" else 0
    if channels and options.num_features in (None, channels) and not channels % options.groups:
        try:
            return _run(tensors, options, transport, caller.text, launch)
        except Misfit:
            pass
        except AttributeError:
            describe_all(tensors)  # refuses what is no tensor
            raise
    return _run(_checked(tensors, options, transport), options, transport, caller.text, launch)
