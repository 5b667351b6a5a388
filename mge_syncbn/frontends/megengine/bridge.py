"""A program's legs as MegEngine ops. bridge.cpp is the other half."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from megengine import Tensor
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops.custom import _make_custom_op

from mge_syncbn.codegen.abi import pack_settings, resident
from mge_syncbn.codegen.runner import runner
from mge_syncbn.frontends.megengine.build import bridge_library
from mge_syncbn.frontends.megengine.padding import never_empty
from mge_syncbn.frontends.megengine.reused_ops import ReusedOps
from mge_syncbn.frontends.megengine.site import EAGER, TRACED, LegOp, Pattern, Site
from mge_syncbn.ir.extents import MAX_NDIM, Extent
from mge_syncbn.ir.types import Buffer, DType, Span
from mge_syncbn.runtime.program import Call, Leg, Program

DTYPES = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.INT32, DType.BOOL]
FULL_SIZE = -1
_MARK = Buffer("empty batch mark", DType.INT32, Extent.SCALAR)


class _Header(NamedTuple):
    """`Header` in bridge.cpp."""

    runner: int
    table: int
    reads: int
    shape_source: int
    mark: int
    traced_channels: int
    is_channels_last: bool
    groups: int


class _Form(NamedTuple):
    """`Form` in bridge.cpp. It holds no size, since MegEngine keeps every distinct op for good."""

    dtype: int
    ndim: int = FULL_SIZE
    axes: Pattern = ()
    span: Span = Span()

    def words(self) -> tuple[int, ...]:
        extents = [axis.value for axis in self.axes] + [0] * (MAX_NDIM - len(self.axes))
        return self.dtype, self.ndim, *extents, self.span.values, self.span.scalars


def _form(buffer: Buffer, site: Site, pattern: Pattern | None = None) -> _Form:
    if buffer.pack or buffer.dtype not in DTYPES:
        # MegEngine has no float64, but its bits survive in int32.
        words = max(buffer.dtype.bytes // 4, 1) * (site.ranks if buffer.gathered else 1)
        span = Span(words * buffer.span.values, words * buffer.span.scalars)
        return _Form(DTYPES.index(DType.INT32), 1, (buffer.extent,), span)
    if buffer.extent is Extent.FULL:
        return _Form(DTYPES.index(buffer.dtype))
    axes = pattern or (buffer.extent,)
    return _Form(DTYPES.index(buffer.dtype), len(axes), axes, Span(values=1))


@functools.cache
def _op_name(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> str:
    codes = ("".join(map(str, side)) for side in (inputs, outputs))
    name, dtypes = (
        "MgeSyncBn_" + "_".join(codes),
        [DTYPES[d].value.replace("bool", "uint8").encode() for d in inputs + outputs],
    )
    library = bridge_library()
    assert library is not None
    names = (ctypes.c_char_p * len(dtypes))(*dtypes)
    library.define_op(name.encode(), names, len(inputs), len(outputs))
    return name


@functools.cache
def _op_source(
    header: _Header, inputs: tuple[_Form, ...], outputs: tuple[_Form, ...], size: int, mode: str
) -> Callable[[bytes], Any]:
    """Gives the op for any `size` bytes of settings."""
    address = resident((*header, *(word for form in inputs + outputs for word in form.words())))
    name = _op_name(*(tuple(form.dtype for form in side) for side in (inputs, outputs)))

    def make_op(settings_address: int) -> Any:
        return _make_custom_op(name, {"call": [address, settings_address, size // 8]})

    if mode == EAGER:
        return ReusedOps(make_op, size)
    # A trace runs its ops again and again, so their settings must stay.
    return functools.cache(lambda settings: make_op(resident(settings)))


def leg_op(
    program: Program, leg: Leg, site: Site, patterns: Sequence[Pattern | None], apply: Any = apply
) -> LegOp:
    """`patterns` are those wanted for the leg's small writes, where it matters."""
    is_marked = site.mode == TRACED
    needs_shape = all(buffer.extent is not Extent.FULL for buffer in leg.reads)
    like = Buffer("like", site.dtype, Extent.FULL)
    inputs = (*leg.reads, *[_MARK] * is_marked, *[like] * needs_shape)
    header = _Header(
        runner=runner(),
        table=leg.table,
        reads=len(leg.reads),
        shape_source=[buffer.extent for buffer in inputs].index(Extent.FULL),
        mark=len(leg.reads) if is_marked else -1,
        traced_channels=site.channels if is_marked else 0,
        is_channels_last=site.is_nhwc,  # one value per row is channels-last with no axis moved
        groups=site.groups,
    )
    read = tuple(_form(buffer, site) for buffer in inputs)
    written = tuple(_form(b, site, each) for b, each in zip(leg.writes, patterns, strict=True))
    size = len(pack_settings(0, 0, 0, 0, 0, [0] * site.number_count))
    op_for = _op_source(header, read, written, size, site.mode)

    def run(call: Call, tensors: list[Tensor], like: Tensor) -> Sequence[Tensor]:
        op = op_for(program.settings(call))
        return apply(op, *tensors, like) if needs_shape else apply(op, *tensors)

    return never_empty(run, leg, site) if is_marked else run
