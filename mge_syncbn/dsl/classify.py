"""Tell from the shapes of a call along which axes each input varies."""

import math
from collections.abc import Mapping

from mge_syncbn.dsl.dialect import AllReduce, ChannelWindow, Constant, GetVarShape, Input, Reduce
from mge_syncbn.dsl.record import Record, Var, located
from mge_syncbn.ir.extents import MAX_NDIM, Extent, joined, tensor_axes
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import DType

Sizes = tuple[int, ...]


def _spans_batch(shape: Sizes) -> bool:
    return len(shape) > 1 and any(size != 1 for size in (shape[0], *shape[2:]))


def _sums(record: Record) -> list[Var]:
    sums = (var for var in record.values if isinstance(var.op, Reduce | ChannelWindow))
    return [var for var in sums if var.op != Reduce("product", 0)]


def full_shape(record: Record, shapes: Mapping[int, Sizes]) -> Sizes:
    """That of the input which the others broadcast to. A lone axis counts as the channels."""
    full = max(
        shapes.values(),
        key=lambda s: (
            len([size for size in s if size != 1]) > 1,  # no parameter has two such axes
            _spans_batch(s) or bool(math.prod(s) > 1),
            len(s),
            _spans_batch(s),
            len([size for size in s if size != 1]),
            math.prod(s),
        ),
    )
    if all(len(shape) <= 1 for shape in shapes.values()) and _sums(record):
        raise ValueError(f"{record.name}: Reduce needs input of shape (N, C, ...), not {full}")
    if len(full) <= 1:
        full = (1, math.prod(full))
    if len(full) > MAX_NDIM or full[1] == 0:
        raise ValueError(f"{record.name}: expected up to {MAX_NDIM}-D input with channels: {full}")
    return full


def _data_among(record: Record, candidates: Mapping[int, DType], takes_all: bool) -> set[int]:
    """In a batch of one value per channel, only the body tells the data from the parameters.

    Either reading gives the same numbers. But a rank must exchange the same messages as its
    peers with larger batches, and output dtypes should not depend on the batch size.
    """
    sources: dict[Var, set[int]] = {}  # the inputs that reach a value through arithmetic alone
    for var in record.values:
        args = () if isinstance(var.op, Reduce | GetVarShape) else var.args
        own = {var.op.index} if isinstance(var.op, Input) else set()
        sources[var] = own.union(*(sources[arg] for arg in args))

    targets = [arg for var in _sums(record) for arg in var.args[1:]]
    small = [var.args[0] for var in targets if isinstance(var.op, GetVarShape)]
    small += [var for var in record.values if isinstance(var.op, AllReduce)]
    eligible = set(candidates).difference(*(sources[var] for var in small))
    if takes_all:
        return eligible
    data: set[int] = set()
    for var in _sums(record):
        if not (summed := sources[var.args[0]] & eligible) & data:
            data.update(sorted(summed)[:1])
    return data or {index for index in sorted(eligible)[:1] if candidates[index].bytes == 2}


def _broadcast_extent(shape: Sizes, full: Sizes, groups: int) -> Extent | None:
    """Under NumPy's rules. The channel axis may also have one value for each group."""
    if not 2 <= len(shape) <= len(full):
        return None
    extents = []
    for size, whole, axis in zip(
        shape[::-1], full[::-1], tensor_axes(len(full))[::-1], strict=False
    ):
        if size not in (1, whole) and (axis is not Extent.CHANNEL or size != groups):
            return None
        extents += [axis if size == whole else Extent.GROUP] * (size != 1)
    return joined(extents)


def _usual_reading(extent: Extent, full: Sizes) -> Extent:
    """An axis of size 1 can be read both ways. This way, other sizes will need no other code."""
    ones = joined(
        axis for axis, size in zip(tensor_axes(len(full)), full, strict=True) if size == 1
    )
    is_position = extent in Extent.POSITION and Extent.POSITION - extent in ones
    return Extent.POSITION if is_position else extent


def _check_targets(record: Record, full: Sizes, groups: int) -> None:
    for var in _sums(record):
        match var.args:
            case _, Var(op=Constant(tuple(sizes))):
                with located(record.name, var.line):
                    if len(sizes) != len(full) or _broadcast_extent(sizes, full, groups) is None:
                        raise GraphError(f"Reduce to {sizes} does not fit input of shape {full}")


def classify(
    record: Record,
    shapes: Mapping[int, Sizes],
    dtypes: Mapping[int, DType],
    full: Sizes,
    groups: int,
) -> dict[int, Extent]:
    channels = full[1]
    if channels % groups:
        raise ValueError(f"{record.name}: {channels} channels do not fall into {groups} groups")
    _check_targets(record, full, groups)
    data = {index for index, shape in shapes.items() if shape == full}
    if not _spans_batch(full):
        candidates = {index: dtypes[index] for index in data if dtypes[index].is_float}
        has_flat_parameters = channels > 1 and (channels,) in shapes.values()
        data = _data_among(record, candidates, has_flat_parameters)

    extents = {}
    for index, shape in shapes.items():
        is_aligned = not _spans_batch(shape) or shape == (channels,) + (1,) * (len(full) - 2)
        if index in data:
            if not dtypes[index].is_float and dtypes[index] is not DType.BOOL:
                raise TypeError(
                    f"{record.name}: full-size inputs must be floats or masks, not {dtypes[index]}"
                )
            extents[index] = Extent.FULL
        elif math.prod(shape) == 1 and (channels > 1 or len(shape) <= 1):
            extents[index] = Extent.SCALAR
        elif math.prod(shape) == channels and is_aligned:
            extents[index] = Extent.CHANNEL
        elif (extent := _broadcast_extent(shape, full, groups)) is not None:
            extents[index] = _usual_reading(extent, full)
        else:
            raise ValueError(
                f"{record.name}: input {index} has shape {shape}, which neither broadcasts to the "
                f"full shape {full}, nor has one value for each of its {channels} channels"
            )
    return extents
