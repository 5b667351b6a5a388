"""Segments lowered to MegEngine's own ops, for wherever our kernels cannot go. All in float32."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from megengine import Tensor
from megengine.core._imperative_rt import CompNode
from megengine.core._imperative_rt.core2 import Const, apply
from megengine.core._imperative_rt.ops import SubgraphBuilder
from megengine.core.ops import builtin

from mge_syncbn.frontends.megengine.site import EAGER, EXPORTED, LegOp, Pattern, Site
from mge_syncbn.frontends.megengine.tensors import FLOAT32, engine_dtype
from mge_syncbn.ir.extents import Extent, Layout, tensor_axes
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.interpreter import convert
from mge_syncbn.ir.nodes import Node, make, walk
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.types import Buffer, DType, Span
from mge_syncbn.runtime.operation import Shape
from mge_syncbn.runtime.program import Call, Leg, Program

Var = Any  # the builder's handle for a value
ANY = -1  # in a shape: whatever the other sizes leave

RENAMED_MODES = {"neg": "negate", "div": "true_div", "fma": "fuse_mul_add3"}
ARITHMETIC = ("neg", "add", "sub", "mul", "div")


def _with_multiply_adds(segment: Graph) -> Graph:
    """Each op allocates its result, which for a large tensor costs more than the arithmetic."""
    new: dict[Node, Node] = {}
    for node in segment.nodes:
        new[node] = node.with_args(new[arg] for arg in node.args)
        for product, addend in (node.args, node.args[::-1]) if node.op == "add" else ():
            if product.op == "mul" and product.is_full and segment.uses[product] == 1:
                new[node] = make("fma", *(new[arg] for arg in (*product.args, addend)))
    return segment.with_values(new[value] for value in segment.values)


class Lowering:
    """Values other than plain scalars have the full rank, so that MegEngine broadcasts them.

    Where a graph tells groups apart, the channel axis is two. A gathered value has one row per rank
    along its first axis. Conditions are 0 and 1.
    """

    def __init__(self, segment: Graph, site: Site, patterns: Sequence[Pattern | None]) -> None:
        self.site, self.comp_node = site, CompNode(site.comp_node)
        self.builder = SubgraphBuilder("MgeSyncBn")
        self.memory = {buffer: self.builder.input() for buffer in segment.inputs}
        self.like = self.builder.input()
        self.numbers = [self.builder.input() for _ in range(site.number_count)]
        self.counts: dict[tuple[Span, Extent], Var] = {}
        self.axes = (Extent.SAMPLE, *tensor_axes(site.ndim)[1:])
        extents = (node.attr if node.op == "size" else node.extent for node in segment.nodes)
        if any(len((extent & Extent.CHANNEL).axes) == 1 for extent in extents):
            self.axes = (self.axes[0], *Extent.CHANNEL.axes, *self.axes[2:])
        # A dump of plain inference on images is left open, so that it can fold into a convolution.
        has_statistics = any(b.pack for b in segment.inputs) or any(
            node.kind is Kind.REDUCTION for node in segment.nodes
        )
        has_images = site.layout is Layout.CHANNELS_FIRST
        self.may_fold = (
            site.mode == EXPORTED
            and has_images
            and not has_statistics
            and len(self.axes) == site.ndim
        )
        self.values: dict[Node, Var] = {}
        self.have_full_rank: set[Node] = set()
        if site.mode == EAGER:  # a trace's optimiser fuses by itself
            segment = _with_multiply_adds(segment)
        self.stored = {store.place.buffer: store.value for store in segment.stores}
        self._lower_all(segment.values)

        outputs = []
        for buffer, pattern in zip(segment.outputs, patterns, strict=True):
            parts = [self.values[s.value] for s in segment.stores if s.place.buffer == buffer]
            outputs.append(self._output(buffer, parts, pattern))
        self.builder.outputs(outputs)
        self.builder.outputs_has_grad([False] * len(outputs))

    def _lower_all(self, roots: Iterable[Node]) -> None:
        for node in walk(roots, stop=self.values.__contains__):
            if node in self.values:
                continue
            value = self._lower(node, *(self.values[arg] for arg in node.args))
            if node.op in ("load", "broadcast") or self.have_full_rank.intersection(node.args):
                self.have_full_rank.add(node)
                if self._needs_fence(node):
                    value = self._apply(builtin.Dimshuffle(list(range(len(self.axes)))), value)
            self.values[node] = value

    def _needs_fence(self, node: Node) -> bool:
        """Whether to hide a value from the graph optimiser, behind a view that changes nothing.

        It would turn (x - mean) * scale into x * scale - mean * scale, and it breaks a trace
        when it shortens a chain of casts.
        """
        if node.op in ARITHMETIC:
            return self.site.mode != EAGER and not self.may_fold
        return self.site.mode != EAGER and node.op == "cast" and node.dtype not in FLOAT32

    def _apply(self, op: object, *args: Var) -> Var:
        return self.builder.apply(op, args, 1)[0]

    def _elementwise(self, mode: str, *args: Var) -> Var:
        return self._apply(builtin.Elemwise(mode=mode), *args)

    def _constant(self, value: object, dtype: str = "float32") -> Var:
        return self.builder.apply_const(value, dtype, self.comp_node)

    def _cast(self, value: Var, dtype: DType) -> Var:
        return self._apply(builtin.TypeCvt(dtype=engine_dtype(dtype)), value)

    def _reshape(self, value: Var, shape: Shape) -> Var:
        op = builtin.Reshape(axis=shape.index(ANY)) if ANY in shape else builtin.Reshape()
        return self._apply(op, value, self._constant(shape, "int32"))

    def _flatten(self, value: Var) -> Var:
        """Loads go through this, as MegEngine's CPU broadcasting misreads a matrix with gaps."""
        return self._reshape(value, (ANY,))

    def _full_shape(self) -> Var:
        return self._apply(builtin.GetVarShape(), self.like)

    def _count(self, span: Span, extent: Extent) -> Var:
        """An input, since MegEngine would wait for the device to read a size computed on it."""
        if (span, extent) not in self.counts:
            self.counts[span, extent] = self.builder.input()
        return self.counts[span, extent]

    def _length(self, axis: Extent) -> Var:
        if axis in Extent.CHANNEL:
            return self._count(Span(values=1), axis)
        index = next(k for k, own in enumerate(tensor_axes(self.site.ndim)) if axis in own)
        return self._apply(builtin.GetVarShape(axis=index), self.like)

    def _shape(self, extent: Extent) -> Var:
        if extent is Extent.FULL and len(self.axes) == self.site.ndim:
            return self._full_shape()
        return self._shape_of(tuple(axis & extent for axis in self.axes))

    def _shape_of(self, pattern: Pattern) -> Var:
        sizes = (self._length(axis) if axis else self._constant([1], "int32") for axis in pattern)
        return self._apply(
            builtin.Concat(axis=0, comp_node=self.comp_node), *map(self._flatten, sizes)
        )

    def _with_extent(self, value: Var, extent: Extent, rows: int = 1) -> Var:
        own = [axis in extent for axis in self.axes]
        if extent in Extent.CHANNEL and sum(own) < 2:
            return self._reshape(value, (rows, *(ANY if is_own else 1 for is_own in own[1:])))
        if rows > 1:
            return self._reshape(value, (rows, self.site.groups, ANY, *[1] * (len(own) - 3)))
        return self._apply(builtin.Reshape(), value, self._shape(extent))

    def _slice(self, value: Var, axis: int, start: Var, stop: Var) -> Var:
        return self._apply(
            builtin.Subtensor(items=[(axis, True, True, False, False)]), value, start, stop
        )

    def _sum_axis(self, value: Var, axis: int) -> Var:
        return self._apply(builtin.Reduce(mode="sum", axis=axis, keepdim=True), value)

    def _sum(self, node: Node, value: Var) -> Var:
        """One axis at a time, because MegEngine's reduction to a target shape has a race.

        Only along the innermost axis does it add in pairs, so any other is moved there.
        """
        innermost = max((k for k, axis in enumerate(self.axes) if axis in node.extent), default=0)
        for index, axis in reversed(list(enumerate(self.axes))):
            if axis in node.extent or axis not in node.args[0].extent:
                continue
            if index >= innermost:
                value = self._sum_axis(value, index)
                continue
            order = list(range(len(self.axes)))
            order[index], order[innermost] = innermost, index
            swap = builtin.Dimshuffle(order)
            value = self._apply(swap, self._sum_axis(self._apply(swap, value), innermost))
        return value

    def _size(self, extent: Extent) -> Var:
        lengths = (self._length(axis) for axis in self.axes if axis in extent)
        factors = [self._cast(length, DType.FLOAT32) for length in lengths] or [self._constant(1)]
        return functools.reduce(functools.partial(self._elementwise, "mul"), factors)

    def _finite_mean(self, node: Node, value: Var) -> Var:
        count = self._size(Extent.FULL - node.extent)
        mean = self._elementwise("true_div", self._sum(node, value), count)
        is_finite = self._elementwise(
            "lt", self._elementwise("abs", mean), self._constant(math.inf)
        )
        return self._elementwise("switch_gt0", is_finite, mean)

    def _window(self, value: Var, before: int, after: int) -> Var:
        """Slices of the tensor between two of zeros, which are as wide as it is."""
        value = self._apply(builtin.Reshape(), value, self._full_shape())
        zeros = self._apply(builtin.Broadcast(), self._constant([0]), self._full_shape())
        padded = self._apply(builtin.Concat(axis=1, comp_node=self.comp_node), zeros, value, zeros)
        reach = self.site.channels - 1
        for shift in range(-min(before, reach), min(after, reach) + 1):
            bounds = (self._count(Span(copies, shift), Extent.CHANNEL) for copies in (1, 2))
            if shift:
                value = self._elementwise("add", value, self._slice(padded, 1, *bounds))
        return self._with_extent(value, Extent.FULL)

    def _select(self, condition: Var, if_true: Var, if_false: Var) -> Var:
        opposite = self._elementwise("sub", self._constant(1), condition)
        halves = zip((condition, opposite), (if_true, if_false), strict=True)
        return self._elementwise("add", *(self._elementwise("switch_gt0", *h) for h in halves))

    def _load(self, node: Node) -> Var:
        buffer = node.attr.buffer
        if buffer not in self.memory:
            self._lower_all([self.stored[buffer]])
            return self.values[self.stored[buffer]]
        value = self.memory[buffer]
        if buffer.dtype not in FLOAT32:
            value = self._cast(value, DType.FLOAT32)
        if node.is_full and self.may_fold:
            return value
        rows, start = self.site.ranks if buffer.gathered else 1, node.attr.offset
        if buffer.pack and buffer.extent in Extent.CHANNEL:
            bounds = (
                self._count(at, buffer.extent) for at in (start, start + Span.of(node.extent))
            )
            value = self._slice(self._reshape(value, (rows, ANY)), 1, *bounds)
        elif buffer.pack:  # it holds no scalars
            bounds = (self._constant(start.values + k, "int32") for k in (0, 1))
            value = self._slice(self._reshape(value, (buffer.span.values, ANY)), 0, *bounds)
        return self._with_extent(self._flatten(value), node.extent, rows)

    def _lower(self, node: Node, *args: Var) -> Var:
        match node.op:
            case "load":
                return self._load(node)
            case "const":
                return self._constant(convert(node.attr, DType.FLOAT32))
            case "number":
                return self.numbers[node.attr]
            case "size":
                return self._size(node.attr)
            case "cast" if node.dtype not in FLOAT32:
                return self._cast(self._cast(args[0], node.dtype), DType.FLOAT32)
            case "cast" | "stop_gradient" | "custom_gradient":
                return args[0]
            case "broadcast" if node.extent not in Extent.CHANNEL:
                return self._apply(builtin.Broadcast(), *args, self._shape(node.extent))
            case "broadcast":  # a product keeps a gathered value's rows
                count = self._count(Span(values=1), node.extent)
                ones = self._apply(builtin.Broadcast(), self._constant([1]), count)
                return self._elementwise("mul", *args, self._with_extent(ones, node.extent))
            case "sum" | "sum_in_runs":
                return self._sum(node, args[0])
            case "sum_sqr":  # MegEngine's own refuses an empty axis
                return self._sum(node, self._elementwise("mul", *args, *args))
            case "typical":
                return self._finite_mean(node, args[0])
            case "window":
                return self._window(args[0], *node.attr)
            case "sum_ranks":
                return self._sum_axis(args[0], 0)
            case "sqrt":
                return self._elementwise("pow", *args, self._constant(0.5))
            case "gt":
                return self._elementwise("lt", *reversed(args))
            case "select":
                return self._select(*args)
            case "max" | "min":
                return self._extremum(node, *args)
            case _:
                return self._elementwise(RENAMED_MODES.get(node.op, node.op), *args)

    def _extremum(self, node: Node, a: Var, b: Var) -> Var:
        """MegEngine's max and min give their second operand when either is NaN."""
        if any(arg.op == "const" and not math.isnan(arg.attr) for arg in node.args):
            return self._elementwise(node.op, *((a, b) if node.args[0].op == "const" else (b, a)))
        return self._select(self._elementwise("eq", a, a), self._elementwise(node.op, a, b), a)

    def _output(self, buffer: Buffer, parts: list[Var], pattern: Pattern | None) -> Var:
        if buffer.pack:
            join = builtin.Concat(axis=0, comp_node=self.comp_node)
            return self._apply(join, *map(self._flatten, parts))
        value = parts[0] if buffer.dtype in FLOAT32 else self._cast(parts[0], buffer.dtype)
        if buffer.extent is Extent.FULL and len(self.axes) == self.site.ndim:
            return value
        if buffer.extent is Extent.FULL:
            return self._apply(builtin.Reshape(), value, self._full_shape())
        if pattern is None or buffer.extent in Extent.CHANNEL:
            return self._reshape(value, tuple(ANY if axis else 1 for axis in pattern or [True]))
        return self._apply(builtin.Reshape(), value, self._shape_of(pattern))


