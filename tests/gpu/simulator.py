"""A driver that runs the GPU kernels' own IR on the host, behind the real native entry point.

Blocks run one after another in a shuffled order. A block's threads are greenlets, which run from
barrier to barrier in an order that is shuffled each time, with shared memory that starts as NaNs.
It cannot see a missing fence, or a fault in LLVM's PTX back end.
"""

import ctypes
import itertools
import random
import re
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np
import pytest

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.builder import F32, I16, Code, vector
from mge_syncbn.codegen.conversions import convert
from mge_syncbn.codegen.gpu.block import SHARED, SHARED_ROWS
from mge_syncbn.codegen.gpu.entry import DriverCalls, Function
from mge_syncbn.codegen.gpu.schedule import THREADS, Tuning
from mge_syncbn.ir.types import DType
from mge_syncbn.runtime.cuda.device import Gpu
from mge_syncbn.runtime.cuda.driver import CudaError
from tests.calls import guarded_like

LAUNCH_FAILED = 719
CONTEXT = 0xC0DE
MOST_BLOCKS = (2**31 - 1, 65535, 1)

# Even small tensors are cut into parts, and get both widths of tile.
EAGER_TO_SPLIT = Tuning(whole_steps=1, part_steps=1, wave_steps=2, most_waves=2, large_tensor=4096)

# Words of host memory that stand for special registers, and one for misaligned address bits.
REGISTERS = ("tid.x", "ctaid.x", "ctaid.y")
MISALIGNED = len(REGISTERS)

_HELPERS = """
define void @"check_alignment"(ptr %pointer, i64 %bytes) {{
  %address = ptrtoint ptr %pointer to i64
  %excess = urem i64 %address, %bytes
  %before = load i64, ptr {misaligned}
  %after = or i64 %before, %excess
  store i64 %after, ptr {misaligned}
  ret void
}}
define void @"start"(i64 %kernel, ptr %parameters) {{
  switch i64 %kernel, label %none [{cases}]
{bodies}
none:
  unreachable
}}
"""


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    stream: int


def _address(function):
    return ctypes.cast(function, c_void_p).value


def _pointer(address):
    return f"inttoptr (i64 {address} to ptr)"


def _starter(index, function):
    """IR that fetches a kernel's parameters as cuLaunchKernel does, and calls it."""
    lines, values = [f"kernel{index}:"], []
    for k, parameter in enumerate(function.args):
        name = f"%k{index}p{k}"
        lines += [
            f"{name}.slot = getelementptr ptr, ptr %parameters, i64 {k}",
            f"{name}.address = load ptr, ptr {name}.slot",
            f"{name} = load {parameter.type}, ptr {name}.address",
        ]
        values.append(f"{parameter.type} {name}")
    return "\n".join([*lines, f'call void @"{function.name}"({", ".join(values)})', "ret void"])


def _add_bfloat16_casts(module):
    """They round as a GPU's instruction does. A host's would flush subnormal numbers."""
    for lanes in set(re.findall(r"to (?:<(\d+) x )?bfloat", str(module))):
        halves, singles = (vector(element, int(lanes or 1)) for element in (I16, F32))
        code = Code(module, f"to_bfloat16{lanes}", halves, singles)
        code.ret(convert(*code.parameters, DType.FLOAT32, DType.BFLOAT16, frozenset()))


