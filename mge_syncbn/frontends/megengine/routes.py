"""Choose between our kernels and the portable route, from the device and MegEngine's mode."""

import functools
import os
from collections.abc import Hashable
from dataclasses import replace

from megengine.core._imperative_rt import CompNode
from megengine.core._imperative_rt.core2 import get_option, is_tracing_module
from megengine.jit import tracing
from megengine.traced_module import register_supported_type

from mge_syncbn.choices import choice
from mge_syncbn.comm.mpi import MpiGroup
from mge_syncbn.frontends.megengine.build import bridge_library, warn_of_portable_route
from mge_syncbn.frontends.megengine.first_use import check_device
from mge_syncbn.frontends.megengine.site import EAGER, EXPORTED, TRACED
from mge_syncbn.runtime.cpu import default_cpu
from mge_syncbn.runtime.kernel import Device

BACKENDS = ("auto", "portable")
# Python and MegEngine's own threads compete with ours for the cores. So small work is not shared
# out, and an idle thread soon sleeps.
THREAD_WORK, IDLE_SPINS = 1 << 18, "3000"

register_supported_type(MpiGroup)  # so that traced modules can hold one


def current_mode() -> str:
    trace = tracing.active_trace if tracing.is_tracing() else None
    if is_tracing_module():
        raise RuntimeError(
            "trace_module cannot look inside an op of mge-syncbn: call it from a function or "
            "module given to megengine.traced_module's wrap or register_as_builtin"
        )
    if trace is None:
        return EAGER
    # A dump would hold the address of a kernel, and other compilers cannot read our ops.
    return EXPORTED if trace._capture_as_const or trace.third_party_backend else TRACED


def device_for(comp_node: Hashable, backend: str, mode: str) -> Device | None:
    """Where kernels for `comp_node` run, or None for the portable route."""
    # Under DTR, MegEngine gives a custom op no shapes to allocate its outputs with.
    return _device_for(comp_node, backend, mode, get_option("enable_drop"))


@functools.cache
def _device_for(comp_node: str, backend: str, mode: str, is_under_dtr: bool) -> Device | None:
    kind, ordinal, _ = CompNode(comp_node).physical_locator
    if choice("backend", backend, BACKENDS) == "portable" or mode == EXPORTED or is_under_dtr:
        return None
    if kind == "gpu":
        # In a trace, MegEngine waits for the whole device after every custom op.
        return _gpu(comp_node, ordinal) if mode == EAGER and bridge_library() else None
    if kind not in ("cpu", "multithread") or bridge_library() is None:
        return None
    os.environ.setdefault("GOMP_SPINCOUNT", IDLE_SPINS)  # read when the library loads
    cpu = default_cpu()
    return replace(cpu, host=replace(cpu.host, thread_work=THREAD_WORK))


def _gpu(comp_node: str, ordinal: int) -> Device | None:
    """MegEngine runs on cards and drivers that are too old for our kernels."""
    from mge_syncbn.runtime.cuda import CudaError, cuda

    try:
        check_device(cuda(ordinal), comp_node)
    except CudaError as reason:
        warn_of_portable_route(str(reason))
        return None
    return cuda(ordinal)
