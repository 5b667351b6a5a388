"""What fusion needs to know of PyTorch."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mge_syncbn.frontends.fusion.flow import (
    Deferred,
    Effect,
    Flow,
    Rule,
    defer_batch_norm,
    defer_forward,
)
from mge_syncbn.frontends.fusion.plans import Planner
from mge_syncbn.frontends.torch.modules import Activation, SyncBatchNorm
from mge_syncbn.frontends.torch.private import REPLICATE, has_hooks, is_child
from mge_syncbn.frontends.torch.watchers import is_exporting

_CALL = nn.Module.__call__  # torch.fx replaces it while it traces


def _activation(name: str, always_in_place: bool = False) -> Rule:
    return lambda input, inplace=always_in_place: Effect(name, input, inplace)


def _add(in_place: bool) -> Rule:
    def rule(input: Any, other: Any = None, *more: Any, **options: Any) -> Effect | None:
        return None if more or options else Effect("add", input, in_place, other)

    return rule


def _hardtanh(
    input: Any, min_val: Any = -1, max_val: Any = 1, inplace: Any = False
) -> Effect | None:
    is_known = isinstance(min_val, int | float) and isinstance(max_val, int | float)
    return Effect("relu6", input, inplace) if is_known and min_val == 0 and max_val == 6 else None


def _gelu(input: Any, approximate: str = "none", **options: Any) -> Effect | None:
    name = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return Effect(name, input) if name and not options else None


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Effect | None:
    is_idle = isinstance(p, int | float) and (p == 0 or (training is False and 0 < p <= 1))
    return Effect("identity", input, True) if is_idle else None  # it returns its very input


class TorchFlow(Flow):
    module, tensor = nn.Module, Tensor
    functions: ClassVar[dict[Any, Rule]] = {
        F.relu: _activation("relu"),
        torch.relu: _activation("relu"),
        torch.relu_: _activation("relu", True),
        F.relu6: _activation("relu6"),
        F.hardtanh: _hardtanh,
        F.leaky_relu: lambda input, negative_slope=0.01, inplace=False: Effect(
            "leaky_relu", input, inplace, negative_slope
        ),
        F.leaky_relu_: lambda input, negative_slope=0.01: Effect(
            "leaky_relu", input, True, negative_slope
        ),
        F.elu: lambda input, alpha=1.0, inplace=False: Effect("elu", input, inplace, alpha),
        F.elu_: lambda input, alpha=1.0, *scales: (
            None if scales else Effect("elu", input, True, alpha)
        ),
        F.silu: _activation("silu"),
        F.hardswish: _activation("hardswish"),
        F.mish: _activation("mish"),
        F.gelu: _gelu,
        F.dropout: _dropout,
        torch.add: _add(False),
    }
    methods: ClassVar[dict[str, Rule]] = {
        "relu": _activation("relu"),
        "relu_": _activation("relu", True),
        "add": _add(False),
        "add_": _add(True),
    }
    function_names: ClassVar[dict[Any, str]] = {
        **dict.fromkeys((torch.sigmoid, F.sigmoid), "sigmoid"),
        **dict.fromkeys((torch.tanh, F.tanh), "tanh"),
        F.softplus: "softplus",
        F.relu6: "relu6",
        F.hardsigmoid: "hardsigmoid",
        torch.mul: "mul",
    }
    harmless = (torch.jit.is_scripting, torch.jit.is_tracing)
    stock_bodies: ClassVar[dict[Any, Any]] = {}

    @staticmethod
    def is_off() -> bool:
        return bool(nn.Module.__call__ is not _CALL or is_exporting() or torch.jit.is_tracing())

    def is_watched(self, module: Any) -> bool:
        return has_hooks(module) or type(module).__call__ is not _CALL

    is_child = staticmethod(is_child)

    def can_add(self, x: Any, residual: Any) -> bool:
        if residual.is_nested or residual.layout != torch.strided or x.layout != torch.strided:
            return False
        is_alike = residual.dtype == x.dtype and residual.device == x.device
        return bool(is_alike and residual.shape == x.shape and residual.stride() == x.stride())

    def alias(self, x: Any) -> Any:
        return x.view_as(x)

    def run(self, deferred: Deferred, activation: Activation | None) -> Any:
        residual: Any = deferred.residual
        keeps_residual = residual is not None and activation is not None and activation[0] != "relu"
        if keeps_residual and torch.is_grad_enabled():
            # Backward reads the residual, which the model is free to overwrite before then.
            deferred.residual = residual if residual is deferred.x else residual.clone()
        return super().run(deferred, activation)


def _replicate(module: nn.Module) -> nn.Module:
    """Unfused: a replica is made at every step, and must not wait for the cycle collector."""
    replica = getattr(type(module), REPLICATE)(module)
    TorchPlanner.detach(replica)
    return replica


class TorchPlanner(Planner):
    flow = TorchFlow
    stock_classes = (
        *(nn.Sequential, nn.Identity, nn.Dropout, nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.ELU),
        *(nn.SiLU, nn.Hardswish, nn.GELU, nn.Mish),
    )
    layer_bodies: ClassVar[dict[Any, Any]] = {
        SyncBatchNorm.forward: defer_forward,
        SyncBatchNorm._batch_norm: defer_batch_norm,
    }
    copy_methods: ClassVar[dict[str, Any]] = Planner.copy_methods | {REPLICATE: _replicate}
