"""An operation in PyTorch's own ops, in float64, for tensors whose memory a transform hides."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mge_syncbn.frontends.torch.private import is_batched_gradient
from mge_syncbn.frontends.torch.tensors import DTYPES
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.ir.types import Extent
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


def in_stock_ops(operation: Operation, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    """Its results, as `autograd.apply` gives them."""
    if call.transport is not None:
        raise RuntimeError(
            f"{operation.graph.name} cannot reach other ranks under torch.func, forward mode or "
            "batched gradients"
        )
    (segment,) = operation.plan.segments
    shape, memory = tuple(call.shape), dict(zip(operation.operands, operands, strict=True))
    channels, axes = shape[1], [0, *range(2, len(shape))]
    size, ones = math.prod(shape) // channels, (1,) * (len(shape) - 2)
    shapes = dict(zip(Extent, [(1, 1, *ones), (1, channels, *ones), shape], strict=True))
    number = functools.partial(torch.tensor, dtype=torch.float64, device=operands[0].device)

    def evaluate(node: Node, *args: Tensor) -> Any:
        match node.op:
            case "load" if node.is_full:
                return memory[node.attr.buffer]
            case "load":
                start, small = node.attr.offset.count(channels), shapes[node.extent]
                return memory[node.attr.buffer][start : start + small[1]].reshape(small)
            case "const":
                return number(node.attr)
            case "number":
                return number(call.numbers[node.attr])
            case "dim":
                return number(shape[node.attr])
            case "size":
                return number(size)
            case "cast":
                return args[0].to(DTYPES[node.dtype])
            case "broadcast":
                return args[0].expand(shapes[node.extent])
            case "sum" | "sum_sqr":
                return (args[0] * args[0] if node.op == "sum_sqr" else args[0]).sum(axes, True)
            case "typical":
                return (_detached(args[0]).sum(axes, True) / size).nan_to_num(0, 0, 0)
            case "sample":
                rows = _detached(args[0]).transpose(0, 1).reshape(channels, size)
                return rows[:, int(node.attr * size) :][:, :1].sum(1).reshape(shapes[node.extent])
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
            result = values[store.value]
            memory[store.place.buffer] = result if store.value.is_full else result.reshape(-1)
    pairs = zip(operation.slots[operation.results], operation.has_gradient, strict=False)
    return [memory[buffer] if has else _detached(memory[buffer]) for buffer, has in pairs]
