"""A stretch of a body that is one graph, once its tensors have their channels on axis 1."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mge_syncbn.dsl.dialect import (
    Broadcast,
    Constant,
    Cotangent,
    GetVarShape,
    Rearrangement,
    Reduce,
    TypeCvt,
    WhereGreater,
)
from mge_syncbn.dsl.record import Record, Var
from mge_syncbn.dsl.shapes import Known, Sizes
from mge_syncbn.ir.extents import MAX_NDIM
from mge_syncbn.ir.types import DType

# The results of these jump, so MegEngine's depend on how their operands were rounded.
JUMPING = {"floor", "ceil", "//", "lt", "leq", "eq"}
JUMPING |= {"switch_gt0", "abs_grad", "cond_leq_mov", "cond_lt_mov"}


def pattern(shape: Sizes) -> Sizes:
    """A shape without its leading ones, which broadcasting ignores. A scalar's is empty."""
    return next((shape[axis:] for axis, size in enumerate(shape) if size != 1), ())


def nested(patterns: Iterable[Sizes]) -> list[Sizes] | None:
    """A full-size pattern, and perhaps a per-channel one, if that is all that `patterns` holds."""
    found = sorted(set(patterns), key=lambda sizes: sizes.count(1) - len(sizes))
    if len(found) < 2:
        return found
    full, small, *others = found
    fits = all(size in (1, whole) for size, whole in zip(small[::-1], full[::-1], strict=False))
    return found if fits and len(small) <= len(full) and not others else None


class View(NamedTuple):
    """A region's full-size tensors of `shape` are put in the axis `order`, then reshaped."""

    shape: Sizes
    order: Sizes
    full: Sizes

    @staticmethod
    def of(shape: Sizes, small: Sizes | None, has_integers: bool) -> "View":
        axes = tuple(range(len(shape)))
        is_native = 2 <= len(shape) <= MAX_NDIM and shape[1] > 0
        if small is None:
            count = math.prod(shape)  # only per-channel tensors can be integers
            full = (count,) if has_integers else shape if is_native else (count, 1)
            return View(shape, axes, full)
        kept = [len(shape) - len(small) + k for k, size in enumerate(small) if size != 1]
        if is_native and kept == [1]:
            return View(shape, axes, shape)
        before = axes[: kept[0]] if kept else axes
        after = [axis for axis in axes[len(before) :] if axis not in kept]
        outer, channels, inner = (math.prod(shape[k] for k in ks) for ks in (before, kept, after))
        order = (*before, *kept, *after) if inner != 1 else axes
        return View(shape, order, (outer, channels, inner))

    @property
    def small(self) -> Sizes:
        return (1, self.full[1]) + (1,) * (len(self.full) - 2)

    def is_full(self, shape: Sizes) -> bool:
        return pattern(shape) == pattern(self.shape) != ()


