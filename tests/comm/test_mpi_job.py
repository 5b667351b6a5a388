"""Ranks that disagree: the whole job ends, says why, and no rank gets a mixed result."""

import faulthandler
import os
import signal
import sys
import time

import numpy as np
import pytest

from mge_syncbn.comm import mpi
from tests.ranks import HANG_SECONDS, on_ranks, try_on_ranks

MESSAGE = np.zeros(129)
LAYER = "the backward pass of SyncBatchNorm with 64 channels"


def stall():
    time.sleep(2 * HANG_SECONDS)


def gather(message=MESSAGE, purpose=LAYER):
    mpi.world().gather(message, purpose)


def raise_error():
    raise ArithmeticError("the loss is not finite")


def finalize():
    from mpi4py import MPI

    MPI.Finalize()
    sys.exit()


FAULTS = {
    "other channels": lambda: gather(np.zeros(65), LAYER.replace("64", "32")),
    "other direction": lambda: gather(purpose=LAYER.replace("backward", "forward")),
    "longer": lambda: gather(np.zeros(1_000_000)),
    "other dtype": lambda: gather(MESSAGE.view("int64")),
    "other group": lambda: mpi.new_group([1, 0]).gather(MESSAGE, LAYER),
    "exit": sys.exit,
    "exit 3": lambda: sys.exit(3),
    "finalize": finalize,
    "hard exit": lambda: os._exit(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exception": raise_error,
    "stall": stall,
}


def go_wrong_on_rank_one(fault):
    gather()
    if fault == "stall":
        os.environ["MGE_SYNCBN_TIMEOUT"] = "1"
    if mpi.world().rank == 1:
        FAULTS[fault]()
    else:
        gather()
    print("a rank went on", flush=True)


def failure_of(count, function, *arguments, **options):
    finished = try_on_ranks(count, function, *arguments, **options)
    assert finished.returncode != 0
    assert "a rank went on" not in finished.stdout
    return finished.stderr


@pytest.mark.parametrize(
    ("count", "fault", "cause"),
    [
        (2, "other channels", "with 32 channels"),
        (4, "other channels", "with 32 channels"),
        (3, "other direction", "the forward pass"),
        (2, "longer", "1000000 x float64"),
        (2, "other dtype", "129 x int64"),
        (2, "other group", "group [1, 0]"),
        (3, "exit", "rank 1 has exited"),
        (2, "finalize", "rank 1 has exited"),
        (2, "hard exit", "rank 1 died"),
        (3, "killed", "rank 1 died"),
        (3, "stall", "but rank 1 did not come within 1 s (MGE_SYNCBN_TIMEOUT)"),
    ],
)
def test_the_message_names_the_layer_and_the_rank(count, fault, cause):
    lines = failure_of(count, go_wrong_on_rank_one, fault).splitlines()
    assert any(LAYER in line and "rank 1" in line and cause in line for line in lines), lines


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("exception", "the loss is not finite"),
        ("exit 3", f"{LAYER} (129 x float64, group [0, 1]), but rank 1 has exited"),
        ("killed", ""),
    ],
)
def test_plain_mpiexec_ends_too(fault, cause):
    assert cause in failure_of(2, go_wrong_on_rank_one, fault, plain_mpiexec=True)


def fail_while_the_others_are_busy():
    if mpi.world().rank == 1:
        raise_error()
    stall()


@pytest.mark.parametrize("plain_mpiexec", [False, True])
def test_an_exception_ends_ranks_that_never_communicate(plain_mpiexec):
    error = failure_of(3, fail_while_the_others_are_busy, plain_mpiexec=plain_mpiexec)
    assert "rank 1 raised ArithmeticError" in error


def fail_before_joining():
    if os.environ["PMI_RANK"] == "1":
        raise_error()
    gather()


def test_an_exception_before_the_first_exchange_ends_the_job():
    assert "the loss is not finite" in failure_of(2, fail_before_joining, plain_mpiexec=True)


def never_join():
    if os.environ["PMI_RANK"] == "1":
        stall()
    gather()


def test_joining_has_the_deadline_too():
    error = failure_of(2, never_join, plain_mpiexec=True, env={"MGE_SYNCBN_TIMEOUT": "1"})
    assert "not every rank joined within 1 s (MGE_SYNCBN_TIMEOUT)" in error


def join_under_a_watchdog():
    """faulthandler ends its thread when the timer is cancelled, or set again."""
    before = set(os.listdir("/proc/self/task"))
    faulthandler.dump_traceback_later(2 * HANG_SECONDS)
    (watchdog,) = set(os.listdir("/proc/self/task")) - before
    gather()
    return watchdog in os.listdir("/proc/self/task")


def test_joining_leaves_the_users_watchdog_alone():
    assert on_ranks(2, join_under_a_watchdog, plain_mpiexec=True) == [True, True]


def catch_an_interruption():
    if mpi.world().rank == 1:
        stall()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        gather()
    except KeyboardInterrupt:
        print("a rank went on", flush=True)


def test_an_interrupted_exchange_cannot_be_resumed():
    assert "a signal interrupted its wait for rank 1" in failure_of(2, catch_an_interruption)


def outlast_the_others():
    gather()
    os.environ["MGE_SYNCBN_TIMEOUT"] = "0.1"
    if mpi.world().rank == 0:
        time.sleep(0.5)
    return "done"


def test_one_rank_may_work_on_after_the_others_have_finished():
    assert on_ranks(2, outlast_the_others) == ["done", "done"]
