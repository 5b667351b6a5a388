"""Casts between dtypes. Both 16-bit floats are held as integers, which every target can move."""

import math

from llvmlite import ir

from mge_syncbn.codegen.builder import BF16, F16, F32, F64, I1, I8, I16, I32, I64, Value
from mge_syncbn.ir.types import DType

LLVM_TYPES = {
    DType.BOOL: I1,
    DType.INT32: I32,
    DType.INT64: I64,
    DType.BFLOAT16: I16,
    DType.FLOAT16: I16,
    DType.FLOAT32: F32,
    DType.FLOAT64: F64,
}

Halves = frozenset[DType]
HALF_TYPES = {DType.FLOAT16: F16, DType.BFLOAT16: BF16}

BIAS_GAP = (127 - 15) << 23  # between float32's and float16's exponents, in float32's bits


def stored_type(dtype: DType) -> ir.Type:
    return I8 if dtype is DType.BOOL else LLVM_TYPES[dtype]


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to nearest and ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(x: Value) -> Value:
    return x.is_nan().select(0x7FC0, _drop_bits(x.bitcast(I32), 16)).to(I16)


def _from_float16_by_arithmetic(half: Value) -> Value:
    bits = half.to(I32, signed=False)
    size = bits & 0x7FFF
    normal = ((size << 13) + BIAS_GAP).bitcast(F32)
    special = (size > 0x7C00).select(normal.like(math.nan), math.inf)
    magnitude = (size < 0x400).select(size.to(F32) * 2.0**-24, normal)
    magnitude = (size >= 0x7C00).select(special, magnitude)
    return (bits > 0x7FFF).select(-magnitude, magnitude)


def _to_float16_by_arithmetic(x: Value) -> Value:
    size = x.intrinsic("fabs")
    normal = _drop_bits(size.at_most(65536).bitcast(I32) - BIAS_GAP, 13)
    subnormal = (size + 0.5).bitcast(I32) & 0xFFFF  # 0.5's last bit is float16's smallest number
    magnitude = x.is_nan().select(0x7E00, (size < 2.0**-14).select(subnormal, normal))
    return (magnitude | (x.bitcast(I32) >> 16) & 0x8000).to(I16)


def convert(value: Value, source: DType, target: DType, native_halves: Halves) -> Value:
    """The hardware converts `native_halves` exactly. For others LLVM might call a library."""
    if source is DType.BOOL:
        one = value.code.constant(F64 if target is DType.FLOAT64 else F32, 1, value.lanes)
        value = value.select(one, 0)
    elif source is DType.BFLOAT16:
        value = (value.to(I32, signed=False) << 16).bitcast(F32)
    elif source is DType.FLOAT16:
        is_native = source in native_halves
        value = value.bitcast(F16).to(F32) if is_native else _from_float16_by_arithmetic(value)

    if target in native_halves:
        return value.to(F32).to(HALF_TYPES[target]).bitcast(I16)
    if target is DType.BFLOAT16:
        return _to_bfloat16(value.to(F32))
    if target is DType.FLOAT16:
        return _to_float16_by_arithmetic(value.to(F32))
    if value.is_float and not target.is_float:
        # Out of range, the conversion would be undefined. The interpreter gives the lowest.
        limit = 2.0 ** (8 * target.bytes - 1)
        value = (value.intrinsic("fabs") < limit).select(value, -limit)
    return value.to(LLVM_TYPES[target])
