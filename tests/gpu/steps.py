"""Run the tests, compute-sanitizer and the benchmarks on a GPU, the most valuable first.

Each step writes NAME.log as it goes, and adds a line to summary.txt when it ends. A step starts
only if its time limit fits into the time that is left.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PASSED, NOT_RUN = "passed", "NOT RUN"
VERDICTS = {0: PASSED, 124: "TIMED OUT", 127: "NOT FOUND", -9: "KILLED", 137: "KILLED"}

BACK_END_SUITE = "tests/codegen/test_backends.py tests/codegen/test_extents.py"


class Step(NamedTuple):
    name: str
    seconds: int
    arguments: tuple[str, ...]  # of Python
    wrapper: tuple[str, ...] = ()
    is_timing: bool = False  # if so, it has the card to itself


def _speed(name, seconds, arguments):
    return Step(name, seconds, ("-m", "bench.gpu", *arguments.split()), is_timing=True)


def _tests(name, paths, chosen="", wrapper=()):
    # -v names each test as it starts, so a log that is cut short still says what passed.
    options = ("-v", "-rs", "--tb=short", "-p", "no:cacheprovider", "-k", chosen)
    return Step(name, 200, ("-m", "pytest", *options, *paths.split()), wrapper)


def _sanitized(tool):
    # PyTorch's pooled memory would hide a step outside a tensor. Its own kernels are left out.
    wrapper = (
        f"env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool} --error-exitcode 1 "
        "--report-api-errors no --kernel-name kns=rows_x --kernel-name kns=columns_x"
    )
    return _tests(tool, "tests/gpu/test_on_card.py", "sanitizer", tuple(wrapper.split()))


# A new machine can take a minute to read PyTorch from its disk.
REQUIREMENTS = Step("requirements", 120, ("-m", "tests.gpu.requirements"))
STEPS = (
    Step("check", 90, ("-m", "mge_syncbn", "check")),
    _speed("speed", 120, "train"),
    _tests("layer", "tests/gpu/test_on_card.py"),
    _tests("backends", BACK_END_SUITE, "card and not card-in-parts"),
    _tests("backends-in-parts", BACK_END_SUITE, "card-in-parts"),
    *map(_sanitized, ("memcheck", "racecheck", "synccheck")),
    _speed("speed-models", 200, "models"),
    _speed("speed-float16", 120, "train --dtype float16"),
    _speed("speed-fused", 120, "relu add-relu silu --dtype float16"),
    _speed("speed-norms", 120, "masked group-norm instance-norm lrn"),
    _speed("speed-replay", 120, "train --dtype float16 --replay"),
    _speed("speed-compiled", 300, "train relu group-norm instance-norm lrn --compiled"),
    _speed("speed-compiled-models", 480, "models --compiled --model resnet50 --layout nhwc"),
)


def _run(step, logs):
    """Its verdict and a remark. At its limit, SIGABRT makes Python say where each thread is."""
    limit = ("timeout", "--signal=ABRT", "--kill-after=5", str(step.seconds))
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    start = time.monotonic()
    with (logs / f"{step.name}.log").open("w") as log:
        command = (*limit, *step.wrapper, sys.executable, *step.arguments)
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        status = subprocess.run(command, cwd=ROOT, env=environment, **streams).returncode
    return VERDICTS.get(status, "FAILED"), f"{time.monotonic() - start:.0f} of {step.seconds} s"


def _batches(steps):
    """Tests that follow each other share the card."""
    for is_timing, run in groupby(steps, lambda step: step.is_timing):
        alike = list(run)
        yield from ([step] for step in alike) if is_timing else [alike]


def run_steps(first, steps, logs, seconds):
    """Each step's verdict. Nothing more runs unless `first` passes."""
    end, verdicts = time.monotonic() + seconds, {}

    def record(step, verdict, remark):
        verdicts[step.name] = verdict
        with (logs / "summary.txt").open("a") as summary:
            print(f"{verdict:10} {step.name:22} {remark}", file=summary)
        print(f"\n# {step.name}: {verdict}, {remark}", flush=True)
        if verdict != NOT_RUN:
            print((logs / f"{step.name}.log").read_text(errors="replace"), flush=True)

    record(first, *_run(first, logs))
    for batch in _batches(steps if verdicts[first.name] == PASSED else ()):
        with ThreadPoolExecutor(len(batch)) as pool:
            left, running = end - time.monotonic(), {}
            for step in batch:
                if step.seconds <= left:
                    running[pool.submit(_run, step, logs)] = step
                else:
                    record(step, NOT_RUN, f"it may take {step.seconds} s, and {left:.0f} are left")
            for finished in as_completed(running):
                record(running[finished], *finished.result())
    return verdicts


def main():
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser("tests/gpu/run", description=__doc__)
    option = parser.add_argument
    option("logs", nargs="?", type=Path, metavar="DIRECTORY", help="default: a temporary one")
    option("--steps", nargs="+", choices=names, default=names, metavar="STEP", help=" ".join(names))
    option("--seconds", type=int, default=570, help="for the whole run (default: 570)")
    arguments = parser.parse_args()
    logs = (arguments.logs or Path(tempfile.mkdtemp())).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    chosen = [step for step in STEPS if step.name in arguments.steps]
    verdicts = run_steps(REQUIREMENTS, chosen, logs, arguments.seconds)
    print(f"# Summary (the logs are in {logs})\n{(logs / 'summary.txt').read_text()}", end="")
    if rest := [name for name, verdict in verdicts.items() if verdict == NOT_RUN]:
        print(f"For the rest: tests/gpu/run {logs} --steps {' '.join(rest)}")
    return int(set(verdicts.values()) != {PASSED})


if __name__ == "__main__":
    sys.exit(main())
