"""What fusion needs to know of MegEngine."""

from typing import Any, ClassVar

import numpy as np
from megengine import Tensor, amp
from megengine import functional as F
from megengine import module as M
from megengine.core._imperative_rt.core2 import is_tracing_module
from megengine.traced_module import register_supported_type

from mge_syncbn.frontends.fusion.flow import Effect, Flow, Rule, defer_batch_norm, defer_forward
from mge_syncbn.frontends.fusion.plans import FusionPlan, Planner
from mge_syncbn.frontends.megengine.modules import SyncBatchNorm
from mge_syncbn.frontends.megengine.routes import current_mode
from mge_syncbn.frontends.megengine.site import EXPORTED
from mge_syncbn.frontends.megengine.tensors import device_of, dtype_of, format_of, known_shape

register_supported_type(FusionPlan)

_WIDENED = ("silu", "hardswish", "gelu", "mish")  # autocast computes these in float32
_BUILT_IN = (
    M.ConvBn2d,
    M.ConvBnRelu2d,
    M.ConvTransposeBn2d,
    M.ConvTransposeBnRelu2d,
    M.LinearBn1d,
    M.LinearBnRelu1d,
)


def _activation(name: str) -> Rule:
    return lambda x: Effect(name, x)


def _dropout(inp: Any, drop_prob: Any, training: Any = True) -> Effect | None:
    is_idle = isinstance(drop_prob, int | float) and (
        drop_prob == 0 or (training is False and 0 < drop_prob < 1)
    )
    return Effect("identity", inp, True) if is_idle else None  # it returns its very input


def _elemwise(module: Any, x: Any, y: Any = None, *more: Any) -> Any:
    if y is None:
        return F.relu(x) if module.method in ("relu", "RELU") else M.Elemwise.forward(module, x)
    if module.method in ("add", "ADD") and not more:
        return F.add(x, y)
    if module.method in ("fuse_add_relu", "FUSE_ADD_RELU") and not more:
        return F.relu(F.add(x, y))
    return M.Elemwise.forward(module, x, y, *more)


def _keeps_dtype(x: Tensor) -> bool:
    """Under autocast the layer's output is narrow, whatever its input is."""
    return not amp.enabled or dtype_of(x) == amp.low_prec_dtype


class MegEngineFlow(Flow):
    module, tensor = M.Module, Tensor
    functions: ClassVar[dict[Any, Rule]] = {
        F.relu: _activation("relu"),
        F.relu6: _activation("relu6"),
        F.leaky_relu: lambda inp, negative_slope=0.01: Effect(
            "leaky_relu", inp, False, negative_slope
        ),
        F.silu: _activation("silu"),
        F.hswish: _activation("hardswish"),
        F.gelu: _activation("gelu"),
        F.dropout: _dropout,
        F.copy: lambda inp, device=None: Effect("identity", inp) if device is None else None,
        F.add: lambda x, y: Effect("add", x, False, y),
    }
    methods: ClassVar[dict[str, Rule]] = {}
    function_names: ClassVar[dict[Any, str]] = {
        F.sigmoid: "sigmoid",
        F.tanh: "tanh",
        F.softplus: "softplus",
        F.relu6: "relu6",
        F.hsigmoid: "hardsigmoid",
        F.mul: "mul",
    }
    harmless = (F.copy,)
    stock_bodies: ClassVar[dict[Any, Any]] = {}

    @staticmethod
    def is_off() -> bool:
        return is_tracing_module() or current_mode() is EXPORTED

    def is_watched(self, module: Any) -> bool:
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        return bool(has_hooks) or type(module).__call__ is not M.Module.__call__

    def can_add(self, x: Any, residual: Any) -> bool:
        if dtype_of(x) == np.float16 and not device_of(x).physical_name.startswith("gpu"):
            return False  # there MegEngine's add rounds ties away from zero, and ours to even
        traits = (known_shape, dtype_of, device_of, format_of)
        return _keeps_dtype(x) and all(trait(x) == trait(residual) for trait in traits)

    def alias(self, x: Any) -> Any:
        return F.copy(x)

    def can_activate(self, x: Any, activation: str) -> bool:
        return _keeps_dtype(x) and not (amp.enabled and activation in _WIDENED)


class MegEnginePlanner(Planner):
    flow = MegEngineFlow
    stock_classes = (
        M.Sequential,
        M.Identity,
        M.Dropout,
        M.ReLU,
        M.LeakyReLU,
        M.SiLU,
        M.GELU,
        *_BUILT_IN,
    )
    layer_bodies: ClassVar[dict[Any, Any]] = {
        SyncBatchNorm.forward: defer_forward,
        SyncBatchNorm._batch_norm: defer_batch_norm,
    }

    paraphrases: ClassVar[dict[Any, Any]] = {M.Elemwise.forward: _elemwise}

    @classmethod
    def can_hold_entry(cls, module: Any) -> bool:
        """A traced module saves the attributes of a built-in one, and could not save a method."""
        is_built_in = type(module) in _BUILT_IN or isinstance(module, SyncBatchNorm)
        return not is_built_in and super().can_hold_entry(module)
