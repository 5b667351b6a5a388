"""Broadcasting MegEngine's parameters and reducing their gradients, over MPI."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from megengine import Tensor
from megengine.autodiff.grad_manager import GradManager, get_backwarding_grad_manager
from megengine.utils.future import Future
from numpy.typing import NDArray

from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.frontends.megengine.groups import refuse_trace


def broadcast_in_place(tensors: Sequence[Tensor], group: MpiGroup) -> None:
    """Give `tensors` the values that they have on the group's first rank."""
    purpose = f"the broadcast of {len(tensors)} tensors"
    refuse_trace(purpose)
    packed = group.broadcast(_pack(tensors), purpose, _describe(tensors))
    for tensor, value in zip(tensors, _unpack(packed, tensors), strict=True):
        tensor._reset(value)


class GradientReducer:
    """A GradManager callback that holds gradients back and reduces them together, by dtype."""

    def __init__(self, group: MpiGroup, *, mean: bool) -> None:
        self._group = group
        self._divisor = group.size if mean else 1
        self._held: WeakKeyDictionary[GradManager, dict[int, tuple[Tensor, Future]]]
        self._held = WeakKeyDictionary()

    def __call__(self, parameter: Tensor, gradient: Tensor) -> Future:
        manager = get_backwarding_grad_manager()
        if manager not in self._held:
            self._held[manager] = {}
            manager._register_after_backward_callback(self._flush)
        future = Future(ack=False)
        self._held[manager][id(parameter)] = gradient, future
        return future

    def _flush(self) -> None:
        manager = get_backwarding_grad_manager()
        held, self._held[manager] = self._held[manager], {}
        # Gradients arrive in an order that depends on each rank's graph. The order of attachment
        # is shared, and a place in it tells apart parameters of one shape.
        attached = [key for key, spec in manager._attach_specs.items() if spec.callbacks]
        buckets: dict[np.dtype[Any], list[tuple[int, Tensor, Future]]] = {}
        for place, key in enumerate(attached):
            if key in held:
                gradient, future = held[key]
                buckets.setdefault(np.dtype(gradient.dtype), []).append((place, gradient, future))
        for dtype, bucket in buckets.items():
            places, gradients, futures = zip(*bucket, strict=True)
            purpose = f"the all-reduce of {len(bucket)} gradients"
            refuse_trace(purpose)
            layout = places, _describe(gradients), self._divisor
            total = self._group.sum(_pack(gradients).view(dtype), purpose, layout, self._divisor)
            for future, reduced in zip(futures, _unpack(total, gradients), strict=True):
                future.set(reduced)


def _describe(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(each._tuple_shape, np.dtype(each.dtype).str, each.format) for each in tensors]


def _pack(tensors: Sequence[Tensor]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(tensor.numpy().tobytes() for tensor in tensors), np.uint8)


def _unpack(packed: NDArray[Any], like: Sequence[Tensor]) -> Iterator[Tensor]:
    offset = 0
    for tensor in like:
        # An NHWC tensor has another shape in memory than it reports.
        values: NDArray[Any] = np.ndarray(tensor.numpy().shape, tensor.dtype, packed, offset)
        offset += values.nbytes
        # The copy is aligned, and does not keep the whole message alive.
        yield Tensor(values.copy(), dtype=tensor.dtype, device=tensor.device, format=tensor.format)
