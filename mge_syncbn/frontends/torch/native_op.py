"""`mge_syncbn::launch`: an op in generated code, which checks, allocates and calls the runner.

Asking each tensor for its form from Python would take longer than a small layer's kernels do. This
op asks through PyTorch's stable C interface, which needs no compiler. It cannot raise, so it
returns a status, and it declines operands that kernels cannot take as they lie.
"""

import ctypes
import functools
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY, Argument, Status, resident
from mge_syncbn.codegen.addressing import Addressing
from mge_syncbn.codegen.builder import I32, I64, PTR, VOID, Code, Pointer, Value, Variable
from mge_syncbn.codegen.runner import runner
from mge_syncbn.ir.extents import AXES, MAX_NDIM, Extent, Layout
from mge_syncbn.ir.types import Buffer
from mge_syncbn.runtime.program import Call, Program

LIBRARY = torch.library.Library("mge_syncbn", "FRAGMENT")
LIBTORCH = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
DECLINED, NOT_ALLOCATED = min(Status) - 1, min(Status) - 2
_INTERFACE_VERSION = 2 << 56 | 10 << 48


class _Stack(IntEnum):
    """The op's arguments. The first full-size tensor gives the shape, and may follow the reads."""

    TENSORS = 0
    NUMBERS = 1
    BINDING = 2
    STREAM = 3


class _Binding(IntEnum):
    """64-bit words. `_Field`s follow for each checked read, and then for each write."""

    TABLE = 0
    LIKE = 1
    IS_LAST = 2
    CHECKED = 3  # the operands; any further reads are the transport's
    READS = 4
    WRITES = 5
    SETTINGS = 6  # the arguments from GROUPS up to NUMBERS
    FIELDS = SETTINGS + Argument.NUMBERS - Argument.GROUPS


class _Field(IntEnum):
    DTYPE = 0
    ITEM_BYTES = 1
    EXTENT = 2
    VALUES = 3  # of its span
    SCALARS = 4
    OVERWRITES = 5  # a read, or -1


def binding(program: Program, call: Call, overwrites: Mapping[int, int]) -> ctypes.Array[Any]:
    """`overwrites` maps slots to the operands that they are written over."""
    operation, (leg,) = program.operation, program.legs

    def fields(buffer: Buffer, slot: Any = None) -> tuple[int, ...]:
        code = getattr(_libtorch(), f"aoti_torch_dtype_{buffer.dtype.value}")()
        size = buffer.extent.value, buffer.span.values, buffer.span.scalars
        return code, buffer.dtype.bytes, *size, overwrites.get(slot, -1)

    like = len(leg.reads) if operation.first_full is None else operation.first_full
    counts = (len(operation.operands), len(leg.reads), len(leg.writes))
    header = (leg.table, like, program.layout is Layout.CHANNELS_LAST, *counts)
    rows = (*map(fields, operation.operands), *map(fields, leg.writes, leg.slots))
    words = (*header, *program.words(call), *(word for row in rows for word in row))
    return (ctypes.c_int64 * len(words))(*words)


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL(LIBTORCH)


