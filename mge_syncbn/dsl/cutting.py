"""Cut a body into regions that each fuse, and the framework's own actions between them.

This runs the bodies that are not one graph: those that rearrange tensors or use MegEngine's own
ops, and all that follow MegEngine's broadcasting.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mge_syncbn.dsl.dialect import (
    SUMS,
    AllReduce,
    Broadcast,
    ChannelWindow,
    Cotangent,
    Elemwise,
    GetVarShape,
    Rearrangement,
    Reduce,
    Reshape,
)
from mge_syncbn.dsl.record import Record, Var, located
from mge_syncbn.dsl.region import View, Writer, nested, pattern
from mge_syncbn.dsl.shapes import Known, Sizes, action_of, infer, reduced_axes
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import DType

TensorType = tuple[Sizes, DType]


class Step(NamedTuple):
    """It reads some slots, and its results fill the next ones. The inputs fill the first."""

    action: str  # see frontends/regions.py
    setting: Any
    reads: tuple[int, ...]


class Steps(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


class Cutter:
    def __init__(self, record: Record, types: Sequence[TensorType | None]) -> None:
        self.record, self.steps, self.count = record, list[Step](), len(types)
        self.inputs = list(record.values)[: len(types)]
        self.slots = {var: slot for slot, var in enumerate(self.inputs)}
        self.numbers = {slot for slot, each in enumerate(types) if each is None}
        self.known = {
            var: Known(*each or ((), record.dtype))
            for var, each in zip(self.inputs, types, strict=True)
        }
        self.members: list[Var] = []  # of the region that is still open
        self.patterns: set[Sizes] = set()
        self.unplaced = dict.fromkeys(list(record.values)[len(types) :])
        if not record.follows_megengine:
            self._align_with_channels()

    def _align_with_channels(self) -> None:
        widest = max((known.shape for known in self.known.values()), key=len)
        for var, known in self.known.items():
            if len(widest) > 2 and known.shape == widest[1:2] != (1,):
                shape = (1, *known.shape) + (1,) * (len(widest) - 2)
                self.slots[var] = self._step("view", shape, self.slots[var])
                self.known[var] = known._replace(shape=shape)

    def cut(self) -> Steps:
        record = self.record
        if record.gradients is not None:
            self.patterns = {pattern(known.shape) for known in self.known.values()} - {()}
        for var in list(self.unplaced):
            with located(record.name, var.line):
                self._place(var)
            del self.unplaced[var]
        with located(record.name, record.line):
            if record.gradients is not None:
                slots = self._fuse(record.outputs, self.inputs)
            else:
                self._close()
                slots = [self._tensor(var) for var in record.outputs]
        pairs = zip(slots, record.have_gradient, strict=True)
        outputs = [slot if has else self._step("detach", None, slot) for slot, has in pairs]
        return Steps(tuple(self.steps), tuple(outputs))

    def _step(self, action: str, setting: Any, *reads: int, results: int = 1) -> int:
        self.steps.append(Step(action, setting, reads))
        self.count += results
        return self.count - results

    def _tensor(self, var: Var) -> int:
        if var in self.members:
            self._close()
        _, dtype, array = self.known[var]
        if array is not None:
            return self._step("constant", dtype, self._step("number", array.tolist()))
        if self.slots[var] in self.numbers:
            return self._step("constant", dtype, self.slots[var])
        return self.slots[var]

    def _place(self, var: Var) -> None:
        op, operands = var.op, [self.known[arg] for arg in var.args]
        if isinstance(op, Cotangent):
            self.known[var] = self.known[self.record.outputs[op.index]]._replace(array=None)
            self.members.append(var)
            return
        self.known[var] = infer(op, operands)
        if self.known[var].array is not None:
            return
        needed = self._patterns(var)
        if needed is None or nested(self.patterns | needed) is None:
            self._close()
        if needed is None:
            self.slots[var] = self._unfused(var, operands)
            return
        self.patterns |= needed
        self.members.append(var)

    def _patterns(self, var: Var) -> set[Sizes] | None:
        """What a region must hold to compute `var`, if one can. A scalar sum takes its channels."""
        result, *operands = (pattern(self.known[each].shape) for each in (var, *var.args))
        match var.op:
            case Reduce(mode) if mode in SUMS and result != operands[0]:
                return {result, operands[0]}
            case Reduce(mode) if mode in SUMS:
                return {result} - {()}
            case Broadcast() | Reshape() if self.record.gradients is not None:
                has_model = any(pattern(self.known[each].shape) == result for each in self.inputs)
                if result != operands[0] and not (has_model and var.op == Broadcast()):
                    return None
                operands = operands[:1]
            case op if isinstance(
                op, Reduce | Rearrangement | Elemwise | AllReduce | ChannelWindow
            ):
                return None
        needed = {result, *operands} - {()}
        return None if nested(needed) is None else needed

    def _unfused(self, var: Var, operands: Sequence[Known]) -> int:
        op, shape = var.op, self.known[var].shape
        if isinstance(op, Rearrangement):
            action, setting, count = action_of(op, operands)
            tensors = [self._tensor(arg) for arg in var.args[:count]]
            if action == "broadcast":
                return self._broadcast(tensors[0], operands[0].shape, shape)
            return self._step(action, setting, *tensors)
        if isinstance(op, Elemwise):
            return self._step("elemwise", op.mode, *map(self._tensor, var.args))
        slot = self._tensor(var.args[0])
        if isinstance(op, Reduce):
            for axis in reduced_axes(operands[0].shape, shape):
                slot = self._step("reduce", (op.mode, axis), slot)
            return self._step("view", shape, slot)
        # What remains is alone in a graph: an all-reduce, so that ranks agree on their messages
        # whatever their shapes, or an op whose operands must first be broadcast to one shape.
        if isinstance(op, AllReduce):
            slots = [self._step("view", (math.prod(shape),), slot)]
        else:
            pairs = zip(var.args, operands, strict=True)
            slots = [self._broadcast(self._tensor(a), known.shape, shape) for a, known in pairs]
        result = self._step("subgraph", _alone(self.record, op, len(slots)), *slots)
        return self._step("view", shape, result)

    def _broadcast(self, slot: int, shape: Sizes, target: Sizes) -> int:
        """An axis at a time, because MegEngine's CPU gradient of several at once has a race."""
        shape = (1,) * (len(target) - len(shape)) + shape
        slot = self._step("view", shape, slot)
        for axis in reduced_axes(target, shape):
            slot = self._step("broadcast", target[: axis + 1] + shape[axis + 1 :], slot)
        return slot

    def _close(self) -> None:
        if self.record.gradients is not None:
            raise GraphError(
                "a body with custom_grad must fuse into one graph, and this op does not: "
                "it rearranges a tensor, has no kernel, or brings in a third shape"
            )
        later = [var for var in self.unplaced if not isinstance(var.op, GetVarShape)]
        used = {*self.record.outputs, *(arg for var in later for arg in var.args)}
        if outputs := [var for var in self.members if var in used]:
            self.slots |= zip(outputs, self._fuse(outputs), strict=True)
        self.members, self.patterns = [], set()

    def _fuse(self, outputs: Sequence[Var], inputs: Sequence[Var] = ()) -> list[int]:
        members, self.members = self.members, []
        if (found := nested(self.patterns)) is None:
            raise GraphError("with custom_grad, the inputs may have two shapes besides scalars")
        full, small = (*found, None, None)[:2]
        values = [self.known[v] for v in (*inputs, *members, *(a for m in members for a in m.args))]
        largest = [k for k in values if pattern(k.shape) == (full or ())]
        shape = max((known.shape for known in largest), key=len)
        view = View.of(shape, small, not all(known.dtype.is_float for known in largest))

        writer = Writer(self.record, self.known, members, view)
        writer.inputs = dict.fromkeys(inputs) | writer.inputs
        plain = writer.record(outputs)
        reads = [self._into(view, var) for var in writer.inputs]
        if self.numbers.issuperset(reads):
            reads[0] = self._step("constant", self.known[next(iter(writer.inputs))].dtype, reads[0])
        first = self._step("subgraph", plain, *reads, results=len(outputs))
        return [self._out_of(view, first + k, self.known[v].shape) for k, v in enumerate(outputs)]

    def _into(self, view: View, var: Var) -> int:
        shape, _, array = self.known[var]
        if array is not None and array.size == 1:
            self.numbers.add(slot := self._step("number", array.item()))
            return slot
        if self.slots.get(var) in self.numbers:
            return self.slots[var]
        slot = self._tensor(var)
        if not view.is_full(shape):
            return self._step("view", view.small if pattern(shape) else (1,), slot)
        if sorted(view.order) != list(view.order):
            slot = self._step("permute", view.order, self._step("view", view.shape, slot))
        return self._step("view", view.full, slot)

    def _out_of(self, view: View, slot: int, shape: Sizes) -> int:
        if view.is_full(shape) and sorted(view.order) != list(view.order):
            slot = self._step("view", tuple(view.shape[axis] for axis in view.order), slot)
            slot = self._step("permute", tuple(map(view.order.index, sorted(view.order))), slot)
        return self._step("view", shape, slot)


def _alone(record: Record, op: object, count: int) -> Record:
    def body(inputs: list[Var], f: Any, c: Any) -> Any:
        return [f(op, *inputs)], [True]

    follows_megengine = record.follows_megengine and not isinstance(op, AllReduce | ChannelWindow)
    return Record(record.name, record.dtype, count, body, follows_megengine=follows_megengine)


@functools.lru_cache(maxsize=256)
def cut(record: Record, types: tuple[TensorType | None, ...]) -> Steps:
    """`types` has None for a number."""
    return Cutter(record, types).cut()
