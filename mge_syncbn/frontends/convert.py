"""Swap a model's batch norms for ours and back, in either framework.

A layer changes its class and stays the same object. So its parameters, buffers, mode and hooks
remain, and so does every reference to it, in whatever container.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

Module = Any

# What a subclass may define and still compute what its base computes.
_HARMLESS = {"__init__", "_check_input_dim", "_check_input_ndim", "_abc_impl"}
_OUTPUT_HOOKS = ("forward", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class Origin:
    """What a converted layer was. No tuple or dict, in which MegEngine would look for modules."""

    stock_class: type
    activation: Module = None  # the one fused into the layer
    placeholder: Module = None  # what stands where that stood


def _overrides(layer: Module, base: type) -> list[str]:
    """The methods and settings that `layer` adds to those of `base`."""
    added = [
        name
        for cls in type(layer).__mro__
        if cls not in base.__mro__
        for name, value in vars(cls).items()
        if name not in _HARMLESS and (callable(value) or not name.startswith("__"))
    ]
    return added + ["forward"] * ("forward" in vars(layer))


def _has(module: Module, hooks: Iterable[str]) -> bool:
    return any(vars(module).get(name) for name in hooks)


def _refuse(verb: str, name: str, layer: Module, reason: str) -> TypeError:
    where = f"layer {name!r}" if name else "the model"
    return TypeError(
        f"cannot {verb} {where} ({type(layer).__name__}): {reason}. Nothing has been changed."
    )


class Converter(ABC):
    """A framework fills in the classes and methods that come first."""

    any_module: ClassVar[type]
    any_norm: ClassVar[type]
    stock_norms: ClassVar[tuple[type, ...]]  # the plain ones, then `stock_sync`
    stock_sync: ClassVar[type]
    ours: ClassVar[Any]
    group_attribute: ClassVar[str]
    sequential: ClassVar[Any]
    identity: ClassVar[type]
    # Each activation's class, our name for it, and the attribute that holds its parameter.
    activations: ClassVar[tuple[tuple[type, str, str | None], ...]]

    @abstractmethod
    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        """Each place where `module` holds another, even if it holds the same one twice."""

    def our_class(self, layer: Module) -> type:
        return self.ours

    def stock_class(self, layer: Module, original: type) -> type:
        return original

    def obstacle(self, module: Module) -> str | None:
        """Why `module`, which is no batch norm, would go on using local statistics."""
        return None

    def convert(self, model: Module, group: Any, fuse: bool) -> Module:
        modules, defaults = self._walk(model), self._added_attributes()
        for name, module in modules:
            if reason := self._why_not_convert(module, defaults):
                raise _refuse("convert", name, module, reason)
        for _, layer in modules:
            if isinstance(layer, self.any_norm) and not isinstance(layer, self.ours):
                origin = Origin(type(layer))
                layer.__class__ = self.our_class(layer)
                vars(layer).update(defaults | vars(layer), _origin=origin)
            if isinstance(layer, self.ours) and group is not None:
                setattr(layer, self.group_attribute, group)
        if fuse:
            self._fuse([module for _, module in modules])
        return model

    def revert(self, model: Module) -> Module:
        modules, added = self._walk(model), self._added_attributes()
        layers = [(name, module) for name, module in modules if isinstance(module, self.ours)]
        places = {
            id(layer): (sequence, index)
            for sequence, index, layer, following in self._neighbours(m for _, m in modules)
            if "_origin" in vars(layer) and layer._origin.placeholder is following
        }
        for name, layer in layers:
            if reason := self._why_not_revert(layer, is_fused=id(layer) in places):
                raise _refuse("revert", name, layer, reason)
        for _, layer in layers:
            origin = layer.__dict__.pop("_origin", Origin(self.stock_sync))
            if id(layer) in places:
                sequence, index = places[id(layer)]
                origin.activation.training = origin.placeholder.training
                sequence[index] = origin.activation
            layer.__class__ = self.stock_class(layer, origin.stock_class)
            for attribute in added:
                if attribute != self.group_attribute or not isinstance(layer, self.stock_sync):
                    del layer.__dict__[attribute]
        return model

    def _walk(self, model: Module) -> list[tuple[str, Module]]:
        """Each module once, with its first name."""
        if not isinstance(model, self.any_module):
            raise TypeError(f"expected a module, not {type(model).__name__}")
        found, seen = [("", model)], {id(model)}
        for name, module in found:
            for key, child in self.children(module):
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append((f"{name}.{key}" if name else key, child))
        return found

    def _added_attributes(self) -> dict[str, Any]:
        """What our layer has beyond a plain one, with the default values."""
        plain = vars(self.stock_norms[0](1))
        return {name: value for name, value in vars(self.ours(1)).items() if name not in plain}

    def _why_not_convert(self, module: Module, added: Iterable[str]) -> str | None:
        if isinstance(module, self.ours) or not isinstance(module, self.any_norm):
            return self.obstacle(module)
        base = next((cls for cls in self.stock_norms if isinstance(module, cls)), self.any_norm)
        own = [name for name in added if name != self.group_attribute and hasattr(module, name)]
        if own := _overrides(module, base) + own:
            return (
                f"it defines {', '.join(own)}, which would be lost. Derive it from our "
                "SyncBatchNorm, or convert the model's other parts"
            )
        return None

    def _why_not_revert(self, layer: Module, is_fused: bool) -> str | None:
        if own := _overrides(layer, self.our_class(layer)):
            return f"no stock layer has its {', '.join(own)}"
        if layer.stats_mode is not None:
            return "no stock layer has its stats_mode"
        if getattr(layer, "eps_mode", "additive").lower() != "additive":
            return "no stock layer has its eps_mode"
        if not is_fused and str(layer.activation).lower() not in ("none", "identity"):
            return f"its activation {layer.activation!r} has no place in a Sequential to return to"
        return None

    def _neighbours(self, modules: Iterable[Module]) -> Iterator[tuple[Module, int, Any, Any]]:
        """Each of our layers in a Sequential, with the module after it and that one's index."""
        for module in modules:
            if getattr(getattr(module, "forward", None), "__func__", 0) is self.sequential.forward:
                for index, (layer, following) in enumerate(pairwise(list(module)), start=1):
                    if isinstance(layer, self.ours) and following is not None:
                        yield module, index, layer, following

    def _fuse(self, modules: list[Module]) -> None:
        uses = Counter(id(child) for module in modules for _, child in self.children(module))
        fusible = {cls: (name, attribute) for cls, name, attribute in self.activations}
        for sequence, index, layer, following in self._neighbours(modules):
            is_plain = layer.activation is None and type(layer) is self.our_class(layer)
            if not (is_plain and uses[id(layer)] == 1 and type(following) in fusible):
                continue
            # These would see, or set, the value between the two.
            if _has(layer, _OUTPUT_HOOKS) or _has(
                following, ("_forward_pre_hooks", *_OUTPUT_HOOKS)
            ):
                continue
            layer.activation, attribute = fusible[type(following)]
            layer.activation_param = getattr(following, attribute) if attribute else None
            origin = vars(layer).setdefault("_origin", Origin(self.stock_sync))
            origin.activation, origin.placeholder = following, self.identity()
            origin.placeholder.training = following.training
            sequence[index] = origin.placeholder
