"""The layers as PyTorch modules."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mge_syncbn.frontends.torch.groups import either_group, restore_group, save_group
from mge_syncbn.frontends.torch.layer import normalize
from mge_syncbn.layer import ALONE, Options, check_options, describe_extras

_STOCK_CONVERTER = nn.SyncBatchNorm.convert_sync_batchnorm.__code__


class SyncBatchNorm(_BatchNorm):
    """`torch.nn.SyncBatchNorm` on fused kernels: `activation(norm(input) + residual)`.

    It is no subclass of that layer, because DistributedDataParallel refuses those on a CPU.
    """

    stats_mode: str | None = None
    is_invertible = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        activation_param: float | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group
        self.activation, self.activation_param = activation, activation_param
        check_options(self._options(training=True))

    def _options(self, training: bool) -> Options:
        return Options(
            training,
            self.momentum,
            self.eps,
            "additive",
            self.activation,
            self.activation_param,
            self.stats_mode,
            self.is_invertible,
            momentum_weighs_new=True,
            num_features=self.num_features,
        )

    def _peers(self) -> Any:
        return self.process_group

    def _tensors(self) -> tuple[Tensor | None, ...]:
        """Without Module.__getattr__, which takes a microsecond for each."""
        parameters, buffers = self._parameters, self._buffers
        count = buffers.get("num_batches_tracked")
        if "weight" in parameters and "bias" in parameters and count is not None:
            statistics = buffers.get("running_mean"), buffers.get("running_var")
            if statistics[0] is not None and statistics[1] is not None:
                return parameters["weight"], parameters["bias"], *statistics, count
        # Pruning, parametrization and replication move tensors out of those dictionaries.
        return self.weight, self.bias, self.running_mean, self.running_var, self.num_batches_tracked

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias, mean, var, count = self._tensors()
        if not self.training:
            count = None
        elif not self.track_running_stats:
            mean = var = count = None
        options = self._options(self.training or (mean is None and var is None))
        group = self._peers() if self.training else ALONE
        return normalize(input, residual, weight, bias, mean, var, count, options, group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"process_group": save_group(self.process_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"process_group": restore_group(state["process_group"])})

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "torch.jit.script cannot compile this layer: call revert_sync_batchnorm first"
        )

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """PyTorch's converter makes any `_BatchNorm` plain, and calls no other method of one."""
        if sys._getframe(1).f_code is _STOCK_CONVERTER:
            options = check_options(self._options(self.training))
            is_plain = options.activation == "identity" and options.stats_mode is None
            if self.is_invertible or not is_plain:
                raise TypeError(
                    f"torch.nn.SyncBatchNorm.convert_sync_batchnorm would turn {self} into a plain "
                    "batch norm, which computes something else: use "
                    "mge_syncbn.torch.convert_sync_batchnorm in its place"
                )
        return super().named_children()

    @staticmethod
    def convert_sync_batchnorm(module: Any, process_group: Any = None) -> Any:
        """`mge_syncbn.torch.convert_sync_batchnorm`, where the stock layer has its own."""
        from mge_syncbn.frontends.torch.convert import convert_sync_batchnorm

        return convert_sync_batchnorm(module, process_group)

    def extra_repr(self) -> str:
        return super().extra_repr() + describe_extras(self._options(self.training))


class NaiveSyncBatchNorm(SyncBatchNorm):
    """PaddleOCR's and detectron2's layer: ranks count equally, or by batch size with "N"."""

    def __init__(self, *args: Any, stats_mode: str = "", **kwargs: Any) -> None:
        self.stats_mode = stats_mode  # the constructor checks it with the rest
        super().__init__(*args, **kwargs)


class InPlaceABNSync(SyncBatchNorm):
    """Norm and activation that overwrite their input, and keep only that for backward.

    The scale is |weight| + eps.
    """

    is_invertible = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = 0.01,
        group: Any = None,
        *,
        process_group: Any = None,
        **kwargs: Any,
    ) -> None:
        process_group = either_group(group, process_group)
        kwargs |= {"activation": activation, "activation_param": activation_param}
        super().__init__(num_features, eps, momentum, affine, process_group=process_group, **kwargs)


class InPlaceABN(InPlaceABNSync):
    """`InPlaceABNSync` with this rank's statistics alone."""

    def _peers(self) -> Any:
        return ALONE
