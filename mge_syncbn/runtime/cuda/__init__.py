"""NVIDIA GPUs as devices."""

from mge_syncbn.runtime.cuda.assembly import ptx
from mge_syncbn.runtime.cuda.device import cuda
from mge_syncbn.runtime.cuda.driver import CudaError

__all__ = ["CudaError", "cuda", "ptx"]
