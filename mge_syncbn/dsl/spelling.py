"""Check what a body hands to `f` and `c`, and give each op and constant its one spelling."""

from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np

from mge_syncbn.dsl.dialect import (
    CLASSES,
    ELEMENTWISE,
    MEMBERS,
    SUMS,
    AllReduce,
    Broadcast,
    ChannelWindow,
    Concat,
    Constant,
    Dimshuffle,
    Elemwise,
    GetVarShape,
    Reduce,
    RemoveAxis,
    Reshape,
    Subtensor,
    TypeCvt,
    WhereGreater,
)
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import DType

MEGENGINE_NDIM = 7  # its ops have an axis from here up to say that they have none

SYNONYMS: dict[str, object] = {
    "negate": "-",
    "add": "+",
    "sub": "-",
    "mul": "*",
    "true_div": "/",
    "floor_div": "//",
    "pow": "**",
    "fuse_mul_add3": "fma3",
    "fuse_mul_add4": "fma4",
    "[?:]": Subtensor(((0, True, False, False, False),)),
    "[:?]": Subtensor(((0, False, True, False, False),)),
}


def _member(value: object) -> str:
    """The name of one of MegEngine's enum values, which print as `Reduce.Mode.SUM`."""
    return str(value).rpartition(".")[2].lower()


def from_megengine(op: Any) -> list[object]:
    """The ops to apply in turn. MegEngine's are known by their class's name, to spare an import."""
    kind = CLASSES.get(type(op).__name__)
    if kind is None or not type(op).__module__.startswith("megengine."):
        return [op]
    values = {field.name: getattr(op, field.name) for field in fields(kind)}
    if "mode" in values:
        values["mode"] = _member(op.mode)
    if kind is not Concat and values.get("axis", 0) in range(MEGENGINE_NDIM, 2**31):
        values["axis"] = None
    if getattr(op, "shape", None) or getattr(op, "slice_items", None):
        raise GraphError(f"{op} must be given its sizes as operands")
    ops = [kind(**values)]
    if kind is Reduce:
        if _member(op.data_type) != "default":
            raise GraphError("Reduce with a data_type is not supported: apply TypeCvt")
        if not op.keepdim and values["axis"] is not None:
            ops.append(RemoveAxis(op.axis))
    return ops


def _is_integers(values: object, length: int | None = None) -> bool:
    return (
        isinstance(values, list | tuple)
        and length in (None, len(values))
        and all(isinstance(value, Integral) for value in values)
    )


def _checked_reduce(op: Reduce, count: int) -> Reduce:
    mode = str(op.mode).lower()
    if mode not in (*SUMS, "product", "max", "min"):
        raise GraphError(f"{op} is not supported: the modes are {', '.join(SUMS)} and product")
    match op.axis, count:
        case None, 1 | 2:
            return Reduce(mode)
        case Integral(), 1:
            return Reduce(mode, int(op.axis))
        case [_, *_] as axes, 1 if mode in SUMS and _is_integers([a for a in axes if a != MEMBERS]):
            return Reduce(mode, tuple(a if a == MEMBERS else int(a) for a in axes))
        case str(), 1 if op.axis == MEMBERS and mode in SUMS:
            return Reduce(mode, (MEMBERS,))
    raise GraphError(f"{op} with {count} operands is not supported: {Reduce.__doc__}")


def checked_operator(op: object, count: int) -> object:
    """`op`, if the dialect has it for `count` operands."""
    spelled = SYNONYMS.get(op.lower(), op.lower()) if isinstance(op, str) else op
    match spelled, count:
        case str() | WhereGreater(), _ if (spelled, count) in ELEMENTWISE:
            return spelled
        case Elemwise(str(mode)), 1 | 2 | 3 | 4:
            is_ours = mode in SYNONYMS or any(name == mode for name, _ in ELEMENTWISE)
            return checked_operator(mode, count) if is_ours else spelled
        case Reduce() as reduce, _:
            return _checked_reduce(reduce, count)
        case ChannelWindow(before, after), 1:
            if not _is_integers([before, after]) or not all(
                0 <= n < 2**31 for n in (before, after)
            ):
                raise GraphError(f"{op} needs two counts of channels, which are not negative")
            return ChannelWindow(int(before), int(after))
        case TypeCvt(dtype), 1:
            return TypeCvt(DType.of(dtype))
        case GetVarShape(int() | None) | AllReduce() | RemoveAxis(int()), 1:
            return spelled
        case Broadcast() | Reshape(int() | None), 2:
            return spelled
        case Concat(int()), _ if count:
            return spelled
        case Dimshuffle(pattern), 1 if _is_integers(pattern) and min(pattern, default=0) >= 0:
            return Dimshuffle(tuple(map(int, pattern)))
        case Subtensor([*items]), _ if all(_is_integers(item, 5) for item in items):
            items = [(int(axis), *map(bool, flags)) for axis, *flags in items]
            if count == 1 + sum(sum(flags) for _, *flags in items):
                return Subtensor(tuple(items))
    names = " ".join(dict.fromkeys(name for name, _ in ELEMENTWISE if isinstance(name, str)))
    raise GraphError(
        f"the op {op!r} with {count} operands is not supported; "
        f"there are {names} and the classes of mge_syncbn.ops"
    )


def checked_constant(value: object, dtype: DType) -> Constant:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise GraphError(f"the constant {value!r} is not a number")
    if array.size == 1 and dtype.is_float:
        return Constant(float(array.item()), dtype)
    if array.size == 1 and array.ndim <= 1:
        if float(whole := int(array.item())) != whole:
            raise GraphError(f"the constant {whole} has too many digits: pass it as an input")
        return Constant(float(whole), dtype)
    if dtype.is_float or array.ndim != 1 or not 0 < array.size <= MEGENGINE_NDIM:
        raise GraphError("a constant is one number or an int32 shape; pass an array as an input")
    if not all(-1 <= size < 2**31 and size == int(size) for size in array.tolist()):
        raise GraphError(f"the constant {value!r} is not a shape")
    return Constant(tuple(int(size) for size in array), dtype)
