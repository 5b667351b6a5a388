"""The three stages of synchronized batch norm, as subgraphs. No pass or back end knows them."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from mge_syncbn.choices import choice
from mge_syncbn.dsl.dialect import GetVarShape, Reduce, TypeCvt, WhereGreater
from mge_syncbn.dsl.subgraph import Subgraph, subgraph

# A variance below this fraction of the squared mean is rounding noise from the float64 sums.
VARIANCE_NOISE = 2.0**-49

EPS_MODES = ("additive", "max")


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
