"""`mge-syncbn check`: report what is installed, and hold all that can run against float64."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata
from importlib.util import find_spec

from llvmlite import binding

from mge_syncbn.cli.reference import TOLERANCES, Case, make_problem
from mge_syncbn.cli.subjects import SUBJECTS, Subject
from mge_syncbn.cli.values import format_shape
from mge_syncbn.codegen import jit
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

PACKAGES = ("numpy", "llvmlite", "megengine", "torch", "mpi4py", "mpich", "cuda-bindings")
CASES = (
    Case((8, 5, 7, 7), offset=1e4),
    Case((3, 3, 150, 151), offset=1e4),  # enough work for several threads
    Case((64, 37)),
    Case((4, 19, 9, 10), layout=Layout.CHANNELS_LAST, activation="relu", has_residual=True),
    Case((4, 6, 9, 10), activation="silu"),
    Case((4, 6, 9, 10), training=False),
    Case((4, 6, 9, 10), DType.FLOAT16),
    Case((4, 6, 9, 10), DType.BFLOAT16, Layout.CHANNELS_LAST),
    Case((4, 6, 9, 10), DType.FLOAT64),
)


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "check",
        help="test this installation against float64",
        description="Report what is installed, and compare every available front end and device "
        "with float64, forward and backward. The exit status is 1 if any fails.",
    )
    parser.set_defaults(handler=_check)


def _line(name: str, text: str) -> None:
    print(f"  {name:27} {text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _report_installation() -> None:
    print("Installed")
    _line("Python", platform.python_version())
    for package in ("mge-syncbn", *PACKAGES):
        _line(package, _version(package))
    bits = 8 * jit.host().vector_bytes
    _line("CPU", f"{platform.machine()} {binding.get_host_cpu_name()}, {bits}-bit vectors")


def _failure(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {error}"


def _verdict(subject: Subject) -> tuple[bool, str]:
    if subject.run is None:
        return True, "not available"
    worst = dict.fromkeys(subject.dtypes, 0.0)
    for case in (case for case in CASES if case.dtype in worst):
        problem, limit = make_problem(case), TOLERANCES[case.dtype]
        where = f"{format_shape(case.shape)} {case.dtype} {case.layout}"
        try:
            errors = problem.errors(subject.run(case, problem.inputs))
        except Exception as error:  # report it, and go on to the other devices
            return False, f"{_failure(error)} (at {where})"
        if wrong := [f"{name} is off by {e:.1e}" for name, e in errors.items() if e > limit]:
            return False, f"FAILED: {', '.join(wrong)} (at {where}, where {limit:.0e} is allowed)"
        worst[case.dtype] = max(worst[case.dtype], *errors.values())
    return True, "ok    " + ", ".join(f"{dtype} {error:.0e}" for dtype, error in worst.items())


def _check(arguments: argparse.Namespace) -> int:
    _report_installation()
    print("Largest relative error against float64", flush=True)
    failures = 0
    for package in filter(find_spec, SUBJECTS):
        try:
            subjects = list(SUBJECTS[package]())
        except Exception as error:  # a framework that is installed, but cannot be loaded
            _line(package, _failure(error))
            failures += 1
            continue
        for subject in subjects:
            has_passed, text = _verdict(subject)
            _line(subject.name, text)
            failures += not has_passed
    print(f"{failures} failed." if failures else "All passed.")
    return int(failures > 0)
