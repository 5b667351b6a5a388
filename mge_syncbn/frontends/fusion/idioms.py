"""Activations that models spell out, such as `x * torch.sigmoid(x)`."""

import ast
import copy
from collections.abc import Callable
from typing import Any, cast

# Calls are written as functions, and the operands of a sum or product in sorted order.
_ACTIVATIONS = {
    "mul(sigmoid(x), x)": "silu",
    "div(mul(relu6(add(3, x)), x), 6)": "hardswish",
    "mul(div(relu6(add(3, x)), 6), x)": "hardswish",
    "mul(hardsigmoid(x), x)": "hardswish",
    "mul(tanh(softplus(x)), x)": "mish",
}
_OPERATORS = {ast.Add: "add", ast.Mult: "mul", ast.Div: "div"}

Namer = Callable[[ast.expr], str | None]  # the name of a framework's function, from a callee


def _spelled_out(node: ast.expr, name_of: Namer) -> tuple[str, ast.Name] | None:
    """The activation that `node` computes, and the variable that it is applied to."""
    variables: list[ast.Name] = []

    def apply(name: Any, *operands: ast.expr) -> str:
        texts = [spell(operand) for operand in operands]
        return f"{name}({', '.join(texts if name == 'div' else sorted(texts))})"

    def spell(node: ast.expr) -> str:
        match node:
            case ast.Name():
                variables.append(node)
                return "x"
            case ast.Constant(value=3 | 6 as number):
                return f"{number:g}"
            case ast.BinOp():
                return apply(_OPERATORS.get(type(node.op)), node.left, node.right)
            case ast.Call(keywords=[] | [ast.keyword(arg="inplace")]) if (
                name_of(node.func) == "relu6"
            ):
                return apply("relu6", *node.args)  # of a sum, which nobody else holds
            case ast.Call(keywords=[]) if name := name_of(node.func):
                return apply(name, *node.args)
            case ast.Call(func=ast.Attribute(value=receiver, attr=name), keywords=[]):
                return apply(name, receiver, *node.args)
        return "?"

    activation = _ACTIVATIONS.get(spell(node))
    is_of_one = len({variable.id for variable in variables}) == 1
    return (activation, variables[0]) if activation and is_of_one else None


class Idiom(ast.expr):
    """Stands for `original`, and reads its variable only once."""

    _fields = ("variable",)
    variable: ast.Name
    activation: str
    original: ast.expr


class Marker(ast.NodeTransformer):
    """Puts an `Idiom` wherever an activation of one of `variables` is spelled out."""

    def __init__(self, variables: set[str], name_of: Namer) -> None:
        self._variables, self._name_of = variables, name_of

    def visit(self, node: ast.AST) -> Any:
        found = _spelled_out(node, self._name_of) if isinstance(node, ast.expr) else None
        if found is None or found[1].id not in self._variables:
            return self.generic_visit(node)
        idiom = Idiom.__new__(Idiom)
        idiom.activation, idiom.variable = found[0], copy.copy(found[1])
        idiom.original = cast(ast.expr, node)
        return ast.copy_location(idiom, node)
