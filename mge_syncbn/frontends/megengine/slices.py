"""An exchange in which each rank works out the totals of one *slice* of the channels, for all.

Every rank then gets the same bits, and receives about two messages' worth however many they are.
A slice is laid out like the message of a narrower layer, so the same graph serves.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from megengine import Tensor

from mge_syncbn.comm.protocol import Courier
from mge_syncbn.frontends.megengine.placement import place
from mge_syncbn.frontends.megengine.routes import current_mode, device_for
from mge_syncbn.frontends.megengine.tensors import constant, describe, filled
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.interpreter import Array
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call

_operation: Callable[[Graph], Operation] = functools.cache(Operation)


@dataclass(frozen=True)
class Slices:
    """Slice k has `width` channels. Rank k modulo `ranks` reduces it, in round k // `ranks`.

    A number takes `words` elements of a tensor: two int32 for our kernels, or else one float32.
    """

    reduction: Graph
    channels: int
    ranks: int
    width: int
    words: int

    @property
    def rounds(self) -> int:
        return -(-self.channels // (self.ranks * self.width))

    def _words_from(self, starts: Array) -> Array:
        return (starts[..., None] + np.arange(self.words)).reshape(*starts.shape[:-1], -1)

    def in_message(self, round_index: int) -> Array:
        """For each rank, where its slice lies. Slices past the last channel repeat that one."""
        indices = round_index * self.ranks + np.arange(self.ranks)[:, None]
        channels = np.minimum(indices * self.width + np.arange(self.width), self.channels - 1)
        loads = (node for node in self.reduction.nodes if node.op == "load")
        parts = sorted((node.attr.offset.count(self.channels), bool(node.extent)) for node in loads)
        numbers = [start + (channels if is_wide else 0 * indices) for start, is_wide in parts]
        return self._words_from(np.hstack(numbers) * self.words)

    def in_gathered(self, stride: int) -> Array:
        """Where the whole totals lie among those of all slices, which start `stride` apart."""
        indices, own = np.divmod(np.arange(self.channels), self.width)
        channels = indices * stride + own * self.words
        starts = [
            store.place.offset.count(self.width) * self.words
            + (channels if store.value.extent else channels[:1])
            for store in self.reduction.stores
        ]
        return self._words_from(np.hstack(starts))

    def totals(self, rows: Tensor, transport: Courier[Any], comp_node: str) -> Tensor:
        """Of one slice, from its `rows` of all ranks."""
        mode, operation = current_mode(), _operation(self.reduction)
        device = device_for(comp_node, "auto" if self.words > 1 else "portable", mode)
        call = Call((1, self.width), (), transport)
        like = constant(filled, call.shape, 0, np.float32, comp_node)
        placed = place(operation, call, describe(like), (), device, mode, is_nhwc=False)
        return placed.run(call, [rows], like)[operation.outputs.start]
