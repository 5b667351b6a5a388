"""Interleaved timing, and the speed of plain copies."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

Runner = Callable[[int], object]  # does its work this many times, and returns when all is done

BATCH_SECONDS = 0.02


def repeating(step: Callable[[], object], wait: Callable[[], object]) -> Runner:
    def run(count: int) -> None:
        for _ in range(count):
            step()
        wait()

    return run


def seconds_each(run: Runner, count: int = 1) -> float:
    start = time.perf_counter()
    run(count)
    return (time.perf_counter() - start) / count


def _batch_size(run: Runner) -> int:
    count = 1
    while (each := seconds_each(run, count)) * count < BATCH_SECONDS / 4:
        count *= 4
    return max(1, round(BATCH_SECONDS / each))


def medians(
    runners: Mapping[str, Runner], rounds: int, batch: int | None = None, least_batch: int = 1
) -> dict[str, float]:
    """Seconds per repeat. Warm runners take turns, so that all meet the machine's slow moments."""
    counts = {name: batch or max(least_batch, _batch_size(run)) for name, run in runners.items()}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    gc.disable()
    try:
        for _ in range(rounds):
            for name, run in runners.items():
                if counts[name] > 1:
                    run(1)  # take the cache and the cores back from the previous runner
                samples[name].append(seconds_each(run, counts[name]))
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def copying(size: int, passes: int, threads: int) -> Runner:
    """Copies between two warm buffers of `size` bytes. A copy is two passes: a read and a write."""
    source, target = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
    pool = ThreadPoolExecutor(threads)

    def work(thread: int, count: int) -> None:
        whole, half = divmod(passes * count, 2)
        read, written = source[thread], target[thread]
        for _ in range(whole):
            np.copyto(written, read)
        np.copyto(written[: half * len(read) // 2], read[: half * len(read) // 2])

    return lambda count: list(pool.map(work, range(threads), [count] * threads))
