"""Run a subgraph's body once, checking each operator and noting the line that applied it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from mge_syncbn.dsl import text as texts
from mge_syncbn.dsl.dialect import SUMS, Cotangent, Elemwise, Input, Rearrangement, Reduce
from mge_syncbn.dsl.spelling import (
    checked_constant,
    checked_operator,
    from_megengine,
)
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import DType

MOST_VALUES = 512  # inputs, constants and operators of one graph
MOST_TENSORS = 32  # its inputs, and its outputs


def _operator(op: str, is_swapped: bool = False) -> Callable[[Var, Var | float], Var]:
    def apply(self: Var, other: Var | float) -> Var:
        # A bool is most likely what `==` made of two values.
        if isinstance(other, Real) and not isinstance(other, bool):
            is_small_integer = isinstance(other, Integral) and abs(int(other)) < 2**31
            other = self.recorder.constant(other, DType.INT32 if is_small_integer else None)
        return self.recorder.apply(op, *((other, self) if is_swapped else (self, other)))

    return apply


@dataclass(frozen=True, eq=False, repr=False)
class Var:
    """What `f` and `c` return. It has no type yet: that comes with the tensors of a call."""

    op: Any
    args: tuple[Var, ...]
    line: str
    recorder: Recorder

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("leq"), _operator("leq", True)
    __array_ufunc__ = None  # so that NumPy's numbers leave the arithmetic to these

    def __neg__(self) -> Var:
        return self.recorder.apply("-", self)

    def __abs__(self) -> Var:
        return self.recorder.apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a subgraph's values are not known while it is built: use WhereGreater")


Body = Callable[..., Any]


@contextmanager
def located(name: str, line: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, IndexError) as error:
        raise GraphError(f"{line}: in subgraph {name!r}: {error}") from None


def _calling_line() -> str:
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Recorder:
    """A body's `f` and `c`, and the values that they have made."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = name, dtype
        self.values: dict[Var, None] = {}

    def add(self, op: object, args: Sequence[Var], line: str) -> Var:
        if len(self.values) >= MOST_VALUES:
            raise GraphError(f"a graph is limited to {MOST_VALUES} inputs, constants and ops")
        var = Var(op, tuple(args), line, self)
        self.values[var] = None
        return var

    def own(self, values: Sequence[Any], role: str) -> tuple[Var, ...]:
        for value in values:
            if not isinstance(value, Var) or value not in self.values:
                kind = "a value of another graph" if isinstance(value, Var) else repr(value)
                raise GraphError(f"{role} must come from inputs, f or c, but one is {kind}")
        return tuple(values)

    def apply(self, op: object, *operands: object, nr_out: int | None = None) -> Any:
        line = _calling_line()
        with located(self.name, line):
            args = self.own(operands, f"the operands of {op!r}")
            if nr_out not in (None, 1):
                raise GraphError(f"{op!r} has one result, not nr_out={nr_out}")
            for step in from_megengine(op):
                args = (self.add(checked_operator(step, len(args)), args, line),)
        return args[0] if nr_out is None else [*args]

    def constant(self, value: object, dtype: object = None, device: object = None) -> Var:
        line = _calling_line()
        with located(self.name, line):
            constant = checked_constant(value, self.dtype if dtype is None else DType.of(dtype))
            return self.add(constant, (), line)


def _suits_one_graph(var: Var) -> bool:
    if isinstance(var.op, Reduce):
        return var.op.mode in SUMS or var.op == Reduce("product", 0)
    return not isinstance(var.op, Rearrangement | Elemwise)


