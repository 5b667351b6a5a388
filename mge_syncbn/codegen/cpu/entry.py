"""A fused kernel as one native function, which schedules its tasks and runs them on threads."""

import functools
import itertools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir

from mge_syncbn.codegen.abi import Status, entry_function
from mge_syncbn.codegen.builder import I32, I64, PTR, VOID, Code, Pointer, Value, Variable
from mge_syncbn.codegen.cpu import pages
from mge_syncbn.codegen.cpu.schedule import Host, Schedule, choose_schedule, locate_tile
from mge_syncbn.codegen.cpu.sweeps import emit_sweep
from mge_syncbn.codegen.cpu.task import Task
from mge_syncbn.codegen.frame import Frame
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.nodes import Node
from mge_syncbn.passes.fuse import Fused


class JobWord(IntEnum):
    """The 64-bit words that a call's threads share."""

    BUFFERS = 0
    ARGUMENTS = 1
    SCRATCH = 2
    OPENMP = 3
    ROUTINE = 4  # the routine to run, or EVERY_ROUTINE
    PARTS = 5  # tasks per tile in that routine
    BACKWARDS = 6
    THREADS = 7  # that share that routine
    SCHEDULE = 8


EVERY_ROUTINE = -1
COUNTER_WORDS = 8  # Scratch starts with each thread's count of claimed tasks, in a cache line.


class OpenMp(NamedTuple):
    """The functions whose addresses are the entry point's context."""

    parallel: Any
    thread_number: Any


OPENMP_SYMBOLS = OpenMp("GOMP_parallel", "omp_get_thread_num")


def _openmp(job: Pointer) -> OpenMp:
    table = job.code.pointer(job[JobWord.OPENMP], I64)
    return OpenMp(table[0], table[1])


def _compile_quickly(code: Code) -> None:
    """For code that runs once a task at most. Optimising it would only delay the first call."""
    for attribute in ("noinline", "optnone"):
        code.function.attributes.add(attribute)


