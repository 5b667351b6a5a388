"""Users' subgraphs on MegEngine tensors."""

from collections.abc import Sequence
from typing import Any

from megengine import Tensor

from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends.megengine.autodiff import apply
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.placement import from_site, place, to_site
from mge_syncbn.frontends.megengine.routes import current_mode, device_for
from mge_syncbn.frontends.megengine.site import TRACED
from mge_syncbn.frontends.megengine.tensors import (
    ABSENT_DTYPES,
    as_bytes,
    describe,
    engine_dtype,
    format_of,
)
from mge_syncbn.frontends.megengine.transports import transport_for
from mge_syncbn.frontends.subgraphs import communicates, is_number, numbers_among, specialise
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.runtime.program import Call


def _may_be_empty(buffer: Buffer) -> bool:
    """With an empty batch, padding.py could not cut it or its gradient back to the true shape."""
    is_small = buffer.extent is not Extent.FULL and buffer.dtype is not DType.BOOL
    return is_small and bool(buffer.extent & Extent.POSITION)


def call_subgraph(
    record: Record, inputs: Sequence[Any], group: AnyGroup, backend: str, groups: int
) -> tuple[Tensor, ...]:
    mode = current_mode()
    tensors = [as_bytes(value) for value in inputs if not is_number(value)]
    described = tuple(None if is_number(value) else describe(value) for value in inputs)
    descriptions = [description for description in described if description]
    comp_node = str(descriptions[0][2])
    device = device_for(comp_node, backend, mode)
    transport = transport_for(group, comp_node, device) if communicates(record) else None
    special = specialise(record, described, transport is not None, ABSENT_DTYPES, groups)

    def constant(sizes: tuple[int, ...], dtype: DType) -> Tensor:
        return Tensor(sizes, dtype=engine_dtype(dtype), device=tensors[0].device)

    operation = special.operation
    if operation is None:
        return special.arrange([], constant)
    if (
        mode == TRACED
        and device
        and any(map(_may_be_empty, operation.slots[: operation.outputs.stop]))
    ):
        return call_subgraph(record, inputs, group, "portable", groups)
    ranks = [(len(buffer.extent.axes), buffer.dtype.is_float) for buffer in operation.operands]
    largest, has_full = ranks.index(max(ranks)), operation.first_full is not None
    is_nhwc = has_full and format_of(tensors[largest]) == "nhwc"
    call = Call(special.shape, numbers_among(inputs), transport, "", groups)
    full = (special.shape, descriptions[largest][1], comp_node)
    shapes = [shape for shape, _, _ in descriptions] + special.result_shapes
    placed = place(operation, call, full, shapes, device, mode, is_nhwc)
    operands = to_site(placed, tensors)
    like = operands[largest] if has_full else operands[largest].reshape(special.shape)
    outputs = zip(operation.graph.outputs, apply(placed, call, operands, like), strict=True)
    results = [
        from_site(placed, result) if is_nhwc and buffer.extent is Extent.FULL else result
        for buffer, result in outputs
    ]
    return special.arrange(results, constant)
