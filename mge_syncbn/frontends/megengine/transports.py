"""How a MegEngine rank reaches its group: over MegEngine's own collective, or as MPI's ranks do."""

import atexit
import functools
from contextlib import AbstractContextManager

import numpy as np
from megengine import Tensor
from megengine.core._imperative_rt.core2 import full_sync
from megengine.jit.tracing import is_tracing

from mge_syncbn.comm.mpi import MpiGroup, OverMpi
from mge_syncbn.comm.protocol import Courier, Delivery, make_label
from mge_syncbn.frontends.megengine.groups import AnyGroup, require_values, resolve_group
from mge_syncbn.frontends.megengine.slices import Slices
from mge_syncbn.frontends.megengine.tensors import values_of
from mge_syncbn.frontends.megengine.wire import wire_for
from mge_syncbn.ir.graph import Graph
from mge_syncbn.runtime.cpu import Cpu
from mge_syncbn.runtime.kernel import Device


def transport_for(group: AnyGroup, comp_node: str, device: Device | None) -> Courier[Tensor] | None:
    """None if there is nobody else in `group`. Nothing is sent until the transport is used."""
    resolved = resolve_group(group)
    if resolved is None:
        return None
    _ = resolved.rank  # Refuses a group that this rank is not in.
    if resolved.size == 1:
        return None
    if not isinstance(resolved, MpiGroup):
        return wire_for(resolved, comp_node)
    if is_traced := is_tracing():
        # A compiled graph may drop, reorder or repeat an op, but not Python's calls.
        require_values("a synchronized layer")
    return _over_mpi(resolved, comp_node, device is None, isinstance(device, Cpu) and not is_traced)


class _FromPython(OverMpi):
    """For GPUs and traces, whose messages Python has to fetch."""

    address = 0

    def exchange(self, message: Tensor, label: bytes, rows: int) -> Tensor:
        return Tensor(super().exchange(values_of(message), label, rows), device=message.device)


_in_message, _in_gathered = functools.cache(Slices.in_message), functools.cache(Slices.in_gathered)


class _Portable(_FromPython):
    """Float32 sums would lose too much on the way, so where others add, ranks reduce slices."""

    @property
    def delivery(self) -> Delivery:
        return Delivery.TOTALS if super().delivery is Delivery.SUM else Delivery.ROWS

    def reduce(self, message: Tensor, label: bytes, reduction: Graph, channels: int) -> Tensor:
        # Labels are compared along the tree, so that what comes from every rank needs no text.
        OverMpi.exchange(self, np.empty(0), label, 1)
        label = make_label("", label)
        slices = Slices(reduction, channels, self.size, -(-channels // self.size), words=1)
        here = message.device.logical_name
        rows = self.group.all_to_all(values_of(message)[_in_message(slices, 0)], label)
        own = values_of(slices.totals(Tensor(rows.ravel(), device=here), self, here))
        gathered = self.group.all_gather(own, label)
        return Tensor(gathered[_in_gathered(slices, own.size)], device=here)


class _InQueue(OverMpi):
    """Its exchanges are steps of an op in MegEngine's CPU queue, so Python never waits for them."""

    def __init__(self, group: MpiGroup, comp_node: str) -> None:
        super().__init__(group)
        self._comp_node = comp_node
        atexit.register(self.job.finish_queued)  # while MegEngine is still open

    def turn(self, label: bytes) -> AbstractContextManager[None]:
        return self._turn_of(self._comp_node, label, full_sync)


@functools.cache
def _over_mpi(group: MpiGroup, comp_node: str, is_portable: bool, may_queue: bool) -> OverMpi:
    from_python = _Portable(group) if is_portable else _FromPython(group)
    # The queue's thread calls MPI while the script's own may, which MPI has to allow.
    is_queued = may_queue and from_python.job.allows_threads
    return _InQueue(group, comp_node) if is_queued else from_python
