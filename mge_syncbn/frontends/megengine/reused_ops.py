"""A call's settings, such as its numbers and its label, in memory that the bridge's ops point at.

MegEngine keeps about 20 KB for every distinct op that it has run, for good. If settings were part
of the op, a momentum that changes at every step would fill the memory.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from megengine.core._imperative_rt.core2 import sync

MOST_OPS = 128  # more than a model has synchronized layers of one width, each with its own label


class ReusedOps:
    """Ops that differ only in `size` bytes of settings. When all are taken, they get new ones."""

    def __init__(self, make_op: Callable[[int], Any], size: int) -> None:
        self._make_op, self._rows = make_op, (ctypes.c_char * size * MOST_OPS)()
        self._ops: dict[bytes, Any] = {}

    def __call__(self, settings: bytes) -> Any:
        """An op to apply at once."""
        if (op := self._ops.get(settings)) is None:
            if len(self._ops) == MOST_OPS:
                sync()  # the interpreter copies an op's settings when it gets to the op
                self._ops.clear()
            row = self._rows[len(self._ops)]
            row.raw = settings
            op = self._ops[settings] = self._make_op(ctypes.addressof(row))
        return op
