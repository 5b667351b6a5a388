"""Labelled messages between MPI ranks, as native code. Whatever goes wrong ends the job."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import IntEnum
from types import ModuleType

from mge_syncbn.codegen.abi import resident
from mge_syncbn.codegen.builder import F64, I8, I32, I64, PTR, VOID, Pointer, Value
from mge_syncbn.comm.environment import TIMEOUT_VARIABLE
from mge_syncbn.comm.mailbox import MailboxEmitter
from mge_syncbn.comm.native import Emitter, Word
from mge_syncbn.comm.protocol import DIGEST_BYTES, LABEL_BYTES, make_label

LABEL_TAG, PAYLOAD_TAG = 0, 1
FAREWELL = make_label("its exit")  # what a rank sends when it leaves, so that nobody waits for it
# The launcher drops output that it has not yet forwarded when the job ends.
LAST_WORDS_MICROSECONDS = 100_000

# The words that a round adds to its `State`: the bytes from one peer's outgoing message to the
# next, and the bytes left free between incoming ones. A layer's exchange leaves both at zero.
OUTGOING_STRIDE, INCOMING_GAP = Word.EXTRA, Word.EXTRA + 1


class Request(IntEnum):
    LABEL_IN = 0
    PAYLOAD_IN = 1
    LABEL_OUT = 2
    PAYLOAD_OUT = 3


PEER_WORDS = len(Request) + LABEL_BYTES // 8  # a peer's requests, then the label that it sent


class _InJob(Emitter):
    """An exchange whose failure aborts the job. `channel` is the job's private communicator."""

    timeout_name = TIMEOUT_VARIABLE

    def __init__(self, mpi: ModuleType, channel: int) -> None:
        super().__init__()
        self.mpi, self.library = mpi, ctypes.CDLL(mpi.__file__)
        self.channel = self.code.index(channel)

    def envelope(self, peer: Value, tag: int) -> tuple[Value, ...]:
        return self.int32(self.rank_of(peer)), self.int32(tag), self.channel

    def data(self, start: Pointer, length: Value | int) -> tuple[Pointer, Value, Value]:
        # Handles are ints in MPICH and pointers in Open MPI; a register holds either.
        return start, self.int32(length), self.code.index(self.mpi.BYTE.handle)

    def call_mpi(self, peer: Value, name: str, *arguments: Value | Pointer) -> None:
        status = self.call_in(self.library, name, *arguments)
        self.fail_if(status.differs(0), peer, "MPI failed to reach rank %ld")

    def fail_for_label(self, peer: Value, theirs: Pointer) -> None:
        farewell = self.code.pointer(self.code.index(resident(FAREWELL)), I8)
        self.fail_if(self.same_bytes(theirs, farewell, DIGEST_BYTES), peer, "rank %ld has exited")
        super().fail_for_label(peer, theirs)

    def give_up(self, report: Pointer) -> None:
        code, line = self.code, self.code.text("mge-syncbn: %s. Ending the job.\n")
        code.call_variadic("dprintf", (self.int32(2), line), (report,))
        code.call("usleep", I32, self.int32(LAST_WORDS_MICROSECONDS))
        world = code.index(self.mpi.COMM_WORLD.handle)
        self.call_in(self.library, "MPI_Abort", world, self.int32(1))
        code.call("_exit", VOID, self.int32(1))


class MailboxInJob(_InJob, MailboxEmitter):
    def check_peer(self, peer: Value, is_pending: Callable[[], Value]) -> None:
        """A peer that sends a label over MPI meanwhile is in another collective, or has exited."""
        code, envelope = self.code, self.envelope(peer, LABEL_TAG)
        has_sent, details = code.stack(I32), code.stack(I64, 8)
        self.call_mpi(peer, "MPI_Iprobe", *envelope, has_sent, details)
        with code.when(has_sent.load().differs(0) & is_pending()):
            theirs = code.stack(I8, LABEL_BYTES)
            self.call_mpi(peer, "MPI_Recv", *self.data(theirs, LABEL_BYTES), *envelope, details)
            self.fail_for_label(peer, theirs)
        super().check_peer(peer, is_pending)


