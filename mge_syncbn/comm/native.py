"""What the exchanges in generated code share: their state, how they wait, and how they fail.

They are native because MegEngine's CPU queue calls them, and MegEngine holds the GIL while it waits
for that queue.
"""

import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from llvmlite import ir

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY, Status
from mge_syncbn.codegen.builder import F64, I8, I32, I64, PTR, Code, Pointer, Value, Variable
from mge_syncbn.comm.protocol import DIGEST_BYTES

# A rank that waits spins, then yields its core, then naps for a hundredth of the time so far. Only
# a nap lets the system move another thread to the core, such as one that holds up the peer.
SPINS = 300
YIELDING_MICROSECONDS = 200
TRUSTING_MICROSECONDS = 20_000  # before it asks whether the peer will ever come
LONGEST_NAP_MICROSECONDS = 10_000
REPORT_BYTES = 1024


class Word(IntEnum):
    """The 64-bit words of a transport's state. Two more follow for each member: rank and pid."""

    FUNCTION = 0
    OWN = 1  # this rank's place among the members
    SIZE = 2
    TIMEOUT_MICROSECONDS = 3
    MAIN_THREAD = 4  # the one that handles Python's signals
    CALLBACK = 5  # a Python function that a long wait calls, or that is the exchange; or zero
    INTERRUPTION = 6  # the type, value and traceback of what that or a signal handler raised
    REPORT = 9  # text that says why an exchange failed
    EXTRA = REPORT + REPORT_BYTES // 8  # four words, which each kind of exchange uses in its way
    MEMBERS = EXTRA + 4


class State:
    """The memory that Python shares with a native exchange, laid out as `Word` says.

    `members` are ranks as the user numbers them. A pid is zero where it is not known.
    """

    def __init__(
        self, function: int, own: int, members: Sequence[int], pids: Sequence[int] = ()
    ) -> None:
        self.words = (ctypes.c_int64 * (Word.MEMBERS + 2 * len(members)))()
        self.address = ctypes.addressof(self.words)
        self.words[: Word.TIMEOUT_MICROSECONDS] = [function, own, len(members)]
        self.words[Word.MAIN_THREAD] = threading.main_thread().ident or 0
        self.words[Word.MEMBERS :: 2] = [*members]
        self.words[Word.MEMBERS + 1 :: 2] = [*pids] or [0] * len(members)

    def set_timeout(self, seconds: float) -> None:
        self.words[Word.TIMEOUT_MICROSECONDS] = int(min(seconds * 1e6, 2**62))

    def follow_timeout(self, seconds: Callable[[], float]) -> None:
        """Ask for the timeout only during a long wait. Any thread that waits must be Python's."""
        state = weakref.proxy(self)
        self.set_callback(lambda: state.set_timeout(seconds()))

    def set_callback(self, function: Callable[[], object]) -> None:
        self._callback, self.words[Word.CALLBACK] = function, id(function)

    def error(self) -> BaseException:
        raised = self.words[Word.INTERRUPTION : Word.REPORT]
        self.words[Word.INTERRUPTION] = 0
        try:
            if raised[0]:
                ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, raised))
        except BaseException as interruption:
            return interruption
        report = ctypes.string_at(self.address + 8 * Word.REPORT)
        return RuntimeError(f"mge-syncbn: {report.decode(errors='replace')}")


