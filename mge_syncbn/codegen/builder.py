"""A thin layer over llvmlite, so that code which emits a loop reads like that loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir


class _BrainFloat(ir.Type):
    """llvmlite lacks LLVM's bfloat. This is enough for casts."""

    intrinsic_name = "bf16"

    def __str__(self) -> str:
        return "bfloat"


I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
BF16, F16, F32, F64 = _BrainFloat(), ir.HalfType(), ir.FloatType(), ir.DoubleType()
PTR, VOID = ir.PointerType(), ir.VoidType()


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def bits_of(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else int(element.intrinsic_name[-2:])


def memory_type(element: ir.Type) -> ir.Type:
    """Conditions have no size of their own."""
    return I32 if element == I1 else element


def _binary(for_ints: str, for_floats: str = "") -> Callable[[Value, Scalar], Value]:
    def apply(self: Value, other: Scalar) -> Value:
        emit = getattr(self.code.builder, for_floats if self.is_float else for_ints)
        return Value(self.code, emit(self.raw, self.like(other).raw))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Scalar], Value]:
    def apply(self: Value, other: Scalar) -> Value:
        builder = self.code.builder
        emit = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, emit(symbol, self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector. Integers are signed, but `//`, `%` and `>>` assume they are >= 0."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw = code, raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.element: ir.Type = raw.type.element if is_vector else raw.type
        self.lanes: int = raw.type.count if is_vector else 1
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__ = _binary("sub", "fsub")
    __truediv__ = _binary("", "fdiv")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __rsub__(self, other: Scalar) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: Scalar) -> Value:
        return self.like(other) / self

    def __rfloordiv__(self, other: Scalar) -> Value:
        return self.like(other) // self

    def __rlshift__(self, other: Scalar) -> Value:
        return self.like(other) << self

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value is only known when the code runs: use `Code.when` or `select`")

    def like(self, other: Scalar) -> Value:
        """`other` as a value; a Python number takes this value's type."""
        if isinstance(other, Value):
            return other
        return self.code.constant(self.element, other, self.lanes)

    def is_nan(self) -> Value:
        return Value(self.code, self.code.builder.fcmp_unordered("uno", self.raw, self.raw))

    def select(self, if_true: Scalar, if_false: Scalar) -> Value:
        typed = next((v for v in (if_true, if_false) if isinstance(v, Value)), None)
        a, b = map(self.code.index if typed is None else typed.like, (if_true, if_false))
        return Value(self.code, self.code.builder.select(self.raw, a.raw, b.raw))

    def at_least(self, bound: Scalar) -> Value:
        return (self < bound).select(bound, self)

    def at_most(self, bound: Scalar) -> Value:
        return (self > bound).select(bound, self)

    def ceil_div(self, divisor: Scalar) -> Value:
        return (self + divisor - 1) // divisor

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """The same number in another type."""
        if element == self.element:
            return self
        grows = bits_of(element) > bits_of(self.element)
        if isinstance(element, ir.IntType):
            extend = "sext" if signed else "zext"
            name = "fptosi" if self.is_float else extend if grows else "trunc"
        else:
            name = "sitofp" if not self.is_float else "fpext" if grows else "fptrunc"
        emit = getattr(self.code.builder, name)
        return Value(self.code, emit(self.raw, vector(element, self.lanes)))

    def bitcast(self, element: ir.Type) -> Value:
        """The same bits, as however many lanes of `element` they fill."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return Value(self.code, self.code.builder.bitcast(self.raw, vector(element, lanes)))

    def intrinsic(self, name: str, *others: Scalar) -> Value:
        """Call one of LLVM's intrinsics whose operands and result share a type."""
        suffix = f"v{self.lanes}" * (self.lanes > 1) + self.element.intrinsic_name
        return self.code.call(f"llvm.{name}.{suffix}", self.raw.type, self, *map(self.like, others))

    def reciprocal(self) -> Value:
        """One instruction on a GPU, where the last bit may be off and a subnormal result zero."""
        return Value(self.code, self.code.builder.fdiv(self.like(1).raw, self.raw, flags=["afn"]))

    def fma(self, factor: Scalar, addend: Scalar) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def shuffle(self, indices: Sequence[int]) -> Value:
        if len(indices) == 1:
            return self.lane(indices[0])
        mask = ir.Constant(vector(I32, len(indices)), list(indices))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, self.raw, mask))

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        empty = ir.Constant(vector(self.element, lanes), ir.Undefined)
        first = self.code.builder.insert_element(empty, self.raw, I32(0))
        return Value(self.code, first).shuffle([0] * lanes)

    def sum_lanes(self) -> Value:
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = value.shuffle(range(half)) + value.shuffle(range(half, value.lanes))
        return value


