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
from typing import Any, ClassVar, NamedTuple

PLAN = "_fusion_plan"  # the attribute of a module that holds its `plans.Plan`


class Step(NamedTuple):
    """What a call of a framework's function does to `operand`."""

    kind: str  # an activation's name, "add" or "identity"
    operand: Any
    in_place: Any = False
    argument: Any = None  # the activation's parameter, or the other summand


Rule = Callable[..., Step | None]  # takes the arguments of the function that it describes


class Deferred:
    """A norm's output, or a sum of such. Only rewritten functions hold one, in their variables."""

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
_PLAIN = {*_NUMBERS, bool, str, type(None), list, tuple, dict, range, slice, FunctionType}


class Flow:
    """One call of a fused module. A framework fills in what comes first."""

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

    def may_be_child(self, module: Any, name: str) -> bool:
        return True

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
        deferred = self.waiting
        if deferred is not None:
            self.waiting = None
            deferred.value = self.run(deferred, activation)
            deferred.norm = deferred.x = deferred.residual = None

    def defer(self, layer: Any, norm: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        """`norm(x, ...)`, a method of `layer` that can take a residual and an activation."""
        x = self.result(x)
        if type(x) is not self.tensor or not layer._is_plain():
            return norm(x, *args, **kwargs)
        self.waiting = Deferred((norm, args, kwargs), x)
        return self.waiting

    def result(self, value: Any) -> Any:
        self.flush()
        return _unwrap(value)

    def value(self, value: Any) -> Any:
        """An operand of something that cannot be folded in."""
        if self.waiting is not None and not self._is_plain(value):
            self.flush()
        return _unwrap(value)

    def values(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self.value(value) for value in values])

    def owner(self, value: Any, attribute: str) -> Any:
        """`value`, before `attribute` is read, which may be a property."""
        value = self.value(value)
        if self.waiting is not None and not self._is_plain(getattr(type(value), attribute, None)):
            self.flush()
        return value

    def items(self, iterable: Any) -> Any:
        iterable = self.value(iterable)
        return iterable if self._is_plain(iterable) else self._between_items(iterable)

    def share(self, value: Any) -> Any:
        """A variable's value, which will be read again."""
        if isinstance(value, Deferred):
            value.holders += 1
        return value

    def discard(self, value: Any) -> None:
        if isinstance(value, Deferred):
            value.holders -= 1

    def bind(self, callee: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        if not isinstance(callee, self.module):
            return self.bind_function(callee, *args, **kwargs)
        body = self.body_of(callee)
        if body is None:
            return self._bind_plainly(callee, args, kwargs)
        return partial(body, self, callee, *args, **kwargs)

    def bind_function(self, callee: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        if self.waiting is not None:
            for function, rule in self.functions.items():
                if callee is function:
                    if self._fold(rule(*args, **kwargs)):
                        return self._folded(args)
                    break
            if self._is_harmless(callee, args):
                return partial(callee, *[_unwrap(arg) for arg in args], **kwargs)
        return self._bind_plainly(callee, args, kwargs)

    def binder(self, receiver: Any, name: str) -> Callable[..., Callable[[], Any]]:
        """`bind` for `receiver.name`, which is read before the arguments are."""
        if name in self.methods and (
            isinstance(receiver, Deferred) or type(receiver) is self.tensor
        ):
            return partial(self._bind_method, receiver, name)
        callee = getattr(self.owner(receiver, name), name)
        is_child = isinstance(receiver, self.module) and self.may_be_child(receiver, name)
        return partial(self.bind if is_child else self.bind_function, callee)

    def bind_known(
        self, callee: Any, function: Any, body: Any, /, *args: Any, **kwargs: Any
    ) -> Callable[[], Any]:
        """Where `callee` was `function`, bound or not, when `body` was made from that."""
        if isinstance(callee, MethodType) and callee.__func__ is function:
            return partial(body, self, callee.__self__, *args, **kwargs)
        if callee is function:
            return partial(body, self, *args, **kwargs)
        return self._bind_plainly(callee, args, kwargs)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        """`left + right`, or what `left += right` assigns."""
        # Nobody can tell whether a tensor is overwritten if nobody else has it.
        is_seen = in_place and not (isinstance(left, Deferred) and left.holders == 1)
        if self.waiting is not None and self._fold(Step("add", left, is_seen, right)):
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
        """Whether `operand` has become its activation."""
        return self.waiting is not None and self._fold(Step(activation, operand))

    def body_of(self, module: Any) -> Any:
        """The rewritten `forward` of `module`, if running that is the same as calling it."""
        function, attributes = getattr(type(module), "forward", None), module.__dict__
        plan = attributes.get(PLAN)
        is_planned = plan is not None and plan.function is function
        body = plan.body if is_planned else self.stock_bodies.get(function)
        if body is None or self.is_watched(module):
            return None
        if "forward" not in attributes:
            return body
        forward = attributes["forward"]
        is_ours = is_planned and isinstance(forward, MethodType) and forward.__func__ is plan.entry
        return body if is_ours else None

    def _is_plain(self, value: Any) -> bool:
        """Whether Python's own operations on `value` are sure to leave tensors alone."""
        return type(value) in _PLAIN or isinstance(value, self.module)

    def _is_harmless(self, callee: Any, args: tuple[Any, ...]) -> bool:
        if callee is getattr or callee is hasattr:
            self.owner(*args[:2])
            return True
        if callee is len or callee is isinstance or callee is range:
            self.values(args[:1])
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
            return self._folded((tensor, *args))
        return self._bind_plainly(getattr(self.result(tensor), name), args, kwargs)

    def _bind_plainly(self, callee: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
        self.flush()
        return partial(callee, *[_unwrap(arg) for arg in args], **kwargs)

    def _folded(self, args: tuple[Any, ...]) -> Callable[[], Any]:
        """An activation has run the norm, whose output is then the first argument."""
        return (args[0] if self.waiting is None else self.waiting).itself

    def _fold(self, step: Step | None) -> bool:
        """Make `step` part of the waiting norm, if nobody could tell."""
        deferred = self.waiting
        if step is None or deferred is None:
            return False
        operand, argument = step.operand, step.argument
        if step.kind == "add" and argument is deferred and not step.in_place:
            operand, argument = argument, operand
        if operand is not deferred or (deferred.holders > 1 and not step.in_place):
            return False
        if step.kind == "add":
            residual = _unwrap(argument)
            if deferred.residual is not None or type(residual) is not self.tensor:
                return False
            if not self.can_add(deferred.x, residual):
                return False
            deferred.residual = residual
        elif step.kind != "identity":
            is_number = argument is None or (type(argument) in _NUMBERS and abs(argument) < 1e30)
            if not (is_number and self.can_activate(deferred.x, step.kind)):
                return False
            self.flush((step.kind, argument))
        return True


def defer_forward(flow: Flow, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The body of our layers' `forward`."""
    if len(args) == 1 and not kwargs:
        return flow.defer(layer, layer._normalize, *args)
    flow.flush()
    return layer._normalize(*flow.values(args), **kwargs)


def defer_batch_norm(flow: Flow, layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The body of `_batch_norm`, which a subclass calls in place of the framework's function."""
    return flow.defer(layer, layer._batch_norm, x, *flow.values(args), **kwargs)