class Record:
    """A body's values in the order that it made them, and its outputs.

    Equal bodies have equal `text`, from which `parse` makes the record again.
    """

    def __init__(
        self,
        name: str,
        dtype: object,
        nr_inputs: int,
        body: Body,
        has_custom_gradient: bool = False,
        follows_megengine: bool = False,
    ) -> None:
        code = getattr(body, "__code__", None)
        self.name, self.nr_inputs, self.follows_megengine = name, nr_inputs, follows_megengine
        self.line = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(body)
        self.values: dict[Var, None] = {}  # early, so that pickling meets operands first
        self.gradients: tuple[Var | None, ...] | None = None  # of the inputs, if they are custom
        with located(name, self.line):
            self.dtype = DType.of(dtype)
            if type(nr_inputs) is not int or not 1 <= nr_inputs <= MOST_TENSORS:
                raise GraphError(f"nr_inputs must be from 1 to {MOST_TENSORS}, not {nr_inputs!r}")
        recorder = Recorder(name, self.dtype)
        inputs = [recorder.add(Input(index), (), self.line) for index in range(nr_inputs)]
        result = body(inputs, recorder.apply, recorder.constant)
        (self._take_yields if has_custom_gradient else self._take_result)(recorder, result)
        self.values.update(recorder.values)
        self._summarise()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"gradients": None, "follows_megengine": False} | state)  # of 0.1.0
        self._summarise()

    @classmethod
    def parse(cls, text: str) -> Record:
        document = texts.read(text)
        header = document["name"], document["dtype"], document["inputs"]
        follows_megengine = bool(document.get("follows_megengine"))
        return cls(*header, texts.replay(document), "backward" in document, follows_megengine)

    def _take_result(self, recorder: Recorder, result: Any) -> None:
        with located(self.name, self.line):
            match result:
                case [[*outputs], [*flags]] if 1 <= len(outputs) == len(flags) <= MOST_TENSORS:
                    self.outputs = recorder.own(outputs, "outputs")
                    self.have_gradient = tuple(map(bool, flags))
                    return
            raise GraphError(
                "the body must return (outputs, outputs_have_grad), two sequences of one length "
                f"from 1 to {MOST_TENSORS}; one that yields needs custom_grad=True"
            )

    def _take_yields(self, recorder: Recorder, body: Any) -> None:
        def resume(sent: list[Var] | None, what: str, counts: range) -> Sequence[Any]:
            try:
                values = body.send(sent) if isinstance(body, Generator) else None
            except StopIteration:
                values = None
            with located(self.name, self.line):
                if not isinstance(values, list | tuple) or len(values) not in counts:
                    raise GraphError(f"with custom_grad, the body must yield a sequence of {what}")
                recorder.own([v for v in values if v is not None or not sent], what)
            return values

        self.outputs = tuple(resume(None, "its outputs", range(1, MOST_TENSORS + 1)))
        self.have_gradient = (True,) * len(self.outputs)
        cotangents = [recorder.add(Cotangent(k), (), self.line) for k in range(len(self.outputs))]
        count = range(self.nr_inputs, self.nr_inputs + 1)
        self.gradients = tuple(resume(cotangents, "each input's gradient, or None", count))
        body.close()

    def _summarise(self) -> None:
        """As plain attributes, which torch.compile reads without tracing anything."""
        # Any other body is cut into regions, once the shapes of a call are known.
        self.is_one_graph = not self.follows_megengine and all(map(_suits_one_graph, self.values))
        numbers = {var: number for number, var in enumerate(self.values)}
        forward: list[Any] = []
        backward: list[Any] = []
        steps = forward
        for var in self.values:
            if isinstance(var.op, Cotangent):
                steps = backward
            elif not isinstance(var.op, Input):
                steps.append(texts.write_step(var.op, [numbers[arg] for arg in var.args]))
        document = {
            "name": self.name,
            "dtype": self.dtype,
            "inputs": self.nr_inputs,
            "steps": forward,
            "outputs": [numbers[var] for var in self.outputs],
            "have_gradient": self.have_gradient,
        }
        if self.gradients is not None:
            gradients = [None if var is None else numbers[var] for var in self.gradients]
            document["backward"] = {"steps": backward, "gradients": gradients}
        if self.follows_megengine:
            document["follows_megengine"] = True
        self.text = texts.write(document)
