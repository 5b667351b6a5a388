"""The parent of a rank, which outlives it.

mpiexec ends every rank the moment one dies, before any can say where it was. So the process that
mpiexec watches is a parent, which says how its rank ended and gives the others time to report.
"""

import atexit
import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import signal
import time
from typing import NoReturn

from mge_syncbn.comm.environment import FOLDER_VARIABLE

# The process id of `mge-syncbn run`, in a job on one host.
STARTER_VARIABLE = "MGE_SYNCBN_STARTER_PID"
# A link in the job's folder, whose text is the exit status of the rank that ended the job.
FAILURE_FILE = "failure"

# The signals that are passed on to the user's script.
FORWARDED = frozenset(
    (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM)
)
_GRACE_SECONDS_ON_ONE_HOST, _GRACE_SECONDS = 0.5, 5
_PR_SET_PDEATHSIG = 1


def continue_in_a_watched_child() -> None:
    starter = int(os.environ.get(STARTER_VARIABLE, 0))
    left_in_order = mmap.mmap(-1, 1)
    awaited = FORWARDED | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if child := os.fork():
        _outlive(child, starter, left_in_order)
    if starter:
        os.setpgid(0, 0)  # so that the rank's own children end with it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)
    atexit.register(left_in_order.__setitem__, 0, 1)


def _outlive(child: int, starter: int, left_in_order: mmap.mmap) -> NoReturn:
    # Hydra signals and kills a rank's whole process group. Under gforker that is left to us.
    status = _relay_signals(child, starter) if starter else os.waitpid(child, 0)[1]
    code = os.waitstatus_to_exitcode(status)
    if code == 0 and left_in_order[0]:
        os._exit(0)
    failure = 128 - code if code < 0 else code or 1
    if code < 0 or not left_in_order[0]:
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        os.write(2, f"mge-syncbn: rank {os.environ['PMI_RANK']} ended with {how}.\n".encode())
        if -code not in FORWARDED:
            time.sleep(_GRACE_SECONDS_ON_ONE_HOST if starter else _GRACE_SECONDS)
        if starter:
            _send(child, signal.SIGKILL)
            _end_the_job(failure)
    os._exit(failure)


def _end_the_job(status: int) -> None:
    """End the other ranks now, since gforker would take a second for each.

    Their parents are in gforker's process group, and take SIGQUIT as the order to end their rank.
    """
    with contextlib.suppress(OSError):  # another rank was first
        os.symlink(str(status), os.path.join(os.environ[FOLDER_VARIABLE], FAILURE_FILE))
        os.killpg(0, signal.SIGQUIT)
        os.kill(os.getpgrp(), signal.SIGKILL)


def _relay_signals(child: int, starter: int) -> int:
    """Pass the user's signals on until the rank ends, or end it with the job. Gives its status."""
    os.setpgid(child, child)
    folder = os.open(os.environ[FOLDER_VARIABLE], os.O_RDONLY)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        received = signal.sigtimedwait(FORWARDED | {signal.SIGCHLD}, 1)
        if received and received.si_pid == starter:
            _send(child, received.si_signo)
        elif received and received.si_signo == signal.SIGQUIT:
            _end(child)
        elif not _is_locked(folder):
            shutil.rmtree(os.environ[FOLDER_VARIABLE], ignore_errors=True)
            _end(child)
    return ended[1]


def _end(child: int) -> NoReturn:
    _send(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os._exit(1)


def _send(child: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, number)


def _is_locked(folder: int) -> bool:
    """`mge-syncbn run` holds the lock for as long as it lives."""
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
