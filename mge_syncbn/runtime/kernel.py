"""Compiled kernels, and what the runtime needs from a device."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import Buffer
from mge_syncbn.passes.fuse import Fused


class Kernel(NamedTuple):
    """A native entry point. The caller allocates `workspace`, and passes it after the outputs."""

    address: int
    context: int
    workspace: tuple[Buffer, ...] = ()


class Device(Protocol):
    """A description of where kernels run."""

    def __hash__(self) -> int: ...

    @property
    def workers(self) -> int: ...

    def compile(self, fused: Fused) -> Kernel: ...

    def error(self, status: int) -> Exception:
        """What it means that an entry point returned `status`, which is positive."""
        ...


def preferred_layout(shape: Sequence[int], is_channels_last: bool) -> Layout:
    """With no spatial extent both layouts are the same bytes, and only channels fill a vector."""
    if is_channels_last or math.prod(shape[2:]) == 1:
        return Layout.CHANNELS_LAST
    return Layout.CHANNELS_FIRST
