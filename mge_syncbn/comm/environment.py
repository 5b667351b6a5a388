"""What a launcher tells its processes through the environment. Nothing here starts MPI."""

import math
import os
import re

TIMEOUT_VARIABLE = "MGE_SYNCBN_TIMEOUT"
DEFAULT_TIMEOUT = 1800.0
# A private folder that lasts as long as a job of `mge-syncbn run` on one host.
FOLDER_VARIABLE = "MGE_SYNCBN_JOB_FOLDER"
CLAIM_VARIABLE = "MGE_SYNCBN_RANK_PID"

# The variable that marks a rank, and the one that holds the size of its job.
_MPI_LAUNCHERS = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}

# Innermost launcher first: torchrun is often itself started by mpiexec or srun.
_LOCAL_COUNTS = ("LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")

# Read once, so that a rank's forks go on knowing their job.
_IS_STARTED_BY_A_RANK = os.environ.get(CLAIM_VARIABLE) not in (None, str(os.getpid()))


def claim_rank() -> None:
    """Programs that this rank starts inherit the launcher's variables, but are not ranks."""
    os.environ[CLAIM_VARIABLE] = str(os.getpid())


def launched_rank_count() -> int | None:
    """The least number of ranks that an MPI launcher started, or None if none started us."""
    for marker, size in _MPI_LAUNCHERS.items():
        if marker in os.environ and not _IS_STARTED_BY_A_RANK:
            return _count(size) if size in os.environ else 1
    return None


def local_rank_count() -> int:
    """The number of ranks on this machine, under torchrun, MPICH, Open MPI or Slurm; else 1."""
    for name in _LOCAL_COUNTS:
        if name in os.environ:
            return _count(name)
    # Slurm writes the counts of all nodes as, for instance, "4(x2),3".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return per_node[int(os.environ.get("SLURM_NODEID", 0))] if per_node else 1


def timeout() -> float:
    """How many seconds a rank waits for the others."""
    text = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}")
    return seconds


def _count(name: str) -> int:
    text = os.environ[name]
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{name} must be a positive number of ranks, not {text!r}")
    return int(text)
