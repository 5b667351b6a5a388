"""The mathematics of synchronized batch norm and its variants. No pass or back end knows any."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from mge_syncbn.choices import choice
from mge_syncbn.dsl.dialect import GetVarShape, Reduce, TypeCvt, WhereGreater
from mge_syncbn.dsl.instantiate import Context
from mge_syncbn.dsl.subgraph import Subgraph, subgraph
from mge_syncbn.ir.graph import Graph, Recovery, Store, write
from mge_syncbn.ir.nodes import (
    SIZE,
    Node,
    const,
    is_finite,
    make,
    maximum,
    minimum,
    read,
    rounded,
    runtime_scalar,
    select,
    stop_gradient,
)
from mge_syncbn.ir.ops import SAMPLE_POSITIONS
from mge_syncbn.ir.types import Buffer, Extent

# A variance below this fraction of the squared mean is rounding noise from the float64 sums.
VARIANCE_NOISE = 2.0**-49

EPS_MODES = ("additive", "max")
UPDATED = ("count", "running_mean", "running_var")  # the order of a layer's outputs after y

# Momentum is the weight of the new batch: a small number survives float32 better than 0.9999.
EPS, MOMENTUM, ACTIVATION_PARAM = (runtime_scalar("number", index) for index in range(3))


class Stages(NamedTuple):
    stage0: Subgraph
    stage1: Subgraph
    stage1_inference: Subgraph


@lru_cache(maxsize=256)
def get_sync_bn_ops(device: Any, dtype: Any, eps_mode: str, ndim: int, channels: int) -> Stages:
    eps_mode = choice("eps_mode", eps_mode, EPS_MODES)

    def normalize(f: Any, c: Any, x: Any, mean: Any, var: Any, eps: Any, w: Any, b: Any) -> Any:
        scale = f("*", w, f("**", f(eps_mode, var, eps), c(-0.5)))
        return f("fma3", f("-", x, mean), scale, b)

    @subgraph("SyncBnStage0", dtype, device, 1)
    def stage0(inputs: Any, f: Any, c: Any) -> Any:
        (x,) = inputs
        shape = c((1, channels) + (1,) * (ndim - 2), dtype="int32")
        product, wide = Reduce("product", axis=0), TypeCvt("float64")
        size = f("//", f(product, f(GetVarShape(), x)), f(product, shape))
        x1s, x2s = f(Reduce("sum"), x, shape), f(Reduce("sum_sqr"), x, shape)
        return (shape, f(wide, size), f(wide, x1s), f(wide, x2s)), (False, False, True, True)

    @subgraph("SyncBnStage1", dtype, device, 7)
    def stage1(inputs: Any, f: Any, c: Any) -> Any:
        x, size, x1s, x2s, eps, weight, bias = inputs
        # An empty batch has zero gradients, not NaN, even if eps is zero.
        eps, size = f(WhereGreater(), size, c(0), eps, c(1)), f("max", size, c(1))
        mean = f("/", x1s, size)
        square = f("*", mean, mean)
        var = f("-", f("/", x2s, size), square)
        var = f(WhereGreater(), f("*", square, c(VARIANCE_NOISE)), var, c(0), var)
        var = f(WhereGreater(), c(math.inf), var, var, c(math.nan))  # or y would hide an overflow
        return (normalize(f, c, x, mean, var, eps, weight, bias), mean, var), (True, True, True)

    @subgraph("SyncBnStage1Inference", dtype, device, 6)
    def stage1_inference(inputs: Any, f: Any, c: Any) -> Any:
        return (normalize(f, c, *inputs),), (True,)

    return Stages(stage0, stage1, stage1_inference)


class Activation(NamedTuple):
    apply: Callable[[Node, Node], Node]
    invert: Callable[[Node, Node], Node] | None = None
    default_param: float = 0.0


def _relu6(z: Node) -> Node:
    return minimum(6, maximum(0, z))  # in this order, the slope is 0 at both kinks


def _gelu_tanh(z: Node) -> Node:
    """(1 + tanh u) / 2 is sigmoid(2 u), which is cheaper and cancels nothing."""
    scale = math.sqrt(8 / math.pi)
    return z * make("sigmoid", z * (z * z * (0.044715 * scale) + scale))


def _mish(z: Node) -> Node:
    """z tanh(softplus z), with one exponential. From 20 on the second factor is 1."""
    power = make("exp", minimum(z, 20))
    excess = power * (power + 2)
    return z * (excess * (1 / (excess + 2)))


ACTIVATIONS = {
    "identity": Activation(lambda z, _: z, lambda y, _: y),
    "relu": Activation(lambda z, _: select(z <= 0, 0, z)),  # NaN passes, with its gradient
    "relu6": Activation(lambda z, _: _relu6(z)),
    "leaky_relu": Activation(
        lambda z, slope: select(z > 0, z, z * slope),
        lambda y, slope: select(y > 0, y, y * (1 / slope)),
        default_param=0.01,
    ),
    "elu": Activation(
        lambda z, alpha: select(z > 0, z, make("expm1", minimum(z, 0)) * alpha),
        # Far below zero ELU rounds to -alpha, whose inverse would be infinite.
        lambda y, alpha: select(y > 0, y, make("log1p", maximum(y * (1 / alpha), 2.0**-24 - 1))),
        default_param=1.0,
    ),
    "silu": Activation(lambda z, _: z * make("sigmoid", z)),
    "hardswish": Activation(lambda z, _: z * (_relu6(z + 3) * (1 / 6))),
    "gelu": Activation(lambda z, _: z * (make("erf", z * math.sqrt(0.5)) * 0.5 + 0.5)),
    "gelu_tanh": Activation(lambda z, _: _gelu_tanh(z)),
    "mish": Activation(lambda z, _: _mish(z)),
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
    MEAN = auto()  # no float64 at all


class Variant(NamedTuple):
    training: bool
    eps_mode: str
    activation: str
    weighting: Weighting
    centring: Centring
    is_invertible: bool  # in-place ABN: backward reads y, not x
    is_cumulative: bool  # running statistics are the plain average over `count` batches


def _weighted_sums(stage0: Subgraph, x: Node, variant: Variant, context: Context) -> list[Node]:
    size, x1s, x2s = stage0.inline(context, x)
    if variant.weighting is Weighting.VALUES:
        return [size, x1s, x2s]
    weight = const(1) if variant.weighting is Weighting.EQUAL else runtime_scalar("dim", 0)
    share = weight / maximum(size, 1)
    return [select(size > 0, weight, 0), x1s * share, x2s * share]


def _local_sums(
    stage0: Subgraph, x: Node, variant: Variant, context: Context
) -> tuple[Node, Node, list[Node]]:
    """This rank's origin, a centre that all share, and its size, x1s and x2s of `x - centre`."""
    if variant.centring is Centring.ZERO:
        return const(0), const(0), _weighted_sums(stage0, x, variant, context)
    if variant.centring is Centring.SAMPLE:
        origin = make("sample", x, attr=SAMPLE_POSITIONS[0])
    else:
        # The second term mends the first one's float32 rounding, which a constant channel shows.
        rough = make("sum", x) / maximum(SIZE, 1)
        origin = stop_gradient(rough + make("sum", x - rough) / maximum(SIZE, 1))
    size, x1s, x2s = _weighted_sums(stage0, x - origin, variant, context)
    if not context.is_synchronized:
        return origin, origin, [size, x1s, x2s]
    centre = context.all_reduce(origin * size) / maximum(context.all_reduce(size), 1)
    shift = origin - centre
    shifted = x1s + size * shift
    return origin, centre, [size, shifted, x2s + shift * (x1s + shifted)]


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

    updates: list[Store] = []
    if variant.training:
        origin, centre, sums = _local_sums(stages.stage0, x, variant, context)
        size, x1s, x2s = map(context.all_reduce, sums)
        z, mean, var = stages.stage1.inline(context, x - centre, size, x1s, x2s, EPS, weight, bias)
        updates = _running_updates(buffers, variant, size, centre + mean, var)
    else:
        origin = centre = const(0)
        mean, var = values["running_mean"], values["running_var"]
        (z,) = stages.stage1_inference.inline(context, x, mean, var, EPS, weight, bias)

    activation, y = ACTIVATIONS[variant.activation], Buffer("y", dtype, Extent.FULL)
    # Separate ops would round after the norm and after the add. In-place ABN is one op.
    total = z if variant.is_invertible else rounded(z, dtype)
    if "residual" in values:
        total = rounded(total + values["residual"], dtype)
    stores = (write(y, activation.apply(total, ACTIVATION_PARAM), has_gradient=True), *updates)
    graph = Graph("SyncBatchNorm", tuple(buffers.values()), stores)
    if variant.activation == "relu" and "residual" in values:
        # y tells where ReLU cut, so the residual need not be kept.
        return graph, ((total <= 0, read(y) <= 0),)
    if not variant.is_invertible:
        return graph, ()
    assert activation.invert is not None
    z_again = activation.invert(read(y), ACTIVATION_PARAM)
    guarded = maximum(var, EPS) if variant.eps_mode == "max" else var + EPS
    centred = (z_again - bias) * (make("sqrt", guarded) / weight) + mean
    return graph, ((z, z_again), (x - origin, centred + (centre - origin)), (x - centre, centred))
