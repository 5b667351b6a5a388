"""An operation compiled for one device and layout. Every front end runs its calls through this."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from mge_syncbn.codegen import runner
from mge_syncbn.codegen.abi import Entry, Status, pack_settings, pack_shape, resident
from mge_syncbn.comm.protocol import Courier, Delivery, Reducer, Transport, make_label
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.types import Buffer, Span
from mge_syncbn.passes.fuse import fuse
from mge_syncbn.passes.headers import with_headers
from mge_syncbn.passes.messages import with_additive_messages, with_totals_delivered
from mge_syncbn.passes.partition import Exchange, Step
from mge_syncbn.runtime.kernel import Device, Kernel

if TYPE_CHECKING:
    from mge_syncbn.runtime.operation import Operation

# All that a program depends on in a transport: whether it is native, and its delivery.
Carriage = tuple[bool, Delivery]


class Call(NamedTuple):
    """What one call has besides its tensors. The calls of its derivatives share it."""

    shape: Sequence[int]  # of the full-size values
    numbers: Sequence[float] = ()
    transport: Transport | None = None  # None without other ranks
    caller: str = ""  # tells this layer from others that run the same operation
    groups: int = 1  # of channels, as in group norm

    @property
    def carriage(self) -> Carriage:
        transport = self.transport
        return (transport.address != 0, transport.delivery) if transport else (False, Delivery.ROWS)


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
    reduction: Graph | None  # of that exchange


_REWRITES = {
    Delivery.SUM: with_additive_messages,
    Delivery.HEADED_SUM: with_additive_messages,
    Delivery.TOTALS: with_totals_delivered,
}

Launch = Callable[["Program", Leg, list[Any], Call], Sequence[Any]]


@functools.cache
def _label(caller: str, subject: str, direction: str, channels: int, detail: str) -> bytes:
    named = f"{caller} ({subject})" if caller else subject
    return make_label(f"the {direction} pass of {named} with {channels} channels", detail)


class Program:
    """With a native transport, exchanges are steps and there is one leg. Otherwise each ends a leg.

    Without a device nothing is compiled: the front end computes each leg's segment in its own way.
    """

    def __init__(
        self, operation: Operation, device: Device | None, layout: Layout, carriage: Carriage
    ) -> None:
        self.operation, self.device, self.layout = operation, device, layout
        is_native, delivery = carriage
        self._is_native = is_native and device is not None
        meanings = [step.meaning for step in operation.steps if isinstance(step, Exchange)]
        # Without a device a message may have another dtype.
        self._detail = f"{meanings} {operation.source.detail} {device is None}"
        rewrite = _REWRITES.get(delivery) if meanings else None
        rewritten = rewrite(operation.steps) if rewrite else None
        self._has_one_row = rewritten is not None
        self._runner = Entry(runner.runner() if device else 0)
        self.legs: list[Leg] = []
        self.steps: Sequence[Step] = rewritten or operation.steps
        self.lent: list[tuple[Buffer, Buffer]] = []  # the transport's, which follow the operands
        self.own_numbers = 0  # of a call's, before those of a transport that lends
        if meanings and delivery is Delivery.HEADED_SUM:
            self.steps, self.own_numbers, self.lent = with_headers(self.steps)
        buffers, steps = (*operation.operands, *(first for first, _ in self.lent)), []
        for step in self.steps:
            if isinstance(step, Graph) or self._is_native:
                steps.append(step)
            else:
                self.legs.append(leg := self._leg(buffers, steps, step))
                buffers, steps = (*buffers, *leg.writes, *step.outputs), []
        if steps:
            self.legs.append(leg := self._leg(buffers, steps, None))
            buffers += leg.writes
        self.pick_slots = itemgetter(*map(buffers.index, operation.slots))

    def _kernels(self, segment: Graph) -> list[tuple[Graph, Kernel]]:
        if self.device is None:
            return []
        return [(fused.graph, self.device.compile(fused)) for fused in fuse(segment, self.layout)]

    def _leg(self, reads: tuple[Buffer, ...], steps: list[Step], last: Exchange | None) -> Leg:
        segments = tuple(step for step in steps if isinstance(step, Graph))
        exchanges = [step for step in steps if isinstance(step, Exchange)]
        inner = {step.message: runner.MESSAGE for step in exchanges}
        inner |= {step.gathered: runner.GATHERED for step in exchanges}
        inner |= {buffer: reads.index(pair[0]) for pair in self.lent for buffer in pair}
        kernels = {segment: self._kernels(segment) for segment in segments}
        made = [buffer for segment in segments for buffer in segment.outputs]
        for graph, kernel in itertools.chain(*kernels.values()):
            made += graph.outputs + kernel.workspace
        writes = tuple(buffer for buffer in dict.fromkeys(made) if buffer not in inner)
        index = {buffer: k for k, buffer in enumerate(reads + writes)} | inner

        def native(step: Step) -> Iterator[runner.Step]:
            if isinstance(step, Exchange):
                buffers = index[step.message], index[step.gathered]
                yield runner.exchange_step(step.message.span, buffers)
                return
            for graph, (address, context, workspace) in kernels[step]:
                own = graph.inputs + graph.outputs + workspace
                yield runner.Step(address, context, tuple(map(index.__getitem__, own)))

        room = sum((s.message.span for s in exchanges if index[s.message] < 0), Span())
        table = runner.table(itertools.chain(*map(native, steps)), room) if self.device else 0
        slots = tuple(map({buffer: k for k, buffer in enumerate(self.operation.slots)}.get, writes))
        ending = (index[last.message], last.reduction) if last else (None, None)
        return Leg(reads, writes, slots, segments, table, *ending)

    def run(self, call: Call, operands: Sequence[Any], launch: Launch) -> tuple[Any, ...]:
        """Returns the operation's slots. `launch` takes a leg's reads, and gives its writes."""
        buffers, transport = [*operands], call.transport
        for leg in self.legs:
            if transport and self._is_native:
                with transport.turn(self.label(call)):
                    buffers += launch(self, leg, buffers, call)
            else:
                buffers += launch(self, leg, buffers, call)
            if leg.message is not None:
                buffers.append(self._exchange(buffers[leg.message], leg, call))
        return self.pick_slots(buffers)

    def _exchange(self, message: Any, leg: Leg, call: Call) -> Any:
        if leg.reduction is None:
            courier = cast(Courier[Any], call.transport)
            return courier.exchange(message, self.label(call), self.rows(call))
        reducer = cast(Reducer[Any], call.transport)
        return reducer.reduce(message, self.label(call), leg.reduction, call.shape[1])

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
        """How many rows an exchange delivers."""
        return 1 if self._has_one_row or call.transport is None else call.transport.size

    def label(self, call: Call) -> bytes:
        source, direction = self.operation.source, self.operation.direction
        return _label(call.caller, source.subject, direction, call.shape[1], self._detail)

    def error(self, status: int, call: Call) -> BaseException:
        if status == Status.OUT_OF_MEMORY:
            return MemoryError("no memory for a kernel's per-channel scratch space")
        source = call.transport if status == Status.EXCHANGE_FAILED else None
        assert self.device is not None
        return source.error() if source else self.device.error(status)