Scalar = Value | float


class Pointer:
    """An address, with the type that indexing counts in. Offsets are 64-bit."""

    def __init__(self, code: Code, raw: ir.Value, element: ir.Type) -> None:
        self.code, self.raw, self.element = code, raw, element
        self._bytes = bits_of(element) // 8

    def __add__(self, offset: Scalar) -> Pointer:
        index = self.code.index(offset).raw
        raw = self.code.builder.gep(self.raw, [index], source_etype=self.element)
        return Pointer(self.code, raw, self.element)

    def __getitem__(self, offset: Scalar) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Scalar, value: Value) -> None:
        (self + offset).store(value)

    def of(self, element: ir.Type) -> Pointer:
        return Pointer(self.code, self.raw, element)

    def load(self, lanes: int = 1, align: int | None = None) -> Value:
        align = align or self._bytes
        raw = self.code.builder.load(self.raw, align=align, typ=vector(self.element, lanes))
        return Value(self.code, raw)

    def load_where(self, wanted: Value) -> Value:
        """A vector. Lanes that are not `wanted` are zero, and their memory is not touched."""
        zeros = self.code.constant(self.element, 0, wanted.lanes)
        name = f"llvm.masked.load.v{wanted.lanes}{self.element.intrinsic_name}.p0"
        align = self.code.constant(I32, self._bytes)
        return self.code.call(name, zeros.raw.type, self, align, wanted, zeros)

    def store(self, value: Value, align: int | None = None) -> ir.Instruction:
        return self.code.builder.store(value.raw, self.raw, align or self._bytes)

    def store_past_cache(self, value: Value) -> None:
        """The address must be aligned to the whole vector, and a `Code.fence` must follow."""
        store = self.store(value, value.lanes * self._bytes)
        store.set_metadata("nontemporal", self.code.function.module.add_metadata([I32(1)]))

    def prefetch(self, for_writing: bool = False) -> None:
        """Any address will do: a prefetch never faults."""
        hints = (self.code.constant(I32, hint) for hint in (for_writing, 3, 1))  # all caches; data
        self.code.call("llvm.prefetch.p0", VOID, self, *hints)

    def fetch_add(self, amount: int) -> Value:
        step = self.code.constant(self.element, amount).raw
        return Value(self.code, self.code.builder.atomic_rmw("add", self.raw, step, "monotonic"))

    def load_atomic(self) -> Value:
        raw = self.code.builder.load_atomic(self.raw, "monotonic", self._bytes, typ=self.element)
        return Value(self.code, raw)

    def load_acquire(self) -> Value:
        """Later loads see all that the writer stored before its `store_release`."""
        raw = self.code.builder.load_atomic(self.raw, "acquire", self._bytes, typ=self.element)
        return Value(self.code, raw)

    def store_release(self, value: Value) -> None:
        self.code.builder.atomic_rmw("xchg", self.raw, value.raw, "release")

    def compare_and_swap(self, expected: Value, new: Value) -> None:
        self.code.builder.cmpxchg(self.raw, expected.raw, new.raw, "monotonic")

    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, I64))


