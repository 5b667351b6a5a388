"""The axes of a call, and the sets of them along which values vary."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import Enum, Flag
from functools import cache, reduce

MAX_NDIM = 5


class Extent(Flag):
    """The axes along which a value varies. It is broadcast along the others.

    A tensor's channel axis counts as two: `groups` groups, and the members of each.
    """

    SCALAR = 0
    SAMPLE = 1
    GROUP = 2
    MEMBER = 4
    AXIS2 = 8
    AXIS3 = 16
    AXIS4 = 32
    CHANNEL = GROUP | MEMBER
    SPACE = AXIS2 | AXIS3 | AXIS4
    INSTANCE = SAMPLE | CHANNEL
    POSITION = SAMPLE | SPACE
    FULL = SAMPLE | CHANNEL | SPACE

    def __str__(self) -> str:
        words, rest = list[str](), self
        for name, part in reversed([*Extent.__members__.items()]):
            if part and part in rest:
                words.insert(0, name.lower())
                rest -= part
        return "+".join(words) or "scalar"

    def __sub__(self, other: Extent) -> Extent:
        return Extent(self.value & ~other.value)

    @property
    def axes(self) -> tuple[Extent, ...]:
        """In the order that a dense tensor has them."""
        return tuple(axis for axis in AXES if axis in self)

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Of a value with all six axes, given `axis_sizes`."""
        return tuple(size if axis in self else 1 for axis, size in zip(AXES, sizes, strict=True))

    def count(self, shape: Sequence[int], groups: int = 1) -> int:
        """The numbers in a value, when full-size tensors have `shape`."""
        return math.prod(self.shape(axis_sizes(shape, groups)))


AXES = tuple(Extent(1 << k) for k in range(MAX_NDIM + 1))


def joined(extents: Iterable[Extent]) -> Extent:
    return reduce(Extent.__or__, extents, Extent.SCALAR)


def axis_sizes(shape: Sequence[int], groups: int = 1) -> tuple[int, ...]:
    """Of `AXES`. A tensor's axes past the last that they have room for count as part of it."""
    batch, channels, second, third, *rest = *shape, 1, 1
    return batch, groups, channels // groups, second, third, math.prod(rest)


@cache
def tensor_axes(ndim: int) -> tuple[Extent, ...]:
    """What each axis of a tensor stands for. Axes that it lacks go with its last spatial one."""
    named = (Extent.SAMPLE, Extent.CHANNEL, Extent.AXIS2, Extent.AXIS3, Extent.AXIS4)[:ndim]
    last = 0 if ndim == 2 else ndim - 1
    lacking = Extent.FULL - joined(named)
    return tuple(axis | lacking if k == last else axis for k, axis in enumerate(named))


class Layout(str, Enum):
    """Where the channel axis of full-size buffers lies in memory."""

    CHANNELS_FIRST = "nchw"
    CHANNELS_LAST = "nhwc"

    def __str__(self) -> str:
        return self.value

    def order(self, extent: Extent) -> tuple[Extent, ...]:
        """The axes of a buffer, outermost first."""
        if extent is Extent.FULL and self is Layout.CHANNELS_LAST:
            return Extent.POSITION.axes + Extent.CHANNEL.axes
        return extent.axes
