"""The layers as MegEngine modules."""

from typing import Any

from megengine import Tensor
from megengine import module as M
from megengine.distributed import WORLD
from megengine.traced_module import register_as_builtin

from mge_syncbn.choices import choice
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.layer import normalize
from mge_syncbn.frontends.megengine.routes import BACKENDS
from mge_syncbn.layer import ALONE, Options, check_options, describe_extras


class SyncBatchNorm(M.SyncBatchNorm):
    """`megengine.module.SyncBatchNorm` on fused kernels: `activation(norm(inp) + residual)`."""

    stats_mode: str | None = None
    is_invertible = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | Tensor = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        freeze: bool = False,
        group: AnyGroup = WORLD,
        *,
        eps_mode: str = "additive",
        activation: str | None = None,
        activation_param: float | None = None,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, freeze, group, **kwargs
        )
        self.eps_mode, self.backend = eps_mode, choice("backend", backend, BACKENDS)
        self.activation, self.activation_param = activation, activation_param
        value = momentum.item() if isinstance(momentum, Tensor) else momentum
        check_options(self._options(training=True)._replace(momentum=value))

    def _options(self, training: bool) -> Options:
        return Options(
            training,
            self.momentum,
            self.eps,
            self.eps_mode,
            self.activation,
            self.activation_param,
            self.stats_mode,
            self.is_invertible,
            momentum_weighs_new=False,
            num_features=self.num_features,
        )

    def _peers(self) -> AnyGroup:
        return self.group

    def forward(self, inp: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        if self.track_running_stats and not self._track_running_stats_saved:
            raise ValueError("track_running_stats was false at construction, and cannot be set now")
        if self.freeze:
            weight, bias = (None if p is None else p.detach() for p in (weight, bias))
        training = (self.training and not self.freeze) or (mean is None and var is None)
        if training and not self.track_running_stats:
            mean = var = None
        options = self._options(training)
        return normalize(
            inp, residual, weight, bias, mean, var, options, self._peers(), self.backend
        )

    def _module_info_string(self) -> str:
        return super()._module_info_string() + describe_extras(self._options(self.training))


class NaiveSyncBatchNorm(SyncBatchNorm):
    """PaddleOCR's and detectron2's layer: ranks count equally, or by batch size with "N"."""

    def __init__(self, *args: Any, stats_mode: str = "", **kwargs: Any) -> None:
        self.__dict__["stats_mode"] = stats_mode  # the constructor checks it with the rest
        super().__init__(*args, **kwargs)


class InPlaceABNSync(SyncBatchNorm):
    """Norm and activation that keep only their output for backward. The scale is |weight| + eps."""

    is_invertible = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | Tensor = 0.9,
        affine: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = 0.01,
        group: AnyGroup = WORLD,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"activation": activation, "activation_param": activation_param}
        super().__init__(num_features, eps, momentum, affine, group=group, **kwargs)


class InPlaceABN(InPlaceABNSync):
    """`InPlaceABNSync` with this rank's statistics alone."""

    def _peers(self) -> AnyGroup:
        return ALONE


for _layer in (SyncBatchNorm, NaiveSyncBatchNorm, InPlaceABNSync, InPlaceABN):
    register_as_builtin(_layer)
