"""`megengine.distributed.launcher` for ranks that are already running."""

import argparse
import numbers
from collections.abc import Callable
from typing import Any

import megengine.distributed as dist
import numpy as np
from megengine import random
from megengine.core._imperative_rt.core2 import full_sync
from megengine.core._imperative_rt.ops import get_global_rng_seed

from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.frontends.megengine.cpu_ranks.client import gather_objects


def separate_seeds() -> None:
    """Give each rank a seed of its own, which follows from the script's if it has set one."""
    seeds = gather_objects(MpiGroup(), get_global_rng_seed(), "the start of megengine.distributed")
    if len(set(seeds)) < len(seeds):
        random.seed(seeds[0] + dist.get_rank())


def prepare(
    launcher: Any,
    func: Callable[..., Any],
    n_gpus: int | None = None,
    world_size: int | None = None,
    rank_start: int = 0,
    master_ip: str = "localhost",
    port: int = 0,
    device_type: str = "xpu",
    backend: str = "nccl",
) -> None:
    # A script that counts its GPUs asks for none, which leaves the number to the job.
    launcher.func, launcher.world_size = func, world_size or n_gpus or dist.get_world_size()
    launcher.n_gpus = n_gpus or launcher.world_size


def launch(launcher: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call the function here, as one of its workers. Every rank gets all their results."""
    if launcher.world_size != dist.get_world_size():
        raise ValueError(
            f"the launcher asks for {launcher.world_size} ranks, but the job has "
            f"{dist.get_world_size()}: start it with `mge-syncbn run -n {launcher.world_size}`"
        )
    # MegEngine's workers are forks, so they share what their parent drew or read from the clock.
    arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
    is_root = dist.get_rank() == 0
    data = {key: value for key, value in arguments.items() if is_root and _is_data(value)}
    arguments |= gather_objects(MpiGroup(), data, "the start of a launcher's function")[0]
    separate_seeds()
    positional = [arguments.pop(index) for index in range(len(args))]
    try:
        result = launcher.func(*positional, **arguments)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
        result = None
    full_sync()
    return gather_objects(MpiGroup(), result, "the end of a launcher's function")


def _is_data(value: object) -> bool:
    """Whether rank 0's copy can replace `value`. A model's copy would lose its optimizer."""
    if type(value) is argparse.Namespace:
        value = vars(value)
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple):
        return all(map(_is_data, value))  # type: ignore[call-overload]
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return value is None or isinstance(value, numbers.Number | str | bytes)
