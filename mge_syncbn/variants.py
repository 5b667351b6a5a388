"""Batch, group and instance norm and their variants: the stages, joined into one graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from mge_syncbn.activations import ACTIVATIONS, PIECEWISE_LINEAR
from mge_syncbn.dsl.instantiate import Context
from mge_syncbn.dsl.subgraph import Subgraph
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, Recovery, Store, write
from mge_syncbn.ir.nodes import (
    Node,
    const,
    count_where,
    is_finite,
    load,
    make,
    maximum,
    number,
    read,
    rounded,
    select,
    size_of,
    stop_gradient,
    summed,
)
from mge_syncbn.ir.ops import SAMPLE_POSITIONS
from mge_syncbn.ir.types import Buffer, Place
from mge_syncbn.stages import get_sync_bn_ops

UPDATED = ("count", "running_mean", "running_var")  # the order of a layer's outputs after y

# Momentum is the weight of the new batch: a small number survives float32 better than 0.9999.
EPS, MOMENTUM, ACTIVATION_PARAM = map(number, range(3))

# Each norm, and the extent of its statistics.
BATCH_NORM, GROUP_NORM, INSTANCE_NORM = "SyncBatchNorm", "GroupNorm", "InstanceNorm"
STATISTICS = {
    BATCH_NORM: Extent.CHANNEL,
    GROUP_NORM: Extent.SAMPLE | Extent.GROUP,
    INSTANCE_NORM: Extent.INSTANCE,
}


class Weighting(Enum):
    """What a rank counts for in the statistics."""

    VALUES = auto()
    EQUAL = auto()
    BATCH = auto()


class Centring(Enum):
    """What x is measured from when its sums are taken. Plain sums need digits to spare.

    Passes centre what any graph needs: a sum of squares in `precision`, its gradient in `autodiff`.
    """

    ZERO = auto()  # float64 sums of narrower numbers have them
    SAMPLE = auto()  # float64 input
    MEAN = auto()  # no float64 at all, or float64 input whose sample might be padding


class Variant(NamedTuple):
    norm: str
    training: bool
    eps_mode: str
    activation: str
    weighting: Weighting
    centring: Centring
    is_invertible: bool  # in-place ABN: backward reads y, not x
    is_cumulative: bool  # running statistics are the plain average over `count` batches


@dataclass(frozen=True)
class _Sums:
    """Size, x1s and x2s. Only a batch norm's have a mask, or span the ranks."""

    stage0: Subgraph
    variant: Variant
    context: Context
    mask: Node | None

    def _plain(self, x: Node) -> list[Node]:
        kept = STATISTICS[self.variant.norm]
        if kept is not Extent.CHANNEL:
            return [size_of(Extent.FULL - kept), summed(x, kept), summed(x, kept, "sum_sqr")]
        if self.mask is None:
            return self.stage0.inline(self.context, x)
        _, *moments = self.stage0.inline(self.context, select(self.mask, x, 0))
        return [count_where(self.mask, kept), *moments]

    def _weighted(self, x: Node) -> list[Node]:
        size, x1s, x2s = self._plain(x)
        if self.variant.weighting is Weighting.VALUES:
            return [size, x1s, x2s]
        weight = const(1) if self.variant.weighting is Weighting.EQUAL else size_of(Extent.SAMPLE)
        share = weight / maximum(size, 1)
        return [select(size > 0, weight, 0), x1s * share, x2s * share]

    def _origin(self, x: Node) -> Node:
        if self.variant.centring is Centring.SAMPLE:
            return make("sample", x, attr=(STATISTICS[self.variant.norm], SAMPLE_POSITIONS[0]))
        # The second term mends the first one's rounding, which a constant channel shows.
        size, total, _ = self._plain(x)
        rough = total / maximum(size, 1)
        return stop_gradient(rough + self._plain(x - rough)[1] / maximum(size, 1))

    def of(self, x: Node) -> tuple[Node, Node, list[Node]]:
        """This rank's origin, a centre that all share, and size, x1s and x2s of `x - centre`."""
        origin = centre = const(0) if self.variant.centring is Centring.ZERO else self._origin(x)
        size, x1s, x2s = self._weighted(x - origin if origin.args else x)
        if not self.context.is_synchronized:
            return origin, centre, [size, x1s, x2s]
        all_reduce = self.context.all_reduce
        if origin.args:
            centre = all_reduce(origin * size, 3) / maximum(all_reduce(size, 0), 1)
            shift = origin - centre
            shifted = x1s + size * shift
            x1s, x2s = shifted, x2s + shift * (x1s + shifted)
        return origin, centre, [all_reduce(v, key) for key, v in enumerate((size, x1s, x2s))]


