"""Where elements lie, in generated code: from coordinates in a view to indices in any buffer."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.builder import Code, Pointer, Value
from mge_syncbn.ir.extents import AXES, MAX_NDIM, Extent
from mge_syncbn.passes.views import Run

# For each of some runs, the index into all its axes together.
Point = tuple[tuple[Run, Value], ...]


class Lanes(NamedTuple):
    """The points of a vector. They are worked out only for those who ask."""

    width: int
    point: Callable[[int], Point]
    along: Run | None  # the run in which they are neighbours, if they keep to one

    @staticmethod
    def in_run(first: Point, along: Run, width: int) -> "Lanes":
        def point(lane: int) -> Point:
            return tuple((run, at + lane if lane and run == along else at) for run, at in first)

        return Lanes(width, point, along)

    def are_one_in(self, order: Run) -> bool:
        """Whether a buffer with these axes has one element for all of them."""
        return self.width == 1 or (self.along is not None and not set(self.along) & set(order))

    def are_neighbours_in(self, order: Run) -> bool:
        return self.width == 1 or bool(self.along and order[-len(self.along) :] == self.along)


class Addressing:
    """`order` names a dense buffer's axes, outermost first."""

    def __init__(self, code: Code, argument: Callable[[int], Value]) -> None:
        self.code = code
        batch, channels, *space = (argument(Argument.SHAPE + axis) for axis in range(MAX_NDIM))
        groups = argument(Argument.GROUPS)
        self._sizes = dict(zip(AXES, (batch, groups, channels // groups, *space), strict=True))
        self._channels = channels

    def count(self, axes: Iterable[Extent]) -> Value:
        sizes = {axis: self._sizes[axis] for axis in axes}
        if Extent.GROUP in sizes and Extent.MEMBER in sizes:
            sizes[Extent.GROUP] = self._channels
            del sizes[Extent.MEMBER]
        return functools.reduce(operator.mul, sizes.values() or [self.code.index(1)])

    def index(self, order: Run, point: Point) -> Value:
        """It divides only where the buffer has some of a run's axes, and not others."""
        terms = []
        for run, at in point:
            # Axes that are neighbours in the buffer too have the same key.
            keys = [order.index(axis) - k if axis in order else None for k, axis in enumerate(run)]
            end = 0
            for key, neighbours in itertools.groupby(keys):
                start, end = end, end + len([*neighbours])
                if key is not None:
                    term = at // self.count(run[end:]) if run[end:] else at
                    term = term % self.count(run[start:end]) if start else term
                    terms.append(term * self.count(order[key + end :]))
        return functools.reduce(operator.add, terms or [self.code.index(0)])

    def indices(self, order: Run, lanes: Lanes) -> list[Value]:
        """Each lane's, or the first one's if that says it all."""
        is_plain = lanes.are_one_in(order) or lanes.are_neighbours_in(order)
        return [self.index(order, lanes.point(k)) for k in range(1 if is_plain else lanes.width)]

    def load(self, buffer: Pointer, order: Run, lanes: Lanes) -> Value:
        """One value, if it serves every lane."""
        indices = self.indices(order, lanes)
        if len(indices) == 1 and not lanes.are_one_in(order):
            return (buffer + indices[0]).load(lanes.width)
        return self.code.join([buffer[index] for index in indices])

    def store(self, buffer: Pointer, order: Run, lanes: Lanes, value: Value) -> None:
        indices = self.indices(order, lanes)
        for lane, index in enumerate(indices):
            buffer[index] = value if len(indices) == 1 else value.lane(lane)