class Simulator:
    """`edit` may change each module's text, to plant a fault."""

    def __init__(self, multiprocessors=2, edit=str):
        self._greenlet = greenlet = pytest.importorskip("greenlet").greenlet
        self.multiprocessors, self.launches = multiprocessors, []
        self._edit, self._random, self._kernels, self._failure = edit, random.Random(0), [], None
        self._lock, self._thread_state = threading.Lock(), threading.local()
        self._words = (c_uint64 * (MISALIGNED + 1))()
        self._shared = guarded_like(np.empty(SHARED_ROWS * THREADS), at_end=True)
        self._barrier = CFUNCTYPE(None, c_int)(
            lambda site: greenlet.getcurrent().parent.switch(site)
        )
        launch = CFUNCTYPE(c_int, c_uint64, *[c_uint] * 7, c_uint64, c_void_p, c_void_p)
        self._callbacks = (
            CFUNCTYPE(c_int, c_uint64)(self.push_context),
            CFUNCTYPE(c_int, POINTER(c_uint64))(self.pop_context),
            launch(self._checked_launch),
        )
        self.calls = DriverCalls(CONTEXT, *map(_address, self._callbacks))

    @property
    def contexts(self):
        return vars(self._thread_state).setdefault("contexts", [])

    def push_context(self, context):
        self.contexts.append(context)
        return 0

    def pop_context(self, popped):
        popped[0] = self.contexts.pop()
        return 0

    def load(self, module, names):
        cases = " ".join(f"i64 {k}, label %kernel{k}" for k in range(len(names)))
        bodies = "\n".join(_starter(k, module.globals[name]) for k, name in enumerate(names))
        helpers = _HELPERS.format(misaligned=self._word(MISALIGNED), cases=cases, bodies=bodies)
        _add_bfloat16_casts(module)
        text = self._for_host(self._edit(str(module))) + helpers
        start = CFUNCTYPE(None, c_uint64, c_void_p)(jit.load(text, "start"))
        with self._lock:
            first = len(self._kernels)
            self._kernels += [(name, start, k) for k, name in enumerate(names)]
        return {name: Function(first + k, 2) for k, name in enumerate(names)}

    def error(self, action, status):
        return CudaError(f"{action} failed with {status}: {self._failure}")

    def _word(self, index):
        return _pointer(ctypes.addressof(self._words) + 8 * index)

    def _for_host(self, text):
        sites, barrier = itertools.count(), _pointer(_address(self._barrier))
        edits = {
            r"ptx_kernel |^(declare .*nvvm|!nvvm.annotations).*": "",
            r"fence syncscope.*": "",
            r'call void @"llvm.nvvm.barrier0"\(\)': lambda _: (
                f"call void {barrier}(i32 {next(sites)})"
            ),
            r'call i32 @"llvm.nvvm.read.ptx.sreg.(.*)"\(\)': lambda match: (
                f"load i32, ptr {self._word(REGISTERS.index(match[1]))}"
            ),
            r"fptrunc (.*) to ((?:<(\d+) x )?bfloat>?)": r'call \2 @"to_bfloat16\3"(\1)',
            r"\bbfloat\b": "i16",
            rf'addrspacecast .*@"{SHARED}"': f"inttoptr i64 {self._shared.ctypes.data}",
            # The host tolerates a misaligned access, which a GPU does not.
            r'^(.* (?:load|store) <.*, (ptr %"[^"]*"), align )(\d+)': (
                r'call void @"check_alignment"(\2, i64 \3)\n\g<1>1'
            ),
        }
        for pattern, replacement in edits.items():
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        return text

    def _checked_launch(self, *arguments):
        with self._lock:
            try:
                self.launch(*arguments)
            except Exception as failure:
                self._failure = failure
                return LAUNCH_FAILED
        return 0

    def launch(self, handle, *arguments):
        *sizes, stream, parameters, extra = arguments
        grid, (name, start, index) = sizes[:3], self._kernels[handle]
        assert self.contexts[-1:] == [CONTEXT], "the context is not current"
        assert all(0 < size <= most for size, most in zip(grid, MOST_BLOCKS, strict=True)), grid
        assert (*sizes[3:], extra) == (THREADS, 1, 1, 0, None)
        self.launches.append(Launch(name, tuple(grid[:2]), stream))
        self._words[MISALIGNED] = 0
        for block in self.blocks(*grid[:2]):
            self._words[1:3] = block
            self._run_block(lambda: start(index, parameters))
        assert not self._words[MISALIGNED], "an access is misaligned"

    def blocks(self, *grid):
        blocks = list(itertools.product(*map(range, grid)))
        return self._random.sample(blocks, len(blocks))

    def _run_block(self, run):
        self._shared.view(np.uint8)[:] = 0xFF
        threads, diverged = [(number, self._greenlet(run)) for number in range(THREADS)], False
        # Threads always run to their end: a greenlet cannot be unwound through native frames.
        while threads:
            self._random.shuffle(threads)
            sites = set()
            for number, thread in threads:
                self._words[0] = number
                sites.add(thread.switch())
            diverged |= len(sites) > 1
            threads = [pair for pair in threads if not pair[1].dead]
        assert not diverged, "threads stopped at different barriers"


def simulated_gpu(tuning=EAGER_TO_SPLIT, **options):
    return Gpu(Simulator(**options), tuning)
