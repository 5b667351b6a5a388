"""`mge-syncbn explain`: what the compiler makes of a layer. It needs no framework and no GPU."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Sequence
from pathlib import Path

from mge_syncbn.activations import ACTIVATIONS
from mge_syncbn.cli import values
from mge_syncbn.cli.plans import format_plan, layer_operations, memory_passes
from mge_syncbn.cli.reference import Case
from mge_syncbn.codegen import jit
from mge_syncbn.codegen.cpu.entry import generate
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.printer import format_graph
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.fuse import Fused, fuse
from mge_syncbn.runtime.cuda import ptx
from mge_syncbn.runtime.cuda.assembly import TARGETS
from mge_syncbn.runtime.kernel import preferred_layout
from mge_syncbn.runtime.operation import Operation

HOST = "host"


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="print a layer's graph and fused plan, and write its generated code",
        description="Print a layer's graph, its fused plan and its passes over memory.",
    )
    option = parser.add_argument
    option("--shape", type=values.shape, required=True, help="N,C,H,W in either layout; 2-D to 5-D")
    option("--dtype", type=values.dtype, default=DType.FLOAT32, help="default: float32")
    option("--layout", type=values.layout, default=Layout.CHANNELS_FIRST, help="nchw or nhwc")
    option("--target", type=_target, default=HOST, help="host (default), or a GPU such as sm_80")
    option("--ranks", type=values.count, default=1, help="more than 1 adds the exchanges")
    option("--activation", type=str.lower, choices=ACTIVATIONS)
    option("--residual", action="store_true", help="add a tensor before the activation")
    option("--inference", action="store_true", help="use running statistics, with no backward")
    option("--out", type=Path, metavar="DIR", help="write the generated code to this folder")
    parser.set_defaults(handler=functools.partial(_explain, parser))


def _target(text: str) -> str:
    name = text.strip().lower()
    if name in (HOST, "cpu", "native"):
        return HOST
    name = "sm_" + name.removeprefix("sm").lstrip("_-").replace(".", "")
    if name not in TARGETS:
        raise argparse.ArgumentTypeError(
            f"unknown or too old target {text!r}: expected {', '.join([HOST, *TARGETS])}"
        )
    return name


def _code(fused: Fused, target: str) -> dict[str, str]:
    """A kernel's code, by file suffix."""
    if target != HOST:
        return {"ptx": ptx(fused, target)}
    module = generate(fused, jit.host())
    return {"ll": str(module), "s": jit.assembly(module, jit.host_machine())}


def _write_code(
    operations: Sequence[Operation], layout: Layout, target: str, folder: Path
) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for operation in operations:
        kernels = [fused for segment in operation.plan.segments for fused in fuse(segment, layout)]
        for index, fused in enumerate(kernels):
            stem = f"{operation.direction}.{index}" if len(kernels) > 1 else operation.direction
            for suffix, text in _code(fused, target).items():
                files[folder / f"{stem}.{suffix}"] = text
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)


def _traffic(name: str, operations: Sequence[Operation], case: Case) -> str:
    passes = memory_passes(operations)
    megabytes = passes * math.prod(case.shape) * case.dtype.bytes / 1e6
    segments = sum(len(operation.plan.segments) for operation in operations)
    exchanges = sum(len(operation.plan.steps) for operation in operations) - segments
    return (
        f"{name + ':':9} {passes} passes over memory ({megabytes:,.1f} MB); "
        f"segments: {segments}, exchanges: {exchanges}"
    )


def _explain(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    layout = preferred_layout(arguments.shape, arguments.layout is Layout.CHANNELS_LAST)
    case = Case(
        arguments.shape,
        arguments.dtype,
        layout,
        training=not arguments.inference,
        activation=arguments.activation,
        has_residual=arguments.residual,
    )
    operations = layer_operations(case, arguments.ranks)
    ending = ["Add --out DIR to write the generated code."]
    if arguments.out:
        try:
            paths = _write_code(operations, layout, arguments.target, arguments.out)
        except OSError as error:
            parser.error(f"cannot write to {arguments.out}: {error.strerror}")
        ending = [f"wrote {path}" for path in paths]

    for operation in operations:
        print(f"== {operation.direction}: graph ==\n{format_graph(operation.graph)}\n")
        print(f"== {operation.direction}: fused plan ==\n{format_plan(operation)}\n")
    print(f"== {values.format_shape(case.shape)} {case.dtype} {layout}, for {arguments.target} ==")
    for operation in operations:
        print(_traffic(operation.direction, [operation], case))
    print(_traffic("total", operations, case), *ending, sep="\n")
    return 0
