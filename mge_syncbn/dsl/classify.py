"""Tell from the shapes of a call which inputs are full-size, per-channel or scalar."""

import math
from collections.abc import Mapping

from mge_syncbn.dsl.dialect import AllReduce, GetVarShape, Input, Reduce
from mge_syncbn.dsl.record import Record, Var
from mge_syncbn.ir.types import MAX_NDIM, DType, Extent

Sizes = tuple[int, ...]


def _spans_batch(shape: Sizes) -> bool:
    return len(shape) > 1 and any(size != 1 for size in (shape[0], *shape[2:]))


def _sums(record: Record) -> list[Var]:
    return [v for v in record.values if isinstance(v.op, Reduce) and v.op.mode != "product"]


def full_shape(record: Record, shapes: Mapping[int, Sizes]) -> Sizes:
    """The shape that the inputs broadcast to. A lone axis counts as the channels."""
    full = max(
        shapes.values(),
        key=lambda s: (
            len([size for size in s if size != 1]) > 1,  # no parameter has two such axes
            _spans_batch(s) or bool(math.prod(s) > 1),
            len(s),
            _spans_batch(s),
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


def classify(
    record: Record, shapes: Mapping[int, Sizes], dtypes: Mapping[int, DType], full: Sizes
) -> dict[int, Extent]:
    channels = full[1]
    data = {index for index, shape in shapes.items() if shape == full}
    if not _spans_batch(full):
        candidates = {index: dtypes[index] for index in data if dtypes[index].is_float}
        has_flat_parameters = channels > 1 and (channels,) in shapes.values()
        data = _data_among(record, candidates, has_flat_parameters)

    extents = {}
    for index, shape in shapes.items():
        is_aligned = not _spans_batch(shape) or shape == (channels,) + (1,) * (len(full) - 2)
        if index in data:
            if not dtypes[index].is_float:
                raise TypeError(
                    f"{record.name}: full-size inputs must be floats, not {dtypes[index]}"
                )
            extents[index] = Extent.FULL
        elif math.prod(shape) == 1 and (channels > 1 or len(shape) <= 1):
            extents[index] = Extent.SCALAR
        elif math.prod(shape) == channels and is_aligned:
            extents[index] = Extent.CHANNEL
        else:
            raise ValueError(
                f"{record.name}: input {index} has shape {shape}, which is neither the full shape "
                f"{full}, nor one value for each of its {channels} channels, nor a scalar"
            )
    return extents
