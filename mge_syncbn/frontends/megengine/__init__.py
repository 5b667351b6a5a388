"""Operations on MegEngine tensors: our kernels through the bridge, or its own ops."""

# In an MPI job this import goes on to `cpu_ranks`, which needs none of our modules half loaded.
import megengine  # noqa: F401
