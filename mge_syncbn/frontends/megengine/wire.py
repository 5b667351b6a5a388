"""Labelled messages over MegEngine's own collectives, which run on GPUs and have no float64.

A collective hangs when ranks bring different lengths, and a trace must repeat its ops. So messages
travel in *frames* of one size, each with a header. Float64 travels as the bits of two int32.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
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
from megengine.jit.tracing import is_tracing

from mge_syncbn.comm.protocol import FEW_RANKS
from mge_syncbn.comm.verdicts import DIGEST_BITS, LateVerdicts, disagreement, spell
from mge_syncbn.frontends.megengine.placement import place
from mge_syncbn.frontends.megengine.routes import current_mode, device_for
from mge_syncbn.frontends.megengine.tensors import describe, dtype_of, known_shape
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, Store
from mge_syncbn.ir.nodes import load, make
from mge_syncbn.ir.types import Buffer, DType, Place, Span
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call

# In words of 32 bits. A frame holds the message of a layer with 2048 channels.
HEADER, FRAME = 2 * DIGEST_BITS, 8448


def _header(label: bytes, length: int, dtype: Any, comp_node: str) -> Tensor:
    spelled = np.array(spell(label, length))
    words = spelled.view(dtype) if dtype == np.int32 else spelled.repeat(2)
    return Tensor(words, dtype, comp_node)


def _filled(shape: tuple[int, ...], value: int, dtype: Any, comp_node: str) -> Tensor:
    return Tensor(np.full(shape, value), dtype, comp_node)


_kept = functools.cache(lambda make, *arguments: make(*arguments))


def _constant(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Made once, except in a trace, which expects the same work at every call."""
    return make(*arguments) if is_tracing() else _kept(make, *arguments)


@functools.cache
def _unpack_op(rows: int, dtype: Any, comp_node: str) -> Any:
    """Gives the payloads of `rows` frames, as NaN unless all have this header, and the verdict."""

    @subgraph("MgeSyncBnUnpack", dtype, CompNode(comp_node), 3)
    def unpack(inputs: Any, f: Any, c: Any) -> Any:
        def columns(start: Any, stop: Any) -> Any:
            return f(builtin.Subtensor(items=[(1, True, True, False, False)]), frames, start, stop)

        def flat(value: Any) -> Any:
            return f(builtin.Reshape(axis=0), value, c([-1], "int32"))

        received, header, end = inputs
        frames = f(builtin.Reshape(axis=1), received, c([rows, -1], "int32"))
        matches = f(builtin.Elemwise("eq"), columns(c(0, "int32"), c(HEADER, "int32")), header)
        agrees = f(builtin.Reduce(mode="min", axis=0, keepdim=True), flat(matches))
        payload = f("switch_gt0", agrees, flat(columns(c(HEADER, "int32"), end)))
        nan = c(-1 if dtype == np.int32 else np.nan)
        spoilt = f("switch_gt0", f("-", c(1), agrees), nan)
        verdict = f(builtin.TypeCvt(dtype="int32"), agrees)
        return (f("+", payload, spoilt), verdict), (False, False)

    return unpack()


@functools.cache
def _adding() -> Operation:
    """Adds float64 rows in rank order. Each column counts as a channel."""
    total = Buffer("total", DType.FLOAT64, Extent.CHANNEL, pack=Span(values=1))
    rows = replace(total, name="rows", gathered=True)
    value = make("sum_ranks", load(Place(rows), Extent.CHANNEL))
    return Operation(Graph("AddRows", (rows,), (Store(Place(total), value),)))


def _fetch(verdicts: Sequence[Tensor]) -> Callable[[], list[int]]:
    return F.concat(verdicts).to("cpu0").tolist


@dataclass(frozen=True)
class Wire:
    """A group's `Transport`. Its ops run on the message's stream, in order with our kernels."""

    group: Group
    comp_node: str
    size: int
    adds: bool
    verdicts: LateVerdicts = field(default_factory=LateVerdicts)
    address: int = 0

    def turn(self, label: bytes) -> AbstractContextManager[Any]:
        return nullcontext()

    def error(self) -> BaseException:
        raise AssertionError("only native exchanges fail with a status")

    def exchange(self, message: Tensor, label: bytes, rows: int) -> Tensor:
        (length,), room = known_shape(message), FRAME - HEADER
        if length <= room:
            return self._carry(message, label, length, rows)
        # Each header spells how much of the message remains, so that no two frames look alike.
        parts = [
            self._carry(message[start : start + room], label, length - start, rows)
            for start in range(0, length, room)
        ]
        return F.concat([part.reshape(rows, -1) for part in parts], axis=1).reshape(-1)

    def _carry(self, payload: Tensor, label: bytes, remaining: int, rows: int) -> Tensor:
        dtype, end, here = dtype_of(payload), HEADER + known_shape(payload)[0], self.comp_node
        is_added = rows < self.size
        padding = FRAME - end + (-FRAME % (2 * self.size) if is_added else 0)
        header = _constant(_header, label, remaining, dtype, here)
        zeros = [_constant(_filled, (padding,), 0, dtype, here)] if padding else []
        frame = F.concat([header, payload, *zeros])
        received = all_gather(self._add_own_slice(frame) if is_added else frame, self.group)
        bound = _constant(_filled, (), end, np.int32, here)
        result, verdict = apply(_unpack_op(rows, dtype, here), received, header, bound)
        if not is_tracing():  # a trace cannot read a value at some of its calls only
            for earlier, agrees in self.verdicts.add(label, verdict, _fetch):
                if not agrees:
                    raise self._disagreement(earlier)
        return result

    def _add_own_slice(self, frame: Tensor) -> Tensor:
        """Each rank adds one slice for all, so all get the same bits, however many they are."""
        slices, mode = all_to_all(frame, self.group), current_mode()
        shape = (1, known_shape(frame)[0] // (2 * self.size))
        like = _constant(_filled, shape, 0, np.float32, self.comp_node)
        call = Call(shape, (), replace(self, adds=False))
        device = device_for(self.comp_node, "auto", mode)
        placed = place(_adding(), call, describe(like), (), device, mode, is_nhwc=False)
        (total,) = placed.run(call, [slices], like)[_adding().outputs]
        return total

    def _disagreement(self, label: bytes) -> RuntimeError:
        """Every rank reads the verdict at the same frame, so all can meet to compare labels."""
        own, ranks = (
            Tensor(np.frombuffer(label, np.uint8), device=self.comp_node),
            self.group.proc_ranks,
        )
        labels = map(bytes, all_gather(own, self.group).numpy().reshape(self.size, -1))
        return disagreement(dict(zip(ranks, labels, strict=True)), ranks[self.group.rank])


_wires: dict[tuple[str, str], Wire] = {}


def wire_for(group: Group, comp_node: str) -> Wire:
    """Groups of the same ranks share a wire, as they share MegEngine's communicator."""
    if (key := (group.key, comp_node)) not in _wires:
        _wires[key] = Wire(copy.copy(group), comp_node, group.size, group.size > FEW_RANKS)
    return _wires[key]
