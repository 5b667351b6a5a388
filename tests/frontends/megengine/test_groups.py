import copy
import pickle

import numpy as np
import pytest
from megengine import Tensor, jit
from megengine.distributed import WORLD, new_group

from mge_syncbn.comm import mpi
from mge_syncbn.comm.protocol import make_label
from mge_syncbn.frontends.megengine.transports import transport_for
from tests.megengine_group import Mode, stand_in_group
from tests.ranks import on_ranks

LABEL = make_label("a test")


def transport(group):
    return transport_for(group, "cpu1", None)


def doubles_of(rank):
    # As float32 halves these are denormals and NaNs, which arithmetic on the way would change.
    return np.array([rank + 0.1, 5e-324, -0.0, np.finfo("float64").max])


def check_gather(group, members):
    reach = transport(group)
    assert reach.size == len(members)
    for words_of in (lambda k: doubles_of(k).view("int32"), lambda k: np.float32([k, np.inf, -3])):
        message = Tensor(words_of(members[reach.group.rank]), device="cpu1")
        gathered = reach.exchange(message, LABEL, reach.size)
        assert (gathered.dtype, gathered.device) == (message.dtype, message.device)
        assert gathered.numpy().tobytes() == b"".join(words_of(k).tobytes() for k in members)


def test_a_process_that_is_alone_has_no_transport():
    for group in (WORLD, copy.deepcopy(WORLD), None, mpi.new_group([0]), mpi.MpiGroup((0, 1))):
        assert transport(group) is None


@pytest.mark.parametrize("group", [[0, 1], "WORLD", 0])
def test_other_things_are_not_groups(group):
    with pytest.raises(TypeError, match="new_group"):
        transport(group)


def test_every_copy_of_world_is_megengines_world():
    early = copy.deepcopy(WORLD)
    with stand_in_group(size=8):
        from_a_larger_job = pickle.dumps(WORLD)
    with stand_in_group(size=3, rank=2):
        for group in (WORLD, None, early, copy.deepcopy(WORLD), pickle.loads(from_a_larger_job)):
            assert (transport(group).group.rank, transport(group).size) == (2, 3)
        assert transport(new_group([2])) is None
        assert transport(copy.deepcopy(new_group([2, 0]))).group.rank == 0


@pytest.mark.parametrize("symbolic", [False, True])
def test_megengines_gather_is_one_op_on_the_callers_stream_and_traces(symbolic):
    with stand_in_group(size=2) as collectives:
        step = jit.trace(lambda x: transport(WORLD).exchange(x, LABEL, 2), symbolic=symbolic)
        for start in range(3):
            assert step(Tensor([start, 9], device="cpu1")).tolist() == [start, 9, start, 9]
    assert [(op.mode, op.comp_node) for op in collectives] == [(Mode.ALL_GATHER, "")] * 3


def gather_over_both_kinds_of_group():
    rank = mpi.world().rank
    with stand_in_group() as collectives:
        check_gather(WORLD, [0, 1, 2])
        pair = new_group([0, 1]) if rank < 2 else None
        if pair:
            check_gather(pair, [0, 1])
        saved_world, saved_pair = copy.deepcopy((WORLD, pair))

    for group in (WORLD, copy.deepcopy(WORLD), None, saved_world):
        check_gather(group, [0, 1, 2])
    if pair:
        check_gather(saved_pair, [0, 1])
    if rank != 1:
        check_gather(mpi.new_group([2, 0]), [2, 0])
    assert transport(mpi.new_group([rank])) is None
    with pytest.raises(ValueError, match="is not in the group"):
        transport(mpi.new_group([(rank + 1) % 3]))
    return len(collectives)


def test_real_ranks_gather_exact_bits():
    assert on_ranks(3, gather_over_both_kinds_of_group) == [4, 4, 2]