class Variable:
    """A value that changes in loops and branches. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._lanes, self._element = initial.lanes, initial.element
        self._slot = initial.code.stack(memory_type(initial.element), initial.lanes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes).to(self._element)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value.to(self._slot.element))


class Code:
    """The body of one function."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.function.attributes.add("nounwind")
        self._prologue = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._prologue.position_before(self._prologue.branch(self.builder.block))
        self.parameters: list[Any] = [self.wrap(raw) for raw in self.function.args]

    def wrap(self, raw: ir.Value) -> Any:
        is_pointer = isinstance(raw.type, ir.PointerType)
        return Pointer(self, raw, I64) if is_pointer else Value(self, raw)

    def constant(self, element: ir.Type, number: float | Sequence[float], lanes: int = 1) -> Value:
        python_type = int if isinstance(element, ir.IntType) else float
        if isinstance(number, Sequence):
            return self.join([self.constant(element, each) for each in number])
        scalar = ir.Constant(element, python_type(number))
        return Value(
            self, scalar if lanes == 1 else ir.Constant(vector(element, lanes), [scalar] * lanes)
        )

    def index(self, number: Scalar) -> Value:
        return number.to(I64) if isinstance(number, Value) else self.constant(I64, number)

    def join(self, scalars: Sequence[Value]) -> Value:
        """The vector of these lanes."""
        if len(scalars) == 1:
            return scalars[0]
        raw = ir.Constant(vector(scalars[0].element, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            raw = self.builder.insert_element(raw, scalar.raw, I32(lane))
        return Value(self, raw)

    def lanes_between(self, start: Value, stop: Value, lanes: int) -> Value:
        """For each lane, whether its number is in `range(start, stop)`."""
        first, last = ((1 << bound.at_least(0).at_most(lanes)) for bound in (start, stop))
        return (last - first).to(ir.IntType(lanes)).bitcast(I1)

    def pointer(self, address: Value, element: ir.Type) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.raw, PTR), element)

    def stack(self, element: ir.Type, count: int = 1) -> Pointer:
        slot = self._prologue.alloca(ir.ArrayType(element, count))
        slot.type = PTR  # llvmlite still gives stack slots typed pointers
        return Pointer(self, slot, element)

    def growing_stack(self, element: ir.Type, count: Value) -> Pointer:
        """Room that is taken each time the code gets here, and given back when it returns."""
        slot = self.builder.alloca(element, count.raw)
        slot.type = PTR
        return Pointer(self, slot, element)

    def call(self, callee: str | Value, result: ir.Type, *arguments: Value | Pointer) -> Any:
        """Call a function by name, declaring it if need be, or by address."""
        module, raw = self.function.module, [argument.raw for argument in arguments]
        signature = ir.FunctionType(result, [argument.type for argument in raw])
        if isinstance(callee, Value):
            function = self.builder.inttoptr(callee.raw, signature.as_pointer())
        else:
            function = module.globals.get(callee) or ir.Function(module, signature, callee)
        returned = self.builder.call(function, raw)
        return None if result == VOID else self.wrap(returned)

    def call_variadic(
        self, name: str, fixed: Sequence[Value | Pointer], others: Sequence[Value | Pointer]
    ) -> None:
        """Call a C function such as printf, and ignore the int that it returns."""
        module = self.function.module
        signature = ir.FunctionType(I32, [argument.raw.type for argument in fixed], var_arg=True)
        function = module.globals.get(name) or ir.Function(module, signature, name)
        self.builder.call(function, [argument.raw for argument in (*fixed, *others)])

    def text(self, text: str) -> Pointer:
        """A C string."""
        module, data = self.function.module, bytearray(f"{text}\0".encode())
        constant = ir.Constant(ir.ArrayType(I8, len(data)), data)
        variable = ir.GlobalVariable(module, constant.type, module.get_unique_name("text"))
        variable.initializer, variable.type = constant, PTR
        return Pointer(self, variable, I8)

    def ret(self, value: Value | None = None) -> None:
        if value is None:
            self.builder.ret_void()
        else:
            self.builder.ret(value.raw)

    def fence(self) -> None:
        self.builder.fence("seq_cst")

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition():`"""
        test, body, done = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    @contextmanager
    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step):`"""
        counter = Variable(self.index(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step
