"""One rank of `mge-syncbn run`: the user's script, and a parent that outlives it.

mpiexec kills every rank the moment one dies, before any can say where it was. So the process that
mpiexec watches is a parent, which gives the others a few seconds to report.
"""

import atexit
import io
import json
import mmap
import os
import runpy
import signal
import sys
import time
from typing import NoReturn, cast

from mge_syncbn.comm.environment import local_rank_count
from mge_syncbn.comm.mpi_job import current_job

_GRACE_SECONDS = 5

# mpiexec sends these to the whole process group. They are the script's to handle.
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGALRM)


def main(command: list[str]) -> None:
    left_in_order = mmap.mmap(-1, 1)
    if child := os.fork():
        _outlive(child, left_in_order)
    atexit.register(left_in_order.__setitem__, 0, 1)
    _run_script(command)


def _outlive(child: int, left_in_order: mmap.mmap) -> NoReturn:
    for number in _FORWARDED:
        signal.signal(number, signal.SIG_IGN)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code >= 0 and left_in_order[0]:
        os._exit(code)
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
    os.write(2, f"mge-syncbn: rank {os.environ['PMI_RANK']} ended with {how}.\n".encode())
    if -code not in _FORWARDED:
        time.sleep(_GRACE_SECONDS)
    os._exit(128 - code if code < 0 else code or 1)


def _run_script(command: list[str]) -> None:
    if local_rank_count() >= len(os.sched_getaffinity(0)):
        # With no core to spare, a spinning thread holds up the rank that it waits for.
        os.environ.setdefault("MGB_WORKER_MAX_SPIN", "1")  # with 0, each thread logs a warning
        os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
    job = current_job()
    assert job is not None, "only mpiexec starts this module"
    job.watch_neighbours()

    # Output goes to a pipe. Whole lines arrive at once, unmixed, and are not lost in an abort.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True, write_through=False)
    sys.argv = command
    sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        # The script's forked children exit through here too.
        if stop.code not in (None, 0) and job.is_open:
            status = stop.code % 256 if isinstance(stop.code, int) else 1
            job.abort(f"rank {job.rank} called sys.exit({stop.code!r})", status or 1)
        raise


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
