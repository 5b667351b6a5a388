"""The layers as MegEngine modules."""

from typing import Any

from megengine import Tensor
from megengine import functional as F
from megengine import module as M
from megengine.distributed import WORLD
from megengine.module.batchnorm import _BatchNorm
from megengine.traced_module import register_as_builtin, register_supported_type
from megengine.utils import bn_fusion

from mge_syncbn.choices import choice
from mge_syncbn.frontends.classes import Classes, Layer, Origin
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.layer import normalize
from mge_syncbn.frontends.megengine.routes import BACKENDS
from mge_syncbn.frontends.megengine.tensors import known_shape
from mge_syncbn.frontends.names import name_by_birthplace
from mge_syncbn.frontends.signatures import abn_arguments, check_naive_order
from mge_syncbn.layer import ALONE, Options, check_options, describe_extras

Activation = tuple[str, float | None]  # a name and a parameter


class SyncBatchNorm(Layer, M.SyncBatchNorm):
    """`megengine.module.SyncBatchNorm` on fused kernels: `activation(norm(inp) + residual)`.

    Without an activation it is an `M.BatchNorm2d` too, for input with any number of axes.
    """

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
        check_options(self._options(True, value, eps))
        self.layer_name = name_by_birthplace(num_features, id(group))

    def _options(
        self,
        training: bool,
        momentum: Any,
        eps: float,
        fused: Activation | None = None,
        width: int | None = None,
    ) -> Options:
        own = (self.activation, self.activation_param) if self._has_settings else (None, None)
        eps_mode, stats_mode = self._setting("eps_mode", "additive"), self.stats_mode
        return Options(
            training,
            momentum,
            eps,
            eps_mode,
            *(fused or own),
            stats_mode,
            self.is_invertible,
            False,
            width,
        )

    def _is_replaceable(self) -> bool:
        return self._is_plain() and str(self._setting("eps_mode", "additive")).lower() == "additive"

    def _peers(self) -> AnyGroup:
        return self.group

    def forward(
        self, inp: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        return self._normalize(inp, residual, mask=mask)

    def _normalize(
        self,
        inp: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        if self.track_running_stats and not self._track_running_stats_saved:
            raise ValueError("track_running_stats was false at construction, and cannot be set now")
        if self.freeze:
            weight, bias = (None if p is None else p.detach() for p in (weight, bias))
        training = (self.training and not self.freeze) or (mean is None and var is None)
        if training and not self.track_running_stats:
            mean = var = None
        sized = mean if weight is None else weight
        width = self._stated_width() if sized is None else max(known_shape(sized), default=1)
        options = self._options(training, self.momentum, self.eps, activation, width)
        where = self._peers(), self._setting("backend", "auto"), self._name_in_messages()
        return normalize(inp, residual, weight, bias, mean, var, options, *where, mask)

    def _batch_norm(
        self,
        inp: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        training: bool = False,
        momentum: float = 0.9,
        eps: float = 1e-5,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        """What a converted subclass calls where it says `F.batch_norm`."""
        # With samples folded into the channels, and no running statistics, it is an instance norm.
        is_over_batch = running_mean is not None or known_shape(inp)[1] == self.num_features
        group = self._peers() if self.training and is_over_batch else ALONE
        options = self._options(training, momentum, eps, activation)
        where = group, "auto", self._name_in_messages()
        return normalize(inp, residual, weight, bias, running_mean, running_var, options, *where)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._choose_class()

    def _module_info_string(self) -> str:
        extras = describe_extras(self._options(self.training, self.momentum, self.eps))
        return super()._module_info_string() + extras + ", synchronized" * ("_origin" in vars(self))


class MegEngineClasses(Classes):
    ours, any_norm, most_sought = SyncBatchNorm, _BatchNorm, M.BatchNorm2d
    computing = (_BatchNorm, M.SyncBatchNorm)
    stock_norms = (M.BatchNorm1d, M.BatchNorm2d, *computing)
    batch_norm = staticmethod(F.batch_norm)

    @classmethod
    def announce(cls, derived: Any) -> None:
        register_as_builtin(derived)
        # `fuse_conv_bn_relu_module` looks layers up by their exact class.
        table = bn_fusion._MAP_TO_FUSED_MODULE
        known = M.BatchNorm2d if derived._made_from is SyncBatchNorm else derived._made_from
        for key in [key for key in table if known in key]:
            table[tuple(derived if part is known else part for part in key)] = table[key]


SyncBatchNorm.classes = MegEngineClasses


class NaiveSyncBatchNorm(SyncBatchNorm):
    """PaddleOCR's and detectron2's layer: ranks count equally, or by batch size with "N"."""

    def __init__(self, *args: Any, stats_mode: str = "", **kwargs: Any) -> None:
        check_naive_order(args)
        self.__dict__["stats_mode"] = stats_mode  # the constructor checks it with the rest
        super().__init__(*args, **kwargs)


class ABN(SyncBatchNorm):
    """mapillary's norm and activation, with this rank's statistics alone.

    After `num_features` come `eps=1e-5, momentum=0.9, affine=True, track_running_stats=True,
    activation="leaky_relu", activation_param=0.01, group=WORLD`.
    """

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_features, **abn_arguments(args, kwargs))

    def _peers(self) -> AnyGroup:
        return ALONE


class InPlaceABNSync(ABN):
    """A synchronized `ABN` that keeps only its output for backward. Its scale is |w| + eps."""

    is_invertible = True

    def _peers(self) -> AnyGroup:
        return self.group

    def set_group(self, group: AnyGroup) -> None:
        self.group = group


class InPlaceABN(InPlaceABNSync):
    """`InPlaceABNSync` with this rank's statistics alone."""

    _peers = ABN._peers


register_supported_type(Origin)  # so that a converted model can be traced and saved
for _layer in (SyncBatchNorm, NaiveSyncBatchNorm, ABN, InPlaceABN, InPlaceABNSync):
    register_as_builtin(_layer)