class _Emitter:
    """The op owns the lists and tensor handles that it is given, and gives up those it returns."""

    def __init__(self) -> None:
        self.code = code = Code(ir.Module(), ENTRY, VOID, PTR, I64, I64)
        self.stack = stack = code.parameters[0]
        self.binding = code.pointer(stack[_Stack.BINDING], I64)
        self.like = self._item(stack[_Stack.TENSORS], self.binding[_Binding.LIKE])
        self.ndim, self.sizes, self.strides = self._geometry(self.like)
        self.device = [self._get(f"device_{part}", self.like, I32) for part in ("type", "index")]
        self.status = Variable(code.index(DECLINED))
        with code.when(self.ndim >= 2):
            self.status.value = (self.sizes[1] > 0).select(Status.DONE, DECLINED)
        self.arguments = self._arguments()
        self.addressing = Addressing(code, self.arguments.__getitem__)
        self.buffers = code.growing_stack(
            I64, self.binding[_Binding.READS] + self.binding[_Binding.WRITES]
        )
        results = self._ask("torch_new_list_reserve_size", self.binding[_Binding.WRITES])
        for step in (self._check_reads, functools.partial(self._allocate, results), self._run):
            with code.when(self.status.value.equals(Status.DONE)):
                step()

        with code.loop(0, self._ask("torch_list_size", stack[_Stack.TENSORS])) as index:
            self._call("aoti_torch_delete_tensor_object", self._item(stack[_Stack.TENSORS], index))
        for argument in (_Stack.TENSORS, _Stack.NUMBERS):
            self._call("torch_delete_list", stack[argument])
        stack[0], stack[1] = results, self.status.value
        code.ret()

    def _call(self, name: str, *arguments: Value | Pointer) -> Value:
        address = ctypes.c_size_t.from_buffer(getattr(_libtorch(), name)).value
        return self.code.call(self.code.index(address), I32, *arguments)

    def _ask(self, name: str, *arguments: Value | Pointer, kind: ir.Type = I64) -> Value:
        """What a function leaves behind its last argument, or zero if it fails."""
        answer = self.code.stack(kind)
        answer.store(self.code.constant(kind, 0))
        self._call(name, *arguments, answer)
        return answer.load()

    def _get(self, what: str, tensor: Value, kind: ir.Type = I64) -> Value:
        return self._ask(f"aoti_torch_get_{what}", tensor, kind=kind)

    def _item(self, items: Value, index: Value) -> Value:
        return self._ask("torch_list_get_item", items, index)

    def _geometry(self, tensor: Value) -> tuple[Value, Pointer, Pointer]:
        sizes, strides = (
            self.code.pointer(self._get(k, tensor), I64) for k in ("sizes", "strides")
        )
        return self._get("dim", tensor), sizes, strides

    def _fields(self, row: Value) -> Pointer:
        return self.binding + (row * len(_Field) + _Binding.FIELDS)

    def _count(self, fields: Pointer) -> Value:
        count, sizes = fields[_Field.VALUES], self.addressing
        for axis in AXES:
            count *= (fields[_Field.EXTENT] & axis.value).equals(0).select(1, sizes.count([axis]))
        return count + fields[_Field.SCALARS]

    def _check_reads(self) -> None:
        code = self.code
        with code.loop(0, self.binding[_Binding.READS]) as index:
            tensor = self._item(self.stack[_Stack.TENSORS], index)
            with code.when(index < self.binding[_Binding.CHECKED]):
                fits = self._fits(tensor, self._fields(index))
                self.status.value = fits.select(self.status.value, DECLINED)
            with code.when(self.status.value.equals(Status.DONE)):
                self.buffers[index] = self._get("data_ptr", tensor)

    def _fits(self, tensor: Value, fields: Pointer) -> Value:
        code, (ndim, sizes, strides) = self.code, self._geometry(tensor)
        is_full = fields[_Field.EXTENT].equals(Extent.FULL.value)
        is_last = is_full & (self.binding[_Binding.IS_LAST] > 0)
        fits = Variable(is_full.select(ndim.equals(self.ndim), ndim <= 1))
        count, is_dense = Variable(code.index(1)), Variable(fits.value)
        with code.when(fits.value), code.loop(0, ndim) as depth:  # from the innermost axis out
            moved = depth.equals(0).select(1, depth.equals(ndim - 1).select(0, ndim - depth))
            axis = is_last.select(moved, ndim - 1 - depth)
            fits.value &= ~is_full | sizes[axis].equals(self.sizes[axis])
            is_dense.value &= sizes[axis].equals(1) | strides[axis].equals(count.value)
            count.value *= sizes[axis]
        end = (self._get("storage_offset", tensor) + count.value) * fields[_Field.ITEM_BYTES]
        is_readable = is_dense.value & (end <= self._get("storage_size", tensor))
        fits.value &= is_readable | count.value.equals(0)
        fits.value &= is_full | count.value.equals(self._count(fields))
        fits.value &= self._get("dtype", tensor, I32).to(I64).equals(fields[_Field.DTYPE])
        for part, expected in zip(("type", "index"), self.device, strict=True):
            fits.value &= self._get(f"device_{part}", tensor, I32).equals(expected)
        return fits.value

    def _allocate(self, results: Value) -> None:
        """Full-size outputs get the strides of the first full-size operand."""
        code, flat = self.code, self.code.stack(I64, 2)
        with code.loop(0, self.binding[_Binding.WRITES]) as index:
            fields = self._fields(self.binding[_Binding.CHECKED] + index)
            made, is_full = Variable(code.index(0)), fields[_Field.EXTENT].equals(Extent.FULL.value)
            with code.when(fields[_Field.OVERWRITES] >= 0):
                old = self._item(self.stack[_Stack.TENSORS], fields[_Field.OVERWRITES])
                made.value = self._ask("aoti_torch_new_tensor_handle", old)
            with code.when(fields[_Field.OVERWRITES] < 0):
                flat[0], flat[1] = self._count(fields), code.index(1)
                pairs = ((self.sizes, flat), (self.strides, flat + 1))
                geometry = (
                    is_full.select(full.address(), small.address()) for full, small in pairs
                )
                form = (is_full.select(self.ndim, 1), *geometry, fields[_Field.DTYPE].to(I32))
                made.value = self._ask("aoti_torch_empty_strided", *form, *self.device)
            self.status.value = made.value.equals(0).select(NOT_ALLOCATED, self.status.value)
            with code.when(made.value.differs(0)):
                self.buffers[self.binding[_Binding.READS] + index] = self._get(
                    "data_ptr", made.value
                )
                self._call("torch_list_push_back", results, made.value)

    def _arguments(self) -> Pointer:
        code, numbers = self.code, self.stack[_Stack.NUMBERS]
        count = self._ask("torch_list_size", numbers)
        arguments = code.growing_stack(I64, count + Argument.NUMBERS)
        for axis in range(MAX_NDIM):
            arguments[Argument.SHAPE + axis] = code.index(1)
        with code.loop(0, self.ndim) as axis_now:
            arguments[axis_now.at_most(MAX_NDIM - 1) + Argument.SHAPE] *= self.sizes[axis_now]
        for index in range(Argument.NUMBERS - Argument.GROUPS):
            arguments[Argument.GROUPS + index] = self.binding[_Binding.SETTINGS + index]
        with code.loop(0, count) as number:
            arguments[number + Argument.NUMBERS] = self._item(numbers, number)
        return arguments

    def _run(self) -> None:
        code, place = self.code, (self.stack[_Stack.STREAM], self.binding[_Binding.TABLE])
        status = code.call(code.index(runner()), I32, self.buffers, self.arguments, *place)
        self.status.value = status.to(I64)


