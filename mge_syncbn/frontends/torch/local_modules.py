"""The PyTorch norms that need no other rank: each is the stock module, on fused kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mge_syncbn.frontends.torch.layer import normalize
from mge_syncbn.frontends.torch.subgraphs import call_body
from mge_syncbn.frontends.torch.watchers import is_exporting, refuse_proxy
from mge_syncbn.ir.extents import MAX_NDIM
from mge_syncbn.layer import ALONE, Options, check_options, describe_extras
from mge_syncbn.lrn import check_settings, local_response_norm, power_for
from mge_syncbn.variants import GROUP_NORM, INSTANCE_NORM


class _Activated(nn.Module):
    """Adds `activation` and `activation_param` to the arguments of a stock norm."""

    def __init__(
        self,
        *args: Any,
        activation: str | None = None,
        activation_param: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation, self.activation_param = activation, activation_param
        check_options(self._options())

    def _options(self) -> Options:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return super().extra_repr() + describe_extras(self._options())


class GroupNorm(_Activated, nn.GroupNorm):
    """`torch.nn.GroupNorm` on fused kernels: `activation(norm(input) + residual)`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,  # `skip_init` looks for it in the signature
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **kwargs)

    def _options(self) -> Options:
        activation = self.activation, self.activation_param
        return Options(
            True, 0.0, self.eps, "additive", *activation, norm=GROUP_NORM, groups=self.num_groups
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return normalize(
            input, residual, self.weight, self.bias, None, None, None, self._options(), ALONE
        )


class _InstanceNorm(_Activated):
    ndim: int  # of a batch

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **kwargs
        )

    def _options(self) -> Options:
        training = self.training or not self.track_running_stats
        settings = (
            self.momentum or 0.0,
            self.eps,
            "additive",
            self.activation,
            self.activation_param,
        )
        return Options(training, *settings, momentum_weighs_new=True, norm=INSTANCE_NORM)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        refuse_proxy(input)
        if input.ndim not in (self.ndim - 1, self.ndim):
            raise ValueError(
                f"expected {self.ndim - 1}D or {self.ndim}D input (got {input.ndim}D input)"
            )
        is_batch, options = input.ndim == self.ndim, self._options()
        if not is_batch:
            input, residual = input[None], None if residual is None else residual[None]
        if options.training and input.numel() == input.shape[0] * input.shape[1] > 0:
            raise ValueError(
                f"Expected more than 1 spatial element when training, got input size {input.shape}"
            )
        tensors = self.weight, self.bias, self.running_mean, self.running_var
        output = normalize(input, residual, *tensors, None, options, ALONE)
        return output if is_batch else output[0]


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on fused kernels: `activation(norm(input) + residual)`."""

    ndim = 3


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """As `InstanceNorm1d`, for images."""

    ndim = 4


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """As `InstanceNorm1d`, for volumes."""

    ndim = 5


@torch.compiler.assume_constant_result
def _body(size: int, power: str) -> str:
    """As text, since torch.compile cannot trace the recording of a body."""
    return local_response_norm(size, power).record.text


class _AcrossChannels(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_settings(self.size, self.k, self.alpha, self.beta)

    def forward(self, input: Tensor) -> Tensor:
        refuse_proxy(input)
        if input.ndim < 3:
            raise ValueError(f"expected input of 3 or more axes, got shape {tuple(input.shape)}")
        if is_exporting() or torch.jit.is_tracing():
            return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
        x = input.flatten(MAX_NDIM - 1) if input.ndim > MAX_NDIM else input
        numbers = self.k, self.alpha / self.size, self.beta
        (y,) = call_body(_body(self.size, power_for(*numbers)), (x, *numbers))
        return y if x is input else y.view_as(input)


class LocalResponseNorm(_AcrossChannels, nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm` on fused kernels."""


class CrossMapLRN2d(_AcrossChannels, nn.CrossMapLRN2d):
    """`LocalResponseNorm` under the name and arguments of `torch.nn.CrossMapLRN2d`."""
