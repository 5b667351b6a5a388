"""Become mpiexec.gforker, once nothing is left of an earlier job that had this process id.

MPICH names a job's shared memory after its launcher's id, and MPI_Init fails if it finds what a
killed job left under that name. This file is run by its path, and needs only the standard library.
"""

import contextlib
import os
import sys


def memory_of(launcher: int) -> str:
    """The job's shared memory, which MPICH names by the 32-bit FNV-1a hash of the job's name."""
    digest = 2166136261
    for byte in b"kvs_%d_0" % launcher:
        digest = (digest ^ byte) * 16777619 % 2**32
    return f"/dev/shm/mpich_shm_{digest:x}_0"


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        os.unlink(memory_of(os.getpid()))
    os.execv(sys.argv[1], sys.argv[1:])
