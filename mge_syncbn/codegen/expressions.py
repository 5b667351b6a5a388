"""The expression emitter, which the CPU and the GPU skeletons share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from mge_syncbn.codegen import elementary
from mge_syncbn.codegen.builder import I8, Code, Value
from mge_syncbn.codegen.conversions import LLVM_TYPES, Halves, convert
from mge_syncbn.ir.interpreter import convert as round_to
from mge_syncbn.ir.nodes import Node, walk
from mge_syncbn.ir.ops import OPS, Kind
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.fuse import Sweep


def cost(nodes: Iterable[Node]) -> int:
    """A rough count of instructions. Skeletons unroll only cheap bodies."""
    return sum(OPS[node.op].cost for node in nodes)


def sweep_cost(sweep: Sweep) -> int:
    """Of its work on one element."""
    return cost(sweep.body)


@dataclass
class Expressions:
    """Emits nodes as vectors of `lanes`, each once. `leaf` emits all but arithmetic."""

    code: Code
    lanes: int
    native_halves: Halves
    leaf: Callable[[Node], Value]
    known: Mapping[Node, Value] | None = None

    def __post_init__(self) -> None:
        self._values = dict(self.known or {})

    def __call__(self, root: Node) -> Value:
        values = self._values
        for node in walk([root], lambda n: n in values or n.kind is not Kind.ELEMENTWISE):
            if node not in values:
                values[node] = self._emit(node).splat(self.lanes)
        return values[root]

    def to_store(self, node: Node) -> Value:
        return self(node).to(I8, signed=False) if node.dtype is DType.BOOL else self(node)

    def add_to(self, total: Value | None, term: Node) -> Value:
        """`total + term`, in one instruction where the term is a product."""
        if total is None:
            return self(term)
        if term.op == "mul":
            return self(term.args[0]).fma(self(term.args[1]), total)
        return total + self(term)

    def _emit(self, node: Node) -> Value:
        if node.op == "const":
            return self._constant(node)
        if node.kind is not Kind.ELEMENTWISE:
            leaf = self.leaf(node)
            return leaf.differs(0) if leaf.element == I8 else leaf
        operands: Sequence[Value] = [self._values[arg] for arg in node.args]
        if node.op == "cast":
            return convert(operands[0], node.args[0].dtype, node.dtype, self.native_halves)
        code = OPS[node.op].code
        assert code is not None
        if callable(code):
            return code(*operands)
        if hasattr(elementary, code):
            return getattr(elementary, code)(*operands)
        return operands[0].intrinsic(code, *operands[1:])

    def _constant(self, node: Node) -> Value:
        held = DType.FLOAT32 if node.dtype.bytes == 2 else node.dtype
        number = round_to(node.attr, node.dtype).item()
        value = self.code.constant(LLVM_TYPES[held], number, self.lanes)
        return convert(value, held, node.dtype, self.native_halves)
