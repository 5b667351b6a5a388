"""From a function to its syntax tree, and from a changed tree back to a function."""

import __future__

import ast
import builtins
import copy
import linecache
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

UNRESOLVED: Any = object()


class Unreadable(Exception):
    """A function has to run as it is. The text says why."""


@dataclass(frozen=True)
class Parsed:
    function: FunctionType
    tree: ast.FunctionDef
    class_name: str  # which mangles the function's private names

    @property
    def local_names(self) -> set[str]:
        code = self.function.__code__
        return {*code.co_varnames, *code.co_cellvars}

    def mangled(self, name: str) -> str:
        owner = self.class_name.lstrip("_")
        is_private = owner and name.startswith("__") and not name.endswith("__")
        return f"_{owner}{name}" if is_private else name

    def resolve(self, node: ast.expr) -> Any:
        """What a name from outside the function stands for now, as in `torch.nn.ReLU`."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            is_namespace = isinstance(owner, ModuleType)
            return getattr(owner, node.attr, UNRESOLVED) if is_namespace else UNRESOLVED
        if not isinstance(node, ast.Name) or node.id in self.local_names:
            return UNRESOLVED
        if cell := self._cells().get(node.id):
            return UNRESOLVED if cell == CellType() else cell.cell_contents
        return self.function.__globals__.get(node.id, getattr(builtins, node.id, UNRESOLVED))

    def build(self, tree: ast.FunctionDef, constants: Mapping[str, Any]) -> FunctionType:
        """`tree` as a function with this one's file, lines, globals, closure and defaults."""
        original = self.function
        cells = {"__class__": CellType()} | self._cells()  # in a class, `super` asks for that cell
        cells |= {name: CellType(value) for name, value in constants.items()}
        # The outer function makes the cells' names free. Mangling ignores leading underscores.
        scaffold: Any = ast.parse(
            f"def ___({', '.join(cells)}):\n class ___{self.class_name}: pass"
        )
        scaffold.body[0].body[0].body = [tree]
        tree.decorator_list = []
        codes = _codes(_compile(scaffold, original))
        code = next(code for code in codes if code.co_name == tree.name)
        closure = tuple(cells[name] for name in code.co_freevars)
        built = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
        built.__kwdefaults__, built.__doc__ = original.__kwdefaults__, original.__doc__
        vars(built)["source"] = replace(self, function=built, tree=tree)
        return built

    def _cells(self) -> dict[str, CellType]:
        function = self.function
        return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def source_of(function: Any) -> Parsed:
    """The function's source, with a copy of its tree that the caller may change."""
    if not isinstance(function, FunctionType):
        raise Unreadable("is not a Python function")
    if hasattr(function, "__wrapped__"):
        raise Unreadable("is decorated")
    source = vars(function).get("source")
    if not isinstance(source, Parsed):
        source = _read(function)
    return replace(source, tree=copy.deepcopy(source.tree))


def names_in(function: FunctionType) -> set[str]:
    """The global and attribute names that a function uses. This needs no source."""
    return {name for code in _codes(function.__code__) for name in code.co_names}


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def _read(function: FunctionType) -> Parsed:
    code = function.__code__
    file = _parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    for statement in file.body:
        for tree, class_name in _definitions(statement, ""):
            first_line = min([tree.lineno, *(node.lineno for node in tree.decorator_list)])
            if (tree.name, first_line) != (code.co_name, code.co_firstlineno):
                continue
            # The file may have changed since it ran. Notebooks compile statement by statement.
            imports = [node for node in file.body if isinstance(node, ast.Import | ast.ImportFrom)]
            for body in ([*imports, statement], [statement], file.body):
                if code in _codes(_compile(ast.Module(body, []), function)):
                    return Parsed(function, tree, class_name)
            raise Unreadable("differs from its source file")
    raise Unreadable("has no source")


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # importing the file has given them
            return ast.parse(text)
    except SyntaxError:
        raise Unreadable("differs from its source file") from None


def _definitions(node: ast.AST, class_name: str) -> Iterator[tuple[ast.FunctionDef, str]]:
    if isinstance(node, ast.FunctionDef):
        yield node, class_name
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _definitions(
                child, node.name if isinstance(node, ast.ClassDef) else class_name
            )


def _compile(tree: ast.Module, like: FunctionType) -> CodeType:
    code = like.__code__
    flags = code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(tree, code.co_filename, "exec", flags, dont_inherit=True)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
