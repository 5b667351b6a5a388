"""Exchanges as one float64 all-reduce of torch.distributed each, whatever its back end.

Kernels write their header and message into the wire's memory, and read the sums from there. Between
them the runner calls back for the all-reduce, so a direction is one op here too.

A back end aborts or hangs when ranks bring different lengths. So every all-reduce has *room* for
the longest message so far, on which all ranks agree, and a longer message first asks for more.
The rest of the room holds what earlier messages left there, and nothing reads it.
"""

import struct
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from mge_syncbn.comm.native import State, exchange_in_python
from mge_syncbn.comm.verdicts import LateVerdicts, disagreement
from mge_syncbn.passes.headers import DIGEST_WORDS, Header, varies
from mge_syncbn.passes.partition import Exchange
from mge_syncbn.runtime.program import Call, Program

FIRST_ROOM = 1 << 10  # float64 values


class Parcel(NamedTuple):
    """What a layer sends in one direction."""

    wire: "Wire"  # a weak proxy
    label: bytes
    lengths: list[int]  # of its messages
    rows: int
    room: int  # that the longest needs
    numbers: tuple[float, ...]  # its ticket and its digest, for the kernels


class _Memory:
    """For the calls of one stream. A *frame* is a header and the room after it."""

    def __init__(self, frames: int, room: int, device: torch.device, is_captured: bool) -> None:
        zeros = torch.zeros(frames * (Header.END + room) + 1, dtype=torch.float64, device=device)
        self.frames, self.fault = zeros[:-1].chunk(frames), zeros[-1:]
        parts = (part for frame in self.frames for part in frame.split([Header.END, room]))
        self.lent, self.room, self.is_captured = (self.fault, *parts), room, is_captured


def _lasting_memory(frames: int, room: int, device: torch.device) -> _Memory:
    """From a new thread: inference mode and torch.compile's CUDA graphs claim what this one makes.

    An executor would refuse once the main thread has ended.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    made: Future[_Memory] = Future()

    def allocate() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)  # setting it back would make a context on GPU 0
            made.set_result(_Memory(frames, room, device, is_captured=False))
        except Exception as error:
            made.set_exception(error)

    Thread(target=allocate).start()
    return made.result()


def _fetch(faults: Sequence[Tensor]) -> Callable[[], list[float]]:
    copies = torch.cat([*faults]).to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(faults[0].device).record_event()

    def read() -> list[float]:
        arrival.synchronize()
        return copies.tolist()

    return read


class Wire(State):
    """`group` gives the process group, which the wire must not keep alive. Callers take turns."""

    def __init__(self, group: Callable[[], Any], device: torch.device) -> None:
        super().__init__(exchange_in_python(), group().rank(), range(group().size()))
        wire = weakref.proxy(self)
        self.set_callback(lambda: wire._exchange())
        self.group, self._device, self.is_on_gpu = group, device, device.type != "cpu"
        self._room = FIRST_ROOM
        self._tickets: dict[bytes | None, int] = {None: 1}  # a rank that stands in has no label
        self._due: list[
            tuple[Parcel, _Memory]
        ] = []  # for each exchange that a call has yet to make
        self._forget_faults()

    def _forget_faults(self) -> None:
        self._memories: dict[tuple[int, int], _Memory] = {}
        self._verdicts: LateVerdicts[None] = LateVerdicts()
        self._latest_fault: Tensor | None = None

    def parcel(self, program: Program, call: Call) -> Parcel:
        label, rows = program.label(call), program.rows(call)
        spans = (step.message.span for step in program.steps if isinstance(step, Exchange))
        lengths = [span.count(call.shape[1]) for span in spans]
        ticket = self._tickets.setdefault(label, len(self._tickets) + 1)
        numbers = (*map(float, (ticket, *struct.unpack_from(f"{DIGEST_WORDS}H", label))),)
        return Parcel(weakref.proxy(self), label, lengths, rows, rows * max(lengths), numbers)

    def lend(self, parcel: Parcel, stream: int) -> Sequence[Tensor]:
        """The `lent` buffers for the next call, which sends `parcel`."""
        frames, room = len(parcel.lengths), max(self._room, parcel.room)
        if self.is_on_gpu and torch.cuda.is_current_stream_capturing():
            # A graph may be replayed on any stream.
            memory = _Memory(frames, room, self._device, is_captured=True)
        elif (kept := self._memories.get((frames, stream))) and kept.room == room:
            memory = kept
        else:
            memory = self._memories[frames, stream] = _lasting_memory(frames, room, self._device)
        self._due = [(parcel, memory)] * frames
        return memory.lent

    def _exchange(self) -> None:
        index, (parcel, memory) = -len(self._due), self._due.pop()
        frame = memory.frames[index]
        if parcel.rows > 1:  # adding zeros is exact, so this gathers
            room, length = frame[Header.END :], parcel.lengths[index]
            start = self.group().rank() * length
            room.copy_(torch.constant_pad_nd(room[:length], (start, len(room) - start - length)))
        if memory.room == self._room or self._ask_for_room(memory, frame, parcel.label):
            self._add(frame, memory)
            if not self.is_on_gpu:
                self._agreed_header(frame, parcel.label)

    def _ask_for_room(self, memory: _Memory, frame: Tensor, label: bytes) -> bool:
        """False if the ranks disagree, which the next kernel then finds in its header."""
        request = frame[: Header.END + self._room].clone()
        request[Header.REQUEST] = memory.room
        self._add(request, memory)
        if self._agreed_header(request, label):
            self._room = memory.room
        else:
            frame[: Header.END] = request[: Header.END]
        return self._room == memory.room

    def stand_in(self) -> bool:
        """Add zeros to whatever the others bring, and say whether any brought something."""
        memory = _Memory(1, self._room, self._device, is_captured=False)
        self._add(memory.frames[0], memory)
        header = self._agreed_header(memory.frames[0], None)
        if header is None:
            memory.fault.fill_(self._tickets[None])
        elif header[Header.REQUEST]:
            self._room = int(header[Header.REQUEST] / header[Header.RANKS])
        return header is None or header[Header.RANKS] > 0

    def _add(self, frame: Tensor, memory: _Memory) -> None:
        """A GPU's verdict on this exchange is in `memory.fault` by the time of the next."""
        if self.is_on_gpu and not memory.is_captured:
            earlier, self._latest_fault = self._latest_fault, memory.fault
            for _, ticket in () if earlier is None else self._verdicts.add(None, earlier, _fetch):
                if ticket:
                    self._forget_faults()
                    raise self._disagreement([*self._tickets][int(ticket) - 1])
        dist.all_reduce(frame, group=self.group())

    def _agreed_header(self, frame: Tensor, label: bytes | None) -> list[float] | None:
        """None if a GPU's ranks disagree. They raise later, since only some may be looking now."""
        header: list[float] = frame[: Header.END].tolist()
        if not any(varies(header)):
            return header
        if self.is_on_gpu:
            return None
        raise self._disagreement(label)

    def _disagreement(self, label: bytes | None) -> RuntimeError:
        """Every rank gets here at the same exchange, so they can meet to compare their labels."""
        group = self.group()
        labels: list[Any] = [None] * group.size()
        with torch.accelerator.device_index(self._device.index):
            dist.all_gather_object(labels, label, group)
        ranks = dist.get_process_group_ranks(group)
        return disagreement(dict(zip(ranks, labels, strict=True)), dist.get_rank())
