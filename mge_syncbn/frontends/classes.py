"""The classes of our layers. Other tools decide by `isinstance` what to do with a layer.

A converted layer gets a class that derives from its old one, with ours beneath that. Tools replace
and fold whatever is one of the framework's batch norms, so a layer counts as one only while it is
*plain*: without an activation of its own, and not in place.
"""

import ast
import copyreg
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

from mge_syncbn.frontends.fusion.source import Parsed, Unreadable, names_in, source_of


@dataclass
class Origin:
    """What a converted layer was. Not a tuple or dict, where MegEngine would look for modules."""

    stock_class: type
    # In pickles of release 0.1.0: the activation moved into the layer, and what took its place.
    activation: Any = None
    placeholder: Any = None


class Layer:
    """What our layers have in common, in every framework."""

    classes: ClassVar[type["Classes"]]
    num_features: int
    activation: str | None
    stats_mode: str | None = None
    is_invertible = False
    layer_name = ""  # its name in a converted model, or else the place that built it
    _has_settings = True  # false where names such as `activation` are a converted layer's own

    def _setting(self, name: str, default: Any = None) -> Any:
        return getattr(self, name) if self._has_settings else default

    def _is_plain(self) -> bool:
        """Whether the layer is a norm and no more."""
        activation = self.activation if self._has_settings else None
        is_identity = activation is None or str(activation).lower() == "identity"
        return is_identity and not self.is_invertible

    def _name_in_messages(self) -> str:
        """The name has the layer's own activation but no fused one: ranks may fuse differently."""
        activation = "" if self._is_plain() else f" with {str(self._setting('activation')).lower()}"
        return f"layer {self.layer_name}{activation}" if self.layer_name else ""

    def _stated_width(self) -> int | None:
        """The width to require of a layer without tensors. A converted one takes any, as before."""
        return None if "_origin" in self.__dict__ else self.num_features

    def _is_replaceable(self) -> bool:
        """Whether a stock layer may take this one's place."""
        return self._is_plain()

    def _choose_class(self) -> None:
        cls: Any = type(self)
        if not self._is_replaceable():
            cls = vars(cls).get("_when_activated", cls)
        elif not hasattr(cls, "_made_from"):
            origin = vars(self).get("_origin")
            cls = self.classes.restored(origin, cls) if origin else self.classes.recognised(cls)
        object.__setattr__(self, "__class__", cls)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("activation", "eps_mode") and "activation" in vars(self):
            self._choose_class()


