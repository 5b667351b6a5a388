"""Labelled messages as one float64 all-reduce of torch.distributed, whatever its back end.

A back end aborts or hangs when ranks bring different lengths. So every all-reduce has the length of
the longest message so far, on which all ranks agree, and a longer message first announces itself.
Its header holds digits of the label and their squares, whose sums show if all labels are equal.
"""

import functools
import hashlib
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from mge_syncbn.comm.protocol import text_of

FIRST_ROOM = 1 << 10  # float64 values
DIGITS = 3  # of 16 bits each, so that the sum of their squares is exact for two million ranks
HEADER = 2 + 2 * DIGITS  # the count of ranks that bring a message, its length, digits, squares
VERDICTS_AT_ONCE = 64


@functools.cache
def _header(label: bytes, length: int, device: torch.device) -> Tensor:
    digest = hashlib.blake2b(b"%d %b" % (length, label), digest_size=2 * DIGITS).digest()
    digits = memoryview(digest).cast("H").tolist()
    words = [1, length, *digits, *(digit * digit for digit in digits)]
    return torch.tensor(words, dtype=torch.float64, device=device)


def _is_unanimous(header: list[float]) -> bool:
    """Numbers are all equal just when their variance is zero."""
    count, _, *sums = map(int, header)
    return all(count * sums[DIGITS + k] == sums[k] ** 2 for k in range(DIGITS))


def _disagreement(group: Any, label: bytes | None) -> RuntimeError:
    """Every rank comes to the same verdict, so they can all meet to compare their labels."""
    labels: list[Any] = [None] * group.size()
    dist.all_gather_object(labels, label, group)
    present = {
        rank: each
        for rank, each in zip(dist.get_process_group_ranks(group), labels, strict=True)
        if each
    }
    own = dist.get_rank() if label else min(present)
    others = [rank for rank in present if text_of(present[rank]) != text_of(present[own])]
    cause = (
        f"rank {others[0]} is in {text_of(present[others[0]])}"
        if others
        else "another rank brings other tensors to it"
    )
    return RuntimeError(f"mge-syncbn: rank {own} is in {text_of(present[own])}, but {cause}")


class Wire:
    def __init__(self, device: torch.device) -> None:
        self._device, self.waits_for_verdicts = device, device.type == "cpu"
        self._zeros = torch.zeros(FIRST_ROOM, dtype=torch.float64, device=device)
        self._unread: list[tuple[bytes, Tensor]] = []
        self._on_their_way: tuple[tuple[bytes, ...], Tensor, Any] | None = None

    def exchange(self, group: Any, message: Tensor, label: bytes, rows: int) -> Tensor:
        if rows > 1:  # adding zeros is exact, so this gathers
            width, rank = len(message), group.rank()
            message = torch.constant_pad_nd(message, (rank * width, (rows - 1 - rank) * width))
        length = len(message)
        header = _header(label, length, self._device)
        if length > len(self._zeros):
            self._judge(group, label, self._add(group, header, self._zeros)[:HEADER].tolist())
            self._zeros = self._zeros.new_zeros(length)
        total = self._add(group, header, message, self._zeros[length:])
        headers, payload = total[:HEADER], total[HEADER : HEADER + length]
        if self.waits_for_verdicts:
            self._judge(group, label, headers.tolist())
            return payload
        return self._judge_later(group, label, header, headers, payload)

    def stand_in(self, group: Any) -> bool:
        """Add zeros to whatever the others bring, and say whether any brought something."""
        blank = self._zeros.new_zeros(HEADER)
        header = self._add(group, blank, self._zeros)[:HEADER].tolist()
        self._judge(group, None, header)
        count, lengths = map(int, header[:2])
        if lengths > count * len(self._zeros):
            self._zeros = self._zeros.new_zeros(lengths // count)
        return count > 0

    def _add(self, group: Any, *parts: Tensor) -> Tensor:
        joined = torch.cat(parts)
        dist.all_reduce(joined, group=group)
        return joined

    def _judge(self, group: Any, label: bytes | None, header: list[float]) -> None:
        if not _is_unanimous(header):
            raise _disagreement(group, label)

    def _judge_later(
        self, group: Any, label: bytes, header: Tensor, headers: Tensor, payload: Tensor
    ) -> Tensor:
        """On a GPU the host does not wait for a verdict: it reads a batch of them, a batch later.

        Meanwhile a mixed sum becomes NaN, which no running statistic takes.
        """
        if not torch.cuda.is_current_stream_capturing():
            self._unread.append((label, headers))
        if len(self._unread) == VERDICTS_AT_ONCE:
            (labels, tensors), self._unread = zip(*self._unread, strict=True), []
            copies = torch.stack(tensors).to("cpu", non_blocking=True)
            arrival = torch.cuda.current_stream(self._device).record_event()
            earlier, self._on_their_way = self._on_their_way, (labels, copies, arrival)
            if earlier:
                earlier[2].synchronize()
                for each, verdict in zip(earlier[0], earlier[1].tolist(), strict=True):
                    self._judge(group, each, verdict)
        return torch.where((headers == header * headers[0]).all(), payload, torch.nan)
