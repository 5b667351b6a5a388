"""This process's place in an MPI job: joining it, exchanging messages, and leaving it.

MPI's own collectives trust their callers: with unequal lengths they return half-filled buffers,
and a late one cannot say whom it waits for. So an exchange is one round of messages between
peers, each behind a label that says what it is for. A rank that leaves sends a last label, so
nobody waits for it. Whatever goes wrong ends the job, since the other ranks cannot go on.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from mge_syncbn.comm import environment
from mge_syncbn.comm.mpi_round import (
    FAREWELL,
    INCOMING_GAP,
    LABEL_TAG,
    LAST_WORDS_MICROSECONDS,
    OUTGOING_STRIDE,
    MailboxInJob,
    Round,
)
from mge_syncbn.comm.native import LONGEST_NAP_MICROSECONDS, State
from mge_syncbn.comm.protocol import LABEL_BYTES, NativeExchange, text_of
from mge_syncbn.comm.watchdog import deadline

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MOST_BYTES = 1 << 30  # MPI counts in ints


class Job:
    """A private channel to every other rank. Ranks are numbered as in MPI's world."""

    def __init__(self, mpi: ModuleType, channel: Intracomm) -> None:
        self.rank = channel.rank
        self.size = channel.size
        self._mpi = mpi
        self._channel = channel
        self._lock = threading.RLock()  # a signal handler may come to exchange too
        self._owner: int | None = os.getpid()
        self._neighbours: dict[int, int] = {}
        self._queued: tuple[object, Callable[[], None]] | None = None
        self._round, self._mailbox = Round(mpi, channel.handle).load(), 0
        # mpi4py asks for this by default, but a script may have started MPI with less.
        self.allows_threads: bool = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        atexit.register(self._leave)
        # A script may call MPI.Finalize itself, which begins by deleting these attributes.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), None)

    @property
    def is_open(self) -> bool:
        """False in a forked child, and once this rank has left."""
        return self._owner == os.getpid() and not self._mpi.Is_finalized()

    def round_state(self, members: Sequence[int]) -> State:
        """The state of a `Round` among these ranks."""
        pids = [self._neighbours.get(member, 0) for member in members]
        return State(self._round, members.index(self.rank), members, pids)

    def mailbox_function(self) -> int:
        self._mailbox = self._mailbox or MailboxInJob(self._mpi, self._channel.handle).load()
        return self._mailbox

    @contextlib.contextmanager
    def turn(
        self, label: bytes, caller: object, finish: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Hold the right to exchange, after any other caller's queued exchanges have run.

        A caller that only queues its exchanges passes `finish`, which waits for them.
        """
        if not self.is_open:
            raise RuntimeError(
                f"{text_of(label)} needs the other ranks, which a forked child of "
                f"rank {self.rank} (or a rank that has left the job) cannot reach"
            )
        with self._lock:
            if self._queued and self._queued[0] != caller:
                self._queued[1]()
            self._queued = None if finish is None else (caller, finish)
            _flush_output()  # a failing round ends the process without Python
            yield

    def finish_queued(self) -> None:
        """Wait for queued exchanges at exit. Python ignores exceptions there, so they abort."""
        if self.is_open:
            try:
                with self.turn(FAREWELL, self):
                    pass
            except Exception as error:
                self.abort(f"work that rank {self.rank} had queued failed: {error}")

    def exchange(
        self, label: bytes, peers: Sequence[int], outgoing: NDArray[Any], incoming: NDArray[Any]
    ) -> None:
        """Send the bytes `outgoing[i]` to each rank `peers[i]`, which fills `incoming[i]`."""
        length, state = incoming.shape[1], self.round_state(peers)
        state.set_timeout(environment.timeout())
        with self.turn(label, self):
            for start in range(0, max(length, 1), _MOST_BYTES):
                piece = min(length - start, _MOST_BYTES)
                state.words[OUTGOING_STRIDE] = outgoing.strides[0]
                state.words[INCOMING_GAP] = incoming.strides[0] - piece
                data = (outgoing.ctypes.data + start, incoming.ctypes.data + start)
                NativeExchange(self._round)(state.address, label, *data, piece, len(peers))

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

    def _leave(self) -> None:
        if not self.is_open:
            return
        self.finish_queued()
        self._owner = None
        requests = []
        for peer in set(range(self.size)) - {self.rank}:
            requests.append(self._channel.Isend(FAREWELL, peer, LABEL_TAG))
            requests.append(self._channel.Irecv(bytearray(LABEL_BYTES), peer, LABEL_TAG))
        # No deadline: another rank may evaluate or save for hours. MPI_Finalize would wait for it
        # too, but at the cost of a core.
        while not self._mpi.Request.Testall(requests):
            time.sleep(LONGEST_NAP_MICROSECONDS / 1e6)


def _flush_output() -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()


def _announce_end(reason: str) -> None:
    _flush_output()
    os.write(2, f"mge-syncbn: {reason}. Ending the job.\n".encode())
    time.sleep(LAST_WORDS_MICROSECONDS / 1e6)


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
    _unlink_mpichs_memory()
    return Job(mpi, channel)


def _unlink_mpichs_memory() -> None:
    """All ranks have mapped it by now. MPICH would unlink it at a normal exit only."""
    for name in re.findall(rb"(/dev/shm/mpich_shm_\w+)\n", Path("/proc/self/maps").read_bytes()):
        Path(name.decode()).unlink(missing_ok=True)


def _wait_for_every_rank_to_join() -> tuple[ModuleType, Intracomm]:
    seconds = environment.timeout()
    late = (
        f"mge-syncbn: not every rank joined within {seconds:g} s ({environment.TIMEOUT_VARIABLE})"
    )
    try:
        with deadline(seconds, late):  # MPI_Init holds the GIL while it waits
            from mpi4py import MPI

            return MPI, MPI.COMM_WORLD.Dup()
    except ImportError as error:
        raise ImportError(
            "an MPI launcher started this process, but mpi4py cannot be imported, so its ranks "
            'cannot share statistics. Install the extra "mpi": pip install ".[mpi]"'
        ) from error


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
