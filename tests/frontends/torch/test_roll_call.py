"""A group's first exchange, when one of its ranks never comes."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist

from mge_syncbn.torch import SyncBatchNorm
from tests.frontends.torch.job import RANK_VARIABLES, jobs_of
from tests.frontends.torch.steps import random
from tests.frontends.torch.test_exchange import assert_refused
from tests.frontends.torch.test_ranks import check_shards
from tests.ranks import HANG_SECONDS


def check_an_absent_rank_is_named(rank):
    group = dist.new_group([1, 2], timeout=timedelta(seconds=2))
    layer = SyncBatchNorm(3, process_group=group)
    for waiting in (1, 2):  # the rank that gave up does not count as present
        if rank == waiting:
            assert_refused(layer, random((4, 3)), f"rank {3 - rank} did not come within 2 s")
        dist.barrier()


def check_ctrl_c_ends_the_wait(rank):
    layer = SyncBatchNorm(3)
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            layer(random((4, 3)))
    dist.barrier()
    check_shards(layer, rank, [(2, 3)] * 3)


def check_pytorchs_own_check_stays_in_step(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        layer = SyncBatchNorm(3, process_group=dist.new_group())
        time.sleep(rank / 2)
        check_shards(layer, rank, [(2, 3)] * 3)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


def check_nothing_stays_in_the_store(rank):
    """Under torchrun it outlives the world, and the next world has the same keys."""
    SyncBatchNorm(3)(random((4, 3)))
    dist.barrier()
    store = dist.group.WORLD.get_group_store()
    assert store.add("mge-syncbn/present", 0) == 0
    assert not store.check([f"mge-syncbn/present/{rank}"])


failures, test_on_every_rank = jobs_of(
    {
        3: [
            check_an_absent_rank_is_named,
            check_ctrl_c_ends_the_wait,
            check_pytorchs_own_check_stays_in_step,
            check_nothing_stays_in_the_store,
        ]
    }
)


def run_rank(rank, listener, leaver, members):
    """Rank 0 hosts the store."""
    port, descriptor = listener.getsockname()[1], listener.fileno() if rank == 0 else None
    if rank:
        listener.close()
    store = dist.TCPStore("127.0.0.1", port, 3, rank == 0, master_listen_fd=descriptor)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    layer = SyncBatchNorm(3, process_group=dist.new_group(members))
    dist.barrier()
    if rank != leaver and rank in members:
        time.sleep(0.3 * rank)
        try:
            outcome = f"finished {layer(torch.ones(2, 3)).sum()}"
        except RuntimeError as error:
            outcome = str(error)
        os.write(1, f"{outcome}\n".encode())
    os._exit(0)


def run_jobs():
    for leaver, members in ((1, [0, 1]), (0, [0, 1]), (0, [1, 2])):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            process = multiprocessing.get_context("fork").Process
            ranks = [
                process(target=run_rank, args=(k, listener, leaver, members)) for k in range(3)
            ]
            for each in ranks:
                each.start()
        for each in ranks:
            each.join()


def test_a_dead_rank_is_named_and_the_stores_host_may_leave():
    command = [sys.executable, "-c", f"from {__spec__.name} import run_jobs; run_jobs()"]
    env = os.environ | RANK_VARIABLES
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=HANG_SECONDS)
    causes = [line.rpartition("first exchange, but ")[2] for line in done.stdout.splitlines()]
    deaths = [f"rank {rank} died or left the group" for rank in (1, 0)]
    assert causes == [*deaths, "finished 0.0", "finished 0.0"], done.stderr
