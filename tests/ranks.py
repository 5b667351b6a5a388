"""Run code on real MPI ranks, over loopback.

    results = on_ranks(2, function, argument)     # each rank's return value, in rank order
    finished = try_on_ranks(2, function)          # a CompletedProcess, for jobs that should fail
    finished = run_script(2, path, "--flag")

`function` is a module-level function of a test module. A test is skipped without mpi4py.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from mge_syncbn.cli.run import LOOPBACK, find_mpiexec, gforker_command

ROOT = Path(__file__).parent.parent
HANG_SECONDS = 180

_CALL = """
import os, pickle, sys
from pathlib import Path

folder = Path(sys.argv[1])
function, arguments = pickle.loads((folder / "call").read_bytes())
(folder / os.environ["PMI_RANK"]).write_bytes(pickle.dumps(function(*arguments)))
"""


def run_script(count, script, *arguments, env=None, plain_mpiexec=False):
    """Run a script under `mge-syncbn run`, or under mpiexec alone. A hang fails the test."""
    if not find_spec("mpi4py"):
        pytest.skip("needs the extra 'mpi'")
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    if plain_mpiexec:
        variables |= LOOPBACK
        launcher = [*gforker_command(find_mpiexec("gforker"), count), sys.executable]
    else:
        launcher = [sys.executable, "-m", "mge_syncbn", "run", "-n", str(count)]
    command = [*launcher, str(script), *map(str, arguments)]
    with subprocess.Popen(
        command,
        env=os.environ | variables | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=HANG_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike a kill, this lets mpiexec end its ranks.
            pytest.fail("the job hung:\n" + "".join(process.communicate()))
    # Where a signal ended every rank, gforker says so, but its status is zero.
    status = process.returncode or int("signaled with" in output[1])
    return subprocess.CompletedProcess(command, status, *output)


def try_on_ranks(count, function, *arguments, **options):
    """Call `function` on every rank. The returned process has `results` if it succeeded."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function, arguments)))
        (folder / "call_on_rank.py").write_text(_CALL)
        finished = run_script(count, folder / "call_on_rank.py", folder, **options)
        if finished.returncode == 0:
            files = [folder / str(rank) for rank in range(count)]
            finished.results = [pickle.loads(file.read_bytes()) for file in files]
    return finished


def on_ranks(count, function, *arguments, **options):
    """Call `function` on every rank and return what each returned."""
    finished = try_on_ranks(count, function, *arguments, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.results
