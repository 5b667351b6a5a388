"""A stand-in for MegEngine's collective op, which runs only on GPUs.

    with stand_in_group(size=2) as collectives:    # every other rank is a twin of this one
    with stand_in_group() as collectives:          # the ranks of the MPI job, inside `on_ranks`

Inside, `megengine.distributed` is initialised and all of its Python code runs as it is. Only the
op is replaced, by one that holds its input to the rules of src/opr-mm in MegEngine 1.13. Twins
are made of ordinary ops, so they trace. `collectives` lists the ops that were applied.
"""

import contextlib
from unittest import mock

import megengine.functional as F
import numpy as np
from megengine import Tensor
from megengine.core.ops.builtin import CollectiveComm
from megengine.device import _sh as streams
from megengine.distributed import WORLD, functional, group

from mge_syncbn.comm import mpi
from mge_syncbn.frontends.megengine import wire

Mode = CollectiveComm.Mode
CARRIED = {"int8", "uint8", "int32", "float16", "float32"}
BACKEND = "nccl"


def _collective(op, message, twins):
    dtype = np.dtype(message.dtype).name
    assert dtype in CARRIED, f"bad CollectiveComm dtype {dtype}"
    assert np.dtype(op.dtype).name == dtype, "the op was made for another dtype"
    members = [int(rank) for rank in op.key.removesuffix(BACKEND).split(",")]
    assert (op.nr_devices, op.rank) == (len(members), members.index(group.get_rank()))
    if twins:
        # Twins reduce this rank's slice too, so they serve only layers that fit in the first one.
        assert op.mode != Mode.ALL_TO_ALL or op.rank == 0
        rows = [message] * op.nr_devices
    else:
        # The real op would hang or mix buffers where modes or shapes differ. This ends the job.
        purpose = f"{op.mode} of shape {message._tuple_shape}"
        gathered = mpi.new_group(members).gather(message.numpy().ravel().view("uint8"), purpose)
        shape = (op.nr_devices, *message._tuple_shape)
        rows = [Tensor(row, device=message.device) for row in gathered.view(dtype).reshape(shape)]
    if op.mode == Mode.ALL_GATHER:
        assert message.ndim > 0, "ALL_GATHER joins along the first axis"
        result = F.concat(rows)
    elif op.mode == Mode.ALL_TO_ALL:
        width, rest = divmod(message._tuple_shape[0], op.nr_devices)
        assert not rest, "ALL_TO_ALL cuts the first axis into equal slices"
        result = F.concat([row[op.rank * width : (op.rank + 1) * width] for row in rows])
    elif op.mode == Mode.ALL_REDUCE_SUM:
        result = sum(rows[1:], rows[0])
    else:
        assert op.mode == Mode.BROADCAST, f"no stand-in for {op.mode}"
        result = rows[0]
    return F.copy(result, op.comp_node) if op.comp_node else result


@contextlib.contextmanager
def stand_in_group(size=None, rank=0):
    state = group.StaticData()
    state.world_size, state.proc_rank = (
        (size, rank) if size else (mpi.world().size, mpi.world().rank)
    )
    state.backend, state.device_type, state.device = BACKEND, "cpu", 0
    state.master_ip, state.mm_server_port = "localhost", 0
    collectives = []

    def apply(op, message):
        collectives.append(op)
        return (_collective(op, message, twins=bool(size)),)

    with (
        mock.patch.object(group, "_sd", state),
        mock.patch.object(functional, "apply", apply),
        mock.patch.object(streams, "stream", type(streams)().stream),
        mock.patch.dict(vars(WORLD)),
        mock.patch.dict(wire._wires, clear=True),
    ):
        WORLD.reset(list(range(state.world_size)))
        yield collectives
