"""Fit an operation to where its tensors are: their device, and their memory format."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from megengine import Tensor

from mge_syncbn.frontends.megengine import bridge, portable
from mge_syncbn.frontends.megengine.site import EAGER, TRACED, LegOp, Pattern, Site
from mge_syncbn.frontends.megengine.tensors import engine_dtype, format_of, in_default_format
from mge_syncbn.ir.extents import Extent, tensor_axes
from mge_syncbn.ir.types import DType
from mge_syncbn.layer import Description
from mge_syncbn.runtime.kernel import Device, preferred_layout
from mge_syncbn.runtime.operation import Derivative, Operation, Shape
from mge_syncbn.runtime.program import Call, Leg, Program


class Placed:
    """An operation as MegEngine's ops, which fix their device and the shapes of small tensors.

    `shapes` are those of the operands and outputs, with None for the full shape and for packs.
    """

    def __init__(self, operation: Operation, site: Site, shapes: Sequence[Shape | None]) -> None:
        self.operation, self.site, self.shapes = operation, site, shapes
        outputs = operation.graph.outputs
        self.dtypes = [np.dtype(engine_dtype(buffer.dtype)) for buffer in outputs]
        self.differentiable = [k for k, has in enumerate(operation.has_gradient) if has]
        # Then that one gradient tells backward the full shape, and nothing need be kept for it.
        kinds = [(outputs[k].extent, outputs[k].dtype) for k in self.differentiable]
        self.has_gradient_like = kinds == [(Extent.FULL, site.dtype)]
        self._leg_ops: dict[tuple[Leg, int], LegOp] = {}

    def run(self, call: Call, operands: Sequence[Tensor], like: Tensor) -> Sequence[Tensor]:
        """All the slots, without autograd."""
        program = self.operation.program(self.site.device, self.site.layout, call.carriage)
        return program.run(call, operands, functools.partial(self._launch, like))

    def _launch(
        self, like: Tensor, program: Program, leg: Leg, reads: list[Tensor], call: Call
    ) -> Sequence[Tensor]:
        rows = program.rows(call)
        if (key := (leg, rows)) not in self._leg_ops:
            patterns = [*map(self._pattern, leg.slots)]
            route = portable if self.site.device is None else bridge
            self._leg_ops[key] = route.leg_op(
                program, leg, self.site._replace(ranks=rows), patterns
            )
        writes = [*self._leg_ops[key](call, reads, like)]
        if self.site.mode != EAGER and leg.message is not None:
            # A transport needs the message's length, which a symbolic trace does not always infer.
            sent, words = leg.message - len(reads), 2 if self.site.device else 1
            writes[sent] = writes[sent].reshape(words * leg.writes[sent].span.count(call.shape[1]))
        return writes

    def _pattern(self, slot: int | None) -> Pattern | None:
        if slot is None or slot >= len(self.shapes) or not (shape := self.shapes[slot]):
            return None
        extent = self.operation.slots[slot].extent
        if extent not in Extent.CHANNEL:
            return tuple(axis & extent for axis in tensor_axes(self.site.ndim)[-len(shape) :])
        own = next((axis for axis, size in enumerate(shape) if size != 1), 0)
        return tuple(extent if axis == own else Extent.SCALAR for axis in range(len(shape)))

    def backward(self, derivative: Derivative) -> Placed:
        operation, known = self.operation, dict(enumerate(self.shapes))
        start = operation.outputs.start
        slots = (*derivative.kept, *(start + k for k in derivative.cotangents))
        gradients = (known[k] for k in derivative.gradients)
        return _placed(derivative.operation, self.site, (*map(known.get, slots), *gradients))


_placed = functools.lru_cache(maxsize=1024)(Placed)


def place(
    operation: Operation,
    call: Call,
    like: Description,
    shapes: Sequence[Shape],
    device: Device | None,
    mode: str,
    is_nhwc: bool,
) -> Placed:
    """`shapes` are those of the operands and outputs; `like` describes a full-size tensor."""
    shape, dtype, comp_node = like
    is_nhwc = is_nhwc and device is not None and len(shape) == 4
    # A trace may meet larger images later, so it must not count on one value per row.
    any_image = (*shape[:2], *[2] * (len(shape) - 2)) if mode == TRACED else shape
    site = Site(
        str(comp_node),
        device,
        _dtype_for(dtype),
        len(shape),
        shape[1],
        preferred_layout(any_image, is_nhwc),
        is_nhwc,
        call.transport.size if call.transport else 1,
        len(call.numbers),
        mode,
        call.groups,
    )
    slots = zip(operation.slots, shapes, strict=False)
    small = [None if buffer.extent is Extent.FULL else each for buffer, each in slots]
    return _placed(operation, site, tuple(small))


_dtype_for = functools.cache(functools.partial(DType.of, may_be_mask=True))


def to_site(placed: Placed, tensors: list[Tensor]) -> list[Tensor]:
    """Views in the default format: custom gradients come out wrong for any other."""
    if not placed.site.is_nhwc and "nhwc" not in map(format_of, tensors):
        return tensors
    views = []
    for buffer, tensor in zip(placed.operation.operands, tensors, strict=True):
        if placed.site.is_nhwc and buffer.extent is Extent.FULL:
            tensor = tensor.transpose(0, 2, 3, 1)
        views.append(in_default_format(tensor))
    return views


def from_site(placed: Placed, output: Tensor) -> Tensor:
    """A full-size output in NHWC format. Neither step moves what our kernels wrote."""
    view = output.transpose(0, 3, 1, 2) if placed.site.is_nhwc else output
    view.format = "nhwc"
    return view
