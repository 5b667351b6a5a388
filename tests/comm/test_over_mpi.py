"""A program's exchanges between MPI ranks: through the mailbox, all to all, and along the tree."""

import os
import signal
import sys

import numpy as np
import pytest

from mge_syncbn.comm import mpi
from mge_syncbn.comm.protocol import Delivery
from tests import reference
from tests.calls import assert_results_close, layer_inputs, run_layer
from tests.hosts import on_another_host
from tests.ranks import on_ranks, try_on_ranks


def check_layer(members, dtype, channels=5):
    """Returns the bits that all members must share."""
    shapes = [((3 * rank) % 4, channels, 2 + rank) for rank in members]
    shards = [layer_inputs(shape, dtype, mean=1e3, seed=k) for k, shape in enumerate(shapes)]
    (_, *state), _ = shards[0]
    xs, dys = [tensors[0] for tensors, _ in shards], [dy for _, dy in shards]
    group = mpi.new_group(members)
    own = group.rank
    actual = run_layer(xs[own], *state, dy=dys[own], group=mpi.OverMpi(group))
    expected = reference.sync_batch_norm(xs, *state, dys=dys)[own]
    assert_results_close(actual, expected, 1e-5 if dtype == "float32" else 1e-9)
    return actual.running_mean.tobytes() + actual.running_var.tobytes()


GROUPS = {"tree": range(8), "mailbox": range(5), "all to all": [2, 6, 1]}


def layers_on_two_hosts():
    rank, found = mpi.world().rank, {}
    with on_another_host(rank >= 5):
        for name, members in GROUPS.items():
            if rank in members:
                bits = [check_layer(members, dtype) for dtype in ("float32", "float64")]
                bits.append(check_layer(members, "float32", channels=9000))
                transport = mpi.OverMpi(mpi.new_group(members))
                found[name] = (
                    bits,
                    transport.delivery is Delivery.SUM,
                    type(transport._state).__name__,
                )
    return found


def test_eight_ranks_on_two_hosts():
    results = on_ranks(8, layers_on_two_hosts)
    for name, members in GROUPS.items():
        first, *others = (results[rank][name] for rank in members)
        assert all(other == first for other in others)
        assert first[1:] == ("tree" in name, "Mailbox" if name == "mailbox" else "State")


FAULTS = {
    "another width": lambda members: check_layer(members, "float32", channels=4),
    "another dtype": lambda members: check_layer(members, "float64"),
    "another collective": lambda members: mpi.world().gather(np.zeros(1), "a barrier"),
    "exit": lambda members: sys.exit(),
    "killed": lambda members: os.kill(os.getpid(), signal.SIGKILL),
}


def go_wrong_on_rank_one(fault, is_one_host):
    world = mpi.world()
    with on_another_host(not is_one_host):
        check_layer(world.members, "float32")
    if world.rank == 1:
        FAULTS[fault](world.members)
    check_layer(world.members, "float32")


@pytest.mark.parametrize(
    ("count", "is_one_host", "fault", "cause"),
    [
        (2, True, "another width", "with 4 channels"),
        (2, True, "another collective", "a barrier"),
        (2, True, "exit", "rank 1 has exited"),
        (2, True, "killed", "rank 1 died"),
        (5, False, "another dtype", "float64"),
    ],
)
def test_a_failure_names_both_sides(count, is_one_host, fault, cause):
    finished = try_on_ranks(count, go_wrong_on_rank_one, fault, is_one_host)
    layer, lines = "forward pass of SyncBatchNorm, float32 with 5", finished.stderr.splitlines()
    assert finished.returncode != 0
    assert any(layer in line and cause in line for line in lines), lines
