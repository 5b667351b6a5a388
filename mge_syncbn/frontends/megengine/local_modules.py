"""The MegEngine norms that need no other rank: each is the stock module, on fused kernels."""

from typing import Any

from megengine import Tensor
from megengine import module as M
from megengine.traced_module import register_as_builtin

from mge_syncbn.choices import choice
from mge_syncbn.frontends.megengine.layer import normalize
from mge_syncbn.frontends.megengine.routes import BACKENDS
from mge_syncbn.layer import ALONE, Options, check_options, describe_extras
from mge_syncbn.lrn import check_settings, local_response_norm, power_for
from mge_syncbn.variants import GROUP_NORM, INSTANCE_NORM


class _Activated(M.Module):
    """Adds `activation`, `activation_param` and `backend` to the arguments of a stock norm."""

    norm: str
    num_groups = 1

    def __init__(
        self,
        *args: Any,
        activation: str | None = None,
        activation_param: float | None = None,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation, self.activation_param = activation, activation_param
        self.backend = choice("backend", backend, BACKENDS)
        check_options(self._options())

    def _options(self) -> Options:
        activation = self.activation, self.activation_param
        return Options(
            True, 0.0, self.eps, "additive", *activation, norm=self.norm, groups=self.num_groups
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return normalize(
            x, residual, self.weight, self.bias, None, None, self._options(), ALONE, self.backend
        )

    def _module_info_string(self) -> str:
        return super()._module_info_string() + describe_extras(self._options())


class GroupNorm(_Activated, M.GroupNorm):
    """`megengine.module.GroupNorm` on fused kernels: `activation(norm(x) + residual)`."""

    norm = GROUP_NORM


class InstanceNorm(_Activated, M.InstanceNorm):
    """`megengine.module.InstanceNorm` on fused kernels: `activation(norm(x) + residual)`."""

    norm = INSTANCE_NORM


def _across_channels(
    x: Tensor, size: int, k: float, alpha: float, beta: float, backend: str
) -> Tensor:
    if x.ndim < 3:
        raise ValueError(f"expected input of 3 or more axes, got shape {x.shape}")
    norm = local_response_norm(int(size), power_for(k, alpha, beta))
    return norm(x, k, alpha, beta, backend=backend)[0]


class LocalResponseNorm(M.LocalResponseNorm):
    """`megengine.module.LocalResponseNorm` on fused kernels: `alpha` weighs the window's sum."""

    def __init__(self, *args: Any, backend: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_settings(self.kernel_size, self.k, self.alpha, self.beta)
        self.backend = choice("backend", backend, BACKENDS)

    def forward(self, inp: Tensor) -> Tensor:
        return _across_channels(inp, self.kernel_size, self.k, self.alpha, self.beta, self.backend)


class CrossMapLRN2d(M.Module):
    """With the arguments of `torch.nn.CrossMapLRN2d`: `alpha` weighs the window's mean."""

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1,
        *,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_settings(size, k, alpha, beta)
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k
        self.backend = choice("backend", backend, BACKENDS)

    def forward(self, inp: Tensor) -> Tensor:
        return _across_channels(
            inp, self.size, self.k, self.alpha / self.size, self.beta, self.backend
        )

    def _module_info_string(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}, k={self.k}"


for _layer in (GroupNorm, InstanceNorm, LocalResponseNorm, CrossMapLRN2d):
    register_as_builtin(_layer)
