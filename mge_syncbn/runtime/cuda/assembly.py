"""LLVM IR to PTX. This needs neither a GPU nor a driver."""

import functools

from llvmlite import binding, ir

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.gpu.kernel import generate
from mge_syncbn.passes.fuse import Fused

# LLVM ends the process on a name that it does not know. PTX also runs on every later card.
TARGETS = {f"sm_{number}": number for number in (70, 72, 75, 80, 86, 87, 89, 90, 100, 120)}


@functools.cache
def _machine(sm: str) -> binding.TargetMachine:
    if sm not in TARGETS:
        raise ValueError(f"unknown or too old GPU target {sm!r}: expected {', '.join(TARGETS)}")
    with jit.compiling:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        return binding.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(sm, opt=2)


def assemble(module: ir.Module, sm: str) -> str:
    text = jit.assembly(module, _machine(sm))
    # An intrinsic that LLVM does not know becomes a call, and the driver has nothing to link to.
    if externals := [line for line in text.splitlines() if line.startswith(".extern")]:
        raise RuntimeError(f"this llvmlite cannot make PTX without {'; '.join(externals)}")
    return text


def ptx(fused: Fused, sm: str) -> str:
    """The PTX of `fused`, for a target such as "sm_80"."""
    return assemble(generate(fused), sm)
