"""The driver calls, through the real cuda-bindings, against a stand-in for libcuda.

The bindings keep the first library that they find, so each case runs in another process.
"""

import ctypes
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import pytest

from mge_syncbn.codegen.gpu.schedule import THREADS, Tuning
from mge_syncbn.runtime.cuda import CudaError
from mge_syncbn.runtime.cuda.device import Gpu
from mge_syncbn.runtime.cuda.driver import Card
from tests.calls import layer_inputs, run_layer

LIBRARY = """
int (*find)(const char *, void **, int, unsigned long long, int *);
int cuGetProcAddress_v2(const char *name, void **out, int version, unsigned long long flags,
                        int *status) { return find(name, out, version, flags, status); }
"""

# From cuda.h.
INVALID_VALUE, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT, INVALID_PTX = 1, 100, 101, 201, 218
CAPTURE_UNSUPPORTED, LAUNCH_OUT_OF_RESOURCES = 900, 701
MULTIPROCESSORS, MAJOR, MINOR = 16, 75, 76
ERROR_LOG, ERROR_LOG_BYTES = 5, 6
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2

INT, WORD = POINTER(c_int), POINTER(c_uint64)
SIGNATURES = {
    "cuGetProcAddress": (c_char_p, WORD, c_int, c_uint64, INT),
    "cuInit": (c_uint,),
    "cuDeviceGet": (INT, c_int),
    "cuDeviceGetAttribute": (INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (WORD, c_int),
    "cuCtxPushCurrent": (c_uint64,),
    "cuCtxPopCurrent": (WORD,),
    "cuThreadExchangeStreamCaptureMode": (INT,),
    "cuModuleLoadDataEx": (WORD, c_char_p, c_uint, INT, WORD),
    "cuModuleGetFunction": (WORD, c_uint64, c_char_p),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (INT, c_uint64, c_int, c_size_t),
    "cuLaunchKernel": (c_uint64, *[c_uint] * 7, c_uint64, c_void_p, c_void_p),
}


class StandIn:
    """Two cards, in a process where a graph is being captured. It runs nothing."""

    def __init__(self):
        self.callbacks = {
            name: CFUNCTYPE(c_int, *signature)(self._function(name))
            for name, signature in SIGNATURES.items()
        }
        self.reset()

    def reset(self, capability=(9, 0), **failures):
        self.attributes = {MULTIPROCESSORS: 132, MAJOR: capability[0], MINOR: capability[1]}
        self.failures, self.contexts, self.mode = failures, [], GLOBAL_CAPTURE
        self.images, self.functions, self.launches = [], [], []

    def _function(self, name):
        return lambda *arguments: getattr(self, name)(*arguments) or self.failures.get(name, 0)

    def cuGetProcAddress(self, name, address, version, flags, status):
        address[0] = ctypes.cast(self.callbacks.get(name.decode()), c_void_p).value or 0
        if status:
            status[0] = not address[0]

    def cuInit(self, flags):
        return flags and INVALID_VALUE

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal
        return ordinal >= 2 and INVALID_DEVICE

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = self.attributes[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = (1 << 46) + device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.mode = self.mode, mode[0]

    def cuModuleLoadDataEx(self, module, image, count, keys, values):
        options = dict(zip(keys[:count], values[:count], strict=True))
        ctypes.memmove(options[ERROR_LOG], b"ptxas says no", min(13, options[ERROR_LOG_BYTES]))
        self.images.append(image.decode())
        module[0] = len(self.images)
        if self.mode != RELAXED_CAPTURE:
            return CAPTURE_UNSUPPORTED
        return not self.contexts and INVALID_CONTEXT

    def cuModuleGetFunction(self, function, module, name):
        function[0] = (1 << 45) + len(self.functions)
        self.functions.append(name.decode())
        return f".entry {name.decode()}(" not in self.images[module - 1] and INVALID_VALUE

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared):
        blocks[0] = 3
        return (threads, shared) != (THREADS, 0) and INVALID_VALUE

    def cuLaunchKernel(self, function, *arguments):
        name = self.functions[function - (1 << 45)]
        self.launches.append((name, arguments[:3], self.contexts[-1] - (1 << 46)))


def install(library):
    global stand_in
    stand_in = StandIn()
    find = c_void_p.in_dll(ctypes.CDLL(library), "find")
    find.value = ctypes.cast(stand_in.callbacks["cuGetProcAddress"], c_void_p).value


def use_card(ordinal=0, **settings):
    """The error of a forward call, if any, and what the driver saw."""
    stand_in.reset(**settings)
    try:
        run_layer(layer_inputs((64, 1, 200, 200))[0][0], device=Gpu(Card(ordinal), Tuning()))
        error = None
    except CudaError as failure:
        error = str(failure)
    assert (stand_in.contexts, stand_in.mode) == ([], GLOBAL_CAPTURE)
    return error, stand_in.images, stand_in.launches


def other_process(**options):
    pytest.importorskip("cuda.bindings")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **options)


def process_with_stand_in(folder):
    library = str(folder / "libcuda.so.1")
    command = ["cc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    return other_process(initializer=install, initargs=(library,))


@pytest.fixture(scope="module")
def on_stand_in(tmp_path_factory):
    with process_with_stand_in(tmp_path_factory.mktemp("driver")) as pool:
        yield lambda **settings: pool.submit(use_card, **settings).result()


def test_kernels_load_during_capture_and_fill_the_chosen_card(on_stand_in):
    error, _, launches = on_stand_in(ordinal=1)
    assert error is None
    assert launches == [("rows_x4", (1, 3 * 132, 1), 1)] * 2


@pytest.mark.parametrize(
    ("capability", "target"), [((7, 0), "sm_70"), ((8, 9), "sm_89"), ((10, 3), "sm_100")]
)
def test_a_card_gets_the_newest_target_that_it_can_run(on_stand_in, capability, target):
    error, (image,), _ = on_stand_in(capability=capability)
    assert error is None
    assert f".target {target}\n" in image


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"capability": (6, 1)}, "too old: it is sm_61, and sm_70 is needed"),
        ({"ordinal": 2}, "GPU 2: cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"),
        ({"cuInit": NO_DEVICE}, "CUDA_ERROR_NO_DEVICE"),
        ({"cuModuleLoadDataEx": INVALID_PTX}, "CUDA_ERROR_INVALID_PTX\nptxas says no"),
        ({"cuLaunchKernel": LAUNCH_OUT_OF_RESOURCES}, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
    ],
)
def test_errors_name_their_cause(on_stand_in, settings, cause):
    error, _, launches = on_stand_in(**settings)
    assert cause in error
    assert len(launches) == ("cuLaunchKernel" in settings)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(CudaError, match=r"mge-syncbn\[cuda\]"):
        Card(0)


def test_a_missing_driver_is_named():
    pytest.importorskip("cuda.bindings")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        with pytest.raises(CudaError, match="no usable NVIDIA driver"):
            Card(0)
    else:
        pytest.skip("this machine has a driver")
