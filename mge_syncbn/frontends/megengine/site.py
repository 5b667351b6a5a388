"""What a MegEngine call's ops are specialised on. Batch and image sizes are not among it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from megengine import Tensor

from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.types import DType
from mge_syncbn.runtime.kernel import Device
from mge_syncbn.runtime.program import Call

# Whether ops run now, are recorded to run in this process, or may leave it.
EAGER, TRACED, EXPORTED = "eager", "traced", "exported"

# Runs a leg on its reads. The last argument is any tensor of the full shape.
LegOp = Callable[[Call, list[Tensor], Tensor], Sequence[Tensor]]


# A tensor's shape, as the extent that each of its axes counts.
Pattern = tuple[Extent, ...]


class Site(NamedTuple):
    comp_node: str
    device: Device | None  # None on the portable route
    dtype: DType  # of the tensor that gives the full shape
    ndim: int
    channels: int
    layout: Layout
    is_nhwc: bool  # full-size tensors come transposed, with their channel axis last
    ranks: int
    number_count: int
    mode: str
    groups: int = 1
