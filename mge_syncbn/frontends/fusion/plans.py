"""Give a model's modules their rewritten methods, and take them away again.

A module keeps its class. One that holds a norm gets a `forward` of its own, which starts a flow.
"""

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, ClassVar

from mge_syncbn.frontends.fusion.flow import PLAN, Flow
from mge_syncbn.frontends.fusion.rewrite import rewrite
from mge_syncbn.frontends.fusion.source import Parsed, Unreadable, package_of, source_of

Module = Any

_COPY_METHODS = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


@dataclass(frozen=True, eq=False)
class FusionPlan:
    """How the modules of one class are fused.

    `body` is the rewritten `forward`, which runs in its caller's flow. `entry` starts a flow.
    """

    planner: type["Planner"]
    cls: type
    function: Any  # the class's `forward`, from which the body and the entry were made
    code: Any  # the function's at that time: a notebook's autoreload replaces it in place
    body: Any = None
    entry: Any = None
    obstacle: str | None = None  # why there is no body

    def __reduce__(self) -> tuple[Any, ...]:
        return _plan_again, (self.planner, self.cls)


def _plan_again(planner: type["Planner"], cls: type) -> FusionPlan:
    return planner.plan(cls)


def _copies_itself(kind: type) -> bool:
    """Such a class is left unfused: a copy would keep the `forward` bound to the original."""
    return any(getattr(kind, m, None) is not getattr(object, m, None) for m in _COPY_METHODS)


def _new_fused(planner: type["Planner"], cls: Any) -> Module:
    module = cls.__new__(cls)
    planner.attach(module, holds_norm=True)
    return module


def _reduce_fused(module: Module, protocol: int) -> tuple[Any, ...]:
    """A copy gets methods of its own, and a pickle holds no code."""
    planner = vars(module)[PLAN].planner
    reduced: Any = object.__reduce_ex__(module, max(protocol, 2))
    _, (cls, *_), state, *rest = reduced
    if isinstance(state, dict):
        state = {key: value for key, value in state.items() if key not in planner.added_to(module)}
    return _new_fused, (planner, cls), state, *rest


_reduce_fused.__name__ = "__reduce_ex__"


