"""Communicators for MegEngine tensors: over MegEngine's own groups, or over MPI."""

from dataclasses import dataclass

from megengine import Tensor
from megengine.distributed import Group
from megengine.distributed.functional import all_gather

from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.comm.protocol import Communicator, Purpose
from mge_syncbn.frontends.megengine.groups import AnyGroup, refuse_trace, resolve_group


def communicator(group: AnyGroup) -> Communicator[Tensor] | None:
    """How this rank reaches the rest of `group`, or None if there is nobody else."""
    resolved = resolve_group(group)
    if resolved is None:
        return None
    kind = OverMpi if isinstance(resolved, MpiGroup) else _OverMegEngine
    # Asking for the rank also refuses a group that this rank is not in.
    rank, size = resolved.rank, resolved.size
    return kind(resolved, rank, size) if size > 1 else None


@dataclass(slots=True)
class _OverMegEngine:
    group: Group
    rank: int
    size: int

    def gather(self, message: Tensor, purpose: Purpose) -> Tensor:
        # Without a device, the op runs on the message's stream, in order with our kernels.
        return all_gather(message, self.group)


@dataclass(slots=True)
class OverMpi:
    group: MpiGroup
    rank: int
    size: int

    def gather(self, message: Tensor, purpose: Purpose) -> Tensor:
        refuse_trace(purpose)
        return Tensor(self.group.gather(message.numpy(), purpose), device=message.device)
