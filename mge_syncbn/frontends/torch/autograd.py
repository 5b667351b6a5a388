"""Run an operation and record its backward, which is another operation, to any order."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from mge_syncbn.frontends.torch import private
from mge_syncbn.frontends.torch.launch import launch, launch_in_place
from mge_syncbn.frontends.torch.lowering import in_stock_ops
from mge_syncbn.frontends.torch.step_op import through_op
from mge_syncbn.frontends.torch.tensors import DTYPES
from mge_syncbn.frontends.torch.watchers import is_watched
from mge_syncbn.ir.extents import Extent
from mge_syncbn.runtime.operation import Derivative, Flags, Operation
from mge_syncbn.runtime.program import Call
from mge_syncbn.runtime.tape import Tape

# Fills an operation's slots: `launch`, or the same through an op that tracers can see.
Route = Callable[[Operation, Call, Sequence[Tensor]], tuple[Tensor, ...]]


def apply(
    operation: Operation, call: Call, operands: Sequence[Tensor], route: Route
) -> Sequence[Tensor]:
    """Its results. Those that are not full-size are flat."""
    if is_grad_enabled() and (recorder := _recorder(operation, *map(requires_grad, operands))):
        return recorder.apply(*operands[: recorder.tracked], (recorder, call, operands, route))
    if private.is_profiling():
        with torch.profiler.record_function(operation.graph.name):
            return route(operation, call, operands)[operation.results]
    return route(operation, call, operands)[operation.results]


requires_grad = attrgetter("requires_grad")


class _Recorder:
    """All that follows from an operation and the operands that want a gradient."""

    def __init__(self, operation: Operation, wanted: Flags) -> None:
        self.operation, self.tape = operation, Tape(operation, wanted)
        # The profiler and `grad_fn` show a function's class name.
        name = operation.graph.name.replace("\0", "")
        self.apply = type(name, (_Recorded,), {}).apply  # type: ignore[attr-defined]
        # Each tensor that autograd sees costs time, and those without a gradient come last.
        self.tracked = len(wanted) - wanted[::-1].index(True)
        # The usual case needs no bookkeeping: one cotangent follows the kept slots.
        self.plain_backward, derivative = None, self.tape.derivative
        if derivative and len(operation.slots[operation.results]) == 1:
            self.plain_backward = derivative.operation
            self.place = self.tape.placer(derivative, derivative.operation.outputs.start)


@functools.lru_cache(maxsize=4096)
def _recorder(operation: Operation, *wanted: bool) -> _Recorder | None:
    return _Recorder(operation, wanted) if True in wanted else None


class _Recorded(torch.autograd.Function):
    """Autograd is not told of updates, just as it is not of the stock layer's."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        recorder, call, operands, route = arguments[-1]
        operation = recorder.operation
        slots = route(operation, call, operands)
        ctx.save_for_backward(*recorder.tape.keep(slots))
        results = slots[operation.results]
        if route is launch_in_place:
            ctx.mark_dirty(results[0])
            route = launch
        if recorder.plain_backward is None:
            ctx.set_materialize_grads(False)
            pairs = zip(results, operation.has_gradient, strict=False)
            ctx.mark_non_differentiable(*(result for result, has in pairs if not has))
        ctx.request = recorder, call, route
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Sequence[Tensor | None]:
        recorder, call, route = ctx.request
        try:
            kept = ctx.saved_tensors
        except RuntimeError as error:
            _name_in_place_abn(recorder.operation, error)
            raise
        backward, dy = recorder.plain_backward, cotangents[0]
        if (
            backward
            and route is launch
            and not (is_grad_enabled() or is_watched(dy) or private.is_batched_gradient(dy))
        ):
            return (*recorder.place((*launch(backward, call, kept + cotangents), None)), None)
        return _pull_back(recorder.tape, call, route, kept, cotangents)


def _name_in_place_abn(operation: Operation, error: RuntimeError) -> None:
    if operation.source.refusal and "modified by an inplace" in str(error):
        raise RuntimeError(
            "a tensor that in-place ABN needs for backward was modified by an inplace operation. "
            "The layer keeps only its output, so an op after it, such as ReLU(inplace=True) or +=, "
            "must not overwrite that. Nor may the layer be the first op of a checkpoint"
        ) from error


def _pull_back(
    tape: Tape, call: Call, route: Route, kept: Sequence[Tensor], cotangents: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    operation = tape.operation
    if not operation.is_differentiable:
        raise RuntimeError(operation.source.refusal)

    def zeros(output: int) -> Tensor:
        buffer = operation.graph.outputs[output]
        shape = (
            call.shape if buffer.extent is Extent.FULL else buffer.count(call.shape, call.groups)
        )
        return next(filter(torch.is_tensor, cotangents)).new_zeros(
            shape, dtype=DTYPES[buffer.dtype]
        )

    def run(derivative: Derivative, operands: list[Tensor]) -> Sequence[Tensor]:
        backward, last = derivative.operation, operands[-1]
        if private.is_batched_gradient(last) or private.is_in_transform():
            return in_stock_ops(backward, call, operands)
        is_noticed = route is launch and is_watched(last)
        return apply(backward, call, operands, through_op if is_noticed else route)

    gradients = tape.pull_back(kept, [*cotangents, *[None] * len(operation.updates)], zeros, run)
    return (*gradients, None)
