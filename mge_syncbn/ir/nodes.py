"""The one node type. Nodes are interned, so equal expressions are the same object."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from mge_syncbn.ir.extents import Extent, joined
from mge_syncbn.ir.ops import COMPARISONS, ON_INTEGERS, OPS, Kind
from mge_syncbn.ir.types import Buffer, DType, Place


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

    def applied_to(self, operand: Node, attr: Any) -> Node:
        """This node's op on another operand, at the same extent."""
        return make(self.op, broadcast(operand, self.extent), attr=attr)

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
    kind, extent = OPS[op].kind, joined(arg.extent for arg in args)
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
        return extent | attr, dtype
    if kind is Kind.ELEMENTWISE:
        return extent, DType.BOOL if op in COMPARISONS else dtype
    if kind is Kind.REDUCTION and attr in extent and attr is not extent:
        return attr, DType.FLOAT64
    if kind is Kind.COLLECTIVE and extent in (Extent.SCALAR, Extent.CHANNEL):
        return extent, dtype  # ranks differ in their samples and positions
    if kind is Kind.WINDOW and extent is Extent.FULL:
        return extent, dtype
    if kind is Kind.SAMPLE and extent is Extent.FULL:
        return attr[0] if op == "sample" else attr, dtype
    raise GraphError(f"{op} cannot take a {extent!s} value")


def make(op: str, *operands: Operand, attr: Any = None) -> Node:
    """Apply an op. Python numbers take the dtype of the other operands."""
    floats = (a.dtype for a in operands if isinstance(a, Node) and a.dtype.is_float)
    dtype = next(floats, DType.FLOAT64)
    args = tuple(a if isinstance(a, Node) else const(a, dtype) for a in operands)
    return _intern(op, args, attr, *_infer(op, args, attr))


def const(value: float, dtype: DType = DType.FLOAT64) -> Node:
    return _intern("const", (), float(value), Extent.SCALAR, dtype)


def number(index: int) -> Node:
    """One of the call's numbers, which are not known when compiling."""
    return _intern("number", (), index, Extent.SCALAR, DType.FLOAT64)


def size_of(extent: Extent) -> Node:
    return _intern("size", (), extent, Extent.SCALAR, DType.FLOAT64) if extent else const(1)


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
    return value if extent in value.extent else make("broadcast", value, attr=extent)


def summed(value: Node, kept: Extent, op: str = "sum") -> Node:
    """Over those of its axes that are not `kept`, if it has any."""
    if value.extent in kept:
        return value * value if op == "sum_sqr" else value
    return make(op, value, attr=value.extent & kept)


def repeated(total: Node, extent: Extent) -> Node:
    """The sum of `total` along axes that it does not have."""
    return total * size_of(extent) if extent else total


def unless_empty(total: Node, summed_axes: Extent) -> Node:
    """A sum over no elements is zero, even where the formula for it gives NaN."""
    return total if summed_axes in Extent.CHANNEL else select(size_of(summed_axes) > 0, total, 0)


def count_where(condition: Node, kept: Extent) -> Node:
    """Of the full-size elements that share a `kept` value."""
    total = summed(cast(condition, DType.FLOAT64), kept)
    return repeated(total, Extent.FULL - kept - condition.extent)


def is_input(value: Node) -> bool:
    """Whether it is a tensor's value, perhaps masked, which no arithmetic has rounded."""
    if value.op == "select":
        return all(uncast(arg).op == "const" or is_input(arg) for arg in value.args[1:])
    return uncast(value).op == "load"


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


def small_operands(roots: Iterable[Node]) -> list[Node]:
    """The values that full-size arithmetic takes in, other than full-size ones and constants."""
    nodes = walk(roots, lambda node: not node.is_full)
    return [node for node in nodes if not node.is_full and node.op != "const"]


def loaded_buffers(roots: Iterable[Node]) -> list[Buffer]:
    """The buffers that must be read to compute `roots`."""
    return list(dict.fromkeys(node.attr.buffer for node in walk(roots) if node.op == "load"))
