"""Groups of MPI ranks, and their collectives on NumPy arrays."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mge_syncbn.comm.environment import timeout
from mge_syncbn.comm.mailbox import open_mailbox
from mge_syncbn.comm.mpi_job import current_job
from mge_syncbn.comm.native import State, Word
from mge_syncbn.comm.protocol import FEW_RANKS, Delivery, NativeExchange, make_label

Array = NDArray[Any]


@dataclass(frozen=True)
class MpiGroup:
    """The given ranks of the MPI world, or all of them.

    A group is only a list of numbers. Making, copying or unpickling one involves no other rank.
    """

    ranks: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached properties belong to this process.
        return MpiGroup, (self.ranks,)

    @functools.cached_property
    def rank(self) -> int:
        own, _ = _place_in_world()
        if own not in self.members:
            raise ValueError(f"rank {own} is not in the group of ranks {list(self.members)}")
        return self.members.index(own)

    @functools.cached_property
    def size(self) -> int:
        return len(self.members)

    def gather(self, message: Array, purpose: str) -> Array:
        """Return every rank's 1-D `message`, joined in rank order."""
        _check_message(message)
        return self.all_gather(message, _label(purpose, self.members, message.dtype, message.size))

    def sum(self, values: Array, purpose: str, detail: object = None, divisor: int = 1) -> Array:
        """Return the sum of every rank's 1-D floats over `divisor`, with the same bits on all.

        Ranks must agree on `detail`, which says what the values are made of.
        """
        wide = np.promote_types(values.dtype, np.float32)

        def add(rows: Array) -> Array:
            # Overflow is the caller's to see in the result: loss scaling relies on it.
            with np.errstate(all="ignore"):
                return (rows.sum(axis=0, dtype=wide) / divisor).astype(rows.dtype, copy=False)

        return self._combine(values, add, purpose, detail)

    def broadcast(self, values: Array, purpose: str, detail: object = None) -> Array:
        """Return the 1-D `values` of the group's first rank."""
        return self._combine(values, operator.itemgetter(0), purpose, detail)

    @functools.cached_property
    def members(self) -> tuple[int, ...]:
        _, size = _place_in_world()
        if self.ranks is None:
            return tuple(range(size))
        if not self.ranks or len(set(self.ranks) & set(range(size))) != len(self.ranks):
            raise ValueError(
                f"a group needs distinct ranks from 0 to {size - 1}, not {list(self.ranks)}"
            )
        return self.ranks

    def _combine(
        self, values: Array, combine: Callable[[Array], Array], purpose: str, detail: object
    ) -> Array:
        """Each rank combines one slice for all, so its traffic does not grow with the group."""
        _check_message(values)
        label = _label(purpose, self.members, values.dtype, values.size, repr(detail))
        slices = np.pad(values, (0, -values.size % self.size)).reshape(self.size, -1)
        return self.all_gather(combine(self.all_to_all(slices, label)), label)[: values.size]

    def all_to_all(self, rows: Array, label: bytes) -> Array:
        """Send one of the contiguous `rows` to each rank, and return those that they send."""
        return self._exchange(label, rows.view(np.uint8), rows[0])

    def all_gather(self, message: Array, label: bytes) -> Array:
        data = np.ascontiguousarray(message).view(np.uint8)
        outgoing = np.broadcast_to(data, (self.size, data.size))
        return self._exchange(label, outgoing, message).reshape(-1)

    def _exchange(self, label: bytes, outgoing: Array, like: Array) -> Array:
        rows = np.empty((self.size, like.size), like.dtype)
        incoming = rows.view(np.uint8)
        if job := current_job():
            _ = self.rank  # Refuses a rank that is not in the group.
            job.exchange(label, self.members, outgoing, incoming)
        else:
            incoming[...] = outgoing
        return rows


class OverMpi:
    """A group's `Courier` for NumPy arrays: a mailbox if its ranks share a host, or else MPI."""

    def __init__(self, group: MpiGroup) -> None:
        job, _ = current_job(), group.rank  # Refuses a rank that is not in the group.
        assert job is not None
        self.group, self.size, self.job = group, group.size, job

    @property
    def _state(self) -> State:
        return _shared_state(self.group.members)

    @property
    def delivery(self) -> Delivery:
        is_added = self.size > FEW_RANKS and type(self._state) is State
        return Delivery.SUM if is_added else Delivery.ROWS

    @property
    def address(self) -> int:
        return self._state.address

    def turn(self, label: bytes) -> AbstractContextManager[None]:
        return self._turn_of(self.job, label)

    def _turn_of(
        self, caller: object, label: bytes, finish: Callable[[], None] | None = None
    ) -> AbstractContextManager[None]:
        self._state.set_timeout(timeout())
        return self.job.turn(label, caller, finish)

    def error(self) -> BaseException:
        return self._state.error()

    def exchange(self, message: Any, label: bytes, rows: int) -> Any:
        """Call the native exchange from Python. Its peers may call theirs from a program."""
        state, sent = self._state, np.array(message)  # a copy, which adding may overwrite
        gathered = np.empty(rows * sent.size, sent.dtype)
        data = (sent.ctypes.data, gathered.ctypes.data, sent.nbytes, rows)
        with self._turn_of(self.job, label):
            NativeExchange(state.words[Word.FUNCTION])(state.address, label, *data)
        return gathered


@functools.cache
def _shared_state(members: tuple[int, ...]) -> State:
    """The ranks meet over MPI to find out whether they share a host."""
    group, job = MpiGroup(members), current_job()
    assert job is not None

    def gather(data: bytes) -> list[bytes]:
        rows = group.gather(np.frombuffer(data, np.uint8), "the first exchange of a layer")
        return [row.tobytes() for row in rows.reshape(len(members), -1)]

    mailbox = open_mailbox(gather, job.mailbox_function, group.rank, members)
    return mailbox or job.round_state(members)


@functools.cache
def world() -> MpiGroup | None:
    """All ranks, or None unless an MPI launcher started this process.

    The first call waits for every rank to make it.
    """
    return MpiGroup() if current_job() else None


def new_group(ranks: Iterable[int]) -> MpiGroup:
    """The given ranks of the world, in this order. Only those that use the group need make it."""
    group = MpiGroup(tuple(map(operator.index, ranks)))
    _ = group.size  # Refuses bad ranks now, not at the first collective.
    return group


def _place_in_world() -> tuple[int, int]:
    job = current_job()
    return (job.rank, job.size) if job else (0, 1)


def _check_message(message: Array) -> None:
    if message.ndim != 1 or message.dtype.hasobject:
        raise ValueError(
            f"a message is a 1-D array of numbers, not {message.dtype} of shape {message.shape}"
        )


@functools.lru_cache(maxsize=1024)
def _label(
    purpose: str,
    members: tuple[int, ...],
    dtype: np.dtype[Any],
    length: int,
    detail: str = "",
) -> bytes:
    return make_label(f"{purpose} ({length} x {dtype}, group {list(members)})", detail)