@functools.lru_cache(maxsize=1024)
def _op(
    segment: Graph, site: Site, patterns: tuple[Pattern | None, ...]
) -> tuple[object, tuple[tuple[Span, Extent], ...]]:
    lowering = Lowering(segment, site, patterns)
    return lowering.builder.get(), tuple(lowering.counts)


def leg_op(program: Program, leg: Leg, site: Site, patterns: Sequence[Pattern | None]) -> LegOp:
    (segment,) = leg.segments
    # MegEngine keeps every distinct op for good, so one serves all numbers, and all widths that
    # cut no window short.
    widest = max((max(node.attr) + 1 for node in segment.nodes if node.op == "window"), default=1)
    op, spans = _op(segment, site._replace(channels=min(site.channels, widest)), tuple(patterns))
    reads, comp_node = (
        [leg.reads.index(buffer) for buffer in segment.inputs],
        CompNode(site.comp_node),
    )
    sizes = [span.count(extent.count((1, site.channels), site.groups)) for span, extent in spans]

    def run(call: Call, tensors: list[Tensor], like: Tensor) -> Sequence[Tensor]:
        numbers = [Const(number, "float32", comp_node) for number in call.numbers]
        counts = [Const(size, "int32", comp_node) for size in sizes]
        return apply(op, *(tensors[k] for k in reads), like, *numbers, *counts)

    return run
