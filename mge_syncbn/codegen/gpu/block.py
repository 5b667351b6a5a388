"""The threads of a block, and how they pass values to each other and to other blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from llvmlite import ir

from mge_syncbn.codegen.builder import (
    F64,
    I32,
    I64,
    PTR,
    VOID,
    Code,
    Pointer,
    Value,
    Variable,
    memory_type,
)
from mge_syncbn.codegen.gpu.schedule import THREADS

Key = TypeVar("Key")

SHARED = "shared"
SHARED_ROWS = 8  # of a 64-bit word for each thread
SHARED_ADDRESS_SPACE = 3
RADIX = 4  # of the tree that adds up a team

# As float64, float32, float16 or bfloat16, these bits are NaNs that no arithmetic produces.
ARRIVALS_TAG = 0xFFF5_FFB3_FF97_0000 - (1 << 64)


def small_divmod(number: Value, divisor: Value) -> tuple[Value, Value]:
    """For numbers that count threads or blocks. A GPU divides 64 bits in a long subroutine."""
    number, divisor = number.to(I32), divisor.to(I32)
    quotient = number // divisor
    return quotient.to(I64), (number - quotient * divisor).to(I64)


def _batches(values: Mapping[Key, Value]) -> Iterator[list[Key]]:
    keys = list(values)
    return (keys[start : start + SHARED_ROWS] for start in range(0, len(keys), SHARED_ROWS))


def declare_shared_memory(module: ir.Module) -> None:
    words = ir.ArrayType(I64, SHARED_ROWS * THREADS)
    shared = ir.GlobalVariable(module, words, SHARED, SHARED_ADDRESS_SPACE)
    shared.linkage, shared.align, shared.initializer = "internal", 16, words(ir.Undefined)


class Block:
    """Each of the tile's `width` channels has a *team* of threads, whose first is its *owner*.

    Every thread of the block must reach every method: they hold barriers.
    """

    def __init__(self, code: Code, width: Value) -> None:
        self.code, self.width = code, width
        self.thread, self.tile, self.part = (
            code.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32).to(I64)
            for register in ("tid.x", "ctaid.x", "ctaid.y")
        )
        self.member, self.column = small_divmod(self.thread, width)
        self.team, _ = small_divmod(code.index(THREADS), width)
        # Odd jobs go to a thread whose warp holds no owner, so that both wait for memory at once.
        self.is_spare = self.thread.equals(THREADS - 1)
        shared = code.builder.addrspacecast(code.function.module.globals[SHARED], PTR)
        self.shared = Pointer(code, shared, F64)

    def barrier(self) -> None:
        self.code.call("llvm.nvvm.barrier0", VOID)

    def fence(self) -> None:
        self.code.builder.fence("acq_rel", "device")

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Writes to shared memory, after all earlier reads of it and before all later ones."""
        self.barrier()
        yield
        self.barrier()

    def from_owners(
        self, values: Mapping[Key, Value], columns: Sequence[Value]
    ) -> dict[Key, Value]:
        """Vectors of the `values` that the owners of `columns` hold."""
        received = {}
        for batch in _batches(values):
            rows = {
                key: (self.shared + row * THREADS).of(memory_type(values[key].element))
                for row, key in enumerate(batch)
            }
            with self.publishing():
                for key, row in rows.items():
                    row[self.thread] = values[key].to(row.element)
            for key, row in rows.items():
                received[key] = self.code.join([row[c].to(values[key].element) for c in columns])
        return received

    def share_of_sum(
        self, count: Value, term: Callable[[Value], Value], lanes: int = 1, unroll: int = 1
    ) -> Value:
        """This thread's share of `term(0) + ... + term(count - 1)`, which its team divides."""
        total = Variable(self.code.constant(F64, 0, lanes))
        stop = (self.member < self.team).select(count, 0)
        with self.code.loop(self.member, stop, self.team * unroll) as first:
            indices = [first + self.team * k for k in range(unroll)]
            terms = [term(index.at_most(count - 1)) for index in indices]
            for index, value in zip(indices, terms, strict=True):
                total.value += (index < count).select(value, 0)
        return total.value

    def team_sums(self, shares: Mapping[Key, Value]) -> dict[Key, Value]:
        """Add up each team's shares in a fixed order. Only owners get the results."""
        totals = {key: Variable(share) for key, share in shares.items()}
        for batch in _batches(shares):
            self._add_up_tree([totals[key] for key in batch])
        return {key: total.value for key, total in totals.items()}

    def _add_up_tree(self, totals: Sequence[Variable]) -> None:
        slots = {total: self.shared + (self.thread + k * THREADS) for k, total in enumerate(totals)}
        with self.publishing():
            for total, slot in slots.items():
                slot.store(total.value)
        members = Variable(self.team)
        with self.code.repeat(lambda: members.value > 1):
            remaining = members.value.ceil_div(RADIX)
            with self.code.when(self.member < remaining):
                for distance in (remaining * k for k in range(1, RADIX)):
                    exists = self.member + distance < members.value
                    for total, slot in slots.items():
                        other = slot[exists.select(distance * self.width, 0)]
                        total.value += exists.select(other, 0)
                for total, slot in slots.items():
                    slot.store(total.value)
            self.barrier()
            members.value = remaining

    def start_count(self, blocks: Value, counter: Pointer) -> None:
        """Each of the `blocks` calls this before `is_last_of`: early, so that other work hides it.

        Nobody zeroes `counter`: that would cost a launch, or memory that streams and replayed
        graphs would have to share. Instead a count is ARRIVALS_TAG plus the blocks that have
        arrived, and the first block to find anything else starts one.
        """
        with self.code.when(self.is_spare):
            found = counter.load_atomic()
            with self.code.when((found < ARRIVALS_TAG) | (found >= blocks + ARRIVALS_TAG)):
                counter.compare_and_swap(found, self.code.index(ARRIVALS_TAG))

    def is_last_of(self, blocks: Value, counter: Pointer) -> Value:
        """Whether all the other `blocks` got here first. If so, this block sees what they wrote."""
        code, verdict = self.code, self.shared.of(I64)
        with self.publishing(), code.when(self.is_spare):
            self.fence()
            verdict[0] = missing = blocks + (ARRIVALS_TAG - 1) - counter.fetch_add(1)
            with code.when(missing.equals(0)):
                self.fence()
                # A tag that stayed behind could become a false count, if partly overwritten.
                counter.store(code.index(0))
        return verdict[0].equals(0)