class _Derived(type):
    """The metaclass of the classes made here. As a dict's key, one equals its `_equal_class`."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_equal_class", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_equal_class", cls))


@functools.cache
def _metaclass(base: type) -> type:
    """`_Derived`, for classes of the metaclass `base`."""
    metaclass = _Derived
    if issubclass(base, _Derived):
        return base
    if base is not type:
        metaclass = type("_Derived", (base, *map(_metaclass, base.__bases__)), {})  # type: ignore[assignment]
    # Pickle could not find a derived class by its name, so it is told how to derive it again.
    copyreg.pickle(metaclass, lambda cls: vars(cls).get("_recipe", cls.__qualname__))
    return metaclass


class Classes:
    """Derives the layers' classes. Each framework's subclass sets the class variables."""

    ours: ClassVar[Any]
    any_norm: ClassVar[type]
    most_sought: ClassVar[type]  # the class that tools look for
    stock_norms: ClassVar[tuple[type, ...]]
    computing: ClassVar[tuple[type, ...]]  # those that define a `forward`, for ours to hide
    batch_norm: ClassVar[Callable[..., Any]]  # the function, in a staticmethod
    replaced_calls: ClassVar[dict[str, str]] = {}  # a subclass's callees, and our methods for them

    @classmethod
    def extras(cls, base: type) -> dict[str, Any]:
        """Further attributes of the class that is derived from `base`."""
        return {}

    @classmethod
    def announce(cls, derived: type) -> None:
        """Tell the framework of a new class."""

    @classmethod
    def restored(cls, origin: Origin, current: type) -> type:
        return cls.converted(origin.stock_class)

    @classmethod
    @functools.cache
    def recognised(cls, ours: type) -> type:
        """One of our classes, as tools should see it while it is plain."""
        if issubclass(ours, cls.most_sought):
            return ours
        namespace = {"__module__": ours.__module__, "__qualname__": ours.__qualname__}
        namespace |= {"_when_activated": ours, "_recipe": (cls.recognised, (ours,))}  # type: ignore[dict-item]
        return cls._derive(ours, (ours, cls.most_sought), namespace)

    @classmethod
    @functools.cache
    def converted(cls, norm: Any) -> Any:
        """`norm`, with our `forward` in place of the framework's."""
        # By this name MegEngine saves a layer in a traced module. `Origin` restores the rest.
        namespace: dict[str, Any] = {
            "__module__": cls.ours.__module__,
            "__qualname__": "SyncBatchNorm",
        }
        namespace |= {"_recipe": (cls.converted, (norm,)), **cls.extras(norm)}
        if norm in cls.stock_norms:
            namespace["_when_activated"] = cls.ours
        else:
            namespace |= {"_has_settings": False, **dict(cls._redirected(norm))}
        if norm in cls.computing:
            return cls._derive(norm, (cls.ours, norm), namespace)
        below = (cls.converted(base) for base in norm.__bases__ if issubclass(base, cls.any_norm))
        return cls._derive(norm, (norm, *below), namespace)

    @classmethod
    def why_not_converted(cls, norm: Any) -> str | None:
        """Follow `forward` down through the subclasses, to see that it reaches our layer."""
        for owner in norm.__mro__:
            if owner in cls.computing:
                break
            if "forward" not in vars(owner):
                continue
            is_synchronized = is_passed_on = False
            for holder, name, names in _reachable(norm, owner, "forward", set()):
                is_norm = issubclass(holder, cls.any_norm)
                changed = vars(cls.converted(holder)).get(name) if is_norm else None
                is_redirected = changed is not None and "batch_norm" not in names_in(changed)
                is_bypass = "batch_norm" in names or ("forward" in names and "super" not in names)
                if is_bypass and not is_redirected:
                    return (
                        f"{holder.__name__}.{name} goes past super().forward, and cannot be "
                        "redirected: that takes an undecorated method with its source"
                    )
                is_synchronized |= changed is not None and "_batch_norm" in names_in(changed)
                is_passed_on |= "forward" in names
            if not is_passed_on:
                own = f"{owner.__name__}.forward calls neither super().forward nor batch_norm"
                return None if is_synchronized else own
        return None

    @classmethod
    def _derive(cls, made_from: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
        metaclass = _metaclass(type(made_from))
        derived = metaclass(made_from.__name__, bases, namespace | {"_made_from": made_from})
        cls.announce(derived)
        return derived

    @classmethod
    def _redirected(cls, norm: type) -> Iterator[tuple[str, FunctionType]]:
        """The methods that would go past our layer, now calling it."""
        bases: list[Any] = [base for base in norm.__mro__[1:] if issubclass(base, cls.any_norm)]
        converted = {f"_converted{k}": cls.converted(base) for k, base in enumerate(bases)}
        for name, method in vars(norm).items():
            try:
                source = source_of(method)
            except Unreadable:
                continue
            calls = [node for node in ast.walk(source.tree) if isinstance(node, ast.Call)]
            callees = {call: cls._our_callee(source, call.func, bases) for call in calls}
            if name != "__init__" and any(callees.values()):
                for call, callee in callees.items():
                    call.func = ast.copy_location(callee or call.func, call.func)
                yield name, source.build(ast.fix_missing_locations(source.tree), converted)

    @classmethod
    def _our_callee(cls, source: Parsed, callee: ast.expr, bases: list[type]) -> ast.expr | None:
        def method(owner: str, name: str) -> ast.expr:
            return ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load())

        code = source.function.__code__
        if source.resolve(callee) is cls.batch_norm and code.co_argcount:
            return method(code.co_varnames[0], "_batch_norm")
        if name := cls.replaced_calls.get(ast.unparse(callee)):
            return method("self", name)
        for index, base in enumerate(bases):
            if isinstance(callee, ast.Attribute) and source.resolve(callee.value) is base:
                return method(f"_converted{index}", callee.attr)
        return None


def _reachable(
    norm: type, holder: type, name: str, seen: set[str]
) -> Iterator[tuple[Any, str, set[str]]]:
    """A method and those that it names: the class that holds each, its name, the names in it."""
    method = inspect.unwrap(vars(holder)[name])
    names = names_in(method) if isinstance(method, FunctionType) else set()
    yield holder, name, names
    for other in names - seen - {"forward"}:
        seen.add(other)
        owner = next((base for base in norm.__mro__ if other in vars(base)), None)
        if owner and isinstance(vars(owner)[other], FunctionType):
            yield from _reachable(norm, owner, other, seen)
