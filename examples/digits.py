"""Train a small conv net on scikit-learn's handwritten digits: two ranks, two images on each.

Run it with `make demo`. Started alone, it starts its own ranks, and then times the layer.
"""

import argparse
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

# MegEngine turns subnormal numbers off, which scikit-learn warns about if it loads later.
# isort: split
import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine.autodiff import GradManager
from megengine.optimizer import SGD
from numpy.typing import NDArray
from tqdm import tqdm

import mge_syncbn.distributed as dist
from mge_syncbn.module import SyncBatchNorm

RANKS, BATCH_PER_RANK = 2, 2
COMPARED_STEPS = 5
TIMED_SHAPE = (32, 64, 56, 56)  # a layer of ResNet-50

mge.set_default_device("cpu0")
mge.set_log_level(logging.ERROR)  # it warns when ranks share cores
digits = load_digits()
images = (digits.images[:, None] / 16).astype("float32")
train_images, test_images, train_labels, test_labels = train_test_split(
    images, digits.target.astype("int32"), test_size=0.2, random_state=0
)


def make_model(norm: Callable[[int], M.Module]) -> M.Module:
    mge.random.seed(0)

    def block(inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> M.Module:
        conv = M.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
        return M.Sequential(conv, norm(outputs), M.ReLU())

    # 8×8, 4×4, 1×1: the last norm has one value per image, so it needs the other rank's most.
    blocks = block(1, 16, 3, 1, 1), block(16, 32, 3, 2, 1), block(32, 64, 4, 1, 0)
    return M.Sequential(*blocks, M.Conv2d(64, 10, 1, bias=False))


def batches() -> Iterator[NDArray[np.int64]]:
    """Endless indices of training images, one row for each rank. All ranks draw the same."""
    random = np.random.default_rng(0)
    while True:
        yield random.choice(len(train_images), (RANKS, BATCH_PER_RANK), replace=False)


def training(model: M.Module, is_parallel: bool = True) -> Iterator[float]:
    """Take SGD steps, on this rank's share or on the joined batch, and yield the joined loss."""
    callbacks = []
    if is_parallel:
        dist.bcast_list_(model.tensors())
        callbacks = [dist.make_allreduce_cb("mean")]
    manager = GradManager().attach(model.parameters(), callbacks=callbacks)
    optimizer = SGD(model.parameters(), lr=0.003, momentum=0.9)
    for batch in batches():
        chosen = batch[dist.get_rank()] if is_parallel else batch.ravel()
        with manager:
            logits = F.flatten(model(mge.Tensor(train_images[chosen])), 1)
            loss = F.loss.cross_entropy(logits, mge.Tensor(train_labels[chosen]))
            manager.backward(loss)
        optimizer.step().clear_grad()
        yield mean_over_ranks(loss.item()) if is_parallel else loss.item()


def mean_over_ranks(value: float) -> float:
    from mpi4py import MPI  # importing it starts MPI, which only the ranks should do

    return MPI.COMM_WORLD.allreduce(value) / RANKS


def accuracy(model: M.Module) -> float:
    model.eval()
    guesses = model(mge.Tensor(test_images)).numpy().argmax(axis=1).ravel()
    return float(np.mean(guesses == test_labels))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def compare_losses() -> None:
    together = training(make_model(SyncBatchNorm))
    alone = training(make_model(M.BatchNorm2d), is_parallel=False)
    say(f"\nStep   {RANKS} ranks, our layer   one process, joined batch, stock BatchNorm2d")
    for step, ours, stock in zip(range(1, COMPARED_STEPS + 1), together, alone, strict=False):
        say(f"{step:4}   {ours:18.5f}   {stock:11.5f}")
        if not np.isclose(ours, stock, rtol=1e-3):
            sys.exit("the losses differ")
    say("The losses are equal.\n")


def compare_accuracy(steps: int) -> None:
    results = []
    for name, norm in ("synchronized (ours)", SyncBatchNorm), ("local (stock)", M.BatchNorm2d):
        model = make_model(norm)
        losses = islice(training(model), steps)
        with tqdm(losses, f"{name:19}", steps, ncols=90, disable=dist.get_rank() > 0) as bar:
            for loss in bar:
                bar.set_postfix_str(f"loss {loss:.2f}", refresh=False)
        results.append(f"  {name:19} {accuracy(model):6.1%}")
    say("\n".join([f"\nTest accuracy with {BATCH_PER_RANK} images on each rank", *results]))


def milliseconds(layer: M.Module) -> float:
    random = np.random.default_rng(0)
    x, dy = (mge.Tensor(random.standard_normal(TIMED_SHAPE, "float32")) for _ in range(2))
    manager, times = GradManager().attach([x, *layer.parameters()]), []
    for _ in range(25):  # the first few also pay for memory that the process has never touched
        x.grad = None
        start = time.perf_counter()
        with manager:
            manager.backward(layer(x), dy)
        mge._full_sync()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare_time() -> None:
    ours, stock = (milliseconds(norm(TIMED_SHAPE[1])) for norm in (SyncBatchNorm, M.SyncBatchNorm))
    say(f"\nForward + backward of one layer on {'×'.join(map(str, TIMED_SHAPE))}, in one process")
    say(f"  ours  {ours:6.1f} ms\n  stock {stock:6.1f} ms, {stock / ours:.1f}× as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="of each training run")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    if dist.get_world_size() == RANKS:
        compare_losses()
        compare_accuracy(steps)
    elif dist.get_world_size() == 1:
        launcher = [sys.executable, "-m", "mge_syncbn", "run", "-n", str(RANKS)]
        if status := subprocess.call([*launcher, *sys.argv]):
            sys.exit(status)
        compare_time()
    else:
        parser.error(f"this example is for {RANKS} ranks")


if __name__ == "__main__":
    main()
