"""This process's place in an MPI job: joining it, exchanging messages, and leaving it.

MPI's own collectives trust their callers: with unequal lengths they return half-filled buffers,
and a late one cannot say whom it waits for. So an exchange is one round of messages between
peers, each behind a label that says what it is for. A rank that leaves sends a last label, so
nobody waits for it. Whatever goes wrong ends the job, since the other ranks cannot go on.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import hashlib
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from mge_syncbn.comm import environment

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_DIGEST_BYTES = 16
_LABEL_BYTES = 240
_LABEL_TAG, _PAYLOAD_TAG = 0, 1

# A rank polls eagerly at first, then naps for a hundredth of the time that it has waited.
_EAGER_SECONDS = 0.02
_LONGEST_NAP = 0.01


def make_label(text: str, detail: object = None) -> bytes:
    """A label that shows the start of `text`, and equals another only if all of both agrees."""
    digest = hashlib.blake2b(repr((text, detail)).encode(), digest_size=_DIGEST_BYTES).digest()
    return (digest + text.encode())[:_LABEL_BYTES].ljust(_LABEL_BYTES)


def _read_label(label: bytes | bytearray) -> str:
    return label[_DIGEST_BYTES:].decode(errors="ignore").rstrip()


_FAREWELL = make_label("its exit")


class Job:
    """A private channel to every other rank. Ranks are numbered as in MPI's world."""

    def __init__(self, mpi: ModuleType, channel: Intracomm) -> None:
        self.rank = channel.rank
        self.size = channel.size
        self._mpi = mpi
        self._channel = channel
        self._lock = threading.Lock()
        self._owner: int | None = os.getpid()
        self._neighbours: dict[int, int] = {}
        atexit.register(self._leave)

    @property
    def is_open(self) -> bool:
        """False in a forked child, and once this rank has left."""
        return self._owner == os.getpid() and not self._mpi.Is_finalized()

    def exchange(
        self,
        label: bytes,
        peers: Sequence[int],
        outgoing: Sequence[NDArray[Any]] | NDArray[Any],
        incoming: NDArray[Any],
    ) -> None:
        """Send the bytes `outgoing[i]` to each other rank `peers[i]`, which fills `incoming[i]`."""
        if not self.is_open:
            raise RuntimeError(
                f"{_read_label(label)} needs the other ranks, which a forked child of "
                f"rank {self.rank} (or a rank that has left the job) cannot reach"
            )
        with self._lock:
            try:
                self._exchange(label, peers, outgoing, incoming)
            except BaseException as error:
                # Messages are in flight, so no later exchange could be trusted.
                self._fail(label, f"it was interrupted by {error!r}")

    def watch_neighbours(self) -> None:
        """Notice at once when a rank on this machine dies. Every rank must call this.

        The caller vouches that ranks on one machine share their process ids.
        """
        machine = self._channel.Split_type(self._mpi.COMM_TYPE_SHARED)
        self._neighbours = dict(machine.allgather((self.rank, os.getpid())))
        machine.Free()

    def abort(self, reason: str, status: int = 1) -> NoReturn:
        """End every rank."""
        _announce_end(reason)
        self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _exchange(
        self,
        label: bytes,
        peers: Sequence[int],
        outgoing: Sequence[NDArray[Any]] | NDArray[Any],
        incoming: NDArray[Any],
    ) -> None:
        channel = self._channel
        others = {peer: index for index, peer in enumerate(peers) if peer != self.rank}
        labels, arrivals, transfers = {}, {}, {}
        for peer, index in others.items():
            labels[peer] = bytearray(_LABEL_BYTES)
            arrivals[peer] = [channel.Irecv(labels[peer], peer, _LABEL_TAG)]
            transfers[peer] = [
                channel.Isend(label, peer, _LABEL_TAG),
                channel.Isend(outgoing[index], peer, _PAYLOAD_TAG),
            ]
        self._wait(label, arrivals)
        for peer, index in others.items():
            self._check(label, peer, labels[peer])
            transfers[peer].append(channel.Irecv(incoming[index], peer, _PAYLOAD_TAG))
        self._wait(label, transfers)

    def _check(self, label: bytes, peer: int, received: bytearray) -> None:
        if received == _FAREWELL:
            self._fail(label, f"rank {peer} has exited")
        if received != label:
            theirs = _read_label(received)
            same_text = theirs == _read_label(label)
            where = "brings other tensors to it" if same_text else f"is in {theirs}"
            self._fail(label, f"rank {peer} {where}")

    def _wait(self, label: bytes, requests: Mapping[int, list[Request]]) -> None:
        done = self._mpi.Request.Testall
        start = time.monotonic()
        late = list(requests)
        while late := [peer for peer in late if not done(requests[peer])]:
            waited = time.monotonic() - start
            if waited < _EAGER_SECONDS:
                os.sched_yield()
                continue
            if dead := [peer for peer in late if self._has_died(peer)]:
                self._fail(label, f"{_name_ranks(dead)} died")
            if waited > (limit := environment.timeout()):
                self._fail(
                    label,
                    f"{_name_ranks(late)} did not come within {limit:g} s "
                    f"({environment.TIMEOUT_VARIABLE})",
                )
            time.sleep(min(waited / 100, _LONGEST_NAP))

    def _has_died(self, peer: int) -> bool:
        if peer in self._neighbours:
            try:
                os.kill(self._neighbours[peer], 0)
            except ProcessLookupError:
                return True
        return False

    def _fail(self, label: bytes, cause: str) -> NoReturn:
        self.abort(f"rank {self.rank} is in {_read_label(label)}, but {cause}")

    def _leave(self) -> None:
        if not self.is_open:
            return
        self._owner = None
        requests = []
        for peer in set(range(self.size)) - {self.rank}:
            requests.append(self._channel.Isend(_FAREWELL, peer, _LABEL_TAG))
            requests.append(self._channel.Irecv(bytearray(_LABEL_BYTES), peer, _LABEL_TAG))
        # No deadline: another rank may evaluate or save for hours. MPI_Finalize would wait for it
        # too, but at the cost of a core.
        while not self._mpi.Request.Testall(requests):
            time.sleep(_LONGEST_NAP)


