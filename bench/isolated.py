"""Call a function in a new process, or on several ranks, for what a used process would hide."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from bench.settings import Settings

Result = TypeVar("Result")


def in_new_process(
    call: Callable[[], Result], environment: Mapping[str, str] | None = None, ranks: int = 1
) -> Result:
    """`call` must pickle. With several ranks, this gives the first one's result."""
    launcher = ["-m", "mge_syncbn", "run", "-n", str(ranks)] if ranks > 1 else []
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps(call))
        command = [sys.executable, *launcher, __file__, folder]
        finished = subprocess.run(command, env=variables, stderr=subprocess.PIPE, text=True)
        if finished.returncode:
            raise RuntimeError(f"a measuring process failed:\n{finished.stderr}")
        return pickle.loads(Path(folder, "0").read_bytes())


def _in_gloo_group(call: Callable[[], Result], store: str, ranks: int, rank: int) -> Result:
    from torch import distributed

    distributed.init_process_group("gloo", store, world_size=ranks, rank=rank)
    result = call()
    gc.collect()  # PyTorch 2.11 can hang when a DDP model outlives its group
    distributed.destroy_process_group()
    return result


def rank_environment(settings: Settings) -> dict[str, str]:
    threads = max(1, settings.threads // settings.ranks)
    return {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}


def on_gloo_ranks(call: Callable[[], Result], settings: Settings) -> Result:
    """The first rank's result."""
    count, environment = settings.ranks, rank_environment(settings)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:
        store = Path(folder, "store").as_uri()
        calls = [partial(_in_gloo_group, call, store, count, rank) for rank in range(count)]
        first, *_ = pool.map(in_new_process, calls, [environment] * count)
    return first


if __name__ == "__main__":
    result = pickle.loads(Path(sys.argv[1], "call").read_bytes())()
    Path(sys.argv[1], os.environ.get("PMI_RANK", "0")).write_bytes(pickle.dumps(result))
