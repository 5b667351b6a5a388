"""LLVM IR from fused segments: one expression emitter, and a loop skeleton per kind of device."""
