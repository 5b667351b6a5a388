"""The CUDA driver, through cuda-bindings. Every call is checked."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from llvmlite import ir

from mge_syncbn.codegen.gpu.entry import DriverCalls, Function
from mge_syncbn.codegen.gpu.schedule import THREADS
from mge_syncbn.runtime.cuda.assembly import TARGETS, assemble

ABI_VERSION = 12000  # of the functions that entry points call
LOG_BYTES = 1 << 14


class CudaError(RuntimeError):
    """A GPU cannot be used, or its driver reported a failure."""


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CudaError(
            "GPU tensors need the extra 'cuda': pip install 'mge-syncbn[cuda]'"
        ) from error
    return driver


class Card:
    """One GPU's primary context, which the frameworks use too."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._api = ordinal, _bindings()
        try:
            (status,) = self._api.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise CudaError(f"no usable NVIDIA driver was found: {error}") from error
        if status:
            raise self.error("starting the NVIDIA driver", status)
        device = self._call("cuDeviceGet", ordinal)

        def attribute(name: str) -> int:
            key = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", key, device))

        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        number = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        usable = [name for name, needed in TARGETS.items() if needed <= number]
        if not usable:
            oldest = next(iter(TARGETS))
            raise CudaError(f"GPU {ordinal} is too old: it is sm_{number}, and {oldest} is needed")
        self.target = usable[-1]
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        natives = map(self._address, ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel"))
        self.calls = DriverCalls(int(self._context), *natives)

    def load(self, module: ir.Module, names: Sequence[str]) -> dict[str, Function]:
        """The code is never unloaded: a stream or a captured graph may still hold launches."""
        image, option = assemble(module, self.target).encode() + b"\0", self._api.CUjit_option
        log = bytearray(LOG_BYTES)
        keys = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        with self._loading():
            status, loaded = self._api.cuModuleLoadDataEx(image, len(keys), keys, [log, len(log)])
            if status:
                report = log.partition(b"\0")[0].decode(errors="replace")
                raise CudaError(f"{self.error(f'loading {self.target} PTX', status)}\n{report}")
            return {name: self._function(loaded, name) for name in names}

    def error(self, action: str, status: int) -> CudaError:
        names = {int(result): result.name for result in self._api.CUresult}
        name = names.get(status, f"error {status}")
        return CudaError(f"GPU {self.ordinal}: {action} failed with {name}")

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise self.error(name, status)
        return results[0] if results else None

    def _address(self, name: str) -> int:
        # The frameworks mean the legacy default stream by stream 0.
        flags = self._api.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
        address = int(self._call("cuGetProcAddress", name.encode(), ABI_VERSION, int(flags)))
        if not address:
            raise CudaError(f"the NVIDIA driver has no {name}")
        return address

    def _function(self, loaded: Any, name: str) -> Function:
        function = self._call("cuModuleGetFunction", loaded, name.encode())
        blocks = self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, THREADS, 0)
        return Function(int(function), max(1, blocks))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Loading touches no stream, so it may go on while this or another thread captures one."""
        relaxed = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with ExitStack() as restore:
            self._call("cuCtxPushCurrent", self._context)
            restore.callback(self._call, "cuCtxPopCurrent")
            mode = self._call("cuThreadExchangeStreamCaptureMode", relaxed)
            restore.callback(self._call, "cuThreadExchangeStreamCaptureMode", mode)
            yield
