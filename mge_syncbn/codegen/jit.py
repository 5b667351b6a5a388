"""LLVM IR to code in this process."""

import functools
import mmap
import os
import threading
from pathlib import Path
from typing import Any

from llvmlite import binding, ir

from mge_syncbn.codegen.cpu.schedule import Host
from mge_syncbn.ir.types import DType

# LLVM's context is not thread-safe, and a module passes through several calls.
compiling = threading.RLock()
# A child forked in the middle of a compilation would inherit locks that nobody releases.
os.register_at_fork(
    before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
)


@functools.cache
def _features() -> Any:
    with compiling:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        # LLVM may turn any float16 conversion into a call of this library's.
        binding.load_library_permanently("libgcc_s.so.1")
        return binding.get_host_cpu_features()


def _cache_bytes() -> dict[int, int]:
    """By level, as Linux describes the first core's. Not every virtual machine tells."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return {
        int(size.with_name("level").read_text()): int(size.read_text().rstrip("K\n")) << 10
        for size in files
    }


@functools.cache
def host() -> Host:
    features = _features()
    caches = _cache_bytes()
    is_x86 = "sse2" in features
    return Host(
        vector_bytes=64 if features.get("avx512bw") else 32 if features.get("avx2") else 16,
        # A CPU's instruction for bfloat16 would flush subnormal numbers.
        native_halves=frozenset([DType.FLOAT16] if features.get("f16c", not is_x86) else []),
        huge_pages=hasattr(mmap, "MADV_HUGEPAGE"),
        own_cache=caches.get(2, 1 << 20),
        shared_cache=caches.get(3, 32 << 20),
    )


def host_machine() -> binding.TargetMachine:
    features = _features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=1, jit=True)


def optimise(module: ir.Module | str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Skeletons vectorise and unroll by themselves, so a few quick passes do."""
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return parsed


def assembly(module: ir.Module, machine: binding.TargetMachine) -> str:
    with compiling:
        return str(machine.emit_assembly(optimise(module, machine)))


def load(module: ir.Module | str, symbol: str) -> int:
    """The address of `symbol`. The code is never freed: a device's queue may still hold calls."""
    with compiling:
        machine = host_machine()
        engine = binding.create_mcjit_compiler(optimise(module, machine), machine)
        engine.finalize_object()
        address: int = engine.get_function_address(symbol)
        engine.detach()
        return address
