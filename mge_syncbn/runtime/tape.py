"""What a call keeps for its backward pass, and how that pass uses it, in either framework."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from mge_syncbn.runtime.operation import Derivative, Flags, Operation


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, giving a sequence for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))


class Tape:
    """How to get the gradients of an operation's `wanted` operands.

    `derivative` assumes that every output gets a gradient. It is None if no gradient reaches those
    operands, or if the operation refuses to be differentiated.
    """

    def __init__(self, operation: Operation, wanted: Flags) -> None:
        self.operation, self.wanted, self.derivative = operation, wanted, None
        if operation.is_differentiable:
            self.derivative = operation.derivative(wanted, operation.has_gradient)
        self.keep = _picker(self.derivative.kept if self.derivative else ())

    def pull_back(
        self,
        kept: Sequence[Any],
        cotangents: Sequence[Any],
        zeros: Callable[[int], Any],
        run: Callable[[Derivative, list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """Each operand's gradient or None, from the gradients of the outputs."""
        given = tuple([cotangent is not None for cotangent in cotangents])
        derivative = self.operation.derivative(self.wanted, given)
        if derivative is None or self.derivative is None:
            return [None] * len(self.wanted)
        operands = [kept[self.derivative.kept.index(slot)] for slot in derivative.kept]
        operands += [cotangents[k] if given[k] else zeros(k) for k in derivative.cotangents]
        return [*self.placer(derivative)((*run(derivative, operands), None))]

    def placer(self, derivative: Derivative, start: int = 0) -> Callable[[Any], Sequence[Any]]:
        """A function that picks each operand's gradient, or None, from a sequence.

        That sequence has the derivative's outputs from index `start`, and ends with a None.
        """
        found = {operand: k for k, operand in enumerate(derivative.gradients, start)}
        return _picker(
            [found.get(k, -1) if is_wanted else -1 for k, is_wanted in enumerate(self.wanted)]
        )


tape_for = functools.lru_cache(maxsize=4096)(Tape)
