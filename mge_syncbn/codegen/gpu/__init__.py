"""The GPU skeleton: kernels for NVIDIA cards, and the host code that launches them."""
