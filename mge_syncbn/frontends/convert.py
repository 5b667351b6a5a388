"""Swap a model's batch norms for ours and back, in either framework.

A layer changes its class and stays the same object. So its parameters, buffers, mode and hooks
remain, and so does every reference to it, in whatever container.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, ClassVar

from mge_syncbn.frontends.classes import Classes, Layer, Origin
from mge_syncbn.frontends.fusion.plans import Planner
from mge_syncbn.frontends.fusion.report import report
from mge_syncbn.frontends.names import name_by_birthplace

Module = Any

# What a subclass of ours may define and still compute what a stock layer computes.
_HARMLESS = {"__init__", "_check_input_dim", "_check_input_ndim", "_abc_impl"}


def _refuse(verb: str, name: str, layer: Module, reason: str) -> TypeError:
    where = f"layer {name!r}" if name else "the model"
    return TypeError(
        f"cannot {verb} {where} ({type(layer).__name__}): {reason}. Nothing has been changed."
    )


class Converter(ABC):
    """Each framework's subclass sets the class variables, and the methods up to `make_stock`."""

    classes: ClassVar[type[Classes]]
    planner: ClassVar[type[Planner]]
    stock_sync: ClassVar[type]
    sequential: ClassVar[type]
    group_attribute: ClassVar[str]
    world: ClassVar[Any]  # the group of all ranks
    settings: ClassVar[dict[str, Any]]  # what our layer has beyond a stock one, with the defaults

    @abstractmethod
    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        """Each place where `module` holds another, even if it holds the same one twice."""

    def class_of(self, layer: Module) -> Any:
        return type(layer)

    def set_class(self, layer: Module, cls: type) -> None:
        layer.__class__ = cls

    def obstacle(self, module: Module) -> str | None:
        """Why `module` cannot be synchronized, beyond what its class says."""
        return None

    def make_stock(self, layer: Module) -> None:
        """Revert a layer that was built as ours."""
        self.set_class(layer, self.stock_sync)

    def convert(self, model: Module, group: Any, fuse: bool) -> Module:
        modules = self._walk(model)
        for name, module in modules:
            if reason := self._why_not_convert(module):
                raise _refuse("convert", name, module, reason)
        for name, module in modules:
            self.planner.detach(module)
            if self._is_stock_norm(module):
                self._convert_layer(module)
            if isinstance(module, self.classes.ours):
                # A layer keeps a name that it has: other ranks may not convert it again.
                module.layer_name = module.layer_name or name or name_by_birthplace(id(group))
                if group is not None:
                    setattr(module, self.group_attribute, group)
        if fuse:
            self._fuse([module for _, module in modules])
        return model

    def revert(self, model: Module) -> Module:
        modules = self._walk(model)
        layers = [(name, m) for name, m in modules if isinstance(m, self.classes.ours)]
        places = self._places_of_activations(module for _, module in modules)
        for name, layer in layers:
            if reason := self._why_not_revert(layer, has_place=id(layer) in places):
                raise _refuse("revert", name, layer, reason)
        for _, module in modules:
            self.planner.detach(module)
        for _, layer in layers:
            if id(layer) in places:
                sequence, index = places[id(layer)]
                layer._origin.activation.training = layer._origin.placeholder.training
                sequence[index], layer.activation = layer._origin.activation, None
            self._revert_layer(layer)
        return model

    def report(self, model: Module) -> str:
        return report(
            self._walk(model), self.planner.flow, self.classes.ours, self.classes.any_norm
        )

    def _walk(self, model: Module) -> list[tuple[str, Module]]:
        """Each module once, with its first name, parents first."""
        if not isinstance(model, self.planner.flow.module):
            raise TypeError(f"expected a module, not {type(model).__name__}")
        found: dict[int, tuple[str, Module]] = {}
        pending = [("", model)]
        while pending:
            name, module = pending.pop()
            if id(module) not in found:
                found[id(module)] = name, module
                children = [(f"{name}.{k}" if name else k, m) for k, m in self.children(module)]
                pending += reversed(children)
        return list(found.values())

    def _is_stock_norm(self, module: Module) -> bool:
        return isinstance(module, self.classes.any_norm) and not isinstance(
            module, self.classes.ours
        )

    def _why_not_convert(self, module: Module) -> str | None:
        if not self._is_stock_norm(module):
            return self.obstacle(module)
        if "forward" in vars(module):
            return "its forward has been replaced on the object itself"
        if taken := sorted(name for name in self._own_names() if hasattr(module, name)):
            return f"it has {', '.join(taken)}, which our layer uses for something else"
        return self.obstacle(module) or self.classes.why_not_converted(self.class_of(module))

    def _own_names(self) -> set[str]:
        """The attributes of our layer that the class of a converted one must not hide."""
        names = {*vars(Layer), *vars(self.classes.ours)} - {"classes", "layer_name"}
        return {name for name in names - {*dir(self.stock_sync)} if not name.startswith("__")}

    def _convert_layer(self, layer: Module) -> None:
        old, attributes = self.class_of(layer), layer.__dict__
        if old in self.classes.stock_norms and not any(hasattr(layer, s) for s in self.settings):
            attributes.update(self.settings)
        else:
            attributes["_has_settings"] = False
        attributes.setdefault(self.group_attribute, self.world)
        attributes["_origin"] = Origin(old)
        self.set_class(layer, self.classes.converted(old))
        layer._choose_class()

    def _fuse(self, modules: list[Module]) -> None:
        for module in modules:
            if any(isinstance(m, self.classes.ours) for m in module.modules()):
                self.planner.attach(module, holds_norm=True)
            elif next(iter(module.parameters()), None) is None:
                self.planner.attach(module, holds_norm=False)  # an activation, or passes values on

    def _why_not_revert(self, layer: Module, has_place: bool) -> str | None:
        ours, cls = self.classes.ours, self.class_of(layer)
        built_as = vars(cls).get("_made_from", cls)
        if "_origin" not in vars(layer) and issubclass(built_as, ours):
            own = [
                name
                for base in built_as.__mro__
                if base not in (*ours.__mro__, *self.classes.most_sought.__mro__)
                for name, value in vars(base).items()
                if name not in _HARMLESS and (callable(value) or not name.startswith("__"))
            ]
            if own:
                return f"no stock layer has its {', '.join(own)}"
        if layer.stats_mode is not None:
            return "no stock layer has its stats_mode"
        if (
            "eps_mode" in self.settings
            and layer._setting("eps_mode", "additive").lower() != "additive"
        ):
            return "no stock layer has its eps_mode"
        if not has_place and not layer._is_plain():
            return f"no stock layer has its activation {layer.activation!r}"
        return None

    def _revert_layer(self, layer: Module) -> None:
        added = ["_origin", "layer_name", "_caller", "_has_settings", "__module__"]
        added += self.settings if layer._has_settings else []
        made_from = vars(self.class_of(layer)).get("_made_from", self.classes.ours)
        if issubclass(made_from, self.classes.ours):
            self.make_stock(layer)
        else:
            self.set_class(layer, made_from)
        if not isinstance(layer, self.stock_sync):
            added.append(self.group_attribute)
        for name in added:
            layer.__dict__.pop(name, None)

    def _places_of_activations(self, modules: Iterable[Module]) -> dict[int, tuple[Module, int]]:
        """Release 0.1.0 moved activations into layers. By layer, where each goes back to."""
        return {
            id(layer): (sequence, index)
            for sequence in modules
            if isinstance(sequence, self.sequential)
            for index, (layer, following) in enumerate(pairwise(list(sequence)), start=1)  # type: ignore[call-overload]
            if following is not None and isinstance(layer, self.classes.ours)
            if "_origin" in vars(layer) and layer._origin.placeholder is following
        }
