"""A communicator for PyTorch tensors, over torch.distributed."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch import distributed as dist
from torch.distributed.distributed_c10d import _world

from mge_syncbn.comm.protocol import Purpose
from mge_syncbn.comm.torch import SavedGroup

# PyTorch 2.13 renamed it, and warns of the old name.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)


@dataclass(slots=True)
class OverTorch:
    group: Any
    rank: int
    size: int

    def gather(self, message: Tensor, purpose: Purpose) -> Tensor:
        gathered = message.new_empty(self.size * message.numel())
        getattr(dist, _ALL_GATHER)(gathered, message, self.group)
        return gathered


def either_group(group: Any, process_group: Any) -> Any:
    """For signatures that take the group under both of its usual names."""
    if group is not None and process_group is not None:
        raise TypeError("give group or process_group, not both")
    return process_group if group is None else group


def save_group(group: Any) -> Any:
    if not isinstance(group, dist.ProcessGroup):
        return group
    if group is dist.group.WORLD:
        return None
    return SavedGroup(group.group_name, tuple(_world.pg_group_ranks.get(group, ())))


def restore_group(group: Any) -> Any:
    """This process's group of the same ranks as a saved one, if it has such a group yet."""
    if not isinstance(group, SavedGroup):
        return group
    alike = [live for live in _world.pg_map if tuple(_world.pg_group_ranks[live]) == group.ranks]
    namesakes = [live for live in alike if live.group_name == group.name]
    return [*namesakes, *alike, group][0]


def _live_group(group: Any) -> Any:
    group = restore_group(group)
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, SavedGroup):
        raise ValueError(
            f"the layer was saved with a process group of ranks {list(group.ranks)}, and rank "
            f"{dist.get_rank()} is in no such group: set the layer's process_group"
        )
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not in the layer's process group")
    raise TypeError(f"expected a ProcessGroup or None, not {type(group).__name__} {group!r}")


def communicator(group: Any) -> OverTorch | None:
    """How this rank reaches the rest of `group`, or None if there is nobody else."""
    if not dist.is_initialized():
        return None
    if not isinstance(group, dist.ProcessGroup):
        group = dist.group.WORLD if group is None else _live_group(group)
    size = group.size()
    return OverTorch(group, group.rank(), size) if size > 1 else None
