"""Users' subgraphs on MegEngine tensors."""

from collections.abc import Sequence
from typing import Any

from megengine import Tensor

from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends.megengine.autodiff import apply
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.placement import from_site, place, to_site
from mge_syncbn.frontends.megengine.routes import current_mode, device_for
from mge_syncbn.frontends.megengine.tensors import ABSENT_DTYPES, describe, engine_dtype, format_of
from mge_syncbn.frontends.megengine.transports import transport_for
from mge_syncbn.frontends.subgraphs import communicates, is_number, numbers_among, specialise
from mge_syncbn.ir.types import DType, Extent
from mge_syncbn.runtime.program import Call


def call_subgraph(
    record: Record, inputs: Sequence[Any], group: AnyGroup, backend: str
) -> tuple[Tensor, ...]:
    mode = current_mode()
    tensors = [value for value in inputs if not is_number(value)]
    described = tuple(None if is_number(value) else describe(value) for value in inputs)
    descriptions = [description for description in described if description]
    comp_node = str(descriptions[0][2])
    device = device_for(comp_node, backend, mode)
    transport = transport_for(group, comp_node, device) if communicates(record) else None
    special = specialise(record, described, transport is not None, ABSENT_DTYPES)

    def constant(sizes: tuple[int, ...], dtype: DType) -> Tensor:
        return Tensor(sizes, dtype=engine_dtype(dtype), device=tensors[0].device)

    operation = special.operation
    if operation is None:
        return special.arrange([], constant)
    extents = [buffer.extent for buffer in operation.operands]
    largest = extents.index(max(extents))
    has_full = extents[largest] is Extent.FULL
    is_nhwc = has_full and format_of(tensors[largest]) == "nhwc"
    call = Call(special.shape, numbers_among(inputs), transport)
    full = (special.shape, tensors[largest].dtype, comp_node)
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
