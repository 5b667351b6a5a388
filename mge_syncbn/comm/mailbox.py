"""Ranks of one host exchange through shared memory, in generated code.

Each rank has two slots, which it uses in turn: it fills one, publishes its sequence number with a
release store, and reads its peers' slots after acquire loads. It cannot get two rounds ahead, since
each round waits for every peer, so no slot is overwritten while a peer still reads it.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import secrets
import struct
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from mge_syncbn.codegen.builder import I8, I16, I32, I64, PTR, Pointer, Value
from mge_syncbn.comm.memory_file import memory_file
from mge_syncbn.comm.native import Emitter, State, Word
from mge_syncbn.comm.protocol import DIGEST_BYTES, LABEL_BYTES, NativeExchange, make_label

ROOM = 1 << 17  # bytes of a message that one round carries
# The length that a rank sends once it has run out of data. Its peers then read zeros, whatever
# their label.
STANDING_IN = -1

# Gives every rank's bytes, in rank order.
Gather = Callable[[bytes], Sequence[bytes]]


class Slot(IntEnum):
    """Offsets in bytes. The sequence number, the length and the digest share one cache line."""

    SEQUENCE = 0
    LENGTH = 8
    LABEL = 16
    MESSAGE = -(-(LABEL + LABEL_BYTES) // 64) * 64
    END = MESSAGE + ROOM


# The words that a mailbox adds to its `State`. MET_OTHERS says whether any rank brought a message.
MEMORY, DESCRIPTOR, ROUNDS, MET_OTHERS = (Word.EXTRA + k for k in range(4))
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class MailboxEmitter(Emitter):
    def load(self) -> int:
        code, state = self.code, self.state
        abandoned = "an earlier exchange was abandoned, so rank %ld is out of step with its group"
        self.fail_if(state[MEMORY].equals(0), self.own, abandoned)
        with code.loop(0, self.length.at_least(1), ROOM) as start:
            sequence = state[ROUNDS] + 1
            state[ROUNDS] = sequence
            self._round(sequence, start, (self.length - start).at_most(ROOM).at_least(0))
        return super().load()

    def _slot(self, member: Value, sequence: Value) -> Pointer:
        return self.code.pointer(self.state[MEMORY], I8) + (member * 2 + sequence % 2) * Slot.END

    def _round(self, sequence: Value, start: Value, count: Value) -> None:
        code, state, mine = self.code, self.state, self._slot(self.own, sequence)
        (mine + Slot.LENGTH).of(I64).store(self.length)
        code.call("memcpy", PTR, mine + Slot.LABEL, self.label, code.index(LABEL_BYTES))
        code.call("memcpy", PTR, mine + Slot.MESSAGE, self.message + start, count)
        (mine + Slot.SEQUENCE).of(I64).store_release(sequence)

        # A failed wait leaves this rank out of step. So MEMORY is zero, which marks the mailbox as
        # abandoned, until the wait has succeeded.
        memory = state[MEMORY]
        slots = code.pointer(memory, I8) + sequence % 2 * Slot.END
        state[MEMORY], state[MET_OTHERS] = code.index(0), code.index(0)
        with code.loop(0, self.size) as peer:
            published = (slots + (peer * (2 * Slot.END) + Slot.SEQUENCE)).of(I64)

            def is_pending() -> Value:
                return published.load_acquire() < sequence

            self.wait(peer, is_pending, functools.partial(self.check_peer, peer, is_pending))
        state[MEMORY] = memory

        with code.loop(0, self.size) as peer:
            theirs, row = self._slot(peer, sequence), self.gathered + (peer * self.length + start)
            length = (theirs + Slot.LENGTH).of(I64).load()
            with code.when(length.equals(STANDING_IN)):
                code.call("memset", PTR, row, self.int32(0), count)
            with code.when(length.differs(STANDING_IN)):
                state[MET_OTHERS] = code.index(1)
                label = theirs + Slot.LABEL
                agrees = length.equals(self.length) & self.same_bytes(
                    label, self.label, DIGEST_BYTES
                )
                with code.when(~agrees & self.length.differs(STANDING_IN)):
                    self.fail_for_label(peer, label)
                code.call("memcpy", PTR, row, theirs + Slot.MESSAGE, count)

    def check_peer(self, peer: Value, is_pending: Callable[[], Value]) -> None:
        """Each rank locks one byte of the memory's file. The system unlocks it when the rank ends.

        The slot is read again afterwards, since the peer may have come and gone meanwhile.
        """
        code = self.code
        query = code.stack(I64, _FLOCK.size // 8)
        for index, word in enumerate((code.index(fcntl.F_WRLCK), peer, code.index(1))):
            query[index] = word
        fixed = (self.int32(self.state[DESCRIPTOR]), self.int32(fcntl.F_GETLK))
        code.call_variadic("fcntl", fixed, (query,))
        is_unlocked = query.of(I16).load().to(I32).equals(fcntl.F_UNLCK)
        self.fail_if(is_unlocked & is_pending(), peer, "rank %ld died or left the group")


@functools.cache
def exchange_function() -> int:
    return MailboxEmitter().load()


class Mailbox(State):
    def __init__(self, own: int, members: Sequence[int], descriptor: int) -> None:
        super().__init__(0, own, members)
        self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        self.words[MEMORY], self.words[DESCRIPTOR] = self._memory.ctypes.data, descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, own)
        self.leave = weakref.finalize(self, os.close, descriptor)
        self.leave.atexit = False  # a framework's queue may still hold exchanges

    def stand_in(self) -> bool:
        """Bring zeros to one round, and say whether any rank brought a real message."""
        exchange = NativeExchange(self.words[Word.FUNCTION])
        label = make_label("a wait for the others to run out of data")
        if exchange(self.address, label, label, label, STANDING_IN, 0):  # no message is touched
            raise self.error()
        return bool(self.words[MET_OTHERS])

    def error(self) -> BaseException:
        if not self.words[MEMORY]:
            self.leave()  # so that no peer waits for this rank
        return super().error()

    def sees_every_peer(self) -> bool:
        """False if locks do not work here, or if the group is a fake one with no other process."""

        def is_locked(member: int) -> bool:
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, member, 1, 0)
            answer = fcntl.fcntl(self.words[DESCRIPTOR], fcntl.F_GETLK, query)
            return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

        return sum(map(is_locked, range(self.words[Word.SIZE]))) == self.words[Word.SIZE] - 1


_INVITATION = struct.Struct("qq32s")  # the first rank's pid, its descriptor, and a token


def _create(token: str, ranks: int) -> int:
    """The memory has no name in any file system, so a job leaves nothing however it ends."""
    descriptor = memory_file(f"mge-syncbn-{token}")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, 2 * ranks * Slot.END)
    return descriptor


def _accept(invitation: bytes) -> int:
    """Only a process of the same user, on the same host, finds the token behind this link."""
    pid, descriptor, token = _INVITATION.unpack(invitation)
    link = f"/proc/{pid}/fd/{descriptor}"
    if os.readlink(link) != f"/memfd:mge-syncbn-{token.decode()} (deleted)":
        raise FileNotFoundError(link)
    return os.open(link, os.O_RDWR)


def open_mailbox(
    gather: Gather, function: Callable[[], int], own: int, members: Sequence[int]
) -> Mailbox | None:
    """Every rank of a group calls this, and all get a mailbox or none does."""
    token, descriptor, mailbox = secrets.token_hex(16), -1, None
    with contextlib.suppress(OSError):
        descriptor = _create(token, len(members)) if own == 0 else -1
    invitation = gather(_INVITATION.pack(os.getpid(), descriptor, token.encode()))[0]
    with contextlib.suppress(OSError):
        mailbox = Mailbox(own, members, descriptor if own == 0 else _accept(invitation))
    gather(b"\0")  # after this, every rank that could attach holds its lock
    is_ready = mailbox is not None and mailbox.sees_every_peer()
    if not all(answer[0] for answer in gather(bytes([is_ready]))) or mailbox is None:
        return None
    mailbox.words[Word.FUNCTION] = function()
    return mailbox
