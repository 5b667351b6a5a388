"""Rewrite a function so that a `Flow` sees its calls and adds, and whatever else touches a value.

    out = self.bn(x)         out = flow.bind_field(self, "bn", self.bn, flow.share(x))()
    out += x                 out = flow.add(out, x, True)
    return F.relu(out) * 2   return flow.value(flow.bind_function(F.relu, out)()) * 2

Control flow stays as written. An expression is *lazy* if it may give a `Deferred`.
"""

import ast
import contextlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from mge_syncbn.frontends.fusion.flow import Flow
from mge_syncbn.frontends.fusion.idioms import Idiom, Marker
from mge_syncbn.frontends.fusion.liveness import last_reads
from mge_syncbn.frontends.fusion.source import UNRESOLVED, Parsed, Unreadable, package_of

FLOW = "_fusion_flow"  # the first parameter of a rewritten function

_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_SCOPES = (ast.FunctionDef, ast.Lambda, *_COMPREHENSIONS)
# These are part of the syntax around them, and may not be made an argument of a call.
_SYNTAX = (ast.Starred, ast.Slice, ast.JoinedStr, ast.FormattedValue, ast.Tuple, ast.Constant)
# A function with any other statement or expression runs as written, so new syntax is safe.
_FOLLOWED = (
    *(*_SCOPES, *_SYNTAX, ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.NamedExpr),
    *(ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.List, ast.Set, ast.Dict),
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.Expr, ast.Return, ast.Pass),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue, ast.With, ast.Try, ast.Raise),
    *(ast.Assert, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal),
)
_READS_VARIABLES = {"locals", "vars", "dir", "eval", "exec", "breakpoint"}
VIEWS = {"children", "named_children", "items", "values", "keys"}  # iterating them runs nothing

# From a callee to the function that it stands for, its code, and the rewritten form of that.
Follower = Callable[[ast.expr], tuple[Any, Any, Any] | None]


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _flow(method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(_load(FLOW), method, ast.Load()), list(args), [])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _is_binding_of(name: str, node: ast.Name | ast.arg) -> bool:
    if isinstance(node, ast.arg):
        return node.arg == name
    return node.id == name and not isinstance(node.ctx, ast.Load)


