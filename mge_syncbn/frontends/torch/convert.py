"""Conversion of PyTorch models."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from mge_syncbn.frontends.convert import Converter, Module
from mge_syncbn.frontends.torch.fusion import TorchPlanner
from mge_syncbn.frontends.torch.groups import either_group
from mge_syncbn.frontends.torch.modules import SyncBatchNorm, TorchClasses
from mge_syncbn.frontends.torch.private import BatchNormBase, LazyNormBase


class _LazySyncBatchNorm(LazyNormBase, SyncBatchNorm):
    """A lazy layer that had not run, in pickles of release 0.1.0."""

    cls_to_become = SyncBatchNorm


class _LocalBatchNorm(BatchNormBase):
    """What TorchScript compiles in place of a reverted layer, as it cannot compile the sync one."""

    def __init__(self, layer: Module) -> None:
        shared = vars(layer).items()
        self.__dict__.update((k, v) for k, v in shared if k not in ("process_group", _SCRIPT_HOOK))

    def _check_input_dim(self, input: Tensor) -> None:
        pass


_SCRIPT_HOOK = "__prepare_scriptable__"


class _TorchConverter(Converter):
    classes, planner = TorchClasses, TorchPlanner
    stock_sync, sequential = nn.SyncBatchNorm, nn.Sequential
    group_attribute, world = "process_group", None
    settings: ClassVar[dict[str, Any]] = {"activation": None, "activation_param": None}

    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        return module.named_children()

    def class_of(self, layer: Module) -> Any:
        return type_before_parametrizations(layer)

    def set_class(self, layer: Module, cls: type) -> None:
        if is_parametrized(layer):  # PyTorch expects its own class on top, with the properties
            cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
        layer.__class__ = cls

    def obstacle(self, module: Module) -> str | None:
        is_scripted = "BatchNorm" in str(getattr(module, "original_name", ""))
        return "it is compiled TorchScript" if is_scripted else None

    def make_stock(self, layer: Module) -> None:
        super().make_stock(layer)
        layer.__dict__[_SCRIPT_HOOK] = partial(_LocalBatchNorm, layer)


def convert_sync_batchnorm(
    model: Module, group: Any = None, *, process_group: Any = None, fuse: bool = True
) -> Module:
    """Make every batch norm in `model` our `SyncBatchNorm`, in place, and return the model.

    Without a `group`, a synchronized layer keeps its own and the others span the world. With
    `fuse`, a norm runs as one op with the add and the activation that follow it.
    """
    return _TorchConverter().convert(model, either_group(group, process_group), fuse)


def revert_sync_batchnorm(model: Module) -> Module:
    """Undo `convert_sync_batchnorm` in place. A layer built as ours becomes `nn.SyncBatchNorm`."""
    return _TorchConverter().revert(model)


def fusion_report(model: Module) -> str:
    """A table of what each norm in `model` is fused with now, or why not. Nothing is run."""
    return _TorchConverter().report(model)
