"""A plan with MPI gathers as one op in MegEngine's CPU queue, so that Python never waits for it."""

import atexit
import functools
from collections.abc import Sequence

import numpy as np
from megengine import Tensor
from megengine.core._imperative_rt.core2 import full_sync

from mge_syncbn.comm.environment import timeout
from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.comm.mpi_job import Job, current_job
from mge_syncbn.comm.protocol import Purpose
from mge_syncbn.frontends.megengine import bridge
from mge_syncbn.frontends.megengine.groups import refuse_trace
from mge_syncbn.frontends.megengine.site import Launcher, Site
from mge_syncbn.frontends.megengine.transports import OverMpi
from mge_syncbn.runtime.operation import Gather, Launch, Operation, Shape


class QueuedPlan:
    """`shapes` are those of the operation's slots, where it matters."""

    def __init__(self, operation: Operation, site: Site, shapes: Sequence[Shape | None]) -> None:
        self._operation, self._site = operation, site
        self._purpose = operation.purpose(site.channels)
        start = len(operation.operands)
        self._made = dict(zip(operation.slots[start:], shapes[start:], strict=True))
        self._launchers: dict[tuple[MpiGroup, float], Launcher] = {}

    @staticmethod
    def serves(peers: object) -> bool:
        """The queue's thread calls MPI while the script's own may, which MPI has to allow."""
        return isinstance(peers, OverMpi) and _job().allows_threads

    def run(self, peers: OverMpi, like: Tensor, operands: list[Tensor]) -> list[Tensor]:
        """All the slots."""
        refuse_trace(self._purpose)
        job, key = _job(), (peers.group, timeout())
        job.require_open(self._purpose)
        if key not in self._launchers:
            links = [self._link(step, *key) for step in self._operation.steps]
            inputs = self._operation.operands
            self._launchers[key] = bridge.chain(links, inputs, self._made, self._site)
        with job.turn(self._site.comp_node, full_sync):
            return [*operands, *self._launchers[key](operands, like)]

    def _link(self, step: Launch | Gather, group: MpiGroup, seconds: float) -> bridge.Link:
        if isinstance(step, Launch):
            return bridge.link(step, self._site)
        message, gathered = (self._operation.slots[k] for k in step)
        size = message.span.count(self._site.channels) * message.dtype.bytes
        _, described = _round(group, self._purpose, size, seconds)
        return bridge.Link(_job().round_address, described, (message, gathered))


@functools.cache
def _job() -> Job:
    job = current_job()
    assert job is not None
    atexit.register(job.finish_queued)  # while MegEngine is still open
    return job


@functools.cache
def _round(group: MpiGroup, purpose: Purpose, size: int, seconds: float) -> tuple[bytes, int]:
    """A label, which the cache keeps alive, and the address of a `Round` that points at it."""
    label = group.label(purpose, np.dtype(np.int32), size // 4)
    words = _job().describe_round(label, group.members, size, (0, size), seconds)
    return label, bridge.resident(tuple(words))
