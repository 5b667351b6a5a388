"""The run-time side of fusion: one norm waits while the code after it says what to fold in.

Two rules keep this from being observed. The waiting norm runs before anything that could see or
change it, so norms, their exchanges and their gradients keep their order. And an op folds in only
if it is in place, or if nothing else holds the value that it replaces.

TorchDynamo traces all of this file, and can tell the identity of a function but not always its
type. Callees are bound here and called by the rewritten function, so that a graph break, a
warning or a traceback still points at the model's own line.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any, ClassVar

PLAN = "_fusion_plan"  # the attribute of a module that holds its `plans.FusionPlan`


class Effect:
    """What a call of a framework's function does to `operand`."""

    def __init__(
        self, kind: str, operand: Any, in_place: Any = False, argument: Any = None
    ) -> None:
        self.kind = kind  # an activation's name, "add" or "identity"
        self.operand, self.in_place = operand, in_place
        self.argument = argument  # the activation's parameter, or the other summand


Rule = Callable[..., Effect | None]  # takes the arguments of the function that it describes


class Deferred:
    """Stands for a norm's output, or for a sum with one. It never leaves the rewritten functions.

    `value` is None while the norm waits. `holders` counts who may still read it.
    """

    def __init__(self, norm: Any, x: Any, value: Any = None) -> None:
        self.norm = norm  # a layer's method, and its arguments after x
        self.x, self.value = x, value
        self.residual = None
        self.holders = 1

    def itself(self) -> "Deferred":
        return self


def _unwrap(value: Any) -> Any:
    if not isinstance(value, Deferred):
        return value
    value.holders += 1  # whoever gets the tensor may keep it
    return value.value


_NUMBERS = (int, float)
_PLAIN = {*_NUMBERS, bool, str, type(None), list, tuple, dict, range, slice, type, FunctionType}


