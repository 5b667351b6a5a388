"""Time our layers beside the framework's own. Results are checked before they are timed."""

import argparse
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from math import prod
from pathlib import Path
from pkgutil import resolve_name

from bench import layers, networks, overheads
from bench.framework import FRAMEWORKS, load
from bench.settings import NotApplicable, Settings, WrongResult
from bench.tables import Table, format_table
from mge_syncbn.cli import values
from mge_syncbn.ir.types import DType
from mge_syncbn.runtime.cpu import thread_count


def _in_torch(suite: str, settings: Settings) -> list[Table]:
    """`suite` is "module:function", and the module imports PyTorch."""
    if settings.framework != "torch":
        raise NotApplicable("it is measured in PyTorch")
    return resolve_name(f"bench.{suite}")(settings)


def _models(settings: Settings) -> list[Table]:
    is_torch = settings.framework == "torch"
    return _in_torch("torch_models:steps", settings) if is_torch else networks.training(settings)


SUITES: dict[str, Callable[[Settings], list[Table]]] = {
    **{name: partial(layers.compare, name) for name in layers.USAGES},
    "masked": layers.masked,
    "half": layers.half_precision,
    "memory": networks.memory,
    "models": _models,
    "chains": partial(_in_torch, "torch_models:chains"),
    "ranks": partial(_in_torch, "torch_models:ranks"),
    "first-call": overheads.first_calls,
    "exchange": overheads.exchange,
    "changing": overheads.changing,
    "host": partial(_in_torch, "host:per_layer"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    option = parser.add_argument
    option("suites", nargs="*", metavar="SUITE", help=f"all, or any of: {', '.join(SUITES)}")
    option("--shape", type=values.shape, action="append", default=[], help="add one: 8,64,56,56")
    option("--only", action="store_true", help="run only the shapes given with --shape")
    option("--model", action="append", default=[], help="only this one: resnet50, timm/NAME")
    option("--ranks", type=values.count, default=2, help="for ranks and exchange (default: 2)")
    option("--dtype", type=values.dtype, default=DType.FLOAT32, help="default: float32")
    option("--layout", type=values.layout, help="nchw or nhwc (default: both in PyTorch, or nchw)")
    option("--threads", type=values.count, help="default: OMP_NUM_THREADS, or all cores")
    option(
        "--peers",
        choices=("all", "fast", "none"),
        default="all",
        help="fast leaves out torch.compile, the retained heap and MegEngine's subgraphs",
    )
    option("--rounds", type=values.count, default=7, help="turns for each contender (default: 7)")
    option("--framework", choices=FRAMEWORKS, help="default: the one that is installed")
    option("--json", type=Path, metavar="DIR", help="also write a JSON file for each suite")
    return parser


def _settings(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Settings:
    wanted = [arguments.framework] if arguments.framework else FRAMEWORKS
    name = next(filter(find_spec, wanted), None)
    if name is None:
        parser.error(f"this needs {' or '.join(wanted)}")
    if unknown := [suite for suite in arguments.suites if suite not in (*SUITES, "all")]:
        parser.error(f"unknown suite {unknown[0]!r}: expected all, or any of {', '.join(SUITES)}")
    if arguments.only and not arguments.shape:
        parser.error("--only needs --shape")
    if any(prod(shape) < 3 * shape[1] for shape in arguments.shape):
        parser.error("a shape needs at least 3 values per channel, or its gradient vanishes")
    threads = arguments.threads or thread_count()
    os.environ["OMP_NUM_THREADS"] = str(threads)  # before a framework loads and reads it
    layouts = (arguments.layout,) if arguments.layout else load(name).LAYOUTS
    return Settings(
        name,
        arguments.dtype,
        layouts,
        threads,
        arguments.rounds,
        arguments.peers,
        tuple(arguments.shape),
        arguments.only,
        tuple(arguments.model),
        arguments.ranks,
    )


def _processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def _run(suite: str, settings: Settings) -> list[Table]:
    framework = load(settings.framework)
    try:
        if settings.dtype not in framework.DTYPES:
            raise NotApplicable(f"{settings.dtype} is not measured in {framework.VERSION}")
        return SUITES[suite](settings)
    except NotApplicable as reason:
        print(f"{suite} is left out: {reason}\n")
        return []


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    settings = _settings(parser, arguments)
    if arguments.json:
        arguments.json.mkdir(parents=True, exist_ok=True)
    context = {
        "framework": load(settings.framework).VERSION,
        "machine": f"{_processor()}, threads: {settings.threads}",
        "command": shlex.join(["python", "-m", "bench", *argv]),
    }
    print(f"## {context['framework']} on {context['machine']}\n", flush=True)
    for suite in SUITES if "all" in arguments.suites else arguments.suites or ["train"]:
        try:
            tables = _run(suite, settings)
        except WrongResult as error:
            print(f"wrong result in {suite}: {error}", file=sys.stderr)
            return 1
        for table in tables:
            print(format_table(table), flush=True)
        if arguments.json and tables:
            text = json.dumps(context | {"tables": list(map(asdict, tables))}, indent=1)
            path = arguments.json / f"{settings.framework}-{suite}-{settings.dtype}.json"
            path.write_text(text + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
