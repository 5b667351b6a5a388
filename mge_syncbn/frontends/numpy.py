"""Operations on NumPy arrays, with ranks over MPI."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mge_syncbn.comm import mpi
from mge_syncbn.comm.protocol import Courier
from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends.subgraphs import communicates, is_number, numbers_among, specialise
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.interpreter import Array
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.runtime.cpu import default_cpu
from mge_syncbn.runtime.kernel import Device, preferred_layout
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call, Leg, Program


def _contiguous(array: Array) -> Array:
    return np.require(array, requirements=["C", "ALIGNED"])


@dataclass(frozen=True)
class ArrayCall:
    """A call, with the layout and device of its arrays. bfloat16 travels as uint16."""

    shape: tuple[int, ...]
    layout: Layout
    numbers: Sequence[float] = ()
    transport: Courier[Array] | None = None
    device: Device | None = field(default_factory=default_cpu)
    groups: int = 1

    def run(self, operation: Operation, operands: Sequence[Array]) -> list[Array]:
        """All the slots of `operation`. Those that are not full-size are flat."""
        dense = [self._dense(*pair) for pair in zip(operation.operands, operands, strict=True)]
        call = Call(self.shape, self.numbers, self.transport, groups=self.groups)
        return [
            *operation.program(self.device, self.layout, call.carriage).run(
                call, dense, self._launch
            )
        ]

    def _dense(self, buffer: Buffer, array: Array) -> Array:
        axis = -1 if self.layout is Layout.CHANNELS_LAST else 1
        if buffer.extent is Extent.FULL:
            return np.moveaxis(_contiguous(np.moveaxis(array, 1, axis)), axis, 1)
        return _contiguous(array)

    def _allocate(self, buffer: Buffer) -> Array:
        dtype = "uint16" if buffer.dtype is DType.BFLOAT16 else buffer.dtype.value
        batch, channels, *inner = self.shape
        if buffer.extent is not Extent.FULL:
            return np.empty(buffer.count(self.shape, self.groups), dtype)
        if self.layout is Layout.CHANNELS_LAST:
            return np.moveaxis(np.empty((batch, *inner, channels), dtype), -1, 1)
        return np.empty(self.shape, dtype)

    def _launch(self, program: Program, leg: Leg, reads: list[Array], call: Call) -> list[Array]:
        writes = [self._allocate(buffer) for buffer in leg.writes]
        program.start(leg, [array.ctypes.data for array in reads + writes], call)
        return writes


def layout_of(array: Array) -> Layout:
    is_last = np.moveaxis(array, 1, -1).flags.c_contiguous
    return preferred_layout(array.shape, is_last and not array.flags.c_contiguous)


def _native(array: Array) -> Array:
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array's mask would be ignored: pass its `filled()` values")
    return np.asarray(array, array.dtype.newbyteorder("="))


def call_subgraph(
    record: Record, inputs: Sequence[Any], group: Any, groups: int
) -> tuple[Array, ...]:
    group = (group or mpi.world()) if communicates(record) else None
    transport = mpi.OverMpi(group) if group and group.size > 1 else None
    inputs = [value if is_number(value) else _native(value) for value in inputs]
    described = tuple(None if is_number(a) else (a.shape, a.dtype, "cpu") for a in inputs)
    special = specialise(record, described, bool(transport), (DType.BFLOAT16,), groups)
    results: list[Array] = []
    if operation := special.operation:
        arrays = [array for array in inputs if not is_number(array)]
        full = (array for array in arrays if array.shape == special.shape)
        layout = next(map(layout_of, full), Layout.CHANNELS_LAST)
        call = ArrayCall(special.shape, layout, numbers_among(inputs), transport, groups=groups)
        flat = call.run(operation, arrays)[operation.outputs]
        results = list(map(np.reshape, flat, special.result_shapes))
    return special.arrange(results, lambda sizes, dtype: np.array(sizes, dtype.value))
