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

from mge_syncbn.frontends.megengine.site import EAGER, EXPORTED, LegOp, Site
from mge_syncbn.frontends.megengine.tensors import FLOAT32, engine_dtype
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.interpreter import convert
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.types import Buffer, DType, Extent, Layout, Span
from mge_syncbn.runtime.operation import Shape
from mge_syncbn.runtime.program import Call, Leg, Program

Var = Any  # the builder's handle for a value
ANY = -1  # in a shape: whatever the other sizes leave

RENAMED_MODES = {"neg": "negate", "div": "true_div"}
ARITHMETIC = ("neg", "add", "sub", "mul", "div")


class Lowering:
    """Values other than plain scalars have the full rank, so that MegEngine broadcasts them.

    A gathered value has one row per rank along its first axis. Conditions are 0 and 1.
    """

    def __init__(self, segment: Graph, site: Site, shapes: Sequence[Shape | None]) -> None:
        self.site, self.comp_node = site, CompNode(site.comp_node)
        self.builder = SubgraphBuilder("MgeSyncBn")
        self.memory = {buffer: self.builder.input() for buffer in segment.inputs}
        self.like = self.builder.input()
        self.numbers = [self.builder.input() for _ in range(site.number_count)]
        self.counts: dict[Span, Var] = {}
        self.stored = {store.place.buffer: store.value for store in segment.stores}
        # A dump of plain inference on images is left open, so that it can fold into a convolution.
        has_statistics = any(b.pack for b in segment.inputs) or any(
            node.kind is Kind.REDUCTION for node in segment.nodes
        )
        has_images = site.layout is Layout.CHANNELS_FIRST
        self.may_fold = site.mode == EXPORTED and has_images and not has_statistics
        self.values: dict[Node, Var] = {}
        self.have_full_rank: set[Node] = set()
        self._lower_all(segment.values)

        outputs = []
        for buffer, shape in zip(segment.outputs, shapes, strict=True):
            parts = [self.values[s.value] for s in segment.stores if s.place.buffer == buffer]
            outputs.append(self._output(buffer, parts, shape))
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
                    value = self._apply(builtin.Dimshuffle(list(range(self.site.ndim))), value)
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

    def _small_shape(self, extent: Extent, rows: int = 1) -> Shape:
        width = ANY if extent is Extent.CHANNEL else 1
        return (rows, width) + (1,) * (self.site.ndim - 2)

    def _count(self, span: Span) -> Var:
        """An input, since MegEngine would wait for the device to read a size computed on it."""
        if span not in self.counts:
            self.counts[span] = self.builder.input()
        return self.counts[span]

    def _sum_axis(self, value: Var, axis: int) -> Var:
        return self._apply(builtin.Reduce(mode="sum", axis=axis, keepdim=True), value)

    def _channel_sum(self, value: Var) -> Var:
        """One axis at a time, because MegEngine's reduction to a target shape has a race.

        Only along the innermost axis does it add in pairs, so the batch axis is moved there.
        """
        for axis in range(self.site.ndim - 1, 1, -1):
            value = self._sum_axis(value, axis)
        swap = builtin.Dimshuffle([1, 0, *range(2, self.site.ndim)])
        return self._apply(swap, self._sum_axis(self._apply(swap, value), 1))

    def _dim(self, axis: int) -> Var:
        return self._cast(self._apply(builtin.GetVarShape(axis=axis), self.like), DType.FLOAT32)

    def _size(self) -> Var:
        size = self._dim(0)
        for axis in range(2, self.site.ndim):
            size = self._elementwise("mul", size, self._dim(axis))
        return size

    def _finite_mean(self, value: Var) -> Var:
        mean = self._elementwise("true_div", self._channel_sum(value), self._size())
        is_finite = self._elementwise(
            "lt", self._elementwise("abs", mean), self._constant(math.inf)
        )
        return self._elementwise("switch_gt0", is_finite, mean)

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
        if node.is_full:
            return self._apply(builtin.Reshape(), self._flatten(value), self._full_shape())
        shape = self._small_shape(node.extent, self.site.ranks if buffer.gathered else 1)
        if buffer.pack:
            start = node.attr.offset
            bounds = map(self._count, (start, start + Span.of(node.extent)))
            rows = self._reshape(value, (shape[0], ANY))
            value = self._apply(
                builtin.Subtensor(items=[(1, True, True, False, False)]), rows, *bounds
            )
        return self._reshape(self._flatten(value), shape)

    def _lower(self, node: Node, *args: Var) -> Var:
        match node.op:
            case "load":
                return self._load(node)
            case "const":
                return self._constant(convert(node.attr, DType.FLOAT32))
            case "number":
                return self.numbers[node.attr]
            case "dim":
                return self._dim(node.attr)
            case "size":
                return self._size()
            case "cast" if node.dtype not in FLOAT32:
                return self._cast(self._cast(args[0], node.dtype), DType.FLOAT32)
            case "cast" | "stop_gradient" | "custom_gradient":
                return args[0]
            case "broadcast" if node.is_full:
                return self._apply(builtin.Broadcast(), *args, self._full_shape())
            case "broadcast":
                ones = self._apply(builtin.Broadcast(), self._constant([1]), self._count(Span(1)))
                return self._elementwise(
                    "mul", *args, self._reshape(ones, self._small_shape(node.extent))
                )
            case "sum":
                return self._channel_sum(*args)
            case "sum_sqr":  # MegEngine's own refuses an empty axis
                return self._channel_sum(self._elementwise("mul", *args, *args))
            case "typical":
                return self._finite_mean(*args)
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

    def _output(self, buffer: Buffer, parts: list[Var], shape: Shape | None) -> Var:
        if buffer.pack:
            join = builtin.Concat(axis=0, comp_node=self.comp_node)
            return self._apply(join, *map(self._flatten, parts))
        value = parts[0] if buffer.dtype in FLOAT32 else self._cast(parts[0], buffer.dtype)
        if buffer.extent is Extent.FULL:
            return value
        return self._reshape(value, shape or (ANY,))


@functools.lru_cache(maxsize=1024)
def _op(
    segment: Graph, site: Site, shapes: tuple[Shape | None, ...]
) -> tuple[object, tuple[Span, ...]]:
    lowering = Lowering(segment, site, shapes)
    return lowering.builder.get(), tuple(lowering.counts)


def leg_op(program: Program, leg: Leg, site: Site, shapes: Sequence[Shape | None]) -> LegOp:
    (segment,) = leg.segments
    # MegEngine keeps every distinct op for good, so one serves all widths and all numbers.
    patterns = (shape and tuple(1 if size == 1 else ANY for size in shape) for shape in shapes)
    op, spans = _op(segment, site._replace(channels=ANY), tuple(patterns))
    reads = [leg.reads.index(buffer) for buffer in segment.inputs]
    comp_node, sizes = CompNode(site.comp_node), [span.count(site.channels) for span in spans]

    def run(call: Call, tensors: list[Tensor], like: Tensor) -> Sequence[Tensor]:
        numbers = [Const(number, "float32", comp_node) for number in call.numbers]
        counts = [Const(size, "int32", comp_node) for size in sizes]
        return apply(op, *(tensors[k] for k in reads), like, *numbers, *counts)

    return run