def native_op() -> Any:
    with jit.compiling:
        return _define()


@functools.cache
def _define() -> Any:
    """Defined at its first use, so that an import compiles nothing."""
    LIBRARY.define(
        "launch(Tensor[] tensors, float[] numbers, int binding, int stream) -> (Tensor[], int)"
    )
    LIBRARY.impl("launch", torch.library.fallthrough_kernel, "Autograd")
    # A negative view holds the opposite numbers, and the others hold none.
    for key in ("Negative", "ZeroTensor", "Meta"):
        LIBRARY.impl("launch", lambda *_: ([], DECLINED), key)
    kernel = ctypes.c_void_p(jit.load(_Emitter().code.function.module, ENTRY))
    for device in (b"CPU", b"CUDA"):
        library, version = ctypes.c_void_p(), ctypes.c_uint64(_INTERFACE_VERSION)
        names = (
            ctypes.c_void_p(resident(name)) for name in (b"mge_syncbn", device, b"native_op.py")
        )
        if _libtorch().aoti_torch_library_init_impl(
            *names, 0, ctypes.byref(library)
        ) or _libtorch().torch_library_impl(library, b"launch", kernel, version):
            raise RuntimeError(f"PyTorch {torch.__version__} did not take mge-syncbn's op")
    return torch.ops.mge_syncbn.launch.default
