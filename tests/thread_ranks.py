"""Ranks as threads of this process, for tests of plans that need no transport."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from mge_syncbn.comm.protocol import Delivery, text_of

HANG_SECONDS = 120


@dataclass
class ThreadRank:
    rank: int
    size: int
    barrier: threading.Barrier
    board: list
    labels: list = field(default_factory=list)  # of this rank's exchanges so far
    address = 0

    @property
    def delivery(self):
        return Delivery.SUM if self.size > 2 else Delivery.ROWS

    def gather(self, message, label=None):
        self.labels.append(label)
        self.board[self.rank] = (message, label)
        self.barrier.wait()
        assert len({(sent.shape, sent.dtype, why) for sent, why in self.board}) == 1
        gathered = np.concatenate([sent for sent, _ in self.board])
        self.barrier.wait()
        return gathered

    def exchange(self, message, label, rows):
        gathered = self.gather(message, text_of(label))
        return gathered if rows > 1 else sum(gathered.reshape(self.size, -1))

    def all_reduce(self, value):
        return sum(self.gather(np.asarray(value)[None]))


def on_threads(count, function):
    """`function(group)` of each rank, in rank order."""
    barrier, board = threading.Barrier(count, timeout=HANG_SECONDS), [None] * count

    def run(rank):
        try:
            return function(ThreadRank(rank, count, barrier, board))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(run, rank) for rank in range(count)]
    # The rank that failed first has the error worth seeing.
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]
