"""The devices that the back-end suite runs on. Other CPUs' code is generated for this one."""

import functools
import math
from dataclasses import replace

import pytest

from mge_syncbn.codegen.gpu.schedule import Tuning
from mge_syncbn.runtime.cpu import cpu
from tests.gpu.card import CopyingGpu
from tests.gpu.simulator import EAGER_TO_SPLIT, Simulator, simulated_gpu

SIMULATED_ELEMENTS, SIMULATED_CHANNELS = 150_000, 200


def _other_cpu(threads, vector_bytes):
    host = replace(
        cpu(threads).host, vector_bytes=vector_bytes, native_halves=frozenset(), shared_cache=0
    )
    return replace(cpu(threads), host=host)


DEVICES = {
    "cpu-1-thread": lambda: cpu(1),
    "cpu-3-threads": lambda: cpu(3),
    "cpu-16-bytes": lambda: _other_cpu(2, 16),
    "cpu-64-bytes": lambda: _other_cpu(2, 64),
    "simulated-gpu": functools.cache(simulated_gpu),
    "card": functools.cache(lambda: CopyingGpu(Tuning())),
    "card-in-parts": functools.cache(lambda: CopyingGpu(EAGER_TO_SPLIT)),
}


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]()


def affordable(device, shapes):
    """Those of `shapes` that `device` gets through quickly. A CPU takes them all."""
    if not isinstance(getattr(device, "driver", None), Simulator):
        return list(shapes)
    return [s for s in shapes if math.prod(s) <= SIMULATED_ELEMENTS and s[1] <= SIMULATED_CHANNELS]
