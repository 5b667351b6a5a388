"""What a group stands for in this process: MegEngine's own ranks, or MPI's."""

import functools
from typing import TypeAlias

from megengine.distributed import WORLD, Group
from megengine.distributed import group as stock
from megengine.jit import tracing

from mge_syncbn.comm import mpi
from mge_syncbn.comm.mpi import MpiGroup

AnyGroup: TypeAlias = Group | MpiGroup | None

# Groups take streams in the order they are made, and WORLD is always made first.
_WORLD_STREAM = 1


class MpiState(stock.StaticData):
    """The state of `megengine.distributed` while it describes an MPI job."""


def is_over_mpi() -> bool:
    return isinstance(stock._sd, MpiState)


def _has_own_group() -> bool:
    return stock._sd is not None and not is_over_mpi()


def resolve_group(group: AnyGroup) -> AnyGroup:
    """The group that `group` stands for in this process, or None if the process is alone.

    WORLD is MegEngine's world when it has one of its own, else MPI's.
    """
    if isinstance(group, MpiGroup):
        return group if mpi.world() else None
    if group is WORLD or group is None or _is_copy_of_world(group):
        return WORLD if _has_own_group() else mpi.world()
    if _has_own_group():
        return group
    return resolve_group(_mpi_group(tuple(group.proc_ranks)))


def require_values(purpose: str) -> None:
    """Ranks exchange values on the host, which most traces return to at every call."""
    trace = tracing.active_trace if tracing.is_tracing() else None
    if trace and (trace.without_host or trace._capture_as_const):
        raise RuntimeError(
            f"{purpose} needs the other ranks at every call, so over MPI its trace can have "
            "none of without_host, capture_as_const and record_only"
        )


def _is_copy_of_world(group: Group) -> bool:
    if not isinstance(group, Group):
        raise TypeError(
            "group must be megengine.distributed.WORLD or come from new_group, "
            f"not {type(group).__name__} {group!r}"
        )
    # It was made before or after its initialisation, perhaps in a job of another size.
    ranks = group.proc_ranks
    return ranks is None or (group.stream == _WORLD_STREAM and ranks == list(range(len(ranks))))


_mpi_group = functools.cache(MpiGroup)
