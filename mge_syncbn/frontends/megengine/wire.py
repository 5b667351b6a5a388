"""Labelled messages over MegEngine's own collectives, which run on GPUs and have no float64.

A collective hangs when ranks bring different lengths, and a trace must repeat its ops. So messages
travel in *frames* of one size, each with a header. Float64 travels as the bits of two int32.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from megengine import Tensor
from megengine import functional as F
from megengine.core._imperative_rt import CompNode
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops import builtin
from megengine.core.tensor.utils import subgraph
from megengine.distributed import Group
from megengine.distributed.functional import all_gather, all_to_all
from megengine.jit.tracing import is_tracing, trace

from mge_syncbn.comm.protocol import FEW_RANKS, Delivery
from mge_syncbn.comm.verdicts import LateVerdicts, disagreement
from mge_syncbn.frontends.megengine.headers import header_words, label_in, make_header
from mge_syncbn.frontends.megengine.slices import Slices
from mge_syncbn.frontends.megengine.tensors import constant, dtype_of, filled, known_shape
from mge_syncbn.ir.graph import Graph

# In words of 32 bits. A frame holds the message of a layer with `FRAME_CHANNELS`, and a frame's
# share for one rank holds a slice of that message.
FRAME_CHANNELS, CHANNEL_WORDS, SPARE_WORDS = 2048, 4, 4


def room_in(shares: int) -> int:
    """The words that follow the header, in each of a frame's `shares`."""
    return SPARE_WORDS + CHANNEL_WORDS * -(-FRAME_CHANNELS // shares)


def _sent(slices: Slices, round_index: int, room: int, comp_node: str) -> Tensor:
    """Where the words of a frame lie in a header that a message follows."""
    start = header_words(slices.ranks)
    own = slices.in_message(round_index) + start
    places = np.zeros((slices.ranks, start + room), np.int32)
    places[:, :start], places[:, start : start + own.shape[1]] = range(start), own
    return Tensor(places.ravel(), np.int32, comp_node)


def _received(slices: Slices, room: int, comp_node: str) -> Tensor:
    return Tensor(slices.in_gathered(room), np.int32, comp_node)


@functools.cache
def _unpack_op(rows: int, dtype: Any, comp_node: str) -> Any:
    """Gives the payloads of `rows` frames, their headers, and the verdict on those.

    The payloads are NaN unless all have this rank's header.
    """

    @subgraph("MgeSyncBnUnpack", dtype, CompNode(comp_node), 3)
    def unpack(inputs: Any, f: Any, c: Any) -> Any:
        def columns(first: Any, stop: Any) -> Any:
            return f(builtin.Subtensor(items=[(1, True, True, False, False)]), frames, first, stop)

        def flat(value: Any) -> Any:
            return f(builtin.Reshape(axis=0), value, c([-1], "int32"))

        received, header, end = inputs
        frames = f(builtin.Reshape(axis=1), received, c([rows, -1], "int32"))
        start = c(header_words(rows), "int32")
        headers = columns(c(0, "int32"), start)
        matches = f(builtin.Elemwise("eq"), headers, header)
        agrees = f(builtin.Reduce(mode="min", axis=0, keepdim=True), flat(matches))
        payload = f("switch_gt0", agrees, flat(columns(start, end)))
        nan = c(-1 if dtype == np.int32 else np.nan)
        spoilt = f("switch_gt0", f("-", c(1), agrees), nan)
        verdict = f(builtin.TypeCvt(dtype="int32"), agrees)
        return (f("+", payload, spoilt), flat(headers), verdict), (False,) * 3

    return unpack()


def _fetch(verdicts: Sequence[Tensor]) -> Callable[[], list[int]]:
    return F.concat(verdicts).to("cpu0").tolist


@dataclass(frozen=True)
class Wire:
    """A group's `Reducer`. Its ops run on the message's stream, in order with our kernels."""

    group: Group
    comp_node: str
    size: int
    delivery: Delivery
    verdicts: LateVerdicts[Tensor] = field(default_factory=LateVerdicts)
    pending: deque[tuple[Tensor, Tensor]] = field(default_factory=deque)  # not yet in `verdicts`
    address: int = 0

    def turn(self, label: bytes) -> AbstractContextManager[Any]:
        return nullcontext()

    def error(self) -> BaseException:
        raise AssertionError("only native exchanges fail with a status")

    def exchange(self, message: Tensor, label: bytes, rows: int) -> Tensor:
        (length,), room = known_shape(message), room_in(1)
        if length <= room:
            return self._gather(message, label, length)
        parts = [
            self._gather(message[start : start + room], label, length - start)
            for start in range(0, length, room)
        ]
        return F.concat([part.reshape(rows, -1) for part in parts], axis=1).reshape(-1)

    def _header(self, label: bytes, remaining: int, like: Tensor) -> Tensor:
        return constant(make_header, label, remaining, self.size, dtype_of(like), self.comp_node)

    def _gather(self, payload: Tensor, label: bytes, remaining: int) -> Tensor:
        header, (length,) = self._header(label, remaining, payload), known_shape(payload)
        frame = self._padded([header, payload], room_in(1) - length)
        return self._opened(all_gather(frame, self.group), header, length)

    def reduce(self, message: Tensor, label: bytes, reduction: Graph, channels: int) -> Tensor:
        """Each round is an all-to-all of one frame, and an all-gather of the slices' totals."""
        here, words = self.comp_node, 2 if dtype_of(message) == np.int32 else 1
        spans = [buffer.span for buffer in reduction.inputs + reduction.outputs]
        # Only the long messages of a subgraph, among very many ranks, outgrow the usual frame.
        room = max(room_in(self.size), *(words * span.count(1) for span in spans))
        width = min((room // words - span.scalars) // max(span.values, 1) for span in spans)
        slices = Slices(reduction, channels, self.size, width, words)
        sent, made = (words * span.count(width) for span in spans)
        gathered = []
        for index in range(slices.rounds):
            header = self._header(label, slices.rounds - index, message)
            frame = F.concat([header, message])[constant(_sent, slices, index, room, here)]
            # Collectives ask for shapes, which a symbolic trace does not always infer.
            frame = frame.reshape(self.size * (header_words(self.size) + room))
            rows = self._opened(all_to_all(frame, self.group), header, sent)
            totals = slices.totals(rows, self, here).reshape(made)
            gathered.append(all_gather(self._padded([totals], room - made), self.group))
        return F.concat(gathered)[constant(_received, slices, room, here)]

    def _padded(self, parts: list[Tensor], padding: int) -> Tensor:
        if padding:
            parts = [*parts, constant(filled, (padding,), 0, dtype_of(parts[0]), self.comp_node)]
        return F.concat(parts)

    def _opened(self, received: Tensor, header: Tensor, length: int) -> Tensor:
        """Every rank sees every header, so all come to the same verdict."""
        end = constant(filled, (), header_words(self.size) + length, np.int32, self.comp_node)
        unpack = _unpack_op(self.size, dtype_of(header), self.comp_node)
        payloads, headers, verdict = apply(unpack, received, header, end)
        self.pending.append((headers, verdict))
        if is_tracing():
            _patch_traces_to_judge()
        else:
            self.judge()
        return payloads

    def judge(self) -> None:
        while self.pending:
            for headers, agrees in self.verdicts.add(*self.pending.popleft(), _fetch):
                if not agrees:
                    raise self._disagreement(headers)

    def _disagreement(self, headers: Tensor) -> RuntimeError:
        """Traces end at different frames, so ranks could not meet to compare their labels."""
        ranks, labels = self.group.proc_ranks, map(label_in, headers.numpy().reshape(self.size, -1))
        return disagreement(dict(zip(ranks, labels, strict=True)), ranks[self.group.rank])


_wires: dict[tuple[str, str], Wire] = {}


@functools.cache
def _patch_traces_to_judge() -> None:
    """Once for the process: a trace can read no value at only some calls, and has no end hook."""
    run = trace.trace_normal

    def run_and_judge(*args: Any, **kwargs: Any) -> Any:
        outputs = run(*args, **kwargs)
        for wire in _wires.values():
            wire.judge()
        return outputs

    trace.trace_normal = run_and_judge


def wire_for(group: Group, comp_node: str) -> Wire:
    """Groups of the same ranks share a wire, as they share MegEngine's communicator."""
    if (key := (group.key, comp_node)) not in _wires:
        delivery = Delivery.TOTALS if group.size > FEW_RANKS else Delivery.ROWS
        _wires[key] = Wire(copy.copy(group), comp_node, group.size, delivery)
    return _wires[key]
