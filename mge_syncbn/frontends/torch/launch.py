"""Run an operation on PyTorch's memory."""

import functools
from collections.abc import Sequence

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
from mge_syncbn.runtime.program import Call, Carriage, Leg, Program


def _device(place: torch.device, threads: int) -> Device:
    if place.type == "cpu":
        # Symbols are also looked up in what a library links to, so this finds PyTorch's OpenMP.
        return cpu(threads, LIBTORCH)
    if place.type == "cuda" and torch.version.cuda:
        from mge_syncbn.runtime.cuda import cuda

        return cuda(place.index)
    raise Misfit(f"there are kernels for CPUs and NVIDIA GPUs, not for device {place}")


class _Bound:
    """A program, with what the native op needs for each leg."""

    def __init__(
        self,
        operation: Operation,
        place: torch.device,
        threads: int,
        is_last: bool,
        carriage: Carriage,
        in_place: bool,
    ) -> None:
        layout = Layout.CHANNELS_LAST if is_last else Layout.CHANNELS_FIRST
        self.program = operation.program(_device(place, threads), layout, carriage)
        self.overwrites = operation.updates | ({len(operation.operands): 0} if in_place else {})
        self._bindings = {
            leg: binding(self.program, leg, self.overwrites) for leg in self.program.legs
        }
        self._op, self._gpu = native_op(), None if place.type == "cpu" else place
        self._lacks_shape = operation.first_full is None

    def launch(self, program: Program, leg: Leg, reads: list[Tensor], call: Call) -> list[Tensor]:
        if self._lacks_shape:
            reads = [*reads, reads[0].new_empty(call.shape)]
        stream = current_stream(self._gpu) if self._gpu else 0
        writes, status = self._op(
            reads, call.numbers, self._bindings[leg], stream, *program.words(call)
        )
        if not status:
            return writes
        name = program.operation.graph.name
        if status == DECLINED:
            raise Misfit(f"{name} cannot read these tensors")
        if status == NOT_ALLOCATED:
            raise torch.OutOfMemoryError(f"no memory for the outputs of {name}")
        raise program.error(status, call)


_bound = functools.lru_cache(maxsize=4096)(_Bound)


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
    key = (operation, operands[0].device, get_num_threads(), is_last, call.carriage, in_place)
    try:
        bound = _bound(*key)
        return bound.program.run(call, operands, bound.launch)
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