class _Emitter:
    """Routines are the functions that a task goes through: arithmetic, sweep, arithmetic, ..."""

    def __init__(self, fused: Fused, host: Host) -> None:
        self.fused, self.host = fused, host
        self.module = ir.Module()
        self.paged = [b for b in fused.graph.outputs if b.extent is Extent.FULL and host.huge_pages]
        # A register's worth of the widest tensor. Halves then fill two registers of float32.
        self.lanes = host.vector_bytes // fused.lane_bytes
        self.routines: dict[str, bool] = {}  # each routine's name, and whether it is a sweep
        for index, phase in enumerate(fused.phases):
            if phase.stores or phase.sweep.operands:
                arithmetic = functools.partial(
                    Task.emit_channel_arithmetic, phase=phase, lanes=host.vector_bytes // 8
                )
                self._routine(f"channels{index}", False, arithmetic)
            if phase.sweep:
                sweep = functools.partial(
                    emit_sweep, sweep=phase.sweep, lanes=self.lanes, host=host
                )
                self._routine(f"sweep{index}", True, sweep)
        self._worker()
        self._entry(self._team_member())

    def _frame(self, code: Code, buffers: Pointer, arguments: Pointer) -> Frame:
        return Frame.of_tables(
            code, self.fused.view, self.host.native_halves, self.fused.buffers, buffers, arguments
        )

    def _open(self, code: Code, job: Pointer) -> tuple[Frame, Schedule]:
        buffers, arguments = (
            code.pointer(job[k], I64) for k in (JobWord.BUFFERS, JobWord.ARGUMENTS)
        )
        fields = (job[JobWord.SCHEDULE + k] for k in range(len(Schedule._fields)))
        return self._frame(code, buffers, arguments), Schedule(*fields)

    def _block_words(self, schedule: Schedule) -> Value:
        return (schedule.parts * len(self.fused.sums) + len(self.fused.operands)) * schedule.pitch

    def _routine(self, name: str, is_sweep: bool, emit: Callable[[Task], None]) -> None:
        code = Code(self.module, name, VOID, PTR, PTR, I64, I64, I64, I64)
        code.function.attributes.add("noinline")
        job, block, slab, *share = code.parameters
        frame, schedule = self._open(code, job)
        frame.slab = slab if frame.view.slabs else frame.slab
        emit(Task(self.fused, frame, schedule, block, *share))
        code.ret()
        self.routines[name] = is_sweep

    def _worker(self) -> None:
        """A thread starts on its own tasks, whose data it may still have in cache from an earlier
        sweep, and then helps the others. Results never depend on who ran which."""
        code = Code(self.module, "worker", VOID, PTR, I64)
        _compile_quickly(code)
        job, thread = code.parameters
        frame, schedule = self._open(code, job)
        routine, threads = job[JobWord.ROUTINE], job[JobWord.THREADS]
        tasks = schedule.tiles * job[JobWord.PARTS]
        with code.when(routine.equals(EVERY_ROUTINE) & (threads > 1)):
            pages.touch(frame, self.paged, thread, threads)
        scratch = code.pointer(job[JobWord.SCRATCH], I64)
        blocks = scratch + schedule.threads * COUNTER_WORDS
        with code.loop(thread, thread + threads) as turn:
            owner = turn % threads
            first, end = (tasks * (owner + k) // threads for k in (0, 1))
            counter = scratch + owner * COUNTER_WORDS
            claimed = Variable(counter.fetch_add(1))
            with code.repeat(lambda: claimed.value < end - first):
                task = (job[JobWord.BACKWARDS] > 0).select(
                    end - 1 - claimed.value, first + claimed.value
                )
                tile, part = task % schedule.tiles, task // schedule.tiles
                slot = routine.equals(EVERY_ROUTINE).select(thread, tile)
                block = blocks + slot * self._block_words(schedule)
                where = locate_tile(frame, schedule, tile)
                for index, name in enumerate(self.routines):
                    with code.when(routine.equals(EVERY_ROUTINE) | routine.equals(index)):
                        code.call(name, VOID, job, block, *where, part)
                claimed.value = counter.fetch_add(1)
        code.ret()

    def _team_member(self) -> ir.Function:
        code = Code(self.module, "team_member", VOID, PTR)
        (job,) = code.parameters
        code.call("worker", VOID, job, code.call(_openmp(job).thread_number, I32).to(I64))
        code.ret()
        return code.function

    def _entry(self, team_member: ir.Function) -> None:
        code = entry_function(self.module)
        _compile_quickly(code)
        buffers, arguments, _, openmp = code.parameters
        frame = self._frame(code, buffers, arguments)
        schedule = choose_schedule(self.fused, frame, self.lanes, self.host)
        is_whole = schedule.parts.equals(1)
        words = is_whole.select(schedule.threads, schedule.tiles) * self._block_words(schedule)
        words += schedule.threads * COUNTER_WORDS
        scratch = code.call("aligned_alloc", PTR, code.index(64), words * 8)
        with code.when(scratch.address().equals(0)):
            code.ret(code.constant(I32, Status.OUT_OF_MEMORY))
        pages.advise(frame, self.paged)

        job = code.stack(I64, JobWord.SCHEDULE + len(schedule))
        for index, pointer in enumerate((buffers, arguments, scratch, openmp)):
            job[JobWord.BUFFERS + index] = pointer.address()
        for index, field in enumerate(schedule):
            job[JobWord.SCHEDULE + index] = field

        def run(routine: int, parts: Value, threads: Value, is_backwards: bool = False) -> None:
            job[JobWord.ROUTINE], job[JobWord.PARTS] = code.index(routine), parts
            job[JobWord.BACKWARDS], job[JobWord.THREADS] = code.index(is_backwards), threads
            with code.loop(0, threads) as thread:
                scratch[thread * COUNTER_WORDS] = code.index(0)
            with code.when(threads > 1):
                team = (threads.to(I32), code.constant(I32, 0))
                code.call(_openmp(job).parallel, VOID, code.wrap(team_member), job, *team)
            with code.when(threads <= 1):
                code.call("worker", VOID, job, code.index(0))

        one = code.index(1)
        with code.when(is_whole):
            run(EVERY_ROUTINE, one, schedule.threads)
        with code.when(~is_whole):
            # Every other sweep walks backwards, starting on what the one before left in cache.
            directions = itertools.cycle((False, True))
            for index, is_sweep in enumerate(self.routines.values()):
                if is_sweep:
                    run(index, schedule.parts, schedule.threads, next(directions))
                else:
                    run(index, one, one)
        code.call("free", VOID, scratch)
        no_sums: dict[Node, Value] = {}
        values = frame.channel_values(code.index(0), 1, no_sums.__getitem__)
        frame.store_small(self.fused.scalar_stores, code.index(0), values)
        code.ret(code.constant(I32, Status.DONE))


def generate(fused: Fused, host: Host) -> ir.Module:
    return _Emitter(fused, host).module
