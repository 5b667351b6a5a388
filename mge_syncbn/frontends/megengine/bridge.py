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
from mge_syncbn.frontends.megengine.site import EAGER, TRACED, LegOp, Site
from mge_syncbn.ir.types import Buffer, DType, Extent
from mge_syncbn.runtime.operation import Shape
from mge_syncbn.runtime.program import Call, Leg, Program

DTYPES = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.INT32]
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


class _Form(NamedTuple):
    """`Form` in bridge.cpp. It holds no width, since MegEngine keeps every distinct op for good."""

    dtype: int
    ndim: int = FULL_SIZE
    axis: int = 0
    per_channel: int = 0
    fixed: int = 0


def _form(buffer: Buffer, site: Site, shape: Shape | None = None) -> _Form:
    if buffer.extent is Extent.FULL:
        return _Form(DTYPES.index(buffer.dtype))
    dtype, copies = buffer.dtype, site.ranks if buffer.gathered else 1
    if buffer.pack:  # MegEngine has no float64, but its bits survive in int32
        dtype, copies = DType.INT32, copies * dtype.bytes // 4
    shape = shape or (1,)
    axis = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    span = buffer.span
    return _Form(
        DTYPES.index(dtype), len(shape), axis, copies * span.per_channel, copies * span.fixed
    )


@functools.cache
def _op_name(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> str:
    codes = ("".join(map(str, side)) for side in (inputs, outputs))
    name, dtypes = (
        "MgeSyncBn_" + "_".join(codes),
        [DTYPES[d].value.encode() for d in inputs + outputs],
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
    address = resident((*header, *(word for form in inputs + outputs for word in form)))
    name = _op_name(*(tuple(form.dtype for form in side) for side in (inputs, outputs)))

    def make_op(settings_address: int) -> Any:
        return _make_custom_op(name, {"call": [address, settings_address, size // 8]})

    if mode == EAGER:
        return ReusedOps(make_op, size)
    # A trace runs its ops again and again, so their settings must stay.
    return functools.cache(lambda settings: make_op(resident(settings)))


def leg_op(
    program: Program, leg: Leg, site: Site, shapes: Sequence[Shape | None], apply: Any = apply
) -> LegOp:
    """`shapes` are those wanted for the leg's small writes, where it matters."""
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
    )
    read = tuple(_form(buffer, site) for buffer in inputs)
    written = tuple(_form(b, site, shape) for b, shape in zip(leg.writes, shapes, strict=True))
    size = len(pack_settings(0, 0, 0, 0, [0] * site.number_count))
    op_for = _op_source(header, read, written, size, site.mode)

    def run(call: Call, tensors: list[Tensor], like: Tensor) -> Sequence[Tensor]:
        op = op_for(program.settings(call))
        return apply(op, *tensors, like) if needs_shape else apply(op, *tensors)

    return never_empty(run, leg.reads, leg.writes, site) if is_marked else run
