"""The mailbox between real processes, with files in place of a library's gather."""

import itertools
import multiprocessing
import os
import random
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from mge_syncbn.comm import mailbox
from mge_syncbn.comm.mailbox import DESCRIPTOR, ROOM, exchange_function, open_mailbox
from mge_syncbn.comm.protocol import NativeExchange, make_label
from tests.ranks import HANG_SECONDS

LABEL = make_label("a layer")


class Rank:
    def __init__(self, folder, own, size):
        self.folder, self.own, self.size, self.rounds = folder, own, size, itertools.count()

    def gather(self, data):
        files = [self.folder / f"{k}.{n}" for n in [next(self.rounds)] for k in range(self.size)]
        (partial := self.folder / f"partial{self.own}").write_bytes(data)
        partial.rename(files[self.own])
        while not all(map(Path.exists, files)):
            time.sleep(0.005)
        return [file.read_bytes() for file in files]

    def open(self, seconds=HANG_SECONDS):
        self.box = open_mailbox(self.gather, exchange_function, self.own, range(10, 10 + self.size))
        if self.box:
            self.box.set_timeout(seconds)
            self.function = NativeExchange(exchange_function())
        return self.box

    def exchange(self, message, label=LABEL):
        rows = bytes(len(message) * self.size + 2)  # two more, so that Python shares it with nobody
        if self.function(self.box.address, label, message, rows, len(message), self.size):
            raise self.box.error()
        return rows[:-2]


def _report(results, function, rank):
    try:
        results[rank.own].send(function(rank))
    except BaseException as error:
        results[rank.own].send(error)


@pytest.fixture
def on_processes(tmp_path):
    def run(size, function):
        """Each rank's result or exception, or None if it died."""
        exchange_function()
        context = multiprocessing.get_context("fork")
        readers, writers = zip(*(context.Pipe(False) for _ in range(size)), strict=True)
        ranks = [Rank(tmp_path, own, size) for own in range(size)]
        processes = [context.Process(target=_report, args=(writers, function, r)) for r in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join(HANG_SECONDS)
            process.kill()
        return [reader.recv() if reader.poll() else None for reader in readers]

    return run


@pytest.mark.parametrize(("size", "count"), [(2, 1_000_000), (3, 10_000), (8, 2_000)])
def test_random_lengths_and_stalls_never_mix_messages(on_processes, size, count):
    pool = np.random.default_rng(0).bytes(3 * ROOM)

    def work(rank):
        rank.open()
        shared, own = random.Random(0).random, random.Random(rank.own).random
        for _ in range(count):
            length = int(shared() * (2.5 * ROOM if shared() < 1e-3 else 600))
            starts = [int(shared() * 1000) for _ in range(size)]
            messages = [pool[start : start + length] for start in starts]
            if own() < 1e-3:
                time.sleep(own() ** 30 / 30)
            assert rank.exchange(messages[rank.own]) == b"".join(messages)
        return "right"

    assert on_processes(size, work) == ["right"] * size


def test_ranks_that_disagree_all_hear_of_it_and_can_go_on(on_processes):
    def work(rank):
        rank.open()
        errors = []
        for message, label in ((b"abc", make_label("another layer")), (bytes(2 * ROOM), LABEL)):
            with pytest.raises(RuntimeError) as raised:
                rank.exchange(*(message, label) if rank.own == 2 else [b"abc"])
            errors.append(str(raised.value))
        return errors, rank.exchange(b"%d" % rank.own)

    (first, joined), _, (last, _) = on_processes(3, work)
    assert joined == b"012"
    assert first == [
        "mge-syncbn: rank 10 is in a layer, but rank 12 is in another layer",
        "mge-syncbn: rank 10 is in a layer, but rank 12 brings other tensors to it",
    ]
    assert last[0] == "mge-syncbn: rank 12 is in another layer, but rank 10 is in a layer"


def test_a_killed_rank_is_named_even_while_its_child_lives(on_processes):
    def work(rank):
        rank.open()
        if rank.own == 1:
            if os.fork() == 0:
                time.sleep(1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        rank.exchange(b"x")

    before = set(os.listdir("/dev/shm"))
    error, killed = on_processes(2, work)
    assert "rank 10 is in a layer, but rank 11 died" in str(error) and killed is None
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "syncbn" in name]


def test_an_absent_rank_is_named_at_the_timeout_and_then_learns_of_it(on_processes):
    def work(rank):
        rank.open(0.2)
        errors = []
        if rank.own == 1:
            rank.gather(b"")
            rank.exchange(b"x")  # rank 0 had published this one
        for _ in range(2):
            with pytest.raises(RuntimeError) as raised:
                rank.exchange(b"x")
            errors.append(str(raised.value))
        if rank.own == 0:
            rank.gather(b"")
        return errors

    (late, again), (left, _) = on_processes(2, work)
    assert "rank 11 did not come within 0.2 s" in late
    assert "an earlier exchange was abandoned" in again
    assert "rank 10 died or left" in left


def test_ctrl_c_ends_the_wait(on_processes):
    def work(rank):
        rank.open()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            if rank.own == 0:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                rank.exchange(b"x")
        finally:
            rank.gather(b"")

    assert isinstance(on_processes(2, work)[0], KeyboardInterrupt)


def test_the_memory_is_private_and_has_no_name(on_processes):
    def work(rank):
        status = os.fstat(rank.open().words[DESCRIPTOR])
        return stat.S_IMODE(status.st_mode), status.st_nlink

    assert on_processes(2, work) == [(0o600, 0)] * 2


@pytest.mark.parametrize("step", ["_create", "_accept"])
def test_if_one_rank_cannot_have_it_none_does(on_processes, step):
    def work(rank):
        if rank.own == (0 if step == "_create" else 2):
            mock.patch.object(mailbox, step, side_effect=PermissionError).start()
        return rank.open() is None

    assert on_processes(3, work) == [True] * 3


def test_an_invitation_opens_nothing_but_its_own_memory(tmp_path):
    with open(tmp_path / "another file", "w") as other, pytest.raises(FileNotFoundError):
        mailbox._accept(mailbox._INVITATION.pack(os.getpid(), other.fileno(), b"0" * 32))


def test_a_group_that_only_pretends_gets_none():
    assert open_mailbox(lambda data: [data, data], exchange_function, 0, [0, 1]) is None
