"""What a call keeps for its backward pass, and how that pass uses it, in either framework."""

from collections.abc import Callable, Sequence
from typing import Any

from mge_syncbn.runtime.operation import Derivative, Mask, Operation


def keep(operation: Operation, wanted: Mask, slots: Sequence[Any]) -> list[Any] | None:
    """The slots that the gradients of the `wanted` operands need, or None if none flows."""
    derivative = operation.derivative(wanted, operation.has_gradient)
    return None if derivative is None else [slots[k] for k in derivative.kept]


def pull_back(
    operation: Operation,
    wanted: Mask,
    kept: Sequence[Any],
    cotangents: Sequence[Any],
    zeros: Callable[[int], Any],
    run: Callable[[Derivative, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Each operand's gradient or None, from each output's. A scalar's is a share per channel."""
    given = tuple([cotangent is not None for cotangent in cotangents])
    gradients = [None] * len(wanted)
    if derivative := operation.derivative(wanted, given):
        operands = [*kept]
        if given != operation.has_gradient:
            complete = operation.derivative(wanted, operation.has_gradient)
            assert complete is not None
            operands = [kept[complete.kept.index(slot)] for slot in derivative.kept]
        operands += [cotangents[k] if given[k] else zeros(k) for k in derivative.cotangents]
        for index, gradient in zip(derivative.gradients, run(derivative, operands), strict=True):
            if wanted[index]:
                gradients[index] = gradient
    return gradients
