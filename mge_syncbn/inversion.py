"""Whether in-place ABN's output can give its input back. Where it cannot, backward keeps x."""

from typing import NamedTuple

import numpy as np

from mge_syncbn.ir.interpreter import Array
from mge_syncbn.ir.types import DType


class _Bounds(NamedTuple):
    smallest: float  # normal number
    most_gain: float  # by which inverting may magnify y's rounding, in deviations of x
    reach: float  # deviations below the mean down to which ELU must not saturate


_BOUNDS = {
    DType.FLOAT16: _Bounds(2.0**-14, 8, 2),
    DType.BFLOAT16: _Bounds(2.0**-126, 8, 2),
    DType.FLOAT32: _Bounds(2.0**-126, 128, 4),
    DType.FLOAT64: _Bounds(2.0**-1022, 1e4, 5),
}


def gives_input_back(
    weight: Array | None, bias: Array | None, eps: float, activation: str, param: float, y: DType
) -> bool:
    """A scale that is tiny beside the bias drowns x in y's rounding, and so does ELU's flat end."""
    smallest, most_gain, reach = _BOUNDS[y]
    scale = 1.0 if weight is None else np.abs(weight).ravel() + eps
    shift = 0.0 if bias is None else bias.ravel()
    slope = 1.0 if activation == "identity" else min(param, 1.0)
    with np.errstate(all="ignore"):
        rounding = np.abs(shift) + smallest / slope
        if activation == "elu":
            rounding = rounding + np.expm1(np.maximum(reach * scale - shift, 0))
        return bool(np.all(rounding <= most_gain * scale))
