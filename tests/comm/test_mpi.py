import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mge_syncbn.comm import mpi
from tests.ranks import on_ranks

PURPOSE = "a test"
DTYPES = ["float64", "float32", "float16", "int32", "uint8", "bool", "complex128"]
LENGTHS = [0, 1, 129, 100_003]


def values_of(rank, length, dtype):
    return np.random.default_rng(rank).uniform(0, 100, length).astype(dtype)


def check_collectives(group, members):
    own = members[group.rank]
    assert (own, group.size) == (mpi.world().rank, len(members))
    for length in LENGTHS:
        for dtype in DTYPES:
            rows = [values_of(rank, length, dtype) for rank in members]
            strided = np.repeat(rows[group.rank], 2)[::2]
            gathered = group.gather(strided, PURPOSE)
            np.testing.assert_array_equal(gathered, np.concatenate(rows), strict=True)
            np.testing.assert_array_equal(group.broadcast(strided, "test"), rows[0], strict=True)
        rows = [values_of(rank, length, "float32") for rank in members]
        total = group.sum(rows[group.rank], "test")
        np.testing.assert_allclose(total, np.sum(rows, axis=0, dtype="float64"), rtol=1e-6)
    return total.tobytes()


def use_the_world():
    world = mpi.world()
    large = np.full(3, 60000, "float16")
    np.testing.assert_array_equal(world.sum(large, "test", divisor=world.size), large, strict=True)
    return check_collectives(world, range(world.size))


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_collectives_give_every_rank_the_same_bits(count):
    assert len(set(on_ranks(count, use_the_world))) == 1


def use_overlapping_groups():
    used = 0
    for members in ([0, 1, 2], [3, 1], [2], [2, 3, 0]):
        group = mpi.new_group(members)
        if mpi.world().rank in members:
            check_collectives(group, members)
            used += 1
        else:
            with pytest.raises(ValueError, match="is not in the group"):
                group.gather(np.zeros(1), PURPOSE)
    return used


def test_overlapping_groups_under_plain_mpiexec():
    assert on_ranks(4, use_overlapping_groups, plain_mpiexec=True) == [2, 2, 3, 2]


def use_copies():
    world, backwards = mpi.world(), mpi.new_group([1, 0])
    assert world.rank + backwards.rank == 1
    from_first_rank = world.broadcast(np.frombuffer(pickle.dumps(backwards), "uint8"), "test")
    groups = [copy.deepcopy(world), pickle.loads(from_first_rank.tobytes())]
    return world, [group.gather(np.array([world.rank]), PURPOSE).tolist() for group in groups]


def test_groups_survive_deepcopy_and_pickle():
    for world, gathered in on_ranks(2, use_copies):
        assert gathered == [[0, 1], [1, 0]]
        assert (world.rank, world.size) == (0, 1), "a world is that of the process that loads it"


def share_the_process():
    from mpi4py import MPI

    world = mpi.world()
    wildcard = MPI.COMM_WORLD.irecv()
    with ThreadPoolExecutor(4) as pool:
        message = np.array([world.rank])
        rows = list(pool.map(lambda _: world.gather(message, PURPOSE).tolist(), range(200)))
    MPI.COMM_WORLD.send("the user's own", 1 - world.rank)

    if (child := os.fork()) == 0:
        try:
            world.gather(message, PURPOSE)
        except RuntimeError as error:
            os._exit(7 if "forked child" in str(error) else 1)
    refusal = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return rows, wildcard.wait(), refusal


def test_threads_forks_and_the_users_own_messages_do_no_harm():
    assert on_ranks(2, share_the_process) == [([[0, 1]] * 200, "the user's own", 7)] * 2


def test_there_is_no_world_without_a_launcher():
    assert mpi.world() is None
    assert mpi.new_group([0]).gather(np.arange(3), PURPOSE).tolist() == [0, 1, 2]


@pytest.mark.parametrize("ranks", [[], [1], [-1], [0, 0]])
def test_bad_ranks_are_refused(ranks):
    with pytest.raises(ValueError, match="distinct ranks from 0 to 0"):
        mpi.new_group(ranks)


@pytest.mark.parametrize("message", [np.zeros((2, 2)), np.array([None])])
def test_bad_messages_are_refused(message):
    with pytest.raises(ValueError, match="1-D array of numbers"):
        mpi.new_group([0]).gather(message, PURPOSE)


def ask_for_the_world(prelude, **variables):
    code = f"{prelude}\nfrom mge_syncbn.comm.mpi import world\nworld()"
    env = os.environ | {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo"} | variables
    finished = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert finished.returncode != 0
    return finished.stderr


def test_a_launcher_without_mpi4py_is_an_error_that_names_the_extra():
    hide = "import sys; sys.modules['mpi4py'] = None"
    assert 'extra "mpi"' in ask_for_the_world(hide, PMI_RANK="0", PMI_SIZE="2")


def test_the_launcher_of_another_mpi_is_an_error():
    pytest.importorskip("mpi4py")
    error = ask_for_the_world("", OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
    assert "started 2 ranks, but MPI sees 1" in error