class Round(_InJob):
    """An exchange over MPI. It gathers every rank's message, or adds them if asked for one row."""

    def load(self) -> int:
        code = self.code
        self._peers = code.growing_stack(I64, self.size * PEER_WORDS)
        with code.when(self.rows.equals(self.size)):
            self._all_to_all()
        with code.when(self.rows.differs(self.size)):
            self._add_along_tree()
        return super().load()

    def _all_to_all(self) -> None:
        code, state = self.code, self.state

        def rows(peer: Value) -> tuple[Pointer, Pointer]:
            sent = self.message + peer * state[OUTGOING_STRIDE]
            return sent, self.gathered + peer * (self.length + state[INCOMING_GAP])

        code.call("memcpy", PTR, *rows(self.own)[::-1], self.length)
        with code.loop(0, self.size) as peer, self._unless_own(peer):
            self._send(peer, rows(peer)[0])
        with code.loop(0, self.size) as peer, self._unless_own(peer):
            self._start_receiving(peer, rows(peer)[1])
        with (
            code.loop(0, self.size) as peer,
            self._unless_own(peer),
            code.loop(Request.PAYLOAD_IN, len(Request)) as request,
        ):
            self._finish(peer, request)

    def _add_along_tree(self) -> None:
        """Sums go up a binary tree and the total comes down, so a rank gets three messages at most.

        The message's own memory takes what the children send.
        """
        code, parent = self.code, (self.own - 1) // 2
        children = (self.own * 2 + 1, (self.own * 2 + 3).at_most(self.size))
        total, share = self.gathered.of(F64), self.message.of(F64)

        def receive(peer: Value, into: Pointer) -> None:
            self._start_receiving(peer, into)
            self._finish(peer, Request.PAYLOAD_IN)

        def finish_sending(peer: Value) -> None:
            with code.loop(Request.LABEL_OUT, len(Request)) as request:
                self._finish(peer, request)

        code.call("memcpy", PTR, self.gathered, self.message, self.length)
        with code.loop(*children) as child:
            receive(child, self.message)
            with code.loop(0, self.length // 8) as index:
                total[index] += share[index]
        with code.when(self.own > 0):
            self._send(parent, self.gathered)
            finish_sending(parent)
            receive(parent, self.gathered)
        with code.loop(*children) as child:
            self._send(child, self.gathered)
        with code.loop(*children) as child:
            finish_sending(child)

    def _unless_own(self, peer: Value) -> AbstractContextManager[None]:
        return self.code.when(peer.differs(self.own))

    def _request(self, peer: Value, request: Value | int) -> Pointer:
        return self._peers + (peer * PEER_WORDS + request)

    def _post(self, peer: Value, request: Request, start: Pointer, length: Value | int) -> None:
        is_label = request in (Request.LABEL_IN, Request.LABEL_OUT)
        name = "MPI_Isend" if request >= Request.LABEL_OUT else "MPI_Irecv"
        envelope = self.envelope(peer, LABEL_TAG if is_label else PAYLOAD_TAG)
        self.call_mpi(
            peer, name, *self.data(start, length), *envelope, self._request(peer, request)
        )

    def _send(self, peer: Value, payload: Pointer) -> None:
        text_bytes = self.code.call("strlen", I64, self.label + DIGEST_BYTES) + 1
        self._post(peer, Request.LABEL_OUT, self.label, text_bytes + DIGEST_BYTES)
        self._post(peer, Request.PAYLOAD_OUT, payload, self.length)

    def _start_receiving(self, peer: Value, payload: Pointer) -> None:
        """A payload is only received once its label has shown that it fits."""
        theirs = self._request(peer, len(Request)).of(I8)
        self._post(peer, Request.LABEL_IN, theirs, LABEL_BYTES)
        self._finish(peer, Request.LABEL_IN)
        with self.code.when(~self.same_bytes(theirs, self.label, DIGEST_BYTES)):
            self.fail_for_label(peer, theirs)
        self._post(peer, Request.PAYLOAD_IN, payload, self.length)

    def _finish(self, peer: Value, request: Value | int) -> None:
        code = self.code
        done, details = code.stack(I32), code.stack(I64, 8)

        def is_pending() -> Value:
            self.call_mpi(peer, "MPI_Test", self._request(peer, request), done, details)
            return done.load().equals(0)

        def check_peer() -> None:
            pid = self.state[peer * 2 + (Word.MEMBERS + 1)]
            with code.when(pid > 0):
                is_gone = code.call("kill", I32, self.int32(pid), self.int32(0)).differs(0)
                self.fail_if(is_gone, peer, "rank %ld died")

        self.wait(peer, is_pending, check_peer)
