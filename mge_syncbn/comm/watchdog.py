"""End the process if a call that holds the GIL takes too long, which no Python thread could do.

faulthandler has such a timer, but only one, and that may be the user's.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY, resident
from mge_syncbn.codegen.builder import I32, I64, PTR, VOID, Code

_TICK_MICROSECONDS = 10_000


@functools.cache
def _watch() -> int:
    """The watchdog thread. It takes three words: ticks to wait, a stop flag, and its last words."""
    code = Code(ir.Module(), ENTRY, I64, PTR)
    (words,) = code.parameters
    with code.loop(0, words[0]):
        code.call("usleep", I32, code.constant(I32, _TICK_MICROSECONDS))
        with code.when((words + 1).load_acquire() > 0):
            code.ret(code.index(0))
    code.call_variadic("dprintf", (code.constant(I32, 2), code.text("%s\n")), (words[2],))
    code.call("_exit", VOID, code.constant(I32, 1))
    code.ret(code.index(0))
    return jit.load(code.function.module, ENTRY)


@contextmanager
def deadline(seconds: float, last_words: str) -> Iterator[None]:
    ticks = int(min(seconds * 1e6 / _TICK_MICROSECONDS, 2**62)) + 1
    words = (ctypes.c_int64 * 3)(ticks, 0, resident(last_words.encode()))
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    if error := libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(_watch()), words):
        raise OSError(error, "cannot start a thread")
    try:
        yield
    finally:
        words[1] = 1
        libc.pthread_join(thread, None)
