"""Conversion of MegEngine models."""

from collections.abc import Iterable

from megengine import module as M
from megengine.module import qat
from megengine.module.batchnorm import _BatchNorm
from megengine.module.module import _expand_structure
from megengine.traced_module import register_supported_type

from mge_syncbn.frontends.convert import Converter, Module, Origin
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.modules import SyncBatchNorm

register_supported_type(Origin)  # so that a converted model can be traced and saved


class _MegEngineConverter(Converter):
    any_module, any_norm = M.Module, _BatchNorm
    stock_norms = (M.BatchNorm1d, M.BatchNorm2d, M.SyncBatchNorm)
    stock_sync, ours, group_attribute = M.SyncBatchNorm, SyncBatchNorm, "group"
    sequential, identity = M.Sequential, M.Identity
    activations = (
        (M.ReLU, "relu", None),
        (M.LeakyReLU, "leaky_relu", "negative_slope"),
        (M.SiLU, "silu", None),
    )

    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        leaves = (leaf for item in vars(module).items() for leaf in _expand_structure(*item))
        return [(key, child) for key, child in leaves if isinstance(child, M.Module)]

    def obstacle(self, module: Module) -> str | None:
        if isinstance(module, qat.QATModule) and hasattr(module, "bn"):
            return "quantization-aware training takes the statistics without calling the norm"
        return None


def convert_sync_batchnorm(model: Module, group: AnyGroup = None, *, fuse: bool = False) -> Module:
    """Make every batch norm in `model` our `SyncBatchNorm`, in place, and return the model.

    Without a `group`, a synchronized layer keeps its own and the others span the world. With
    `fuse`, an activation that directly follows a norm in a Sequential moves into the norm.
    """
    return _MegEngineConverter().convert(model, group, fuse)


def revert_sync_batchnorm(model: Module) -> Module:
    """Undo `convert_sync_batchnorm` in place. A layer built as ours becomes `M.SyncBatchNorm`."""
    return _MegEngineConverter().revert(model)
