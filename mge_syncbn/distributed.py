"""Data parallelism as in `megengine.distributed`, over MPI where MegEngine has no group."""

from collections.abc import Callable, Iterable
from typing import Any

import megengine.distributed as stock
from megengine import Tensor
from megengine.distributed import WORLD

from mge_syncbn.comm import mpi
from mge_syncbn.frontends.megengine.data_parallel import GradientReducer, broadcast_in_place
from mge_syncbn.frontends.megengine.groups import AnyGroup, resolve_group

__all__ = ["WORLD", "bcast_list_", "get_rank", "get_world_size", "make_allreduce_cb", "new_group"]


def get_rank() -> int:
    """This process's rank; 0 when it is alone."""
    world = resolve_group(WORLD)
    return world.rank if world else 0


def get_world_size() -> int:
    """The number of ranks; 1 when this process is alone."""
    world = resolve_group(WORLD)
    return world.size if world else 1


def new_group(proc_ranks: Iterable[int]) -> AnyGroup:
    """A group of the given ranks, the first of which is its root. Groups may overlap."""
    if stock.is_distributed():
        return stock.new_group(list(proc_ranks))
    return mpi.new_group(proc_ranks)


def bcast_list_(inps: Iterable[Tensor], group: AnyGroup = WORLD) -> None:
    """Give each tensor, in place, the value that it has on the group's root."""
    resolved = resolve_group(group)
    if isinstance(resolved, mpi.MpiGroup):
        broadcast_in_place(list(inps), resolved)
    elif resolved:
        stock.bcast_list_(inps, resolved)


def make_allreduce_cb(
    reduce_method: str, group: AnyGroup = WORLD, backend: str | None = None
) -> Callable[[Tensor, Tensor], Any]:
    """A callback for `GradManager.attach` that takes the "sum" or "mean" of all ranks' gradients.

    `backend` is for MegEngine's own groups.
    """
    method = str(reduce_method).lower()
    if method not in ("sum", "mean"):
        raise ValueError(f'reduce_method must be "sum" or "mean", not {reduce_method!r}')
    resolved = resolve_group(group)
    if isinstance(resolved, mpi.MpiGroup):
        return GradientReducer(resolved, mean=method == "mean")
    if resolved:
        return stock.make_allreduce_cb(method, resolved, backend)
    return lambda parameter, gradient: gradient