class Flow:
    """One call of a fused module.

    Each framework's subclass sets the class variables, and overrides the methods up to `alias`.
    """

    module: ClassVar[type]
    tensor: ClassVar[type]
    functions: ClassVar[Mapping[Any, Rule]]
    methods: ClassVar[Mapping[str, Rule]]  # of tensors
    function_names: ClassVar[Mapping[Any, str]]  # of those that spell out an activation
    harmless: ClassVar[tuple[Any, ...]]  # functions that cannot touch a waiting norm
    stock_bodies: ClassVar[dict[Any, Any]]  # rewritten forwards that all models share

    @staticmethod
    def is_off() -> bool:
        """Whether a tracer or an exporter should see the model as it was written."""
        raise NotImplementedError

    def is_watched(self, module: Any) -> bool:
        """Whether calling `module` does more than its `forward`."""
        raise NotImplementedError

    def is_child(self, module: Any, name: str, value: Any) -> bool:
        """Whether `value`, the attribute `name` of `module`, is a module."""
        return isinstance(value, self.module)

    def can_add(self, x: Any, residual: Any) -> bool:
        """Whether the layer would add two tensors as the framework does."""
        raise NotImplementedError

    def can_activate(self, x: Any, activation: str) -> bool:
        return True

    def alias(self, x: Any) -> Any:
        """`x` without a copy, as another node of the backward graph."""
        raise NotImplementedError

    def run(self, deferred: Deferred, activation: tuple[str, Any] | None) -> Any:
        x, residual = deferred.x, deferred.residual
        if residual is x:
            x = self.alias(x)  # its two gradients then arrive in the order that they would unfused
        norm, args, kwargs = deferred.norm
        return norm(x, *args, **kwargs, residual=residual, activation=activation)

    def __init__(self) -> None:
        self.waiting: Deferred | None = None

    def flush(self, activation: tuple[str, Any] | None = None) -> None:
        """Run the waiting norm, if there is one."""
        deferred = self.waiting
        if deferred is not None:
            self.waiting = None
            deferred.value = self.run(deferred, activation)
            deferred.norm = deferred.x = deferred.residual = None

    def defer(self, layer: Any, norm: Any, x: Any, args: Any, kwargs: Any) -> Any:
        """Let `norm(x, ...)` wait. It is a method of `layer` that takes a residual too."""
        if self.waiting is not None or isinstance(x, Deferred):
            x = self.result(x)
        if type(x) is not self.tensor or not layer._is_plain():
            return norm(x, *args, **kwargs)
        self.waiting = deferred = Deferred((norm, args, kwargs), x)
        return deferred

    def result(self, value: Any) -> Any:
        self.flush()
        return _unwrap(value)

    def value(self, value: Any) -> Any:
        """Unwrap the operand of an op that cannot be folded in, and flush if the op could tell."""
        if self.waiting is not None and not self._is_plain(value):
            self.flush()
        return _unwrap(value) if isinstance(value, Deferred) else value

    def values(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self.value(value) for value in values])

    def owner(self, value: Any, attribute: str) -> Any:
        """Unwrap `value` so that `attribute` can be read, and flush if that may run a property."""
        value = self.value(value)
        if self.waiting is not None and not self._is_plain(getattr(type(value), attribute, None)):
            self.flush()
        return value

    def items(self, iterable: Any) -> Any:
        iterable = self.value(iterable)
        return iterable if self._is_plain(iterable) else self._between_items(iterable)

    def share(self, value: Any) -> Any:
        """Note that the variable which holds `value` will be read again."""
        if isinstance(value, Deferred):
            value.holders += 1
        return value

    def discard(self, value: Any) -> None:
        if isinstance(value, Deferred):
            value.holders -= 1

    def bind(self, callee: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        if isinstance(callee, self.module):
            return self.bind_module(callee, args, kwargs)
        return self.bind_function(callee, *args, **kwargs)

    def bind_field(
        self, owner: Any, name: str, callee: Any, /, *args: Any, **kwargs: Any
    ) -> Callable[[], Any]:
        if self.is_child(owner, name, callee):
            return self.bind_module(callee, args, kwargs)
        return self.bind_function(callee, *args, **kwargs)

    def bind_module(self, module: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
        """Run the module's rewritten `forward` in this flow, unless a call would do more."""
        function: Any = getattr(type(module), "forward", None)
        attributes = module.__dict__
        plan: Any = attributes.get(PLAN)
        is_planned = plan is not None and plan.function is function and plan.body is not None
        if is_planned and plan.code is function.__code__:
            body, entry = plan.body, plan.entry
        else:
            body, entry = self.stock_bodies.get(function), None
        if body is not None and "forward" in attributes:
            forward = attributes["forward"]
            body = body if isinstance(forward, MethodType) and forward.__func__ is entry else None
        if body is None or self.is_watched(module):
            return self._bind_plainly(module, args, kwargs)
        return partial(body, self, module, *args, **kwargs)

    def bind_function(self, callee: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        if self.waiting is not None:
            for function, rule in self.functions.items():
                if callee is function:
                    if self._fold(rule(*args, **kwargs)):
                        return (args[0] if self.waiting is None else self.waiting).itself
                    break
            if self._is_harmless(callee, args):
                return partial(callee, *map(_unwrap, args), **kwargs)
        return self._bind_plainly(callee, args, kwargs)

    def binder(self, receiver: Any, name: str) -> Callable[..., Callable[[], Any]]:
        """`bind` for `receiver.name`, which is read before the arguments are."""
        if name in self.methods and (
            isinstance(receiver, Deferred) or type(receiver) is self.tensor
        ):
            return partial(self._bind_method, receiver, name)
        callee = getattr(self.owner(receiver, name), name)
        if isinstance(receiver, self.module):
            return partial(self.bind_field, receiver, name, callee)
        return partial(self.bind_function, callee)

    def bind_known(
        self, callee: Any, function: Any, code: Any, body: Any, /, *args: Any, **kwargs: Any
    ) -> Callable[[], Any]:
        """Run `body`, rewritten from `function` and its `code`, if `callee` still is it."""
        if function.__code__ is code:
            if isinstance(callee, MethodType) and callee.__func__ is function:
                return partial(body, self, callee.__self__, *args, **kwargs)
            if callee is function:
                return partial(body, self, *args, **kwargs)
        return self._bind_plainly(callee, args, kwargs)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        """`left + right`, or what `left += right` assigns."""
        # Nobody can tell whether a tensor is overwritten if nobody else has it.
        is_seen = in_place and not (isinstance(left, Deferred) and left.holders == 1)
        if self.waiting is not None and self._fold(Effect("add", left, is_seen, right)):
            return self.waiting
        is_of_norms = isinstance(left, Deferred) or isinstance(right, Deferred)
        total = self.add_plainly(self.value(left), self.value(right), in_place)
        is_private = is_of_norms and not is_seen and type(total) is self.tensor
        return Deferred(None, None, total) if is_private else total

    def add_plainly(self, left: Any, right: Any, in_place: bool) -> Any:
        if not in_place:
            return left + right
        left += right
        return left

    def activate(self, activation: str, operand: Any) -> bool:
        """Try to fold in a spelled-out activation. On success `operand` stands for its result."""
        return self.waiting is not None and self._fold(Effect(activation, operand))

    def _is_plain(self, value: Any) -> bool:
        """Whether Python's own operations on `value` are sure to leave tensors alone."""
        return type(value) in _PLAIN or isinstance(value, self.module)

    def _is_harmless(self, callee: Any, args: tuple[Any, ...]) -> bool:
        if callee is getattr or callee is hasattr:
            self.owner(*args[:2])
        if any(callee is function for function in (getattr, hasattr, len, isinstance, range)):
            self.values(args)
            return True
        if not any(callee is function for function in self.harmless):
            return False
        waiting: Any = self.waiting
        return not any(arg is waiting or _unwrap(arg) is waiting.x for arg in args)

    def _between_items(self, iterable: Iterable[Any]) -> Iterator[Any]:
        for item in iterable:
            yield item
            self.flush()  # the iterator's own code runs next

    def _bind_method(
        self, tensor: Any, name: str, /, *args: Any, **kwargs: Any
    ) -> Callable[[], Any]:
        if self.waiting is not None and self._fold(self.methods[name](tensor, *args, **kwargs)):
            return (tensor if self.waiting is None else self.waiting).itself
        return self._bind_plainly(getattr(self.result(tensor), name), args, kwargs)

    def _bind_plainly(self, callee: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
        if self.waiting is not None:
            self.flush()
        return partial(callee, *map(_unwrap, args), **kwargs)

    def _fold(self, effect: Effect | None) -> bool:
        """Make `effect` part of the waiting norm, if nobody could tell."""
        deferred = self.waiting
        if effect is None or deferred is None:
            return False
        operand, argument = effect.operand, effect.argument
        if effect.kind == "add" and argument is deferred and not effect.in_place:
            operand, argument = argument, operand
        if operand is not deferred or (deferred.holders > 1 and not effect.in_place):
            return False
        if effect.kind == "add":
            residual = _unwrap(argument)
            if deferred.residual is not None or type(residual) is not self.tensor:
                return False
            if not self.can_add(deferred.x, residual):
                return False
            deferred.residual = residual
        elif effect.kind != "identity":
            is_number = argument is None or (type(argument) in _NUMBERS and abs(argument) < 1e30)
            if not (is_number and self.can_activate(deferred.x, effect.kind)):
                return False
            self.flush((effect.kind, argument))
        return True


def defer_forward(flow: Flow, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The body of our layers' `forward`."""
    if len(args) == 1 and len(kwargs) == int("mask" in kwargs):
        return flow.defer(layer, layer._normalize, args[0], (), kwargs)
    flow.flush()
    return layer._normalize(*flow.values(args), **kwargs)


def defer_batch_norm(flow: Flow, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The body of `_batch_norm`, which a subclass calls in place of the framework's function."""
    if not args:
        return layer._batch_norm(**kwargs)
    return flow.defer(layer, layer._batch_norm, args[0], flow.values(args[1:]), kwargs)
