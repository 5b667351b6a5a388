"""MegEngine's collective ops over MPI, with their gradients.

Values pass through the host. To a trace, and to DTR, a result is then a new input: nothing can
drop, reorder or replay the exchange that made it.
"""

from typing import Any

import numpy as np
from megengine import Tensor
from megengine.autodiff import Function
from megengine.autodiff.grad_manager import get_backwarding_grad_manager
from megengine.core.ops.builtin import CollectiveComm, RemoteSend

from mge_syncbn.comm.mpi import Array, MpiGroup
from mge_syncbn.frontends.megengine.cpu_ranks.client import group_of
from mge_syncbn.frontends.megengine.groups import require_values
from mge_syncbn.frontends.megengine.tensors import in_default_format, is_nhwc, values_of, widened

# The collective that carries each one's gradient back.
_ADJOINTS = {
    "all_gather": "reduce_scatter_sum",
    "reduce_scatter_sum": "all_gather",
    "all_reduce_sum": "all_reduce_sum",
    "all_reduce_max": "all_reduce_sum",
    "all_reduce_min": "all_reduce_sum",
    "all_to_all": "all_to_all",
}


def apply(op: Any, tensor: Tensor) -> tuple[Tensor]:
    """Stands for `apply` in `megengine.distributed.functional`."""
    group = group_of(op.key)
    if isinstance(op, CollectiveComm):
        mode = str(op.mode).rpartition(".")[2].lower()
        return (_collective(mode, group, tensor, op.comp_node or tensor.device),)
    purpose = "remote_send and remote_recv"
    require_values(purpose)
    if isinstance(op, RemoteSend):
        _broadcast(group, values_of(tensor), purpose)
        return (Tensor(0, device=tensor.device),)
    received = _broadcast(group, widened(np.zeros(op.shape, op.dtype)), purpose)
    return (Tensor(received, dtype=op.dtype, device=op.cn),)


def _collective(mode: str, group: MpiGroup, tensor: Tensor, device: Any) -> Tensor:
    run = _Collective(mode, group, device)
    plain = in_default_format(tensor)
    # MegEngine gives the modes that have a root their gradients itself.
    result = run(plain) if mode in _ADJOINTS else run.forward(plain)
    if is_nhwc(tensor):
        result.format = "nhwc"
    return result


class _Collective(Function):
    def __init__(self, mode: str, group: MpiGroup, device: Any) -> None:
        self._mode, self._group, self._device = mode, group, device
        self._is_chosen: Tensor | None = None

    def forward(self, tensor: Tensor) -> Tensor:
        require_values(self._mode)
        own = values_of(tensor)
        purpose = f"{self._mode} of shape {own.shape}"
        if get_backwarding_grad_manager():
            purpose += " for a gradient"
        values = _exchange(self._mode, self._group, own, purpose)
        self._source, self._is_scalar = tensor.device, own.ndim == 0
        if self._mode in ("all_reduce_max", "all_reduce_min"):
            is_chosen = np.array(own == values, own.dtype)
            self._is_chosen = Tensor(is_chosen, dtype=tensor.dtype, device=tensor.device)
        return Tensor(np.array(values), dtype=tensor.dtype, device=self._device)

    def backward(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        gradient = _collective(_ADJOINTS[self._mode], self._group, gradient, self._source)
        if self._is_scalar:
            gradient = gradient.reshape(())
        return gradient if self._is_chosen is None else gradient * self._is_chosen


def _exchange(mode: str, group: MpiGroup, own: Array, purpose: str) -> Array:
    """This rank's result. Pieces are cut from, and joined along, the first axis."""

    def gather() -> Array:
        return group.gather(own.ravel(), purpose).reshape(group.size, *own.shape)

    def piece(whole: Array) -> Array:
        return np.split(whole, group.size)[group.rank]

    def total() -> Array:
        if own.dtype.kind in "biu":
            return gather().sum(axis=0, dtype=own.dtype)
        return group.sum(own.ravel(), purpose).reshape(own.shape)

    match mode:
        case "all_gather" | "gather":
            return np.concatenate([np.atleast_1d(row) for row in gather()])
        case "all_to_all":
            return np.concatenate([piece(row) for row in gather()])
        case "all_reduce_sum" | "reduce_sum":
            return total()
        case "reduce_scatter_sum":
            return piece(total())
        case "all_reduce_max":
            return gather().max(axis=0)
        case "all_reduce_min":
            return gather().min(axis=0)
        case "broadcast":
            return _broadcast(group, own, purpose)
        case "scatter":
            return piece(_broadcast(group, own, purpose))
    raise NotImplementedError(f"CPU ranks have no {purpose}")


def _broadcast(group: MpiGroup, own: Array, purpose: str) -> Array:
    return group.broadcast(own.ravel(), purpose).reshape(own.shape)
