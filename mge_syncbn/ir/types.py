"""Value types, and the buffers that values are loaded from and stored to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from mge_syncbn.ir.extents import Extent


class DType(str, Enum):
    BOOL = "bool"
    INT32 = "int32"
    INT64 = "int64"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(dtype: Any, may_be_mask: bool = False) -> DType:
        """The dtype that a name, a NumPy type or a PyTorch dtype stands for."""
        name = getattr(dtype, "__name__", None) or str(dtype).lower().removeprefix("torch.")
        name = name.removeprefix("py").rstrip("_")  # MegEngine's "pybfloat16", NumPy's "bool_"
        if name not in _BY_NAME or (name == "bool" and not may_be_mask):
            raise TypeError(f"dtype {name} is not supported")
        return _BY_NAME[name]

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def bytes(self) -> int:
        return 1 if self is DType.BOOL else int(self.value[-2:]) // 8


# A table, because PyTorch 2.11's tracer cannot iterate over an enum.
_BY_NAME = {dtype.value: dtype for dtype in DType}


@dataclass(frozen=True)
class Span:
    """A stretch of a buffer: some values that have the buffer's extent, and some scalars."""

    values: int = 0
    scalars: int = 0

    def __add__(self, other: Span) -> Span:
        return Span(self.values + other.values, self.scalars + other.scalars)

    def text(self, extent: Extent) -> str:
        unit = "C" if extent is Extent.CHANNEL else f" {extent!s}"
        terms = [f"{self.values}{unit}"] * bool(self.values)
        return "+".join(terms + [str(self.scalars)] * bool(self.scalars)) or "0"

    def count(self, per_value: int) -> int:
        return self.values * per_value + self.scalars

    @staticmethod
    def of(extent: Extent) -> Span:
        return Span(values=1) if extent else Span(scalars=1)


@dataclass(frozen=True)
class Buffer:
    """A tensor of the caller's, or a *pack*: small values laid end to end.

    A gathered pack holds one such row of `pack` elements for every rank.
    """

    name: str
    dtype: DType
    extent: Extent
    pack: Span | None = None
    gathered: bool = False

    def __str__(self) -> str:
        size = self.extent if self.pack is None else self.pack.text(self.extent)
        return f"{self.name}: {self.dtype}[{'ranks, ' * self.gathered}{size!s}]"

    @property
    def span(self) -> Span:
        """All of it, or one row if it is gathered."""
        return Span.of(self.extent) if self.pack is None else self.pack

    def count(self, shape: Sequence[int], groups: int = 1) -> int:
        """The elements of its span, in a call whose full-size tensors have `shape`."""
        return self.span.count(self.extent.count(shape, groups))


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    offset: Span = Span()

    def __str__(self) -> str:
        name, start = self.buffer.name, self.offset.text(self.buffer.extent)
        return name if self.buffer.pack is None else f"{name}[{start}]"
