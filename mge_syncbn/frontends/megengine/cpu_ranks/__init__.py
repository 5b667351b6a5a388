"""Make `megengine.distributed` describe the MPI job that this process is a rank of.

Libraries import its functions by name, so the functions stay, and what they stand on changes: the
module's state, its client of the server, and the collective op. Classes are changed in place.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import megengine.distributed as dist
from megengine import device, jit
from megengine import functional as F
from megengine.distributed import functional, group, helper
from megengine.functional import nn
from megengine.module import batchnorm

from mge_syncbn.comm import environment, mpi
from mge_syncbn.frontends.megengine.cpu_ranks import collectives, launcher
from mge_syncbn.frontends.megengine.cpu_ranks.client import Client
from mge_syncbn.frontends.megengine.cpu_ranks.gradients import GradientReducer
from mge_syncbn.frontends.megengine.groups import MpiState, is_over_mpi, resolve_group

# Nothing listens there. Scripts pass the server's address around, and MegEngine's ops hold it.
_HOST, _PORT = "localhost", 1


def install() -> None:
    """Every rank must call this. A group that MegEngine has already initialised stays."""
    world = None if dist.is_distributed() else mpi.world()
    if world is None or world.size == 1:
        return
    environment.claim_rank()
    group._sd = state = MpiState()
    state.world_size, state.proc_rank, state.client = world.size, world.rank, Client()
    state.master_ip, state.py_server_port, state.mm_server_port = _HOST, _PORT, _PORT
    state.backend, state.device_type, state.device = "mpi", "xpu", 0
    if environment.local_rank_count() == world.size:
        state.machine_ranks = list(world.members)
    dist.WORLD.reset(list(world.members))
    launcher.separate_seeds()

    _replace(functional, "apply", collectives.apply)
    _replace(dist.Group, "check", lambda _, ranks: mpi.new_group(ranks))
    _replace(jit.trace, "__call__", functools.partial(_call_trace, jit.trace.__call__))
    stock = nn.sync_batch_norm
    normalize = functools.partial(_sync_batch_norm, stock, inspect.signature(stock))
    for module in (F, nn, batchnorm):
        _replace(module, "sync_batch_norm", normalize)
    helper.AllreduceCallback.__new__ = _new_callback
    initialise = functools.partial(_init_process_group, group.init_process_group)
    for module in (dist, group, sys.modules[dist.launcher.__module__]):
        _replace(module, "init_process_group", initialise)
    # With a card these stay as they are, and `init_process_group` switches to MegEngine's group.
    if not device.is_cuda_available():
        _replace(dist.launcher, "__init__", launcher.prepare)
        _replace(dist.launcher, "__call__", launcher.launch)
        _replace(dist.Server, "__init__", _start_no_server)
        _replace(dist.Server, "__del__", lambda _: None)
        _replace(dist.Client, "__new__", lambda *_, **__: state.client)


def _replace(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """The original comes back whenever MegEngine has a group of its own."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_over_mpi() else original)(*args, **kwargs)

    setattr(owner, name, either)


def _sync_batch_norm(
    stock: Callable[..., Any], signature: inspect.Signature, /, *args: Any, **kwargs: Any
) -> Any:
    """With several ranks MegEngine's own takes a path whose gradients are wrong on a CPU."""
    # Only now, since importing these may be what has imported MegEngine.
    from mge_syncbn.frontends.megengine.layer import normalize
    from mge_syncbn.layer import Options

    given = signature.bind(*args, **kwargs)
    given.apply_defaults()
    x, mean, var, weight, bias, training, momentum, eps, eps_mode, ranks = given.args
    if not training:
        return stock(*args, **kwargs)
    options = Options(True, momentum, eps, eps_mode)
    return normalize(x, None, weight, bias, mean, var, options, ranks, "auto")


def _start_no_server(server: Any, port: int = 0) -> None:
    server.py_server_port = server.mm_server_port = port or _PORT


def _new_callback(
    kind: type, reduce_method: str = "", group: Any = dist.WORLD, *_: Any, **__: Any
) -> object:
    # A subclass counts on MegEngine's own code, which works on our collectives.
    if kind is helper.AllreduceCallback and is_over_mpi():
        ranks = resolve_group(group)
        assert isinstance(ranks, mpi.MpiGroup)
        return GradientReducer(reduce_method, ranks)
    return object.__new__(kind)


def _call_trace(call: Callable[..., Any], trace: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Ranks exchange values as Python reaches each collective, but a symbolic first call computes
    # no values. So it runs op by op, which compiles to the same graph.
    trace._trace.symbolic = trace._trace.no_exec
    return call(trace, *args, **kwargs)


def _init_process_group(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    if device.is_cuda_available() and given.get("device_type") != "cpu":
        group._sd, device._sh.stream = None, dist.WORLD.stream
        stock(*args, **kwargs)
    elif (given["rank"], given["world_size"]) != (dist.get_rank(), dist.get_world_size()):
        raise ValueError(
            f"init_process_group was told rank {given['rank']} of {given['world_size']}, but "
            f"this process was started as rank {dist.get_rank()} of {dist.get_world_size()}"
        )
    else:
        launcher.separate_seeds()
