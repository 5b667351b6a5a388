"""The one node type. Nodes are interned, so equal expressions are the same object."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from mge_syncbn.ir.ops import COMPARISONS, ON_INTEGERS, OPS, Kind
from mge_syncbn.ir.types import Buffer, DType, Extent, Place


class GraphError(ValueError):
    """A graph is malformed."""


class Node:
    """A typed value. Build one with `make`, the helpers below, or Python's operators."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "extent", "op")

    def __init__(
        self, op: str, args: tuple[Node, ...], attr: Any, extent: Extent, dtype: DType
    ) -> None:
        self.op, self.args, self.attr, self.extent, self.dtype = op, args, attr, extent, dtype

    @property
    def kind(self) -> Kind:
        return OPS[self.op].kind

    @property
    def is_full(self) -> bool:
        return self.extent is Extent.FULL

    def with_args(self, args: Iterable[Node]) -> Node:
        return make(self.op, *args, attr=self.attr) if self.args else self

    def apply(self, op: str) -> Node:
        return make(op, self)

    def select(self, if_true: Operand, if_false: Operand) -> Node:
        return make("select", self, if_true, if_false)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.dtype}[{self.extent!s}]>"

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its graph runs: use `select`")

    def __neg__(self) -> Node:
        return make("neg", self)

    def __abs__(self) -> Node:
        return make("abs", self)

    def __add__(self, other: Operand) -> Node:
        return make("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return make("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return make("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return make("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return make("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return make("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return make("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return make("div", other, self)

    def __pow__(self, other: Operand) -> Node:
        return make("pow", self, other)

    def __gt__(self, other: Operand) -> Node:
        return make("gt", self, other)

    def __lt__(self, other: Operand) -> Node:
        return make("gt", other, self)

    def __le__(self, other: Operand) -> Node:
        return make("leq", self, other)

    def __ge__(self, other: Operand) -> Node:
        return make("leq", other, self)


Operand = Node | float

_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_interning = threading.RLock()


def _intern(op: str, args: tuple[Node, ...], attr: Any, extent: Extent, dtype: DType) -> Node:
    # As text, NaN equals itself and the two zeros differ.
    key = (op, args, attr.hex() if isinstance(attr, float) else attr, extent, dtype)
    with _interning:
        return _interned.setdefault(key, Node(op, args, attr, extent, dtype))


def _infer(op: str, args: tuple[Node, ...], attr: Any) -> tuple[Extent, DType]:
    """The typing rules. Every node passes through here, so an ill-typed one cannot exist."""
    if op not in OPS or len(args) != OPS[op].arity or not args:
        raise GraphError(f"there is no op {op!r} with {len(args)} operands")
    kind, extent = OPS[op].kind, max(arg.extent for arg in args)
    if op == "cast":
        return extent, attr
    if op == "select" and args[0].dtype is not DType.BOOL:
        raise GraphError(f"select needs a condition, not {args[0].dtype}")
    dtypes = {arg.dtype for arg in args[op == "select" :]}
    is_integer = dtypes == {DType.INT64} and op in ON_INTEGERS
    if dtypes not in ({DType.FLOAT32}, {DType.FLOAT64}) and not is_integer:
        raise GraphError(f"{op} needs float32 or float64 operands alike, not {args}")
    (dtype,) = dtypes
    if op == "broadcast":
        return max(extent, attr), dtype
    if kind is Kind.ELEMENTWISE:
        return extent, DType.BOOL if op in COMPARISONS else dtype
    if (kind is Kind.COLLECTIVE) == (extent is Extent.FULL):
        raise GraphError(f"{op} cannot take a {extent!s} value")
    if kind is Kind.COLLECTIVE:
        return extent, dtype
    return Extent.CHANNEL, DType.FLOAT64 if kind is Kind.REDUCTION else dtype


def make(op: str, *operands: Operand, attr: Any = None) -> Node:
    """Apply an op. Python numbers take the dtype of the other operands."""
    floats = (a.dtype for a in operands if isinstance(a, Node) and a.dtype.is_float)
    dtype = next(floats, DType.FLOAT64)
    args = tuple(a if isinstance(a, Node) else const(a, dtype) for a in operands)
    return _intern(op, args, attr, *_infer(op, args, attr))


def const(value: float, dtype: DType = DType.FLOAT64) -> Node:
    return _intern("const", (), float(value), Extent.SCALAR, dtype)


def runtime_scalar(op: str, attr: int | None = None) -> Node:
    """A `number`, `dim` or `size`: known at the call, not when compiling."""
    return _intern(op, (), attr, Extent.SCALAR, DType.FLOAT64)


SIZE = runtime_scalar("size")


def load(place: Place, extent: Extent) -> Node:
    return _intern("load", (), place, extent, place.buffer.dtype)


def read(buffer: Buffer) -> Node:
    """A tensor's value. Graphs are written in float64; a later pass narrows what it can."""
    return cast(load(Place(buffer), buffer.extent), DType.FLOAT64)


def cast(value: Node, dtype: DType) -> Node:
    return value if value.dtype is dtype else make("cast", value, attr=dtype)


def uncast(value: Node) -> Node:
    return value.args[0] if value.op == "cast" else value


def rounded(value: Node, dtype: DType) -> Node:
    return cast(cast(value, dtype), value.dtype)


def broadcast(value: Node, extent: Extent) -> Node:
    return value if value.extent >= extent else make("broadcast", value, attr=extent)


def unless_empty(total: Node) -> Node:
    """A sum over no elements is zero, even where the formula for it gives NaN."""
    return select(SIZE > 0, total, 0)


def select(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return condition.select(if_true, if_false)


def maximum(a: Operand, b: Operand) -> Node:
    return make("max", a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return make("min", a, b)


def stop_gradient(value: Node) -> Node:
    return make("stop_gradient", value)


def is_finite(value: Node) -> Node:
    return abs(value) < float("inf")


def finite_or_zero(value: Node) -> Node:
    return select(is_finite(value), value, 0)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node under `roots`, operands first. Nodes that `stop` accepts count as leaves."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if node in order:
            continue
        if expanded or stop(node):
            order[node] = None
        else:
            pending.append((node, True))
            pending.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    roots = list(roots)
    new = dict(replacements)
    for node in walk(roots, replacements.__contains__):
        if node not in new:
            new[node] = node.with_args(new[arg] for arg in node.args)
    return [new[root] for root in roots]


def loaded_buffers(roots: Iterable[Node]) -> list[Buffer]:
    """The buffers that must be read to compute `roots`."""
    return list(dict.fromkeys(node.attr.buffer for node in walk(roots) if node.op == "load"))
