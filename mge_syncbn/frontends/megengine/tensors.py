"""MegEngine's tensors, as the rest of the package needs to see them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from megengine import Tensor
from megengine.core._imperative_rt import bfloat16
from megengine.core._imperative_rt.core2 import Tensor as RawTensor
from megengine.jit.tracing import is_tracing
from numpy.typing import NDArray

from mge_syncbn.ir.types import DType
from mge_syncbn.layer import Description

FLOAT32 = (DType.FLOAT32, DType.FLOAT64)  # MegEngine has no float64
ABSENT_DTYPES = (DType.FLOAT64, DType.INT64)

# The base class's accessors skip Python wrappers that cost more than small kernels do.
# Reading a shape also waits for one that depends on data, which a custom op would not.
known_shape, dtype_of, device_of = (
    getattr(RawTensor, name).__get__ for name in ("shape", "dtype", "device")
)
format_of = RawTensor.format


def describe(tensor: Tensor) -> Description:
    if not isinstance(tensor, RawTensor):
        raise TypeError(f"expected a MegEngine Tensor, not {type(tensor).__name__}")
    shape = known_shape(tensor)
    if shape is None:
        raise ValueError("a symbolic trace cannot tell this tensor's shape: use symbolic=False")
    return shape, dtype_of(tensor), device_of(tensor).logical_name


def as_bytes(tensor: Tensor) -> Tensor:
    """A custom op takes no bool."""
    return tensor.astype("uint8") if dtype_of(tensor) == np.bool_ else tensor


def engine_dtype(dtype: DType) -> Any:
    return bfloat16 if dtype is DType.BFLOAT16 else dtype.value


# A tensor's value as it is now: `+=` and optimizers rebind the Python object.
snapshot = functools.partial(Tensor.__new__, Tensor)


def filled(shape: tuple[int, ...], value: int, dtype: Any, comp_node: str) -> Tensor:
    return Tensor(np.full(shape, value), dtype, comp_node)


_kept = functools.cache(lambda make, *arguments: make(*arguments))


def constant(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Made once, except in a trace, which expects the same work at every call."""
    return make(*arguments) if is_tracing() else _kept(make, *arguments)


def is_nhwc(tensor: Tensor) -> bool:
    try:
        return format_of(tensor) == "nhwc"
    except RuntimeError:  # inside a custom backward, tensors have no format
        return False


def in_default_format(tensor: Tensor) -> Tensor:
    """Custom gradients come out wrong for any other."""
    if is_nhwc(tensor):
        tensor = snapshot(tensor)
        tensor.format = "default"
    return tensor


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """In a dtype that NumPy can compute with."""
    return values.astype(np.float32) if values.dtype == bfloat16 else values


def values_of(tensor: Tensor) -> NDArray[Any]:
    if not is_tracing():
        return widened(tensor.numpy())
    # For `numpy`, a trace would work the value out once more, with its slow shape inference.
    return widened(in_default_format(tensor)._dev_tensor().numpy().reshape(known_shape(tensor)))


def latest_values(parameter: Tensor) -> NDArray[Any] | None:
    """Without waiting for a GPU: there they are those of the call before, or None at first."""
    if device_of(parameter).physical_locator[0] != "gpu":
        return values_of(parameter)
    return values_in_transit(parameter)


def values_in_transit(parameter: Tensor) -> NDArray[Any] | None:
    earlier = getattr(parameter, "_in_transit", None)
    parameter._in_transit = parameter.detach().to("cpu0")
    return None if earlier is None else values_of(earlier)
