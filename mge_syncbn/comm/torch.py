"""A communicator for PyTorch tensors, over torch.distributed."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch import distributed as dist

from mge_syncbn.comm.protocol import Communicator, Purpose


@dataclass(slots=True)
class _OverTorch:
    group: Any
    rank: int
    size: int

    def gather(self, message: Tensor, purpose: Purpose) -> Tensor:
        gathered = message.new_empty(self.size * len(message))
        dist.all_gather_single(gathered, message, self.group)
        return gathered


def communicator(group: Any) -> Communicator[Tensor] | None:
    """How this rank reaches the rest of `group`, or None if there is nobody else."""
    if not dist.is_initialized():
        return None
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the layer's process group")
    return _OverTorch(group, rank, size) if size > 1 else None
