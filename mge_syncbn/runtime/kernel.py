"""Compiled segments, and what the runtime needs from a device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from mge_syncbn.codegen.abi import Entry
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.types import Buffer, Layout


@dataclass(frozen=True)
class Kernel:
    """A native entry point. The caller allocates `workspace`, and passes it after the outputs."""

    address: int
    workspace: tuple[Buffer, ...] = ()

    @cached_property
    def entry(self) -> Callable[[bytes, bytes, int], int]:
        return Entry(self.address)


class Device(Protocol):
    """A description of where kernels run."""

    def __hash__(self) -> int: ...

    @property
    def workers(self) -> int: ...

    @property
    def launcher(self) -> int: ...

    def compile(self, segment: Graph, layout: Layout) -> Kernel: ...

    def error(self, status: int) -> Exception:
        """What it means that an entry point returned `status`, which is not zero."""
        ...


def preferred_layout(shape: Sequence[int], is_channels_last: bool) -> Layout:
    """With one value per row, both layouts are the same bytes, and vectors must span channels."""
    if is_channels_last or math.prod(shape[2:]) == 1:
        return Layout.CHANNELS_LAST
    return Layout.CHANNELS_FIRST
