"""Conversion of PyTorch models."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _LazyNormBase

from mge_syncbn.frontends.convert import Converter, Module
from mge_syncbn.frontends.torch.groups import either_group
from mge_syncbn.frontends.torch.modules import SyncBatchNorm


class _LazySyncBatchNorm(_LazyNormBase, SyncBatchNorm):
    """A converted lazy layer, until its first call tells it its channels."""

    cls_to_become = SyncBatchNorm


class _TorchConverter(Converter):
    any_module, any_norm = nn.Module, _BatchNorm
    stock_norms = (
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
        nn.SyncBatchNorm,
    )
    stock_sync, ours, group_attribute = nn.SyncBatchNorm, SyncBatchNorm, "process_group"
    sequential, identity = nn.Sequential, nn.Identity
    activations = (
        (nn.ReLU, "relu", None),
        (nn.LeakyReLU, "leaky_relu", "negative_slope"),
        (nn.ELU, "elu", "alpha"),
        (nn.SiLU, "silu", None),
    )

    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        return [(key, child) for key, child in module._modules.items() if child is not None]

    def our_class(self, layer: Module) -> type:
        return _LazySyncBatchNorm if isinstance(layer, _LazyNormBase) else SyncBatchNorm

    def stock_class(self, layer: Module, original: Any) -> type:
        was_initialised = issubclass(original, _LazyNormBase) and type(layer) is SyncBatchNorm
        return original.cls_to_become if was_initialised else original

    def obstacle(self, module: Module) -> str | None:
        is_scripted = "BatchNorm" in getattr(module, "original_name", "")
        return "it is compiled TorchScript" if is_scripted else None


def convert_sync_batchnorm(
    model: Module, group: Any = None, *, process_group: Any = None, fuse: bool = False
) -> Module:
    """Make every batch norm in `model` our `SyncBatchNorm`, in place, and return the model.

    Without a `group`, a synchronized layer keeps its own and the others span the world. With
    `fuse`, an activation that directly follows a norm in a Sequential moves into the norm.
    """
    return _TorchConverter().convert(model, either_group(group, process_group), fuse)


def revert_sync_batchnorm(model: Module) -> Module:
    """Undo `convert_sync_batchnorm` in place. A layer built as ours becomes `nn.SyncBatchNorm`."""
    return _TorchConverter().revert(model)
