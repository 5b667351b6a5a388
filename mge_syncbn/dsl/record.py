"""Run a subgraph's body once, checking each operator and noting the line that applied it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mge_syncbn.dsl import text as texts
from mge_syncbn.dsl.dialect import (
    ELEMENTWISE,
    AllReduce,
    Constant,
    GetVarShape,
    Input,
    Reduce,
    TypeCvt,
    WhereGreater,
)
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import MAX_NDIM, DType

MOST_VALUES = 512  # inputs, constants and operators of one graph
MOST_TENSORS = 32  # its inputs, and its outputs


@dataclass(frozen=True, eq=False, repr=False)
class Var:
    """What `f` and `c` return. It has no type yet: that comes with the tensors of a call."""

    op: Any
    args: tuple["Var", ...]
    line: str

    def __bool__(self) -> bool:
        raise TypeError("a subgraph's values are not known while it is built: use WhereGreater")


Body = Callable[..., tuple[Sequence[Var], Sequence[bool]]]


@contextmanager
def located(name: str, line: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise GraphError(f"{line}: in subgraph {name!r}: {error}") from None


def _calling_line() -> str:
    caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    assert caller is not None
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def check_target(shape: Sequence[object]) -> None:
    if not 2 <= len(shape) <= MAX_NDIM or any(size != 1 for size in (shape[0], *shape[2:])):
        raise GraphError(f"Reduce needs a per-channel shape such as (1, C, 1, 1), not {shape}")


def _checked_reduce(op: Reduce, args: tuple[Var, ...]) -> Reduce:
    mode = str(op.mode).lower()
    if mode not in ("sum", "sum_sqr", "mean", "product"):
        raise GraphError(f"{op} is not supported: the modes are sum, sum_sqr, mean and product")
    if len(args) == 1 and op.axis == 0:
        return Reduce(mode, 0)
    if len(args) != 2 or mode == "product" or op.axis is not None:
        raise GraphError(f"{op} with {len(args)} operands is not supported: {Reduce.__doc__}")
    if isinstance(target := args[1].op, Constant):
        check_target(target.value if isinstance(target.value, tuple) else (target.value,))
    return Reduce(mode)


def _checked_operator(op: object, args: tuple[Var, ...]) -> object:
    """`op` in its one spelling, if the dialect has it."""
    match op, len(args):
        case str() | WhereGreater(), count:
            spelled = op.lower() if isinstance(op, str) else op
            if (spelled, count) in ELEMENTWISE:
                return spelled
        case Reduce() as reduce, _:
            return _checked_reduce(reduce, args)
        case TypeCvt(dtype), 1:
            return TypeCvt(DType.of(dtype))
        case GetVarShape(axis=int() | None) | AllReduce(), 1:
            return op
    names = " ".join(dict.fromkeys(name for name, _ in ELEMENTWISE if isinstance(name, str)))
    raise GraphError(
        f"the op {op!r} with {len(args)} operands is not supported; "
        f"there are {names} and the classes of mge_syncbn.ops"
    )


def _checked_constant(value: object, dtype: DType) -> Constant:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise GraphError(f"the constant {value!r} is not a number")
    if array.size == 1 and (dtype.is_float or array.ndim <= 1):
        return Constant(float(array.item() if dtype.is_float else int(array.item())), dtype)
    if dtype.is_float or array.ndim != 1 or not 0 < array.size <= MAX_NDIM:
        raise GraphError("a constant is one number or an int32 shape; pass an array as an input")
    if not all(0 <= size < 2**31 and size == int(size) for size in array.tolist()):
        raise GraphError(f"the constant {value!r} is not a shape")
    return Constant(tuple(int(size) for size in array), dtype)


class Record:
    """A body's values in the order that it made them, and its outputs.

    Equal bodies have equal `text`, from which `parse` makes the record again.
    """

    def __init__(self, name: str, dtype: object, nr_inputs: int, body: Body) -> None:
        code = getattr(body, "__code__", None)
        self.name, self.nr_inputs = name, nr_inputs
        self.line = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(body)
        self.values: dict[Var, None] = {}
        with located(name, self.line):
            self.dtype = DType.of(dtype)
            if not isinstance(nr_inputs, int) or not 1 <= nr_inputs <= MOST_TENSORS:
                raise GraphError(f"nr_inputs must be from 1 to {MOST_TENSORS}, not {nr_inputs!r}")
        inputs = [self._add(Input(index), (), self.line) for index in range(nr_inputs)]
        result = body(inputs, self._apply, self._constant)
        with located(name, self.line):
            self.outputs, self.have_gradient = self._checked_result(result)
        self.text = self._as_text()

    @classmethod
    def parse(cls, text: str) -> "Record":
        document = texts.read(text)

        def body(inputs: list[Var], f: Any, c: Any) -> tuple[list[Var], Any]:
            values = list(inputs)
            for step in document["steps"]:
                values.append(texts.replay_step(step, values, f, c))
            return texts.chosen(values, document.get("outputs")), document.get("have_gradient")

        return cls(document["name"], document["dtype"], document["inputs"], body)

    def _as_text(self) -> str:
        numbers = {var: number for number, var in enumerate(self.values)}
        made = list(self.values)[self.nr_inputs :]
        document = {
            "name": self.name,
            "dtype": self.dtype,
            "inputs": self.nr_inputs,
            "steps": [texts.write_step(var.op, [numbers[a] for a in var.args]) for var in made],
            "outputs": [numbers[var] for var in self.outputs],
            "have_gradient": self.have_gradient,
        }
        return texts.write(document)

    def _add(self, op: object, args: tuple[Var, ...], line: str) -> Var:
        if len(self.values) >= MOST_VALUES:
            raise GraphError(f"a graph is limited to {MOST_VALUES} inputs, constants and ops")
        var = Var(op, args, line)
        self.values[var] = None
        return var

    def _check_own(self, values: Sequence[object], role: str) -> None:
        for value in values:
            if not isinstance(value, Var) or value not in self.values:
                kind = "a value of another graph" if isinstance(value, Var) else repr(value)
                raise GraphError(f"{role} must come from inputs, f or c, but one is {kind}")

    def _apply(self, op: object, *args: Var, nr_out: int | None = None) -> Var | list[Var]:
        line = _calling_line()
        with located(self.name, line):
            self._check_own(args, f"the operands of {op!r}")
            if nr_out not in (None, 1):
                raise GraphError(f"{op!r} has one result, not nr_out={nr_out}")
            var = self._add(_checked_operator(op, args), args, line)
        return var if nr_out is None else [var]

    def _constant(self, value: object, dtype: object = None, device: object = None) -> Var:
        line = _calling_line()
        with located(self.name, line):
            constant = _checked_constant(value, self.dtype if dtype is None else DType.of(dtype))
            return self._add(constant, (), line)

    def _checked_result(self, result: Any) -> tuple[tuple[Var, ...], tuple[bool, ...]]:
        match result:
            case [[*outputs], [*flags]] if 1 <= len(outputs) == len(flags) <= MOST_TENSORS:
                self._check_own(outputs, "outputs")
                return tuple(outputs), tuple(map(bool, flags))
        raise GraphError(
            "the body must return (outputs, outputs_have_grad), "
            f"two sequences of one length from 1 to {MOST_TENSORS}"
        )
