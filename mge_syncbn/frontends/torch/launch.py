"""Run an operation on PyTorch's memory."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from mge_syncbn.frontends.names import restart_counts
from mge_syncbn.frontends.torch.memory import Misfit, conformed
from mge_syncbn.frontends.torch.native_op import (
    DECLINED,
    LIBTORCH,
    NOT_ALLOCATED,
    binding,
    native_op,
)
from mge_syncbn.frontends.torch.private import current_stream, is_in_backward
from mge_syncbn.ir.extents import Layout
from mge_syncbn.runtime.cpu import cpu
from mge_syncbn.runtime.kernel import Device
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call


def _device(place: torch.device, threads: int) -> Device:
    if place.type == "cpu":
        # Symbols are also looked up in what a library links to, so this finds PyTorch's OpenMP.
        return cpu(threads, LIBTORCH)
    if place.type == "cuda" and torch.version.cuda:
        from mge_syncbn.runtime.cuda import cuda

        return cuda(place.index)
    raise Misfit(f"there are kernels for CPUs and NVIDIA GPUs, not for device {place}")


class _Bound:
    """All that the native op needs for one layer's calls. It keeps no transport alive."""

    def __init__(
        self,
        operation: Operation,
        place: torch.device,
        threads: int,
        is_last: bool,
        in_place: bool,
        groups: int,
        peers: weakref.ref[Any] | None = None,
        caller: str = "",
        channels: int = 0,
    ) -> None:
        transport: Any = peers and peers()
        call = Call((0, channels), (), transport, caller, groups)  # labels know only the channels
        layout = Layout.CHANNELS_LAST if is_last else Layout.CHANNELS_FIRST
        self._program = program = operation.program(_device(place, threads), layout, call.carriage)
        self.overwrites = operation.updates | ({len(operation.operands): 0} if in_place else {})
        self._binding = binding(program, call, self.overwrites)
        self._address, self._op = ctypes.addressof(self._binding), native_op()
        self._gpu = None if place.type == "cpu" else place
        self._lacks_shape, self._parcel = operation.first_full is None, None
        self._turn = transport.turn(program.label(call)) if transport else None
        if self._turn and program.lent:
            with self._turn:
                self._parcel = transport.way.parcel(program, call)

    def run(self, call: Call, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        stream = current_stream(self._gpu) if self._gpu else 0
        if self._turn is None:
            return self._launch(call, operands, call.numbers, stream)
        with self._turn:
            if (parcel := self._parcel) is None:
                return self._launch(call, operands, call.numbers, stream)
            numbers = (*call.numbers[: self._program.own_numbers], *parcel.numbers)
            reads = (*operands, *parcel.wire.lend(parcel, stream))
            return self._launch(call, reads, numbers, stream)

    def _launch(
        self, call: Call, reads: Sequence[Tensor], numbers: Sequence[float], stream: int
    ) -> tuple[Tensor, ...]:
        tensors = (*reads, reads[0].new_empty(call.shape)) if self._lacks_shape else reads
        writes, status = self._op(tensors, numbers, self._address, stream)
        if not status:
            return self._program.pick_slots((*reads, *writes))
        name = self._program.operation.graph.name
        if status == DECLINED:
            raise Misfit(f"{name} cannot read these tensors")
        if status == NOT_ALLOCATED:
            raise torch.OutOfMemoryError(f"no memory for the outputs of {name}")
        raise self._program.error(status, call)


_bound = functools.lru_cache(maxsize=1 << 14)(_Bound)


def launch(
    operation: Operation,
    call: Call,
    operands: Sequence[Tensor],
    in_place: bool = False,
    are_conformed: bool = False,
) -> tuple[Tensor, ...]:
    """All the slots. Updates are written over their operands, and `in_place`, y over x."""
    restart_counts(call)
    if operation.updates and is_in_backward():
        # Checkpointing is running a layer again, whose statistics have seen this batch.
        updated = operation.updates.values()
        operands = [t.clone() if k in updated else t for k, t in enumerate(operands)]
    first = operation.first_full
    # With one value a row both layouts are the same bytes, and this chooses the faster one.
    is_last = first is not None and operands[first].stride(1) == 1
    key: tuple[Any, ...]
    key = (operation, operands[0].device, get_num_threads(), is_last, in_place, call.groups)
    if call.transport:
        key += (weakref.ref(call.transport), call.caller, call.shape[1])
    try:
        return _bound(*key).run(call, operands)
    except Misfit:
        if are_conformed:
            raise
    ready = conformed(operation, operands, call)
    slots = [*launch(operation, call, ready, in_place, are_conformed=True)]
    for slot, index in _bound(*key).overwrites.items():
        if ready[index] is not operands[index]:
            slots[slot] = operands[index].copy_(ready[index].view_as(operands[index]))
    return tuple(slots)


launch_in_place = functools.partial(launch, in_place=True)
