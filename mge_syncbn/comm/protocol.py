"""What a program needs from a group of ranks, and the labels that say what a message is."""

import ctypes
import hashlib
from contextlib import AbstractContextManager
from enum import IntEnum, auto
from typing import Any, Protocol, TypeVar

from mge_syncbn.ir.graph import Graph

Message = TypeVar("Message")

DIGEST_BYTES = 16  # a label is a digest, then text that ends in a zero
LABEL_BYTES = 320
FEW_RANKS = 4  # up to here, gathering every rank's message takes less time than adding on the way

# int32 exchange(void* state, char* label, void* message, void* gathered, int64 bytes, int64 rows)
NativeExchange = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)


def make_label(text: str, detail: object = None) -> bytes:
    """A label that shows the start of `text`, and equals another only if all of both agrees."""
    digest = hashlib.blake2b(repr((text, detail)).encode(), digest_size=DIGEST_BYTES).digest()
    shown = text.encode(errors="replace")
    return (digest + shown)[: LABEL_BYTES - 1].ljust(LABEL_BYTES, b"\0")


def text_of(label: bytes) -> str:
    return label[DIGEST_BYTES:].decode(errors="ignore").rstrip("\0")


class Delivery(IntEnum):
    """What a transport would rather give each rank."""

    ROWS = auto()  # every rank's message
    SUM = auto()  # one row, the sum of the float64 messages; or all rows, if a program needs them
    HEADED_SUM = auto()  # the same, and kernels compare the labels: see passes/headers.py
    TOTALS = auto()  # what an exchange's reduction makes of the rows


class Transport(Protocol):
    """This rank's way to the rest of its group.

    An all-reduce is an exchange whose rows the next kernel adds in rank order. That gives every
    rank the same bits, and lets float64 travel through libraries that only carry int32. Ranks whose
    labels differ never combine their messages.
    """

    @property
    def size(self) -> int: ...

    @property
    def delivery(self) -> Delivery: ...

    @property
    def address(self) -> int:
        """The address of its native state, whose first word is a `NativeExchange`, or zero."""

    def turn(self, label: bytes) -> AbstractContextManager[Any]:
        """A lock that is held while native exchanges start, since they must keep their order."""

    def error(self) -> BaseException:
        """Why a native exchange failed."""


class Courier(Transport, Protocol[Message]):
    """A transport that Python can hand a message. Programs do so where `address` is zero."""

    def exchange(self, message: Message, label: bytes, rows: int) -> Message:
        """Every rank's 1-D `message`, joined, or their sum if `rows` is 1."""


class Reducer(Courier[Message], Protocol[Message]):
    """A transport whose delivery is `TOTALS`."""

    def reduce(self, message: Message, label: bytes, reduction: Graph, channels: int) -> Message:
        """The pack that `reduction` makes of every rank's `message`."""
