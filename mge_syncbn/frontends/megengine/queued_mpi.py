"""MPI gathers as ops in MegEngine's CPU queue, so that Python never waits for a layer's sums."""

import atexit
import functools
from typing import Any, NamedTuple

import numpy as np
from megengine import Tensor
from megengine.core._imperative_rt.core2 import apply, full_sync

from mge_syncbn.comm.environment import timeout
from mge_syncbn.comm.megengine import OverMpi, refuse_trace
from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.comm.mpi_job import Job, current_job
from mge_syncbn.comm.protocol import Communicator, Purpose
from mge_syncbn.frontends.megengine.bridge import Form, Header, native_op, resident
from mge_syncbn.ir.types import DType


class QueuedMpi(NamedTuple):
    """A `Communicator` for int32 messages on one CPU comp node."""

    group: MpiGroup
    rank: int
    size: int
    comp_node: str

    def gather(self, message: Tensor, purpose: Purpose) -> Tensor:
        refuse_trace(purpose)
        job = _job()
        label, op = _gather_op(self.group, purpose, message._tuple_shape[0], timeout())
        job.require_open(label)
        with job.turn(self.comp_node, full_sync):
            return apply(op, message)[0]


def in_queue(peers: Communicator[Tensor], comp_node: str) -> Communicator[Tensor]:
    """The queue's thread calls MPI while the script's own may, which MPI has to allow."""
    if isinstance(peers, OverMpi) and _job().allows_threads:
        return QueuedMpi(peers.group, peers.rank, peers.size, comp_node)
    return peers


@functools.cache
def _job() -> Job:
    job = current_job()
    assert job is not None
    atexit.register(job.finish_queued)  # while MegEngine is still open
    return job


@functools.cache
def _gather_op(group: MpiGroup, purpose: Purpose, length: int, seconds: float) -> tuple[bytes, Any]:
    """The cache also keeps the label alive, which the op points at."""
    job, label, row = _job(), group.label(purpose, np.dtype(np.int32), length), 4 * length
    described = resident(tuple(job.describe_round(label, group.members, row, (0, row), seconds)))
    message, gathered = (Form(DType.INT32, (rows * length,)) for rows in (1, group.size))
    return label, native_op(Header(job.round_address, 1, launcher=described), [message], [gathered])
