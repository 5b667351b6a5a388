"""Where elements lie, in generated code: from coordinates in a view to indices in any buffer."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mge_syncbn.codegen.abi import Argument
from mge_syncbn.codegen.builder import I64, Code, Pointer, Value
from mge_syncbn.ir.extents import AXES, MAX_NDIM, Extent
from mge_syncbn.passes.views import Run

# For each of some runs, the index into all its axes together.
Point = tuple[tuple[Run, Value], ...]


class Lanes(NamedTuple):
    """The points of a vector. They are worked out only for those who ask."""

    width: int
    points: Callable[[Run, int], list[Point]]  # the first so many, as suits a buffer's order
    along: Run | None  # the run in which they are neighbours, if they keep to one

    def are_one_in(self, order: Run) -> bool:
        """Whether a buffer with these axes has one element for all of them."""
        return self.width == 1 or (self.along is not None and not set(self.along) & set(order))

    def are_neighbours_in(self, order: Run) -> bool:
        return self.width == 1 or bool(self.along and order[-len(self.along) :] == self.along)


def _stretches(run: Run, order: Run) -> list[Run]:
    """The parts of `run` that a buffer either lacks, or has as neighbours too."""

    def shift(axis: Extent) -> int | None:
        return order.index(axis) - run.index(axis) if axis in order else None

    return [tuple(stretch) for _, stretch in itertools.groupby(run, shift)]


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
            for stretch in _stretches(run, order):
                if stretch[0] in order:
                    inner = run[run.index(stretch[-1]) + 1 :]
                    term = at // self.count(inner) if inner else at
                    term = term if stretch[0] is run[0] else term % self.count(stretch)
                    terms.append(term * self.count(order[order.index(stretch[-1]) + 1 :]))
        return functools.reduce(operator.add, terms or [self.code.index(0)])

    def neighbours(self, fixed: Point, runs: Sequence[Run], at: Value, count: int) -> list[Point]:
        """Points from index `at` into `runs` on. Carrying takes less time than dividing again."""
        sizes, digits = [self.count(run) for run in runs[1:]], [at]
        for size in reversed(sizes):
            digits[:1] = digits[0] // size, digits[0] % size
        points = [(*fixed, *zip(runs, digits, strict=True))]
        while len(points) < count:
            digits[-1] += 1
            for k, size in reversed([*enumerate(sizes)]):
                carries = digits[k + 1].equals(size)
                digits[k] += carries.to(I64, signed=False)
                digits[k + 1] = carries.select(0, digits[k + 1])
            points.append((*fixed, *zip(runs, digits, strict=True)))
        return points

    def lanes_along(self, fixed: Point, run: Run, first: Value, width: int) -> Lanes:
        def points(order: Run, count: int) -> list[Point]:
            return self.neighbours(fixed, _stretches(run, order) or [run], first, count)

        return Lanes(width, points, run)

    def indices(self, order: Run, lanes: Lanes) -> list[Value]:
        """Each lane's, or the first one's if that says it all."""
        is_plain = lanes.are_one_in(order) or lanes.are_neighbours_in(order)
        points = lanes.points(order, 1 if is_plain else lanes.width)
        return [self.index(order, point) for point in points]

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
