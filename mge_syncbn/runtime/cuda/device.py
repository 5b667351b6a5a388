"""A GPU as a device: its kernels, each behind a native entry point."""

import functools
from collections.abc import Sequence
from typing import Protocol

from llvmlite import ir

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY
from mge_syncbn.codegen.gpu.entry import DriverCalls, Function, generate_entry
from mge_syncbn.codegen.gpu.kernel import generate
from mge_syncbn.codegen.gpu.schedule import Tuning, flavours
from mge_syncbn.codegen.gpu.workspace import Workspace
from mge_syncbn.passes.fuse import Fused
from mge_syncbn.runtime.cuda.driver import Card
from mge_syncbn.runtime.kernel import Kernel


class Driver(Protocol):
    """One card, as its driver presents it."""

    multiprocessors: int
    calls: DriverCalls

    def load(self, module: ir.Module, names: Sequence[str]) -> dict[str, Function]: ...

    def error(self, action: str, status: int) -> Exception: ...


class Gpu:
    def __init__(self, driver: Driver, tuning: Tuning) -> None:
        self.driver, self.tuning = driver, tuning
        self.workers = driver.multiprocessors
        self._kernels: dict[Fused, Kernel] = {}

    def compile(self, fused: Fused) -> Kernel:
        if fused not in self._kernels:
            names = [flavour.name for flavour in flavours(fused)]
            functions = self.driver.load(generate(fused), names)
            entry = generate_entry(fused, self.driver.calls, functions, self.tuning)
            kernel = Kernel(jit.load(entry, ENTRY), 0, Workspace(fused).buffers)
            self._kernels[fused] = kernel
        return self._kernels[fused]

    def error(self, status: int) -> Exception:
        return self.driver.error("launching a kernel", status)


@functools.cache
def cuda(ordinal: int) -> Gpu:
    return Gpu(Card(ordinal), Tuning())
