"""Conversion of MegEngine models."""

from collections.abc import Iterable
from typing import Any, ClassVar

from megengine import module as M
from megengine.distributed import WORLD

from mge_syncbn.frontends.convert import Converter, Module
from mge_syncbn.frontends.megengine.fusion import MegEnginePlanner
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.modules import MegEngineClasses


class _MegEngineConverter(Converter):
    classes, planner = MegEngineClasses, MegEnginePlanner
    stock_sync, sequential = M.SyncBatchNorm, M.Sequential
    group_attribute, world = "group", WORLD
    settings: ClassVar[dict[str, Any]] = {
        "eps_mode": "additive",
        "backend": "auto",
        "activation": None,
        "activation_param": None,
    }

    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        return module.named_children()

    def obstacle(self, module: Module) -> str | None:
        is_local = isinstance(module, self.classes.any_norm) and not isinstance(
            module, self.stock_sync
        )
        if is_local and hasattr(module, "group"):
            return (
                "it has an attribute `group`, which is where a synchronized layer keeps its ranks"
            )
        return None


def convert_sync_batchnorm(model: Module, group: AnyGroup = None, *, fuse: bool = True) -> Module:
    """Make every batch norm in `model` our `SyncBatchNorm`, in place, and return the model.

    Without a `group`, a synchronized layer keeps its own and the others span the world. With
    `fuse`, a norm runs as one op with the add and the activation that follow it.
    """
    return _MegEngineConverter().convert(model, group, fuse)


def revert_sync_batchnorm(model: Module) -> Module:
    """Undo `convert_sync_batchnorm` in place. A layer built as ours becomes `M.SyncBatchNorm`."""
    return _MegEngineConverter().revert(model)


def fusion_report(model: Module) -> str:
    """A table of what each norm in `model` is fused with now, or why not. Nothing is run."""
    return _MegEngineConverter().report(model)
