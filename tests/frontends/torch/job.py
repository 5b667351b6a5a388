"""Run checks on real ranks of torch.distributed, over gloo on loopback."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from tests.ranks import HANG_SECONDS, ROOT

RANK_VARIABLES = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run_checks(ranks, checks, folder):
    """Call each of one module's `checks` on every rank, and return their tracebacks by name.

    They share one job because starting it takes longer than they do. Ranks 0 and 1 are separate
    programs, with hash seeds and addresses of their own. The others are their forks.
    """
    names = [check.__name__ for check in checks]
    env = os.environ | RANK_VARIABLES
    command = [sys.executable, "-m", __name__, str(folder), checks[0].__module__, str(ranks)]
    processes = [
        subprocess.Popen([*command, first, *names], env=env, start_new_session=True)
        for first in "01"
    ]
    try:
        statuses = [process.wait(2 * HANG_SECONDS) for process in processes]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    failures = {name: [file.read_text() for file in folder.glob(f"{name}.*")] for name in names}
    if any(statuses):
        pytest.fail(f"the ranks ended with {statuses}: {failures}")
    return {name: "\n".join(texts) for name, texts in failures.items()}


def jobs_of(jobs):
    """A fixture and a test, for a module to keep. `jobs` maps counts of ranks to checks."""

    @pytest.fixture(scope="module")
    def failures(request, tmp_path_factory):
        items = [item for item in request.session.items if item.module is request.module]
        selected = [i.callspec.params["check"] for i in items if "failures" in i.fixturenames]
        found = {}
        for ranks, checks in jobs.items():
            if checks := [check for check in checks if check in selected]:
                found |= run_checks(ranks, checks, tmp_path_factory.mktemp("job"))
        return found

    @pytest.mark.parametrize("check", [check for checks in jobs.values() for check in checks])
    def test_on_every_rank(check, failures):
        assert not failures[check.__name__], failures[check.__name__]

    return failures, test_on_every_rank


def leave_job():
    """PyTorch 2.11 can hang when a DDP model outlives its group, as in a cycle or a cache."""
    torch.compiler.reset()
    gc.collect()
    dist.destroy_process_group()


def _run_rank(folder, checks, ranks, rank):
    for name, check in checks.items():
        # A new world for each, so that one's failure cannot leave messages for the next.
        store = dist.FileStore(f"{folder}/store-{name}", ranks)
        timeout = timedelta(seconds=HANG_SECONDS / 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
        torch.manual_seed(0)
        try:
            check(rank)
            dist.barrier()
        except BaseException:
            Path(folder, f"{name}.{rank}").write_text(traceback.format_exc())
        leave_job()
        gc.freeze()  # so that the next collection is quick
    gc.unfreeze()


def _main(folder, module, ranks, first, *names):
    checks = {name: getattr(import_module(module), name) for name in names}
    run = functools.partial(_run_rank, folder, checks, int(ranks))
    torch.compiler.reset()  # `leave_job` needs its slow imports, which the forks can share
    own, *others = range(int(first), int(ranks), 2)
    forks = [multiprocessing.get_context("fork").Process(target=run, args=[k]) for k in others]
    for fork in forks:
        fork.start()
    run(own)
    for fork in forks:
        fork.join()
    sys.exit(any(fork.exitcode for fork in forks))


if __name__ == "__main__":
    _main(*sys.argv[1:])
