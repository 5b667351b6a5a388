"""An operation compiled for one device and layout. Every front end runs its calls through this."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from mge_syncbn.codegen import runner
from mge_syncbn.codegen.abi import Entry, Status, pack_settings, pack_shape, resident
from mge_syncbn.comm.protocol import Transport, make_label
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.types import Buffer, Span
from mge_syncbn.passes.fuse import fuse
from mge_syncbn.passes.partition import Exchange
from mge_syncbn.runtime.kernel import Device, Kernel

if TYPE_CHECKING:
    from mge_syncbn.runtime.operation import Operation


class Call(NamedTuple):
    """What one call has besides its tensors. The calls of its derivatives share it."""

    shape: Sequence[int]  # of the full-size values
    numbers: Sequence[float] = ()
    transport: Transport[Any] | None = None  # None without other ranks
    caller: str = ""  # tells this layer from others that run the same operation
    groups: int = 1  # of channels, as in group norm

    @property
    def is_native(self) -> bool:
        return self.transport is not None and self.transport.address != 0


@dataclass(frozen=True, eq=False)
class Leg:
    """Steps that run without the framework's help.

    They may read all the buffers that exist by then, and the front end allocates what they write.
    """

    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    slots: tuple[int | None, ...]  # of the writes; None for messages and workspace
    segments: tuple[Graph, ...]
    table: int  # for the runner; zero without a device
    message: int | None  # the buffer that the framework exchanges afterwards


Launch = Callable[["Program", Leg, list[Any], Call], Sequence[Any]]


@functools.cache
def _label(caller: str, subject: str, direction: str, channels: int, detail: str) -> bytes:
    named = f"{caller} ({subject})" if caller else subject
    return make_label(f"the {direction} pass of {named} with {channels} channels", detail)


class Program:
    """With `is_native`, exchanges are steps and there is one leg. Otherwise each ends a leg.

    Without a device nothing is compiled: the front end computes each leg's segment in its own way.
    """

    def __init__(
        self, operation: Operation, device: Device | None, layout: Layout, is_native: bool
    ) -> None:
        self.operation, self.device, self.layout = operation, device, layout
        self._is_native = is_native
        # Transports add only float64, and without a device messages are float32.
        self._may_add = device is not None and operation.is_additive
        meanings = [step.meaning for step in operation.steps if isinstance(step, Exchange)]
        self._detail = f"{meanings} {operation.source.detail}"
        self._runner = Entry(runner.runner() if device else 0)
        self.legs: list[Leg] = []
        buffers, steps = operation.operands, []
        for step in operation.steps:
            if isinstance(step, Graph) or is_native:
                steps.append(step)
            else:
                self.legs.append(leg := self._leg(buffers, steps, step.message))
                buffers, steps = (*buffers, *leg.writes, step.gathered), []
        if steps:
            self.legs.append(leg := self._leg(buffers, steps, None))
            buffers += leg.writes
        self._pick_slots = itemgetter(*map(buffers.index, operation.slots))

    def _kernels(self, segment: Graph) -> list[tuple[Graph, Kernel]]:
        if self.device is None:
            return []
        return [(fused.graph, self.device.compile(fused)) for fused in fuse(segment, self.layout)]

    def _leg(
        self, reads: tuple[Buffer, ...], steps: list[Graph | Exchange], message: Buffer | None
    ) -> Leg:
        segments = tuple(step for step in steps if isinstance(step, Graph))
        exchanges = [step for step in steps if isinstance(step, Exchange)]
        inner = {step.message: runner.MESSAGE for step in exchanges}
        inner |= {step.gathered: runner.GATHERED for step in exchanges}
        kernels = {segment: self._kernels(segment) for segment in segments}
        made = [buffer for segment in segments for buffer in segment.outputs]
        for graph, kernel in itertools.chain(*kernels.values()):
            made += graph.outputs + kernel.workspace
        writes = tuple(buffer for buffer in dict.fromkeys(made) if buffer not in inner)
        index = {buffer: k for k, buffer in enumerate(reads + writes)} | inner

        def native(step: Graph | Exchange) -> Iterator[runner.Step]:
            if isinstance(step, Exchange):
                yield runner.exchange_step(step.message.span)
                return
            for graph, (address, context, workspace) in kernels[step]:
                own = graph.inputs + graph.outputs + workspace
                yield runner.Step(address, context, tuple(map(index.__getitem__, own)))

        room = sum((step.message.span for step in exchanges), Span())
        table = runner.table(itertools.chain(*map(native, steps)), room) if self.device else 0
        slots = tuple(map({buffer: k for k, buffer in enumerate(self.operation.slots)}.get, writes))
        sent = None if message is None else index[message]
        return Leg(reads, writes, slots, segments, table, sent)

    def run(self, call: Call, operands: Sequence[Any], launch: Launch) -> tuple[Any, ...]:
        """Returns the operation's slots. `launch` takes a leg's reads, and gives its writes."""
        buffers, transport = [*operands], call.transport
        for leg in self.legs:
            if transport and self._is_native:
                with transport.turn(self.label(call)):
                    buffers += launch(self, leg, buffers, call)
            else:
                buffers += launch(self, leg, buffers, call)
            if transport and leg.message is not None:
                message = buffers[leg.message]
                buffers.append(transport.exchange(message, self.label(call), self.rows(call)))
        return self._pick_slots(buffers)

    def start(self, leg: Leg, addresses: Sequence[int], call: Call, stream: int = 0) -> None:
        """Run a leg on this thread. `addresses` are those of its reads, then its writes."""
        buffers = struct.pack(f"{len(addresses)}P", *addresses)
        arguments = pack_shape(call.shape) + self.settings(call)
        if status := self._runner(buffers, arguments, stream, leg.table):
            raise self.error(status, call)

    def settings(self, call: Call) -> bytes:
        """The arguments of a call that follow its shape."""
        return pack_settings(*self.words(call), call.numbers)

    def words(self, call: Call) -> tuple[int, int, int, int, int]:
        """The settings but for `call.numbers`: groups, rows, workers, transport and label."""
        assert self.device is not None
        workers, transport = self.device.workers, call.transport
        if transport is None:
            return call.groups, 1, workers, 0, 0
        if not self._is_native:
            return call.groups, self.rows(call), workers, 0, 0
        return call.groups, self.rows(call), workers, transport.address, resident(self.label(call))

    def rows(self, call: Call) -> int:
        """How many rows a gathered pack has: one for each rank, or one if they are added."""
        transport = call.transport
        if transport is None or (self._may_add and transport.adds):
            return 1
        return transport.size

    def label(self, call: Call) -> bytes:
        source, direction = self.operation.source, self.operation.direction
        return _label(call.caller, source.subject, direction, call.shape[1], self._detail)

    def error(self, status: int, call: Call) -> BaseException:
        if status == Status.OUT_OF_MEMORY:
            return MemoryError("no memory for a kernel's per-channel scratch space")
        source = call.transport if status == Status.EXCHANGE_FAILED else None
        assert self.device is not None
        return source.error() if source else self.device.error(status)