def _without_self(body: FunctionType) -> Callable[..., Any]:
    def static_body(flow: Flow, _module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return body(flow, *args, **kwargs)

    vars(static_body)["static"] = body
    return static_body


def _entry(flow_class: type[Flow], function: Any, body: Any) -> FunctionType:
    code = function.__code__

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        is_stale = type(self).forward is not function or function.__code__ is not code
        if is_stale or flow_class.is_off():
            return type(self).forward(self, *args, **kwargs)
        flow = flow_class()
        try:
            output = body(flow, self, *args, **kwargs)
        except Exception:
            flow.flush()  # unfused, the norm would have run, and met its peers, by now
            raise
        return flow.result(output)

    # TorchDynamo caches, and counts recompilations, by code object.
    forward.__code__ = forward.__code__.replace(co_name=function.__qualname__)
    functools.update_wrapper(forward, function)
    with contextlib.suppress(Exception):  # from Python 3.14 on, this evaluates the annotations
        vars(forward)["__signature__"] = inspect.signature(function)
    assert isinstance(forward, FunctionType)
    return forward


class Planner:
    """Makes plans and attaches them. Each framework's subclass sets the class variables."""

    flow: ClassVar[type[Flow]]
    stock_classes: ClassVar[tuple[type, ...]]  # those of its modules that a chain can pass through
    layer_bodies: ClassVar[dict[Any, Any]]  # of our own layer's methods
    # For a stock `forward` that hides what it does, a function that says the same in plain terms.
    paraphrases: ClassVar[dict[Any, Any]] = {}
    copy_methods: ClassVar[dict[str, Any]] = {"__reduce_ex__": _reduce_fused}

    @classmethod
    def can_hold_entry(cls, module: Module) -> bool:
        return isinstance(inspect.getattr_static(type(module), "forward"), FunctionType)

    @classmethod
    def attach(cls, module: Module, holds_norm: bool) -> None:
        attributes, function = module.__dict__, getattr(type(module), "forward", None)
        is_shared = function in cls._shared_bodies()
        if function in cls.layer_bodies or "forward" in attributes or _copies_itself(type(module)):
            return
        if cls._is_stock(function) and not is_shared:
            return
        plan = cls.plan(type(module))
        if holds_norm and plan.entry and cls.can_hold_entry(module):
            methods = {"forward": plan.entry, **cls.copy_methods}
            attributes.update({name: MethodType(f, module) for name, f in methods.items()})
        elif is_shared:
            return
        attributes[PLAN] = plan

    @classmethod
    def detach(cls, module: Module) -> None:
        for name in cls.added_to(module):
            del module.__dict__[name]

    @classmethod
    def added_to(cls, module: Module) -> list[str]:
        """The attributes that `attach` set, and that nobody has replaced."""
        attributes = vars(module)
        if PLAN not in attributes:
            return []
        methods = {"forward": attributes[PLAN].entry, **cls.copy_methods}
        bound = {name: getattr(attributes.get(name), "__func__", cls) for name in methods}
        return [PLAN, *(name for name in methods if bound[name] is methods[name])]

    @classmethod
    def plan(cls, kind: type) -> FusionPlan:
        function = getattr(kind, "forward", None)
        return cls._plan(kind, function, getattr(function, "__code__", None))

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def _plan(cls, kind: type, function: Any, code: Any) -> FusionPlan:
        try:
            body = cls._body(function, kind, {})
        except Unreadable as reason:
            return FusionPlan(
                cls, kind, function, code, obstacle=f"{kind.__name__}.forward {reason}"
            )
        if isinstance(inspect.getattr_static(kind, "forward"), staticmethod):
            body = _without_self(body)
        return FusionPlan(cls, kind, function, code, body, _entry(cls.flow, function, body))

    @classmethod
    def _shared_bodies(cls) -> dict[Any, Any]:
        shared = cls.flow.stock_bodies
        if not shared:
            plans = [cls.plan(kind) for kind in cls.stock_classes]
            bodies = {plan.function: plan.body for plan in plans}
            with contextlib.suppress(Unreadable):
                bodies |= {f: cls._body(same, None, {}) for f, same in cls.paraphrases.items()}
            shared.update(bodies | cls.layer_bodies)
        return shared

    @classmethod
    def _is_stock(cls, function: Any) -> bool:
        return package_of(function) in (package_of(cls.flow.module), package_of(Flow))

    @classmethod
    def _body(cls, function: Any, kind: type | None, made: dict[Any, Any]) -> Any:
        """`function` is a method of `kind`, or else a function that such a method calls."""
        source = source_of(function)
        made[function] = None  # a recursive call stays a plain one

        def follow(callee: ast.expr) -> tuple[Any, Any, Any] | None:
            target, owner = _target(source, callee, kind) if kind else (None, None)
            if not isinstance(target, FunctionType):
                return None
            if known := cls.layer_bodies.get(target) or cls.flow.stock_bodies.get(target):
                return target, target.__code__, known
            is_pythons = package_of(target) in sys.stdlib_module_names
            if target not in made and not is_pythons and not cls._is_stock(target):
                with contextlib.suppress(Unreadable):
                    made[target] = cls._body(target, owner, made)
            return (target, target.__code__, made[target]) if made.get(target) else None

        return rewrite(source, cls.flow, follow, kind)


def _target(source: Parsed, callee: ast.expr, kind: type) -> tuple[Any, type | None]:
    """What `callee` will probably be in a method of `kind`, and `kind` if it is a method too."""
    first = source.function.__code__.co_varnames[:1]
    match callee:
        case ast.Attribute(value=ast.Name(id=name)) if (name,) == first:
            return getattr(kind, source.mangled(callee.attr), None), kind
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super"), args=args)):
            start = source.resolve(args[0] if args else ast.Name("__class__"))
            if isinstance(start, type) and issubclass(kind, start):
                return getattr(super(start, kind), callee.attr, None), kind
        case ast.Attribute() if isinstance(base := source.resolve(callee.value), type):
            return getattr(base, callee.attr, None), kind if base in kind.__mro__ else None
    return source.resolve(callee), None
