"""The layers as PyTorch modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from mge_syncbn.frontends.classes import Classes, Layer, Origin
from mge_syncbn.frontends.names import name_by_birthplace
from mge_syncbn.frontends.signatures import abn_arguments, check_naive_order
from mge_syncbn.frontends.torch.callers import NOBODY, Caller
from mge_syncbn.frontends.torch.groups import either_group, restore_group, save_group
from mge_syncbn.frontends.torch.layer import normalize
from mge_syncbn.frontends.torch.private import (
    BatchNormBase,
    LazyNormBase,
    NormBase,
    let_ddp_take,
)
from mge_syncbn.frontends.torch.step_op import count_batches
from mge_syncbn.layer import ALONE, Options, check_options, describe_extras

Activation = tuple[str, float | None]  # a name and a parameter


class SyncBatchNorm(Layer, NormBase):
    """`torch.nn.SyncBatchNorm` on fused kernels: `activation(norm(input) + residual)`.

    Without an activation it is an `nn.BatchNorm2d`, for input with any number of axes.
    """

    _caller = NOBODY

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
        check_options(self._options(True, self.momentum, self.eps))
        self.layer_name = name_by_birthplace(num_features, id(process_group))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "layer_name":
            self._caller = Caller(self._name_in_messages())

    def _options(
        self,
        training: bool,
        momentum: float | None,
        eps: float,
        fused: Activation | None = None,
        width: int | None = None,
    ) -> Options:
        own = (self.activation, self.activation_param) if self._has_settings else (None, None)
        mode, is_invertible = self.stats_mode, self.is_invertible
        return Options(
            training, momentum, eps, "additive", *(fused or own), mode, is_invertible, True, width
        )

    def _choose_class(self) -> None:
        super()._choose_class()
        # torch.fx keeps a module whole, and its mode free, if this says that it is PyTorch's.
        self.__dict__["__module__"] = NormBase.__module__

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

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        return self._normalize(input, residual, mask=mask)

    def _normalize(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        weight, bias, mean, var, count = self._tensors()
        if not self.training:
            count = None
        elif not self.track_running_stats:
            mean = var = count = None
        training = self.training or (mean is None and var is None)
        sized = mean if weight is None else weight
        width = self._stated_width() if sized is None else sized.numel()
        options = self._options(training, self.momentum, self.eps, activation, width)
        group = self._peers() if self.training else ALONE
        return normalize(
            input, residual, weight, bias, mean, var, count, options, group, self._caller, mask
        )

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        *,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        """What a converted subclass calls where it says `F.batch_norm`."""
        # With samples folded into the channels, and no running statistics, it is an instance norm.
        is_over_batch = running_mean is not None or input.shape[1] == self.num_features
        group = self._peers() if self.training and is_over_batch else ALONE
        options = self._options(training, momentum, eps, activation)
        return normalize(
            input,
            residual,
            weight,
            bias,
            running_mean,
            running_var,
            None,
            options,
            group,
            self._caller,
        )

    def _count_batches(self, count: int) -> None:
        """A converted subclass counts by itself, and must not when checkpointing runs it again."""
        run = torch.ops.mge_syncbn.count_batches if is_dynamo_compiling() else count_batches
        run(self.num_batches_tracked, count)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"process_group": save_group(self.process_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"process_group": restore_group(state["process_group"])})
        self._choose_class()

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "torch.jit.script cannot compile this layer: call revert_sync_batchnorm first"
        )

    @staticmethod
    def convert_sync_batchnorm(module: Any, process_group: Any = None) -> Any:
        """`mge_syncbn.torch.convert_sync_batchnorm`, where the stock layer has its own."""
        from mge_syncbn.frontends.torch.convert import convert_sync_batchnorm

        return convert_sync_batchnorm(module, process_group)

    def extra_repr(self) -> str:
        extras = describe_extras(self._options(self.training, self.momentum, self.eps))
        return super().extra_repr() + extras + ", synchronized" * ("_origin" in vars(self))


class TorchClasses(Classes):
    ours, any_norm, most_sought = SyncBatchNorm, BatchNormBase, nn.BatchNorm2d
    computing = (BatchNormBase, nn.SyncBatchNorm)
    stock_norms = (
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
        *computing,
    )
    batch_norm = staticmethod(F.batch_norm)
    replaced_calls: ClassVar[dict[str, str]] = {"self.num_batches_tracked.add_": "_count_batches"}

    @classmethod
    def extras(cls, base: Any) -> dict[str, Any]:
        if base in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            return {"_equal_class": base}  # torch.ao looks layers up by their exact class
        becomes = getattr(base, "cls_to_become", None)  # a lazy layer, at its first call
        return {"cls_to_become": cls.converted(becomes)} if becomes else {}

    @classmethod
    def announce(cls, derived: type) -> None:
        if issubclass(derived, nn.SyncBatchNorm):
            let_ddp_take(SyncBatchNorm)

    @classmethod
    def restored(cls, origin: Origin, current: type) -> type:
        was: Any = origin.stock_class
        has_run = issubclass(was, LazyNormBase) and not issubclass(current, LazyNormBase)
        return cls.converted(was.cls_to_become if has_run else was)


SyncBatchNorm.classes = TorchClasses


class NaiveSyncBatchNorm(SyncBatchNorm):
    """PaddleOCR's and detectron2's layer: ranks count equally, or by batch size with "N"."""

    def __init__(self, *args: Any, stats_mode: str = "", **kwargs: Any) -> None:
        check_naive_order(args)
        self.__dict__["stats_mode"] = stats_mode  # the constructor checks it with the rest
        super().__init__(*args, **kwargs)


class ABN(SyncBatchNorm):
    """mapillary's norm and activation, with this rank's statistics alone.

    After `num_features` come `eps=1e-5, momentum=0.1, affine=True, track_running_stats=True,
    activation="leaky_relu", activation_param=0.01, group=None`.
    """

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        given = abn_arguments(args, kwargs)
        group = either_group(given.pop("group", None), given.pop("process_group", None))
        super().__init__(num_features, process_group=group, **given)

    def _peers(self) -> Any:
        return ALONE


class InPlaceABNSync(ABN):
    """A synchronized `ABN` that overwrites its input, and keeps only that for backward.

    The scale is |weight| + eps.
    """

    is_invertible = True

    def _peers(self) -> Any:
        return self.process_group

    def set_group(self, group: Any) -> None:
        self.process_group = group

    group = property(_peers, set_group)


class InPlaceABN(InPlaceABNSync):
    """`InPlaceABNSync` with this rank's statistics alone."""

    _peers = ABN._peers
