"""Process groups: what one stands for in this process, and how pickles hold it."""

from typing import Any

from torch import distributed as dist

from mge_syncbn.comm.torch import SavedGroup
from mge_syncbn.frontends.torch.private import live_groups


def either_group(group: Any, process_group: Any) -> Any:
    """For signatures that take the group under both of its usual names."""
    if group is not None and process_group is not None:
        raise TypeError("give group or process_group, not both")
    return process_group if group is None else group


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def save_group(group: Any) -> Any:
    if not isinstance(group, dist.ProcessGroup):
        return group
    if group is dist.group.WORLD:
        return None
    return SavedGroup(group.group_name, _ranks_of(group) if group in live_groups() else ())


def restore_group(group: Any) -> Any:
    """This process's group of the same ranks as a saved one, if it has such a group yet."""
    if not isinstance(group, SavedGroup):
        return group
    alike = [live for live in live_groups() if _ranks_of(live) == group.ranks]
    namesakes = [live for live in alike if live.group_name == group.name]
    return [*namesakes, *alike, group][0]


def _checked_group(group: Any) -> Any:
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


def live_group(group: Any) -> Any:
    """The process group that a layer's `group` stands for, or None if there is nobody else."""
    if not dist.is_initialized():
        return None
    if not isinstance(group, dist.ProcessGroup):
        group = dist.group.WORLD if group is None else _checked_group(group)
    return group if group.size() > 1 else None


def group_named(name: str) -> Any:
    """As `live_group`, for the name that a graph holds. The world's is empty."""
    if not name or not dist.is_initialized():
        return live_group(None)
    for group in live_groups():
        if group.group_name == name:
            return live_group(group)
    raise RuntimeError(f"this graph was traced with the process group {name!r}, which is not here")
