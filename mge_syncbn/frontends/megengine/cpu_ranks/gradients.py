"""Reducing the gradients of MegEngine's parameters, over MPI."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from megengine import Tensor
from megengine.autodiff.grad_manager import GradManager, get_backwarding_grad_manager
from megengine.utils.future import Future

from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.frontends.megengine.groups import require_values
from mge_syncbn.frontends.megengine.tensors import values_of


def check_method(reduce_method: str) -> str:
    method = str(reduce_method).lower()
    if method not in ("sum", "mean"):
        raise ValueError(f'reduce_method must be "sum" or "mean", not {reduce_method!r}')
    return method


class GradientReducer:
    """A GradManager callback that holds gradients back and reduces them together, by dtype."""

    def __init__(self, reduce_method: str, group: MpiGroup) -> None:
        self._group = group
        self._divisor = group.size if check_method(reduce_method) == "mean" else 1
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
        for bucket in buckets.values():
            places, gradients, futures = zip(*bucket, strict=True)
            for future, reduced in zip(futures, self._reduce(gradients, places), strict=True):
                future.set(reduced)

    def _reduce(self, gradients: Sequence[Tensor], places: Sequence[int]) -> Iterator[Tensor]:
        purpose = f"the all-reduce of {len(gradients)} gradients"
        require_values(purpose)
        arrays = [values_of(gradient) for gradient in gradients]
        forms = [(array.shape, each.format) for array, each in zip(arrays, gradients, strict=True)]
        packed = np.concatenate([array.ravel() for array in arrays])
        total = self._group.sum(packed, purpose, (places, forms, self._divisor), self._divisor)
        pieces = np.split(total, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        for like, piece, (shape, format) in zip(gradients, pieces, forms, strict=True):
            # The copy is aligned, and does not keep the whole message alive.
            values = piece.reshape(shape).copy()
            yield Tensor(values, dtype=like.dtype, device=like.device, format=format)
