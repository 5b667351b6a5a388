"""An operation in PyTorch's own ops, in float64, for tensors whose memory a transform hides."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mge_syncbn.frontends.torch.private import is_batched_gradient
from mge_syncbn.frontends.torch.tensors import DTYPES
from mge_syncbn.ir.extents import Extent, axis_sizes
from mge_syncbn.ir.interpreter import reduced_axes
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call


def _detached(tensor: Tensor) -> Tensor:
    """Batched gradients cannot be detached, and have no gradients of their own."""
    return tensor if is_batched_gradient(tensor) else tensor.detach()


# Any other elementwise op is PyTorch's function of the same name.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "stop_gradient": _detached,
    "leq": torch.le,
    "select": torch.where,
    "fma": lambda a, b, c: a * b + c,
    "max": lambda a, b: torch.where((b > a) | b.isnan(), b, a),  # a tie's gradient goes to `a`
    "min": lambda a, b: torch.where((b < a) | b.isnan(), b, a),
}


def _window(value: Tensor, before: int, after: int) -> Tensor:
    batch, groups, members, *space = value.shape
    channels = groups * members
    before, after = min(before, channels), min(after, channels)
    padded = torch.constant_pad_nd(
        value.reshape(batch, channels, *space), (0, 0) * 3 + (before, after)
    )
    shifted = (padded.narrow(1, k, channels) for k in range(before + after + 1))
    return functools.reduce(torch.add, shifted).reshape(value.shape)


def _sample(value: Tensor, axes: Sequence[int], position: float) -> Tensor:
    index = int(position * math.prod(value.shape[axis] for axis in axes))
    for axis in reversed(axes):
        index, own = divmod(index, max(value.shape[axis], 1))
        value = value.narrow(axis, own, min(value.shape[axis], 1))
    return _detached(value).sum(axes, True)


def in_stock_ops(operation: Operation, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    """Its results, as `autograd.apply` gives them. Meanwhile each value has all six axes."""
    if call.transport is not None:
        raise RuntimeError(
            f"{operation.graph.name} cannot reach other ranks under torch.func, forward mode or "
            "batched gradients"
        )
    (segment,) = operation.plan.segments
    shape, memory = tuple(call.shape), dict(zip(operation.operands, operands, strict=True))
    sizes = axis_sizes(shape, call.groups)
    number = functools.partial(torch.tensor, dtype=torch.float64, device=operands[0].device)

    def count(extent: Extent) -> int:
        return extent.count(shape, call.groups)

    def evaluate(node: Node, *args: Tensor) -> Any:
        match node.op:
            case "load":
                tensor, buffer = memory[node.attr.buffer], node.attr.buffer
                if buffer.pack:
                    start = node.attr.offset.count(count(buffer.extent))
                    tensor = tensor[start : start + count(node.extent)]
                return tensor.reshape(node.extent.shape(sizes))
            case "const":
                return number(node.attr)
            case "number":
                return number(call.numbers[node.attr])
            case "size":
                return number(count(node.attr))
            case "cast":
                return args[0].to(DTYPES[node.dtype])
            case "broadcast":
                return args[0].expand(node.extent.shape(sizes))
            case "sum" | "sum_in_runs" | "sum_sqr":
                terms = args[0] * args[0] if node.op == "sum_sqr" else args[0]
                return terms.sum(reduced_axes(node), True)
            case "typical":
                total = _detached(args[0]).sum(reduced_axes(node), True)
                return (total / count(Extent.FULL - node.extent)).nan_to_num(0, 0, 0)
            case "sample":
                return _sample(args[0], reduced_axes(node), node.attr[1])
            case "window":
                return _window(args[0], *node.attr)
            case "custom_gradient":
                raise RuntimeError(
                    f"{operation.graph.name} has a gradient of its own, which torch.func and "
                    "forward mode would ignore"
                )
        return (_ELEMENTWISE.get(node.op) or getattr(torch, node.op))(*args)

    values: dict[Node, Tensor] = {}
    for store in segment.stores:
        if not store.place.buffer.pack:
            for node in walk([store.value], values.__contains__):
                if node not in values:
                    values[node] = evaluate(node, *map(values.__getitem__, node.args))
            own = shape if store.value.is_full else count(store.value.extent)
            memory[store.place.buffer] = values[store.value].reshape(own)
    for slot, operand in operation.updates.items():
        operands[operand].copy_(_detached(memory[operation.slots[slot]]).view_as(operands[operand]))
    pairs = zip(operation.slots[operation.results], operation.has_gradient, strict=False)
    return [memory[buffer] if has else _detached(memory[buffer]) for buffer, has in pairs]
