"""The text of a recorded body: JSON that names it in compile caches and exported programs.

Users store this text, so what a version means never changes. Values are numbered from zero,
inputs first, and each step is `[op, operands]` or `[op's class, operands, its fields]`. A custom
gradient's steps are under "backward", where the outputs' cotangents take the next numbers.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from mge_syncbn.dsl.dialect import CLASSES, Constant
from mge_syncbn.ir.nodes import GraphError

VERSION = 1


def write_step(op: Any, operands: list[int]) -> list[Any]:
    if isinstance(op, str):
        return [op, operands]
    # JSON has no NaN or infinity, so a constant's number is a string.
    fields = {key: repr(v) if isinstance(v, float) else v for key, v in asdict(op).items()}
    return [type(op).__name__, operands, fields]


def write(document: Mapping[str, Any]) -> str:
    return json.dumps({"version": VERSION, **document}, separators=(",", ":"), allow_nan=False)


def read(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GraphError(f"this is not the text of a subgraph: {error}") from None
    match document:
        case {"version": version} if version != VERSION:
            raise GraphError(f"a subgraph's text has version {version!r}, but {VERSION} is known")
        case {"version": _, "name": str(), "dtype": _, "inputs": _}:
            return document
    raise GraphError("this is not the text of a subgraph: a field is missing or malformed")


def _chosen(values: Sequence[Any], numbers: object) -> list[Any]:
    if isinstance(numbers, list) and all(type(k) is int and 0 <= k < len(values) for k in numbers):
        return [values[k] for k in numbers]
    raise GraphError(f"in a subgraph's text, {numbers!r} is no list of earlier values")


def _replay_step(
    step: object, values: Sequence[Any], f: Callable[..., Any], c: Callable[..., Any]
) -> Any:
    """Take a step through a body's own `f` and `c`, which check it."""
    try:
        match step:
            case [str(op), operands]:
                return f(op, *_chosen(values, operands))
            case [Constant.__name__, [], {"value": value, "dtype": dtype}]:
                return c(float(value) if isinstance(value, str) else value, dtype)
            case [str(name), operands, dict(fields)] if name in CLASSES:
                return f(CLASSES[name](**fields), *_chosen(values, operands))
    except GraphError:
        raise
    except (TypeError, ValueError) as error:
        raise GraphError(f"in a subgraph's text, {step!r} is malformed: {error}") from None
    raise GraphError(f"in a subgraph's text, {step!r} is not a step")


def _replay_steps(
    part: object, values: list[Any], f: Callable[..., Any], c: Callable[..., Any]
) -> None:
    if not isinstance(part, dict) or not isinstance(part.get("steps"), list):
        raise GraphError("in a subgraph's text, the steps are missing")
    for step in part["steps"]:
        values.append(_replay_step(step, values, f, c))


def replay(document: Mapping[str, Any]) -> Callable[..., Any]:
    """The body that `document` describes."""

    def body(inputs: list[Any], f: Any, c: Any) -> Any:
        _replay_steps(document, inputs, f, c)
        return _chosen(inputs, document.get("outputs")), document.get("have_gradient")

    def with_gradient(inputs: list[Any], f: Any, c: Any) -> Any:
        outputs, _ = body(inputs, f, c)
        inputs += yield outputs
        _replay_steps(backward := document["backward"], inputs, f, c)
        if not isinstance(numbers := backward.get("gradients"), list):
            raise GraphError("in a subgraph's text, the gradients are missing")
        yield [None if k is None else _chosen(inputs, [k])[0] for k in numbers]

    return with_gradient if "backward" in document else body