class Writer:
    """Writes a region's `members` as a body of their own, which takes `inputs`."""

    def __init__(
        self, record: Record, known: Mapping[Var, Known], members: Sequence[Var], view: View
    ) -> None:
        self.source, self.known, self.view = record, known, view
        self.members = dict.fromkeys(members)
        self.inputs: dict[Var, None] = {}
        self._values: dict[Var, Any] = {}
        for var in members:
            self._gather(self._operands(var))

    def _is_rewritten(self, var: Var) -> bool:
        """Sizes are read in the kernel where they can be, so that a trace may see new ones."""
        known, args = self.known[var], [self.known[arg] for arg in var.args]
        match var.op:
            case _ if var in self.members or known.array is None:
                return var in self.members
            case GetVarShape(axis):
                return axis is not None and self._is_unviewed(var.args[0])
            case Reduce("product", 0) if var.args[0].op == GetVarShape():
                return self._is_unviewed(var.args[0].args[0])
            case Constant() | TypeCvt() | str():
                return all(math.prod(each.shape) == 1 for each in (known, *args))
        return False

    def _is_unviewed(self, var: Var) -> bool:
        shape = self.known[var].shape
        return (
            shape == self.view.full
            and len(shape) > 1
            and pattern(shape) != pattern(self.view.small)
        )

    def _operands(self, var: Var) -> Sequence[Var]:
        if var not in self.members and isinstance(var.op, GetVarShape | Reduce):
            return ()
        return var.args[:1] if isinstance(var.op, Reduce | Rearrangement) else var.args

    def _gather(self, operands: Iterable[Var]) -> None:
        for var in operands:
            if not self._is_rewritten(var):
                self.inputs[var] = None
            elif var not in self.members:
                self._gather(self._operands(var))

    def record(self, outputs: Sequence[Var]) -> Record:
        source = self.source
        self._gather([*outputs, *(var for var in source.gradients or () if var is not None)])
        backward = next((var for var in self.members if isinstance(var.op, Cotangent)), None)
        members = list(self.members)
        split = len(members) if backward is None else members.index(backward)

        def body(inputs: list[Var], f: Any, c: Any) -> Any:
            self.f, self.c = f, c
            self._values |= zip(self.inputs, inputs, strict=True)
            for var in members[:split]:
                self._value(var)
            return [self._rounded(var) for var in outputs], [True] * len(outputs)

        def with_gradient(inputs: list[Var], f: Any, c: Any) -> Any:
            cotangents = yield body(inputs, f, c)[0]
            for var in members[split:]:
                if isinstance(var.op, Cotangent):
                    self._values[var] = cotangents[var.op.index]
                self._value(var)
            gradients = dict(zip(source.values, source.gradients or (), strict=False))
            given = (gradients.get(var) for var in self.inputs)
            yield [None if var is None else self._value(var) for var in given]

        is_custom = source.gradients is not None
        plain = Record(
            source.name,
            source.dtype,
            len(self.inputs),
            with_gradient if is_custom else body,
            is_custom,
        )
        plain.line = source.line
        return plain

    def _value(self, var: Var) -> Any:
        if var not in self._values:
            self._values[var] = self._write(var)
        return self._values[var]

    def _rounded(self, var: Var) -> Any:
        """Kernels keep more digits between ops than MegEngine does."""
        value = self._value(var)
        if self.source.follows_megengine:
            return self.f(TypeCvt(self.known[var].dtype), value)
        return value

    def _input_like(self, shape: Sizes) -> Any:
        return next(
            self._values[v] for v in self.inputs if pattern(self.known[v].shape) == pattern(shape)
        )

    def _write(self, var: Var) -> Any:
        f, c, known = self.f, self.c, self.known[var]
        match var.op:
            case Constant(number, dtype):
                return c(known.array if self.source.follows_megengine else number, dtype)
            case GetVarShape():
                return f(var.op, self._input_like(self.view.shape))
            case Reduce() if var not in self.members:
                return f(var.op, f(GetVarShape(), self._input_like(self.view.shape)))
            case TypeCvt(dtype) if not dtype.is_float:
                return f(var.op, self._rounded(*var.args))
            case TypeCvt() | WhereGreater():
                return f(var.op, *map(self._value, var.args))
            case str():
                return self._elementwise(var)
        x = self._value(var.args[0])
        if pattern(known.shape) == pattern(self.known[var.args[0]].shape):
            return x * x if isinstance(var.op, Reduce) and var.op.mode == "sum_sqr" else x
        if isinstance(var.op, Broadcast):  # a choice has the extent of what is never chosen, too
            chosen = f(WhereGreater(), c(1), c(0), x, self._input_like(known.shape))
            return f(TypeCvt(known.dtype), chosen)
        return f(Reduce(var.op.mode), x, c(self.view.small, DType.INT32))

    def _elementwise(self, var: Var) -> Any:
        f, c = self.f, self.c
        args = [(self._rounded if var.op in JUMPING else self._value)(arg) for arg in var.args]
        dtype = self.known[var].dtype
        match var.op, args:
            case _ if not self.source.follows_megengine:
                pass
            case "abs", [a]:  # its slope at 0 is -1
                return f("abs_grad", a, a) + 0
            case "max" | "min", [a, b]:  # the second operand, if either is NaN
                return f(WhereGreater(), a >= b if var.op == "max" else a <= b, c(0), a, b)
            case "//", [a, b] if dtype.is_float:
                return f("floor", f(TypeCvt(dtype), a / b))
        return f(var.op, *args)
