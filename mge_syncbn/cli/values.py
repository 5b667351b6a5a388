"""Shapes, dtypes and layouts as people type them. Each function is an argparse `type`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Mapping
from typing import TypeVar

from mge_syncbn.ir.extents import MAX_NDIM, Layout
from mge_syncbn.ir.types import DType

Value = TypeVar("Value")

_DTYPES = {
    DType.FLOAT32: ("fp32", "f32", "float"),
    DType.FLOAT16: ("fp16", "f16", "half"),
    DType.BFLOAT16: ("bf16",),
    DType.FLOAT64: ("fp64", "f64", "double"),
}
_LAYOUTS = {
    Layout.CHANNELS_FIRST: ("channels_first", "contiguous", "ncl", "ncdhw"),
    Layout.CHANNELS_LAST: ("channels_last", "channels_last_3d", "nlc", "ndhwc"),
}


def _named(kind: str, text: str, aliases: Mapping[Value, tuple[str, ...]]) -> Value:
    name = text.strip().lower().replace("-", "_").removeprefix("torch.")
    for value, others in aliases.items():
        if name in (str(value), *others):
            return value
    raise ArgumentTypeError(f"unknown {kind} {text!r}: expected {', '.join(map(str, aliases))}")


def dtype(text: str) -> DType:
    return _named("dtype", text, _DTYPES)


def layout(text: str) -> Layout:
    return _named("layout", text, _LAYOUTS)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    """`32,64,56,56`, `32x64x56x56` or `(32, 64, 56, 56)`."""
    sizes = re.split(r"\s*[,x×*]\s*|\s+", text.lower().strip("()[], "))
    if not 2 <= len(sizes) <= MAX_NDIM:
        raise ArgumentTypeError(
            f"expected 2 to {MAX_NDIM} sizes, batch and channels first, as in 32,64,56,56; "
            f"got {text!r}"
        )
    return tuple(map(count, sizes))


def format_shape(sizes: tuple[int, ...]) -> str:
    return "×".join(map(str, sizes))
