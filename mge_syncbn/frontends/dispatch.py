"""Find the front end for a subgraph's tensors."""

from collections.abc import Sequence
from typing import Any

from mge_syncbn.choices import choice
from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends import regions
from mge_syncbn.frontends.subgraphs import is_number

FRAMEWORKS = ("megengine", "torch", "numpy")


def _framework(value: object) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((package for package in packages if package in FRAMEWORKS), None)


def _regions(framework: str) -> Any:
    if framework == "megengine":
        from mge_syncbn.frontends.megengine import regions as on_megengine

        return on_megengine
    if framework == "torch":
        from mge_syncbn.frontends.torch import regions as on_torch

        return on_torch
    return regions


def call(
    record: Record, inputs: Sequence[Any], group: Any, backend: str, groups: int = 1
) -> tuple[Any, ...]:
    """Hand the call to its tensors' front end, which is imported only now."""
    if len(inputs) != record.nr_inputs:
        raise TypeError(f"{record.name} takes {record.nr_inputs} inputs, not {len(inputs)}")
    frameworks = {_framework(value) for value in inputs if not is_number(value)}
    if len(frameworks) != 1 or None in frameworks:
        kinds = ", ".join(type(value).__name__ for value in inputs)
        raise TypeError(
            f"{record.name} takes MegEngine tensors, PyTorch tensors or NumPy arrays, "
            f"all of one kind, but got {kinds}"
        )
    framework = str(frameworks.pop())
    backend = choice(
        "backend", backend, ("auto", "portable") if framework == "megengine" else ("auto",)
    )
    if type(groups) is not int or groups < 1:
        raise ValueError(f"channel_groups must be a positive int, not {groups!r}")
    if not record.is_one_graph:
        if groups > 1:
            raise ValueError(f"{record.name} is cut into regions, so it takes no channel_groups")
        return _regions(framework).run_regions(
            record, inputs, lambda region, operands: call(region, operands, group, backend)
        )
    # Import statements, because torch.compile cannot trace importlib.
    if framework == "megengine":
        from mge_syncbn.frontends.megengine import subgraphs as on_megengine

        return on_megengine.call_subgraph(record, inputs, group, backend, groups)
    if framework == "torch":
        from mge_syncbn.frontends.torch import subgraphs as on_torch

        return on_torch.call_subgraph(record, inputs, group, groups)
    from mge_syncbn.frontends import numpy as on_numpy

    return on_numpy.call_subgraph(record, inputs, group, groups)
