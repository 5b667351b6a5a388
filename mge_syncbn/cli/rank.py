"""One rank of `mge-syncbn run`: the user's script, in a process that its parent watches."""

import io
import json
import os
import runpy
import sys
from typing import cast

from mge_syncbn.cli.watch import continue_in_a_watched_child
from mge_syncbn.comm.environment import claim_rank, local_rank_count
from mge_syncbn.comm.mpi_job import current_job


def main(command: list[str]) -> None:
    continue_in_a_watched_child()
    if local_rank_count() >= len(os.sched_getaffinity(0)):
        # With no core to spare, a spinning thread holds up the rank that it waits for.
        os.environ.setdefault("MGB_WORKER_MAX_SPIN", "1")  # with 0, each thread logs a warning
        os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
    job = current_job()
    assert job is not None, "only mpiexec starts this module"
    job.watch_neighbours()
    claim_rank()

    # Whole lines arrive at once, unmixed, and are not lost in an abort.
    for stream in (sys.stdout, sys.stderr):
        cast(io.TextIOWrapper, stream).reconfigure(line_buffering=True, write_through=False)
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
