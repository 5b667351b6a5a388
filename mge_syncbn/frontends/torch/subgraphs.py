"""Users' subgraphs on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends.recipes import parse_record
from mge_syncbn.frontends.subgraphs import (
    communicates,
    is_number,
    numbers_among,
    specialise,
    specialise_anew,
)
from mge_syncbn.frontends.torch import graph_ops
from mge_syncbn.frontends.torch.autograd import Route, apply
from mge_syncbn.frontends.torch.groups import live_group
from mge_syncbn.frontends.torch.launch import launch
from mge_syncbn.frontends.torch.lowering import in_stock_ops
from mge_syncbn.frontends.torch.step_op import through_op
from mge_syncbn.frontends.torch.tensors import DTYPES, describe_all
from mge_syncbn.frontends.torch.transports import OverTorch, traced_transport, transport_for
from mge_syncbn.frontends.torch.watchers import is_exporting, is_watched, needs_stock_ops
from mge_syncbn.ir.extents import Extent
from mge_syncbn.layer import ALONE
from mge_syncbn.runtime.program import Call


def _run(
    record: Record,
    inputs: Sequence[Tensor | None],
    numbers: Sequence[float],
    groups: int,
    transport: OverTorch | None,
    route: Route | None,
) -> list[Tensor]:
    """`inputs` has None for a number. Without a `route`, PyTorch's own ops compute the graph."""
    described, find = (
        tuple(describe_all(inputs)),
        specialise if route is launch else specialise_anew,
    )
    special = find(record, described, transport is not None, (), groups)
    tensors, results = [tensor for tensor in inputs if tensor is not None], []
    if operation := special.operation:
        pairs = zip(tensors, operation.operands, strict=True)
        operands = [
            t if b.extent is Extent.FULL or t.ndim == 1 else t.reshape(-1) for t, b in pairs
        ]
        call = Call(special.shape, numbers, transport, "", groups)
        flat = (
            apply(operation, call, operands, route)
            if route
            else in_stock_ops(operation, call, operands)
        )
        shaped = zip(flat, special.result_shapes, strict=True)
        results = [
            result if result.shape == shape else result.view(shape) for result, shape in shaped
        ]

    def constant(sizes: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.tensor(sizes, dtype=DTYPES[dtype], device=tensors[0].device)

    return [*special.arrange(results, constant)]


def _run_from_graph(
    body: str, inputs: list[Tensor | None], numbers: list[float], groups: int, *peers: Any
) -> list[Tensor]:
    group, ranks, caller, anchor, _ = peers
    transport = traced_transport(group, ranks, next(filter(torch.is_tensor, inputs)).device)
    route = graph_ops.route_for(group, caller, anchor)
    return _run(parse_record(body), inputs, numbers, groups, transport, route)


# Exported programs hold this schema. `body` is a record's text.
graph_ops.define(
    "subgraph(str body, Tensor?[] inputs, float[] numbers, int channel_groups, "
    f"{graph_ops.PEERS}) -> Tensor[]",
    _run_from_graph,
)


def call_body(
    text: str,
    inputs: Sequence[Any],
    group: Any = ALONE,
    groups: int = 1,
    record: Record | None = None,
) -> tuple[Tensor, ...]:
    """A traced graph holds a body's `text`. Its `record`, if given, knows the user's lines."""
    numbers, tensors = numbers_among(inputs), [None if is_number(v) else v for v in inputs]
    present = [tensor for tensor in tensors if tensor is not None]
    peers = None if group is ALONE else live_group(group)
    route: Route | None = launch
    if any(is_watched(tensor) for tensor in present):
        route = None if needs_stock_ops(present) else through_op
        if route and (is_dynamo_compiling() or is_exporting()):
            others = graph_ops.peer_arguments(group, peers, None)
            return tuple(torch.ops.mge_syncbn.subgraph(text, tensors, numbers, groups, *others))
    transport = transport_for(peers, present[0].device)
    return tuple(_run(record or parse_record(text), tensors, numbers, groups, transport, route))


def call_subgraph(
    record: Record, inputs: Sequence[Any], group: Any, groups: int
) -> tuple[Tensor, ...]:
    if torch.jit.is_tracing():  # it would fix the sizes that the graph was traced with
        raise RuntimeError(f"{record.name}: a subgraph cannot run under torch.jit.trace")
    return call_body(record.text, inputs, group if communicates(record) else ALONE, groups, record)