def _running_updates(
    buffers: Mapping[str, Buffer], variant: Variant, size: Node, mean: Node, var: Node
) -> list[Store]:
    updated = {}
    momentum = 1 - read(buffers["momentum"]) if "momentum" in buffers else MOMENTUM
    if "count" in buffers:
        updated["count"] = count = read(buffers["count"]) + select(size > 0, 1, 0)
        momentum = 1 / count if variant.is_cumulative else momentum

    # Too few values have no variance, so one rule covers them and overflows alike.
    lost = 1 if variant.weighting is Weighting.VALUES else 0
    unbiased = select(size > lost, var * (size / (size - lost)), float("nan"))
    batch = {"running_mean": mean, "running_var": unbiased}
    for role, statistic in batch.items():  # an instance norm averages over its samples
        samples = size_of(statistic.extent - Extent.CHANNEL)
        batch[role] = summed(statistic, Extent.CHANNEL) / samples
    old = {role: read(buffers[role]) for role in batch if role in buffers}
    new = {role: old[role] * (1 - momentum) + batch[role] * momentum for role in old}
    for role, value in new.items():
        for statistic in batch.values():
            value = select(is_finite(statistic), value, old[role])
        updated[role] = value
    roles = (role for role in UPDATED if role in updated)
    return [write(replace(buffers[role], name=f"new_{role}"), updated[role]) for role in roles]


def layer_graph(
    buffers: Mapping[str, Buffer], variant: Variant, context: Context, device: Any
) -> tuple[Graph, Recovery]:
    """The whole layer as one graph. `buffers` holds the tensors that are present, by role."""
    dtype = buffers["x"].dtype
    stages = get_sync_bn_ops(device, dtype, variant.eps_mode, context.ndim, context.channels)
    values = {role: read(buffer) for role, buffer in buffers.items()}
    x, weight, bias = values["x"], values.get("weight", const(1)), values.get("bias", const(0))
    if variant.is_invertible and "weight" in values:
        weight = select(weight < 0, -weight, weight) + EPS  # |w|, whose slope at 0 is 1

    mask = load(Place(buffers["mask"]), Extent.POSITION) if "mask" in buffers else None
    updates: list[Store] = []
    if variant.training:
        origin, centre, statistics = _Sums(stages.stage0, variant, context, mask).of(x)
        stage, rest = stages.stage1, (*statistics, EPS, weight, bias)
        z, mean, var = stage.inline(context, x - centre, *rest)
        updates = _running_updates(buffers, variant, statistics[0], centre + mean, var)
    else:
        origin = centre = const(0)
        mean, var = values["running_mean"], values["running_var"]
        stage, rest = stages.stage1_inference, (mean, var, EPS, weight, bias)
        (z,) = stage.inline(context, x, *rest)
    if mask is not None:
        # Padding that is not finite stays out of the gradients, since zero times NaN is NaN.
        # Finite padding may overflow when it is normalized, and spoil an activation's slope.
        is_linear = variant.activation in PIECEWISE_LINEAR
        padding = x if is_linear else rounded(z, dtype)
        if "residual" in values:
            padding += values["residual"]
            padding = padding if is_linear else rounded(padding, dtype)
        is_usable = is_finite(select(mask, 0, padding))
        usable, *_ = stage.inline(context, select(is_usable, x, 0) - centre, *rest)
        z = select(is_usable, usable, stop_gradient(z))

    activation, y = ACTIVATIONS[variant.activation], Buffer("y", dtype, Extent.FULL)
    # Separate ops would round after the norm and after the add. In-place ABN is one op.
    total = z if variant.is_invertible else rounded(z, dtype)
    if "residual" in values:
        total = rounded(total + values["residual"], dtype)
    stores = (write(y, activation.apply(total, ACTIVATION_PARAM), has_gradient=True), *updates)
    graph = Graph(variant.norm, tuple(buffers.values()), stores)
    if variant.activation == "relu" and "residual" in values:
        # y tells where ReLU cut, so the residual need not be kept.
        return graph, ((total <= 0, read(y) <= 0),)
    if not variant.is_invertible or mask is not None:
        return graph, ()
    assert activation.invert is not None
    z_again = activation.invert(read(y), ACTIVATION_PARAM)
    guarded = maximum(var, EPS) if variant.eps_mode == "max" else var + EPS
    centred = (z_again - bias) * (make("sqrt", guarded) / weight) + mean
    return graph, ((z, z_again), (x - origin, centred + (centre - origin)), (x - centre, centred))
