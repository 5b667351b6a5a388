"""The data parallelism of `megengine.distributed`, in a form that a single process can run too."""

from collections.abc import Callable, Iterable
from typing import Any

import megengine.distributed as stock
from megengine import Tensor
from megengine.distributed import WORLD, get_rank, get_world_size

from mge_syncbn.comm import mpi
from mge_syncbn.frontends.megengine.cpu_ranks.gradients import check_method
from mge_syncbn.frontends.megengine.groups import AnyGroup, resolve_group

__all__ = ["WORLD", "bcast_list_", "get_rank", "get_world_size", "make_allreduce_cb", "new_group"]


def new_group(proc_ranks: Iterable[int]) -> AnyGroup:
    """A group of the given ranks, the first of which is its root. Groups may overlap."""
    if stock.is_distributed():
        return stock.new_group(list(proc_ranks))
    return mpi.new_group(proc_ranks)


def bcast_list_(inps: Iterable[Tensor], group: AnyGroup = WORLD) -> None:
    """Give each tensor, in place, the value that it has on the group's root."""
    if ranks := _stock_group(group):
        stock.bcast_list_(inps, ranks)


def make_allreduce_cb(
    reduce_method: str, group: AnyGroup = WORLD, backend: str | None = None
) -> Callable[[Tensor, Tensor], Any]:
    """A callback for `GradManager.attach` that takes the "sum" or "mean" of all ranks' gradients.

    `backend` is for MegEngine's own groups.
    """
    method = check_method(reduce_method)
    if ranks := _stock_group(group):
        return stock.make_allreduce_cb(method, ranks, backend)
    return lambda parameter, gradient: gradient


def _stock_group(group: AnyGroup) -> stock.Group | None:
    """`group` as MegEngine's functions take it, or None if the process is alone."""
    resolved = resolve_group(group)
    if not stock.is_distributed():
        return None
    return new_group(resolved.members) if isinstance(resolved, mpi.MpiGroup) else resolved
