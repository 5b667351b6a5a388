"""The devices that the back-end suite runs on. Other CPUs' code is generated for this one."""

from dataclasses import replace

import pytest

from mge_syncbn.runtime.cpu import cpu


def _other_cpu(threads, vector_bytes):
    host = replace(cpu(threads).host, vector_bytes=vector_bytes, native_half=False)
    return cpu(threads)._replace(host=host)


DEVICES = {
    "cpu-1-thread": lambda: cpu(1),
    "cpu-3-threads": lambda: cpu(3),
    "cpu-16-bytes": lambda: _other_cpu(2, 16),
    "cpu-64-bytes": lambda: _other_cpu(2, 64),
}


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]()


def affordable(device, shapes):
    """Those of `shapes` that `device` gets through quickly. A CPU takes them all."""
    return list(shapes)
