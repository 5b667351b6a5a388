"""How every step of a program is called, on any device and from any front end:

    int32 entry(void** buffers, const int64* arguments, void* stream, void* context)

`buffers` holds the step's inputs, then its outputs. All steps of a call share its `arguments`, and
each has a `context` of its own. Code is specialised on dtypes and layout only: it is right for
every shape.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from mge_syncbn.codegen.builder import I32, PTR, Code
from mge_syncbn.ir.extents import MAX_NDIM

ENTRY = "entry"
Entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)


class Argument(IntEnum):
    SHAPE = 0  # of the full-size values, channels second, padded with ones
    GROUPS = MAX_NDIM  # into which the channels fall
    ROWS = MAX_NDIM + 1  # in a gathered pack: one for each rank, or one if the transport adds them
    WORKERS = MAX_NDIM + 2  # threads, or a GPU's multiprocessors
    TRANSPORT = MAX_NDIM + 3  # addresses for the exchanges: see comm/protocol.py
    LABEL = MAX_NDIM + 4
    NUMBERS = MAX_NDIM + 5  # the graph's run-time numbers, as float64


class Status(IntEnum):
    """What an entry point returns. A positive number is an error of the device's driver."""

    DONE = 0
    OUT_OF_MEMORY = -1
    EXCHANGE_FAILED = -2  # the transport knows why


def entry_function(module: ir.Module) -> Code:
    return Code(module, ENTRY, I32, PTR, PTR, PTR, PTR)


_SHAPE, _ONES = struct.Struct(f"{MAX_NDIM}q"), (1,) * MAX_NDIM


def pack_shape(shape: Sequence[int]) -> bytes:
    """The first arguments. Axes past the last that they have room for count as part of it."""
    if len(shape) > MAX_NDIM:
        return _SHAPE.pack(*shape[: MAX_NDIM - 1], math.prod(shape[MAX_NDIM - 1 :]))
    return _SHAPE.pack(*shape, *_ONES[len(shape) :])


def pack_settings(
    groups: int, rows: int, workers: int, transport: int, label: int, numbers: Sequence[float]
) -> bytes:
    """The arguments after the shape."""
    return struct.pack(f"5q{len(numbers)}d", groups, rows, workers, transport, label, *numbers)


@functools.cache
def resident(content: bytes | tuple[int, ...]) -> int:
    """The address of a copy that is never freed, because queues and traces point at it."""
    data = content if isinstance(content, bytes) else struct.pack(f"{len(content)}q", *content)
    copy = ctypes.create_string_buffer(data)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    return ctypes.addressof(copy)
