"""Straight-line Python, written once for a call and run at every step.

For a small layer, looping over steps and slots in Python would cost more than its kernels do.
"""

import functools
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any


def slots(indices: Iterable[int], template: str = "s{}") -> str:
    """The variables that hold these slots, as the items of a tuple."""
    return "".join(f"{template.format(index)}, " for index in indices)


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> CodeType:
    return compile(source, "<mge-syncbn call>", "exec")


class Script:
    """A function's body. Objects come in through `constant`, so no user's text is ever code."""

    def __init__(self, parameters: str) -> None:
        self._lines = [f"def run({parameters}):"]
        self._constants: dict[str, Any] = {}

    def constant(self, value: object) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def write(self, *lines: str) -> None:
        self._lines += (f"    {line}" for line in lines)

    def function(self) -> Callable[..., Any]:
        exec(_compile("\n".join(self._lines)), self._constants)
        return self._constants.pop("run")
