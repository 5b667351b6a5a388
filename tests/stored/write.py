"""Write what users store, with what it computes: `python tests/stored/write.py FOLDER`.

Run it on two ranks, in each framework's environment, with the release that a folder is named for
on the path. PyTorch's ranks come from torchrun, and MegEngine's from `mge-syncbn run`.
"""

import copy
import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

IMAGES, DY = np.random.default_rng(0).normal(size=(2, 4, 3, 5, 5)).astype("float32")


def model_of(nn, layers, group):
    """Fused, in-place and naive layers. `group` holds the keyword that gives one its group."""
    converted = nn.Sequential(nn.BatchNorm2d(3), nn.LeakyReLU(0.2), nn.BatchNorm2d(3), nn.ReLU())
    return nn.Sequential(
        layers.convert_sync_batchnorm(converted, fuse=True),
        layers.InPlaceABNSync(3, activation="elu", activation_param=0.5, **group),
        layers.NaiveSyncBatchNorm(3, stats_mode="N", **group),
        layers.InPlaceABN(3, activation_param=0.3),
        layers.SyncBatchNorm(3, activation="silu", **group),
    )


def torch_step(model, rows=slice(None)):
    """y, dx and the state afterwards."""
    import torch

    x = torch.tensor(IMAGES[rows], requires_grad=True)
    y = model(x)
    y.backward(torch.tensor(DY[rows]))
    found = {"y": y, "dx": x.grad, **model.state_dict()}
    return {name: tensor.detach().numpy().copy() for name, tensor in found.items()}


def megengine_step(model, rows=slice(None)):
    import megengine

    x = megengine.Tensor(IMAGES[rows])
    with megengine.autodiff.GradManager().attach([x]) as manager:
        y = model(x)
        manager.backward(y, megengine.Tensor(DY[rows]))
    return {"y": y.numpy(), "dx": x.grad.numpy(), **model.state_dict()}


def rows_of(rank):
    return slice(2 * rank, 2 * rank + 2)


def write_torch(folder):
    import torch

    from mge_syncbn import torch as layers

    torch.distributed.init_process_group("gloo")
    rank, group = torch.distributed.get_rank(), torch.distributed.new_group([0, 1])
    model = model_of(torch.nn, layers, {"process_group": group})
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5)
    torch_step(model, rows_of(rank))
    shard = (torch.tensor(IMAGES[rows_of(rank)]),)
    if rank == 0:
        torch.save(model, folder / "torch-model.pt")
        torch.save(model.state_dict(), folder / "torch-state.pt")
        torch.export.save(_anonymous(copy.deepcopy(model), shard), folder / "torch-ranks.pt2")
    torch.distributed.barrier()
    model = torch.load(folder / "torch-model.pt", weights_only=False)
    np.savez(folder / f"torch-rank{rank}.npz", **torch_step(model, rows_of(rank)))
    torch.distributed.destroy_process_group()
    if rank == 0:
        model, whole = torch.load(folder / "torch-model.pt", weights_only=False), IMAGES
        program = _anonymous(copy.deepcopy(model), (torch.tensor(whole),))
        torch.export.save(program, folder / "torch-alone.pt2")
        np.savez(folder / "torch-alone.npz", **torch_step(model))


def _anonymous(model, inputs):
    """An exported program without its stack traces, which hold the paths of this machine."""
    import torch

    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def write_megengine(folder):
    import megengine

    from mge_syncbn import distributed, module

    rank, rng = distributed.get_rank(), np.random.default_rng(0)
    model = model_of(megengine.module, module, {"group": distributed.new_group([0, 1])})
    for parameter in model.parameters():
        parameter[...] = rng.uniform(0.5, 1.5, parameter.shape).astype("float32")
    megengine_step(model, rows_of(rank))
    distributed.bcast_list_(model.tensors())
    if rank == 0:
        (folder / "megengine-model.pkl").write_bytes(pickle.dumps(model))
        megengine.save(model.state_dict(), str(folder / "megengine-state.pkl"))
    np.savez(folder / f"megengine-rank{rank}.npz", **megengine_step(model, rows_of(rank)))


if __name__ == "__main__":
    (write_megengine if find_spec("megengine") else write_torch)(Path(sys.argv[1]))