class Emitter:
    """Writes a `NativeExchange`. Peers are given by their place among the members."""

    timeout_name = "the group's timeout"

    def __init__(self) -> None:
        self.code = code = Code(ir.Module(), ENTRY, I32, PTR, PTR, PTR, PTR, I64, I64)
        self.state, label, message, gathered, self.length, self.rows = code.parameters
        self.label, self.message, self.gathered = (p.of(I8) for p in (label, message, gathered))
        self.own, self.size = self.state[Word.OWN], self.state[Word.SIZE]

    def load(self) -> int:
        self.code.ret(self.int32(Status.DONE))
        return jit.load(self.code.function.module, ENTRY)

    def int32(self, number: Value | int) -> Value:
        return self.code.index(number).to(I32)

    def rank_of(self, peer: Value) -> Value:
        return self.state[peer * 2 + Word.MEMBERS]

    def call_in(
        self, library: ctypes.CDLL, name: str, *arguments: Value | Pointer, result: ir.Type = I32
    ) -> Any:
        address = ctypes.c_size_t.from_buffer(getattr(library, name)).value
        return self.code.call(self.code.index(address), result, *arguments)

    def _now(self) -> Value:
        clock = self.code.stack(I64, 2)
        self.code.call("clock_gettime", I32, self.int32(time.CLOCK_MONOTONIC), clock)
        return clock[0] * 1_000_000 + clock[1] // 1000

    def wait(
        self, peer: Value, is_pending: Callable[[], Value], check_peer: Callable[[], None]
    ) -> None:
        """`check_peer` fails if it finds that `peer` will never come."""
        code = self.code
        polls, start = Variable(code.index(0)), Variable(code.index(0))
        with code.repeat(is_pending):
            polls.value += 1
            with code.when(polls.value.equals(SPINS)):
                start.value = self._now()
            with code.when(polls.value > SPINS):
                code.call("sched_yield", I32)
                waited = self._now() - start.value
                with code.when(waited > TRUSTING_MICROSECONDS):
                    check_peer()
                    self._check_patience(peer, waited)
                with code.when(waited > YIELDING_MICROSECONDS):
                    nap = (waited // 100).at_most(LONGEST_NAP_MICROSECONDS)
                    code.call("usleep", I32, self.int32(nap))

    def _check_patience(self, peer: Value, waited: Value) -> None:
        code, state = self.code, self.state
        is_main = code.call("pthread_self", I64).equals(state[Word.MAIN_THREAD])
        with code.when(is_main | state[Word.CALLBACK].differs(0)):
            self.fail_if(self.visit_python(), peer, "a signal interrupted its wait for rank %ld")
        limit = state[Word.TIMEOUT_MICROSECONDS]
        late = f"rank %ld did not come within %g s ({self.timeout_name})"
        self.fail_if(waited > limit, peer, late, limit.to(F64) / 1e6)

    def visit_python(self) -> Value:
        """Run its signal handlers and `CALLBACK`, and say whether one of them raised."""
        code, python = self.code, functools.partial(self.call_in, ctypes.pythonapi)
        gil, function = python("PyGILState_Ensure"), self.state[Word.CALLBACK]
        with code.when(python("PyErr_CheckSignals").equals(0) & function.differs(0)):
            python("Py_DecRef", python("PyObject_CallNoArgs", function, result=I64))
        python("PyErr_Fetch", *(self.state + (Word.INTERRUPTION + k) for k in range(3)))
        python("PyGILState_Release", gil)
        return self.state[Word.INTERRUPTION].differs(0)

    def same_bytes(self, a: Pointer, b: Pointer, count: int) -> Value:
        return self.code.call("memcmp", I32, a, b, self.code.index(count)).equals(0)

    def fail_for_label(self, peer: Value, theirs: Pointer) -> None:
        """Report a peer whose label or length differs from this rank's."""
        texts = (theirs + DIGEST_BYTES, self.label + DIGEST_BYTES)
        reads_alike = self.code.call("strcmp", I32, *texts).equals(0)
        self.fail_if(reads_alike, peer, "rank %ld brings other tensors to it")
        self.fail_if(~reads_alike, peer, "rank %ld is in %s", texts[0])

    def fail_if(self, condition: Value, peer: Value, cause: str, *details: Value | Pointer) -> None:
        """`cause` is a printf format of the peer's rank, then the `details`."""
        code, report = self.code, (self.state + Word.REPORT).of(I8)
        with code.when(condition):
            fixed = (report, code.index(REPORT_BYTES), code.text(f"rank %ld is in %s, but {cause}"))
            values = (self.rank_of(self.own), self.label + DIGEST_BYTES, self.rank_of(peer))
            code.call_variadic("snprintf", fixed, (*values, *details))
            self.give_up(report)

    def give_up(self, report: Pointer) -> None:
        self.code.ret(self.int32(Status.EXCHANGE_FAILED))


@functools.cache
def exchange_in_python() -> int:
    """A `NativeExchange` that leaves it all to `CALLBACK`. ctypes would swallow a Ctrl-C."""
    emitter = Emitter()
    with emitter.code.when(emitter.visit_python()):
        emitter.code.ret(emitter.int32(Status.EXCHANGE_FAILED))
    return emitter.load()