class _Rewriter:
    def __init__(
        self, source: Parsed, flow: type[Flow], follow: Follower, kind: type | None
    ) -> None:
        self.source, self.flow, self.follow = source, flow, follow
        self.constants: dict[str, Any] = {}
        scopes = (n for s in source.tree.body for n in ast.walk(s) if isinstance(n, _SCOPES))
        captured = {n.id for scope in scopes for n in ast.walk(scope) if isinstance(n, ast.Name)}
        self.lazy_names = source.local_names - captured
        names = [n for n in ast.walk(source.tree) if isinstance(n, ast.Name | ast.arg)]
        bindings = [n for n in names if _is_binding_of("self", n)]
        self.kind = (
            kind
            if len(bindings) == 1 and source.function.__code__.co_varnames[:1] == ("self",)
            else None
        )
        self.last_reads = last_reads(Marker(self.lazy_names, self.function_name).visit(source.tree))
        # An exception must come from the statement that raises it, and a context must still hold.
        self.is_in_try = self.is_in_with = False

    def function(self) -> ast.FunctionDef:
        tree, arguments = self.source.tree, self.source.tree.args
        positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
        self.first = positional[:1]
        strict = [(name, "value") for name in positional if name not in self.lazy_names]
        strict += [(arguments.vararg.arg, "values")] if arguments.vararg else []
        prologue = [_assign(name, _flow(method, _load(name))) for name, method in strict]
        tree.body = [*(ast.copy_location(s, tree) for s in prologue), *self.block(tree.body)]
        arguments.posonlyargs.insert(0, ast.arg(FLOW))
        return ast.fix_missing_locations(tree)

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.copy_location(new, old) for old in statements for new in self.statement(old)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        flush = ast.Expr(_flow("flush"))
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                return [self.store(name, self.lazy(value))]
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add()):
                total = _flow("add", _load(name), self.lazy(node.value), ast.Constant(True))
                return [self.store(name, total)]
            case ast.AugAssign(target=ast.Name(id=name)):
                node.value = self.strict(node.value)
                return [_assign(name, _flow("value", _load(name))), node]
            case ast.Expr(value=ast.Constant()) | ast.Pass() | ast.Global() | ast.Nonlocal():
                return [node]
            case ast.Expr():
                method = "result" if self.is_in_try else "discard"
                return [ast.Expr(_flow(method, self.lazy(node.value)))]
            case ast.Return():
                value = self.lazy(node.value or ast.Constant(None))
                is_enclosed = self.is_in_try or self.is_in_with
                return [ast.Return(_flow("result", value) if is_enclosed else value)]
            case ast.If() | ast.While() | ast.For():
                if isinstance(node, ast.For):
                    node.target, node.iter = self.strict(node.target), self.items(node.iter)
                else:
                    node.test = self.strict(node.test)
                node.body, node.orelse = self.block(node.body), self.block(node.orelse)
                return [node]
            case ast.With() | ast.Try():
                outer = self.is_in_try, self.is_in_with
                self.is_in_try |= isinstance(node, ast.Try) or any(map(self.may_catch, node.items))
                self.is_in_with |= isinstance(node, ast.With)
                self.children(node).body.append(ast.copy_location(ast.Expr(_flow("flush")), node))
                self.is_in_try, self.is_in_with = outer
                return [flush, node]
            case ast.AnnAssign(value=ast.expr() as value):
                return [flush, ast.Assign([self.strict(node.target)], self.strict(value))]
            case ast.FunctionDef() | ast.AnnAssign():
                return [flush, node]
        return [flush, self.children(node)]

    def store(self, name: str, value: ast.expr) -> ast.stmt:
        may_wait = name in self.lazy_names and not self.is_in_try
        return _assign(name, value if may_wait else _flow("result", value))

    def children(self, node: Any) -> Any:
        """`node`, with none of its parts lazy."""

        def convert(part: Any) -> Any:
            if isinstance(part, ast.withitem):
                target = part.optional_vars and self.strict(part.optional_vars)
                return ast.withitem(self.unchecked(part.context_expr), target)
            if isinstance(part, ast.expr):
                return self.strict(part)
            return self.children(part) if isinstance(part, ast.AST) else part

        for name, field in ast.iter_fields(node):
            if not isinstance(field, list):
                setattr(node, name, convert(field))
            elif field and isinstance(field[0], ast.stmt):
                setattr(node, name, self.block(field))
            else:
                setattr(node, name, [convert(part) for part in field])
        return node

    def strict(self, node: ast.expr) -> ast.expr:
        """The value of `node`, after the waiting norm has run if an operation on it could tell."""
        is_target = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if is_target or isinstance(node, _SYNTAX):
            return self.children(node)
        if isinstance(node, ast.BoolOp | ast.Compare | ast.UnaryOp):
            return self.lazy(node)  # that makes its operands strict
        checked: ast.expr = _flow("value", self.unchecked(node))
        if isinstance(node, ast.Attribute) and self.is_field(node):  # spare the call
            checked = ast.IfExp(_flow("waiting").func, checked, node)
        return ast.copy_location(checked, node)

    def lazy(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(self.expression(node), node)

    def expression(self, node: ast.expr) -> ast.expr:
        match node:
            case Idiom():
                folds = _flow("activate", ast.Constant(node.activation), self.lazy(node.variable))
                return ast.IfExp(folds, _load(node.variable.id), self.lazy(node.original))
            case ast.Name(id=name) if name in self.lazy_names and node not in self.last_reads:
                return _flow("share", node)
            case ast.Name() | ast.Lambda():
                return node
            case ast.Attribute() if (
                self.is_field(node) or self.source.resolve(node) is not UNRESOLVED
            ):
                return node
            case ast.Attribute(value=ast.Call() as call) if self.is_super(call):
                node.value = self.call(call)
                return node
            case ast.Attribute():
                node.value = _flow("owner", self.unchecked(node.value), self.attribute_name(node))
                return node
            case ast.Call():
                return self.call(node)
            case ast.BinOp(op=ast.Add()):
                return _flow("add", self.lazy(node.left), self.lazy(node.right))
            case ast.IfExp():
                return ast.IfExp(
                    self.strict(node.test), self.lazy(node.body), self.lazy(node.orelse)
                )
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                node.left = self.unchecked(node.left)
                return node
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                loops = [(loop, loop.iter) for loop in node.generators]
                for loop, _ in loops:
                    loop.iter = ast.Constant(None)  # hidden from `children`
                self.children(node)
                for loop, iterable in loops:
                    loop.iter = self.items(iterable)
                return node
        return self.children(node)

    def call(self, node: ast.Call) -> ast.expr:
        callee = node.func
        if self.is_super(node):
            # Without arguments it would take the flow for `self`.
            node.args = node.args or [_load("__class__"), *map(_load, self.first)]
            return node
        binder, head = self.binder(callee)
        args = [self.strict(a) if isinstance(a, ast.Starred) else self.lazy(a) for a in node.args]
        bound = ast.Call(binder, [*head, *args], [self.children(k) for k in node.keywords])
        return ast.Call(ast.copy_location(bound, node), [], [])

    def binder(self, callee: ast.expr) -> tuple[ast.expr, list[ast.expr]]:
        """What binds the arguments of a call, and the arguments that it takes before those."""
        if known := self.follow(callee):
            return _flow("bind_known").func, [self.unchecked(callee), *map(self.constant, known)]
        if isinstance(callee, ast.Attribute) and self.is_field(callee):
            return _flow("bind_field").func, [_load("self"), self.attribute_name(callee), callee]
        found = self.source.resolve(callee)
        is_function = found is not UNRESOLVED and not isinstance(found, self.flow.module)
        if not isinstance(callee, ast.Attribute) or is_function or self.is_super(callee.value):
            return _flow("bind_function" if is_function else "bind").func, [self.unchecked(callee)]
        is_operand = callee.attr in self.flow.methods
        receiver = self.lazy(callee.value) if is_operand else self.unchecked(callee.value)
        return _flow("binder", receiver, self.attribute_name(callee)), []

    def unchecked(self, node: ast.expr) -> ast.expr:
        """`node`, for a use that keeps no hold of a `Deferred`."""
        return node if isinstance(node, ast.Name) else self.lazy(node)

    def is_field(self, node: ast.Attribute) -> bool:
        """Whether `node` reads an attribute of `self` that is no property."""
        if not (self.kind and isinstance(node.value, ast.Name) and node.value.id == "self"):
            return False
        member = inspect.getattr_static(self.kind, self.source.mangled(node.attr), None)
        return isinstance(member, FunctionType) or not hasattr(member, "__get__")

    def may_catch(self, item: ast.withitem) -> bool:
        """Whether a context may swallow an exception. Autocast and the like do not."""
        made = item.context_expr
        maker = self.source.resolve(made.func) if isinstance(made, ast.Call) else None
        is_frameworks = package_of(maker) == package_of(self.flow.module)
        return not is_frameworks and maker is not contextlib.nullcontext

    def is_super(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and self.source.resolve(node.func) is super

    def attribute_name(self, node: ast.Attribute) -> ast.expr:
        return ast.Constant(self.source.mangled(node.attr))

    def items(self, node: ast.expr) -> ast.expr:
        """What a loop runs over. No norm waits while an iterator runs code of its own."""
        match node:
            case ast.Call(keywords=[]) if self.source.resolve(node.func) is zip:
                if not any(isinstance(arg, ast.Starred) for arg in node.args):
                    return ast.Call(node.func, [self.items(arg) for arg in node.args], [])
            case ast.Call(args=[first], keywords=[]) if self.source.resolve(node.func) is enumerate:
                if not isinstance(first, ast.Starred):
                    return ast.Call(node.func, [self.items(first)], [])
            case ast.Call(func=ast.Attribute(attr=name), args=[]) if name in VIEWS:
                return self.strict(node)
        return _flow("items", self.lazy(node))

    def function_name(self, callee: ast.expr) -> str | None:
        function = self.source.resolve(callee)
        return next((name for f, name in self.flow.function_names.items() if f is function), None)

    def constant(self, value: Any) -> ast.expr:
        name = f"_fusion_constant{len(self.constants)}"
        self.constants[name] = value
        return _load(name)


def rewrite(source: Parsed, flow: type[Flow], follow: Follower, kind: type | None) -> FunctionType:
    """The function's *body*: it takes a flow first, and its arguments and result may be lazy.

    `kind` is the class of `self`, if the function is a method.
    """
    for node in ast.walk(source.tree):
        if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, _FOLLOWED):
            raise Unreadable(f"has a {type(node).__name__} node")
        if isinstance(node, ast.Name) and node.id in _READS_VARIABLES - source.local_names:
            raise Unreadable(f"uses {node.id}()")
    rewriter = _Rewriter(source, flow, follow, kind)
    return source.build(rewriter.function(), rewriter.constants)
