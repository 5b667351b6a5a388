"""The CPU as a device: its kernels, and the OpenMP threads that run them."""

import ctypes
import functools
import os
from dataclasses import dataclass

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY
from mge_syncbn.codegen.cpu.entry import OPENMP_SYMBOLS, generate
from mge_syncbn.codegen.cpu.schedule import Host
from mge_syncbn.comm.environment import local_rank_count
from mge_syncbn.passes.fuse import Fused
from mge_syncbn.runtime.kernel import Kernel


@functools.cache
def _entry(fused: Fused, host: Host) -> int:
    return jit.load(generate(fused, host), ENTRY)


@dataclass(frozen=True, eq=False)
class Cpu:
    workers: int
    openmp: int  # the address of a table of OpenMP's functions, or zero for one thread
    host: Host

    def compile(self, fused: Fused) -> Kernel:
        return Kernel(_entry(fused, self.host), self.openmp)

    def error(self, status: int) -> Exception:
        return RuntimeError(f"a CPU kernel returned the unknown status {status}")


@functools.cache
def _openmp_table(library: str) -> ctypes.Array[ctypes.c_void_p]:
    functions = [getattr(ctypes.CDLL(library), name) for name in OPENMP_SYMBOLS]
    return (ctypes.c_void_p * len(functions))(*(ctypes.cast(f, ctypes.c_void_p) for f in functions))


@functools.cache
def cpu(threads: int, openmp_library: str = "libgomp.so.1") -> Cpu:
    """`openmp_library` is an OpenMP runtime, or a library that links to one."""
    if threads == 1:
        return Cpu(1, 0, jit.host())
    return Cpu(threads, ctypes.addressof(_openmp_table(openmp_library)), jit.host())


def thread_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not setting:
        return max(1, len(os.sched_getaffinity(0)) // local_rank_count())
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"OMP_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


@functools.cache
def _first_use() -> tuple[int, Cpu]:
    return os.getpid(), cpu(thread_count())


def default_cpu() -> Cpu:
    owner, device = _first_use()
    # A forked child has OpenMP's records of its parent's threads, and would wait for them forever.
    return device if owner == os.getpid() else cpu(1)
