"""Threads, worker processes and memory."""

import gc
import os
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from mge_syncbn.torch import InPlaceABN, SyncBatchNorm
from tests.frontends.torch.steps import check_step, random, step, trained

LARGE = (8, 6, 96, 96)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_threads_are_pytorchs_own(set_threads):
    def threads_started(count, first):
        """OpenMP keeps a pool for each calling thread, so a new one starts with none."""
        set_threads(count)
        first()
        before = thread_ids()
        layer(x)
        return len(thread_ids() - before)

    layer, x = SyncBatchNorm(LARGE[1]), random(LARGE)
    for count, first, expected in ((1, int, 0), (3, int, 2), (3, x.sin, 0)):
        with ThreadPoolExecutor(1) as caller:
            assert caller.submit(threads_started, count, first).result() == expected


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads_updates_the_statistics_once(set_threads, threads):
    set_threads(threads)
    for shape in (LARGE, (2, 1, 512, 512), (64, 515, 3, 3)):
        for layout in (torch.contiguous_format, torch.channels_last):
            layer = trained(SyncBatchNorm(shape[1], momentum=None if threads == 2 else 0.1))
            layer.num_batches_tracked += 2
            check_step(layer, random(shape).contiguous(memory_format=layout))
            assert layer.num_batches_tracked == 3


def test_calls_from_several_threads_give_the_same_bits():
    def work(seed):
        shape = (8, 6, 40 + seed % 3, 40)
        layer = trained(SyncBatchNorm(6, activation="leaky_relu"))
        return [step(layer, random(shape, seed=seed), random(shape)) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(8)))
    np.testing.assert_equal(together, list(map(work, range(8))))


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_forked_workers_after_threads_have_run(set_threads):
    set_threads(2)
    layer, batches = trained(SyncBatchNorm(LARGE[1])).requires_grad_(False), [random(LARGE)] * 3
    expected = layer(batches[0])
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    outputs = list(DataLoader(batches, batch_size=None, collate_fn=layer, **options))
    assert_close(outputs, [expected] * 3)


def test_a_signal_handler_may_run_the_layer():
    layer, x, seen = SyncBatchNorm(4).eval(), random((4, 4, 256, 256)), []

    def handler(*_):
        seen.append(layer(x)[0, 0, 0, 0].item())
        signal.setitimer(signal.ITIMER_REAL, 1e-3 * (len(seen) < 20))

    before = signal.signal(signal.SIGALRM, handler)
    try:
        handler()
        while len(seen) < 20:
            layer(x)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert seen == [pytest.approx(x[0, 0, 0, 0].item(), rel=1e-4)] * 20


@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
def test_tensors_are_freed_without_the_collector(kind):
    layer = kind(3)
    layer(random((4, 3, 5)).requires_grad_() * 1)
    gc.disable()
    try:
        x = random((4, 3, 5)).requires_grad_() * 1
        references = [weakref.ref(x), weakref.ref(layer(x))]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_memory_is_flat_over_changing_shapes():
    layer, steps = SyncBatchNorm(2), 400

    def blocks_after(first, count):
        for size in range(first, first + count):
            layer.momentum = 1 / size
            layer(torch.ones(2 + size % 3, 2, size, requires_grad=True)).sum().backward()
        gc.collect()
        # Python keeps up to 4096 names that PyTorch looks up from C++.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return sys.getallocatedblocks()

    settled = blocks_after(300, 50)
    assert blocks_after(2000, steps) - settled < steps / 4
