"""The native host function that schedules a call and launches its kernels."""

from collections.abc import Mapping
from typing import NamedTuple

from llvmlite import ir

from mge_syncbn.codegen.abi import Argument, entry_function
from mge_syncbn.codegen.builder import I32, I64, Value, Variable
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.codegen.gpu.kernel import EVERY_PHASE, argument_count, phase_count
from mge_syncbn.codegen.gpu.schedule import THREADS, Flavour, Schedule, Scheduler, Tuning, flavours
from mge_syncbn.codegen.gpu.workspace import Workspace
from mge_syncbn.passes.fuse import Fused

MOST_TILES = 2**32 - 1  # more than the driver accepts, so that it refuses rather than wraps


class DriverCalls(NamedTuple):
    """The addresses of a context, and of the driver's functions that launch in it."""

    context: int
    push_context: int  # cuCtxPushCurrent
    pop_context: int  # cuCtxPopCurrent
    launch: int  # cuLaunchKernel


class Function(NamedTuple):
    """A kernel that the driver has loaded."""

    handle: int
    blocks_per_worker: int


def _choose(
    fused: Fused, frame: Frame, functions: Mapping[str, Function], tuning: Tuning
) -> tuple[Value, Schedule]:
    """The handle of the best kernel for the call, and its schedule."""
    code = frame.code
    scheduler = Scheduler(fused, frame, frame.argument(Argument.WORKERS), tuning)

    def words(flavour: Flavour) -> tuple[Value, ...]:
        function = functions[flavour.name]
        return code.index(function.handle), *scheduler.choose(flavour, function.blocks_per_worker)

    *preferred, general = flavours(fused)
    handle, *fields = chosen = [Variable(word) for word in words(general)]
    for flavour in preferred:
        with code.when(scheduler.fits_vector_columns(flavour.lanes)):
            for variable, word in zip(chosen, words(flavour), strict=True):
                variable.value = word
    return handle.value, Schedule(*(field.value for field in fields))


def generate_entry(
    fused: Fused,
    driver: DriverCalls,
    functions: Mapping[str, Function],
    tuning: Tuning,
) -> ir.Module:
    """It returns the driver's first error. It keeps no state, and waits for nothing."""
    code = entry_function(ir.Module())
    buffers, arguments, stream, _ = code.parameters
    order = fused.buffers + Workspace(fused).buffers
    frame = Frame.of_tables(code, fused.view, frozenset(), order, buffers, arguments)
    handle, schedule = _choose(fused, frame, functions, tuning)

    # The driver takes the address of each parameter, and has copied them when it returns.
    words = [buffers[index] for index in range(len(order))]
    words += [*(arguments[k] for k in range(argument_count(fused))), *schedule, code.index(0)]
    values, addresses = code.stack(I64, len(words)), code.stack(I64, len(words))
    for index, word in enumerate(words):
        values[index], addresses[index] = word, (values + index).address()
    grid, block = (schedule.tiles.at_most(MOST_TILES), schedule.parts, 1), (THREADS, 1, 1)
    sizes = [code.index(size).to(I32) for size in (*grid, *block, 0)]

    # The caller's thread may have another context current, or none.
    status = Variable(code.call(code.index(driver.push_context), I32, code.index(driver.context)))
    with code.when(status.value.equals(0)):
        is_whole = schedule.parts.equals(1)
        launches = is_whole.select(1, phase_count(fused))
        with code.loop(0, launches) as phase, code.when(status.value.equals(0)):
            values[len(words) - 1] = is_whole.select(EVERY_PHASE, phase)
            launch = (handle, *sizes, stream, addresses, code.index(0))
            status.value = code.call(code.index(driver.launch), I32, *launch)
        popped = code.call(code.index(driver.pop_context), I32, code.stack(I64))
        status.value = status.value.equals(0).select(popped, status.value)
    code.ret(status.value)
    return code.function.module
