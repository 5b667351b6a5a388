"""What the folder holds: for each subject, its text and picture, as written and as fused."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from graphs.dot import graph_dot, plan_dot
from mge_syncbn.cli.plans import format_plan, layer_operations
from mge_syncbn.cli.reference import Case
from mge_syncbn.dsl.instantiate import Context
from mge_syncbn.dsl.subgraph import Subgraph
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.nodes import read
from mge_syncbn.ir.printer import format_graph
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.stages import get_sync_bn_ops

FOLDER = Path(__file__).parent
SHAPE = (32, 64, 56, 56)  # only its number of axes shows in the graphs


def _buffer(name: str) -> Buffer:
    extents = {"x": Extent.FULL, "y": Extent.FULL, "size": Extent.SCALAR, "eps": Extent.SCALAR}
    dtype = DType.FLOAT64 if name in ("size", "x1s", "x2s") else DType.FLOAT32
    return Buffer(name, dtype, extents.get(name, Extent.CHANNEL))


def _stage_graph(stage: Subgraph, inputs: str, outputs: str) -> Graph:
    buffers = tuple(map(_buffer, inputs.split()))
    values = stage.inline(Context(len(SHAPE), SHAPE[1], False), *map(read, buffers))
    stores = (write(_buffer(name), v) for name, v in zip(outputs.split(), values, strict=True))
    return Graph(stage.name, buffers, tuple(stores))


def _subjects() -> Iterator[tuple[str, str, Graph, Operation]]:
    stages = get_sync_bn_ops("cpu", DType.FLOAT32, "additive", len(SHAPE), SHAPE[1])
    signatures = (
        ("x", "size x1s x2s"),
        ("x size x1s x2s eps weight bias", "y mean variance"),
        ("x mean variance eps weight bias", "y"),
    )
    for (name, stage), signature in zip(stages._asdict().items(), signatures, strict=True):
        graph = _stage_graph(stage, *signature)
        yield name, stage.name, graph, Operation(graph)
    for operation in layer_operations(Case(SHAPE), ranks=2):
        way = operation.direction
        yield f"layer_{way}", f"The layer on several ranks, {way}", operation.graph, operation


def sources() -> dict[str, str]:
    """By file name: the content of each text, and the DOT of each picture."""
    files = {}
    for name, title, graph, operation in _subjects():
        files[f"{name}.txt"] = format_graph(graph) + "\n"
        files[f"{name}.svg"] = graph_dot(title, graph)
        files[f"{name}.fused.txt"] = format_plan(operation) + "\n"
        files[f"{name}.fused.svg"] = plan_dot(f"{title}, fused", operation.plan)
    return files


def stamp(dot: str) -> str:
    """Ties a picture to its source, which each version of Graphviz lays out differently."""
    return f"<!-- DOT source: sha256 {hashlib.sha256(dot.encode()).hexdigest()} -->\n"


def stale_files(folder: Path) -> list[str]:
    """The generated files that are missing, out of date, or left over."""
    wanted = sources()
    paths = [*folder.glob("*.txt"), *folder.glob("*.svg")]
    found = {path.name: path.read_text(encoding="utf-8") for path in paths}

    def is_current(name: str) -> bool:
        if name not in wanted or name not in found:
            return False
        text, source = found[name], wanted[name]
        return text.endswith(stamp(source)) if name.endswith(".svg") else text == source

    return sorted(name for name in wanted.keys() | found.keys() if not is_current(name))