def _announce_end(reason: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os.write(2, f"mge-syncbn: {reason}. Ending the job.\n".encode())
    # The launcher drops output that it has not yet forwarded when the job ends.
    time.sleep(0.1)


def _name_ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


_joining = threading.Lock()


def current_job() -> Job | None:
    """The job that an MPI launcher started this process in. The first call waits for all ranks."""
    with _joining:
        return _join()


@functools.cache
def _join() -> Job | None:
    launched = environment.launched_rank_count()
    if launched is None:
        return None
    mpi, channel = _wait_for_every_rank_to_join()
    if channel.size < launched:
        raise RuntimeError(
            f"the launcher started {launched} ranks, but MPI sees {channel.size}: the launcher "
            "belongs to another MPI library than mpi4py uses. Start with `mge-syncbn run`."
        )
    return Job(mpi, channel)


def _wait_for_every_rank_to_join() -> tuple[ModuleType, Intracomm]:
    # MPI_Init holds the GIL while it waits, so only a native watchdog can end it. Its traceback
    # shows this function's name.
    seconds = min(environment.timeout(), threading.TIMEOUT_MAX / 2)
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        from mpi4py import MPI

        return MPI, MPI.COMM_WORLD.Dup()
    except ImportError as error:
        raise ImportError(
            "an MPI launcher started this process, but mpi4py cannot be imported, so its ranks "
            'cannot share statistics. Install the extra "mpi": pip install ".[mpi]"'
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()


def _end_the_job_on_uncaught_exceptions() -> None:
    report, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        job = _join() if _join.cache_info().currsize else None
        if job and job.is_open:
            job.abort(f"rank {job.rank} raised {kind.__name__}")
        if not job and os.getpid() == process:
            # Until a rank has joined, mpiexec ignores its exit status, but not a fatal signal.
            _announce_end(f"a rank raised {kind.__name__} before it joined")
            signal.raise_signal(signal.SIGKILL)

    sys.excepthook = hook


if (environment.launched_rank_count() or 0) > 1:
    _end_the_job_on_uncaught_exceptions()
