"""Run an operation and record its backward, which is another operation, to any order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from mge_syncbn.frontends.torch import private
from mge_syncbn.frontends.torch.launch import DTYPES, launch
from mge_syncbn.frontends.torch.lowering import in_stock_ops
from mge_syncbn.frontends.torch.step_op import through_op
from mge_syncbn.frontends.torch.watchers import is_watched
from mge_syncbn.ir.types import Extent
from mge_syncbn.runtime import tape
from mge_syncbn.runtime.operation import Derivative, Operation
from mge_syncbn.runtime.program import Call

# Fills an operation's slots: `launch`, or the same through an op that tracers can see.
Route = Callable[[Operation, Call, Sequence[Tensor]], Sequence[Tensor]]


def apply(
    operation: Operation,
    call: Call,
    operands: Sequence[Tensor],
    route: Route,
    in_place: bool = False,
) -> Sequence[Tensor]:
    """Its results. Those that are not full-size are flat. `in_place`, y is written over x."""
    if is_grad_enabled():
        wanted = tuple([operand.requires_grad for operand in operands])
        if True in wanted:
            # Each tensor that autograd sees costs time, and those without a gradient come last.
            tracked = operands[: len(wanted) - wanted[::-1].index(True)]
            request = (operation, call, operands, route, in_place, wanted)
            return _function_named(operation.graph.name).apply(*tracked, request)
    if private.is_profiling():
        with torch.profiler.record_function(operation.graph.name):
            return _fill(operation, call, operands, route, in_place)[operation.results]
    return _fill(operation, call, operands, route, in_place)[operation.results]


def _fill(
    operation: Operation, call: Call, operands: Sequence[Tensor], route: Route, in_place: bool
) -> Sequence[Tensor]:
    return launch(operation, call, operands, True) if in_place else route(operation, call, operands)


class _Recorded(torch.autograd.Function):
    """Autograd is not told of updates, just as it is not of the stock layer's."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        operation, call, operands, route, in_place, wanted = arguments[-1]
        slots = _fill(operation, call, operands, route, in_place)
        if operation.is_differentiable:
            ctx.save_for_backward(*tape.keep(operation, wanted, slots) or ())
        ctx.request = operation, call, route, wanted
        results = tuple(slots[operation.results])
        if in_place:
            ctx.mark_dirty(results[0])
        if len(results) > 1 or not operation.has_gradient[0]:
            ctx.set_materialize_grads(False)
            pairs = zip(results, operation.has_gradient, strict=False)
            ctx.mark_non_differentiable(*(result for result, has in pairs if not has))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operation, call, route, wanted = ctx.request
        if not operation.is_differentiable:
            raise RuntimeError(operation.source.refusal)

        def zeros(output: int) -> Tensor:
            buffer, like = (
                operation.graph.outputs[output],
                next(filter(torch.is_tensor, cotangents)),
            )
            shape = call.shape if buffer.extent is Extent.FULL else buffer.span.count(call.shape[1])
            return like.new_zeros(shape, dtype=DTYPES[buffer.dtype])

        def run(derivative: Derivative, operands: list[Tensor]) -> Sequence[Tensor]:
            backward, last = derivative.operation, operands[-1]
            if private.is_batched_gradient(last) or private.is_in_transform():
                return in_stock_ops(backward, call, operands)
            is_noticed = route is launch and is_watched(last)
            return apply(backward, call, operands, through_op if is_noticed else route)

        updates, kept = (None,) * len(operation.updates), _kept(ctx, operation)
        gradients = tape.pull_back(operation, wanted, kept, cotangents + updates, zeros, run)
        for index in operation.scalar_operands:
            if gradients[index] is not None:
                gradients[index] = gradients[index].sum(0, keepdim=True)
        return (*gradients, None)


def _kept(ctx: Any, operation: Operation) -> Sequence[Tensor]:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if operation.source.refusal and "modified by an inplace" in str(error):
            raise RuntimeError(
                "a tensor that in-place ABN needs for backward was modified by an inplace "
                "operation. The layer keeps only its output, so an op after it, such as "
                "ReLU(inplace=True) or +=, must not overwrite that"
            ) from error
        raise


@functools.lru_cache(maxsize=1024)
def _function_named(name: str) -> Any:
    """The profiler and `grad_fn` show a function's class name."""
    return type(name.replace("\0", ""), (_Recorded,), {})
