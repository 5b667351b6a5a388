"""The runner: the one native function that takes a call through the steps of its program.

It is an entry point like any step. Its context is a table of 64-bit words: a `Span` with room
for any message, then for each step its entry, its context, its number of buffers and their indices
among the call's buffers, and last a zero.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from llvmlite import ir

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY, Argument, Status, entry_function, resident
from mge_syncbn.codegen.builder import I32, I64, PTR, VOID, Pointer, Value, Variable
from mge_syncbn.ir.types import Span

# The indices of two buffers that never leave the runner, so that no framework has to allocate them.
MESSAGE, GATHERED = -1, -2
_WORD_BYTES = 8


class Step(NamedTuple):
    entry: int
    context: int
    buffers: tuple[int, ...]


def table(steps: Iterable[Step], room: Span) -> int:
    rows = ((entry, context, len(buffers), *buffers) for entry, context, buffers in steps)
    words = (word for row in rows for word in row)
    return resident((room.values, room.scalars, *words, 0))


def exchange_step(message: Span, buffers: tuple[int, int]) -> Step:
    return Step(_exchange(), resident((message.values, message.scalars)), buffers)


def _bytes_of(span: Pointer, arguments: Pointer) -> Value:
    return (span[0] * arguments[Argument.SHAPE + 1] + span[1]) * _WORD_BYTES


@functools.cache
def _exchange() -> int:
    """A step that hands its message to the call's transport."""
    code = entry_function(ir.Module())
    buffers, arguments, _, span = code.parameters
    transport = code.pointer(arguments[Argument.TRANSPORT], I64)
    addresses = (arguments[Argument.LABEL], buffers[0], buffers[1])
    sizes = (_bytes_of(span, arguments), arguments[Argument.ROWS])
    code.ret(code.call(transport[0], I32, transport, *addresses, *sizes))
    return jit.load(code.function.module, ENTRY)


@functools.cache
def runner() -> int:
    """Its address. It stops at the first step that fails, and returns that step's status."""
    code = entry_function(ir.Module())
    buffers, arguments, stream, words = code.parameters
    message_bytes = _bytes_of(words, arguments)
    message = code.call("malloc", PTR, message_bytes * (arguments[Argument.ROWS] + 1) + 1).address()
    failed = message.equals(0).select(Status.OUT_OF_MEMORY, Status.DONE)
    status, position = Variable(failed.to(I32)), Variable(code.index(2))
    with code.repeat(lambda: status.value.equals(Status.DONE) & words[position.value].differs(0)):
        step = words + position.value
        count, indices = step[2], step + 3
        own = code.growing_stack(I64, count)
        with code.loop(0, count) as k:
            index = indices[k]
            inner = index.equals(MESSAGE).select(message, message + message_bytes)
            own[k] = (index < 0).select(inner, buffers[index.at_least(0)])
        status.value = code.call(step[0], I32, own, arguments, stream, step[1])
        position.value += count + 3
    code.call("free", VOID, code.pointer(message, I64))
    code.ret(status.value)
    return jit.load(code.function.module, ENTRY)
