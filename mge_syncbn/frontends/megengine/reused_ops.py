"""Run-time numbers, in memory that the bridge's ops point at.

MegEngine keeps about 20 KB for every distinct op that it has run, for good. If numbers were part
of the op, a momentum that changes at every step would fill the memory.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from megengine.core._imperative_rt.core2 import sync

SLOTS = 64

Numbers = tuple[float, ...]


class ReusedOps:
    """Ops that differ only in their numbers. When all are taken, they are given new ones."""

    def __init__(self, make_op: Callable[[int], Any], count: int) -> None:
        self._make_op, self._rows = make_op, (ctypes.c_double * count * SLOTS)()
        self._ops: dict[Numbers, Any] = {}

    def __call__(self, numbers: Numbers) -> Any:
        """An op to apply at once."""
        if (op := self._ops.get(numbers)) is None:
            if len(self._ops) == SLOTS:
                sync()  # the interpreter copies an op's numbers when it gets to the op
                self._ops.clear()
            row = self._rows[len(self._ops)]
            row[:] = list(numbers)
            op = self._ops[numbers] = self._make_op(ctypes.addressof(row))
        return op
