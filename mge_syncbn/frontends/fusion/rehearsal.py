"""Follow rewritten functions without data, and without running any of the model's own code.

The real flow makes the decisions. Whatever a model computes is `UNKNOWN`.
"""

import ast
import inspect
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from mge_syncbn.frontends.fusion.flow import Deferred, Flow
from mge_syncbn.frontends.fusion.rewrite import FLOW, VIEWS
from mge_syncbn.frontends.fusion.source import UNRESOLVED, Parsed


class Unknown:
    """A tensor, or anything else that only a real call would tell."""

    def __getattr__(self, name: str) -> "Unknown":
        return self

    def __call__(self) -> "Unknown":
        return self


UNKNOWN = Unknown()

_KNOWN = (int, float, str, type(None), list, tuple, dict, range, slice, type, super, ModuleType)
_KNOWN_CALLABLES = (FunctionType, BuiltinFunctionType, MethodType)
_PURE = (len, range, isinstance, hasattr, enumerate, zip, reversed, list, tuple, str, super)
_OPERATORS: dict[type, Any] = {
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Sub: operator.sub,
    ast.Mod: operator.mod,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
}


class _Return(Exception):
    pass


@dataclass
class Rehearsal:
    """One call of a rewritten function."""

    flow: Flow
    source: Parsed
    variables: dict[str, Any]
    guess: bool  # what an unknown condition is taken to be
    callers: tuple[Any, ...]

    @classmethod
    def call(cls, bound: partial[Any], guess: bool, callers: tuple[Any, ...] = ()) -> Any:
        """`bound` is a body with its arguments, of which the flow is the first."""
        body, (flow, *args) = bound.func, bound.args
        if "static" in vars(body):
            body, args = vars(body)["static"], args[1:]
        if "source" not in vars(body):
            return bound()  # a body of our own layer, which only calls the flow
        source, this = vars(body)["source"], (body, *map(id, args[:1]))
        if this in callers:
            return UNKNOWN  # a guess might never end the recursion
        try:
            arguments = inspect.signature(body).bind_partial(flow, *args, **bound.keywords)
            arguments.apply_defaults()
            variables = dict(arguments.arguments)
            cls(flow, source, variables, guess, (*callers, this)).block(source.tree.body)
        except _Return as result:
            return result.args[0]
        except (TypeError, AttributeError):  # a guess has led where no real call goes
            return flow.result(UNKNOWN)
        return None

    def block(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign():
                    value = self.value(node.value)
                    for target in node.targets:
                        self.assign(target, value)
                case ast.AugAssign():
                    self.value(node.value)
                    self.assign(node.target, UNKNOWN)
                case ast.Expr():
                    self.value(node.value)
                case ast.Return(value=ast.expr() as result):
                    raise _Return(self.value(result))
                case ast.If():
                    self.block(node.body if self.truth(node.test) else node.orelse)
                case ast.For():
                    for _ in self.rounds(node.target, node.iter):
                        self.block(node.body)
                case ast.While() | ast.With() | ast.Try():
                    self.block(node.body)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            fits = isinstance(value, tuple | list) and len(value) == len(target.elts)
            for index, part in enumerate(target.elts):
                self.assign(part, value[index] if fits else UNKNOWN)

    def rounds(self, target: ast.expr, iterable: ast.expr) -> Iterable[None]:
        items = self.attempt(list, self.value(iterable))
        for item in [UNKNOWN] if items is UNKNOWN else items:
            self.assign(target, self.known(item))
            yield None

    def truth(self, node: ast.expr) -> bool:
        value = self.value(node)
        return self.guess if isinstance(value, Unknown) else bool(value)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name() if node.id in self.source.local_names or node.id in self.variables:
                return self.variables.get(node.id, UNKNOWN)
            case ast.Name():
                found = self.source.resolve(node)
                return UNKNOWN if found is UNRESOLVED else found
            case ast.Attribute():
                return self.attribute(self.value(node.value), node.attr)
            case ast.Call():
                return self.called(node)
            case ast.IfExp():
                return self.value(node.body if self.truth(node.test) else node.orelse)
            case ast.BoolOp():
                stops_at = isinstance(node.op, ast.Or)
                return (
                    stops_at
                    if any(self.truth(v) is stops_at for v in node.values)
                    else not stops_at
                )
            case ast.ListComp(generators=[loop]) | ast.GeneratorExp(generators=[loop]):
                return [self.value(node.elt) for _ in self.rounds(loop.target, loop.iter)]
            case ast.Slice():
                return slice(
                    *(part and self.value(part) for part in (node.lower, node.upper, node.step))
                )
            case ast.Lambda():
                return UNKNOWN
        parts = [self.value(c) for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr)]
        match node:
            case ast.Subscript():
                return self.attempt(operator.getitem, *parts)
            case ast.Compare(ops=[op]) | ast.BinOp(op=op) | ast.UnaryOp(op=op) if (
                type(op) in _OPERATORS
            ):
                is_identity = isinstance(op, ast.Is | ast.IsNot)
                return (
                    _OPERATORS[type(op)](*parts)
                    if is_identity
                    else self.attempt(_OPERATORS[type(op)], *parts)
                )
            case ast.JoinedStr() | ast.FormattedValue():
                return self.attempt(lambda *texts: "".join(map(str, texts)), *parts)
            case ast.List(elts=[_, *_]):  # an empty one is there to be filled
                return parts
            case ast.Tuple():
                return tuple(parts)
        return UNKNOWN

    def called(self, node: ast.Call) -> Any:
        callee = self.value(node.func)
        args = [self.value(arg) for arg in node.args]
        options = {keyword.arg: self.value(keyword.value) for keyword in node.keywords}
        kwargs = {name: value for name, value in options.items() if name}
        match node.func:
            case ast.Attribute(value=ast.Name(id=name)) if name == FLOW:
                return callee(*args, **kwargs)
        if isinstance(getattr(callee, "__self__", None), Deferred):
            return callee()
        if isinstance(callee, partial):
            if getattr(callee.func, "__self__", None) is self.flow:
                return callee(*args, **kwargs)
            if callee.args[:1] == (self.flow,):
                return self.call(callee, self.guess, self.callers)
            args, callee = list(callee.args), callee.func
        if callee is zip and not all(isinstance(arg, Unknown) for arg in args):
            args = [repeat(UNKNOWN) if isinstance(arg, Unknown) else arg for arg in args]
        if callee is getattr:
            return self.attribute(*args)
        is_view = not args and getattr(callee, "__name__", None) in VIEWS
        return self.attempt(callee, *args) if is_view or callee in _PURE else UNKNOWN

    def attribute(self, owner: Any, name: Any, default: Any = UNKNOWN) -> Any:
        if isinstance(owner, Unknown) or not isinstance(name, str):
            return UNKNOWN
        if isinstance(getattr(type(owner), name, None), property):
            return UNKNOWN
        return self.known(getattr(owner, name, default))

    def known(self, value: Any) -> Any:
        is_known = isinstance(value, (*_KNOWN, *_KNOWN_CALLABLES, self.flow.module, Deferred))
        return value if is_known else UNKNOWN

    def attempt(self, function: Any, *args: Any) -> Any:
        """Apply one of Python's own functions, which fails on what it was not meant to get."""
        if any(isinstance(arg, Unknown) for arg in args):
            return UNKNOWN
        try:
            result = function(*args)
        except (TypeError, ValueError, LookupError):
            return UNKNOWN
        return self.known(
            list(result)
            if isinstance(result, Iterator | ItemsView | KeysView | ValuesView)
            else result
        )
