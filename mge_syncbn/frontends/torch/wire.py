"""Labelled messages as one float64 all-reduce of torch.distributed, whatever its back end.

A back end aborts or hangs when ranks bring different lengths. So every all-reduce has the length of
the longest message so far, on which all ranks agree, and a longer message first announces itself.

A message's header spells a digest of its label with +inf and -inf. Equal headers add up to the same
header and any others to NaN, so the largest word of the sum is the verdict.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from mge_syncbn.comm.verdicts import LateVerdicts, digest_of, disagreement

DIGEST_BITS = 61
FIRST_ROOM = 1 << 10  # float64 values
HEADER = 3 + DIGEST_BITS  # the count of ranks that bring a message, its length, +inf, the digest


@functools.cache
def _header(label: bytes, length: int, device: torch.device) -> Tensor:
    digest = int.from_bytes(digest_of(label, length), "little")
    spelled = [math.inf if digest >> k & 1 else -math.inf for k in range(DIGEST_BITS)]
    return torch.tensor([1, length, math.inf, *spelled], dtype=torch.float64, device=device)


def _disagreement(group: Any, label: bytes | None) -> RuntimeError:
    """Every rank comes to the same verdict, so they can all meet to compare their labels."""
    labels: list[Any] = [None] * group.size()
    dist.all_gather_object(labels, label, group)
    ranks = dist.get_process_group_ranks(group)
    return disagreement(dict(zip(ranks, labels, strict=True)), dist.get_rank())


def _fetch(verdicts: Sequence[Tensor]) -> Callable[[], list[float]]:
    copies = torch.cat([*verdicts]).to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(verdicts[0].device).record_event()

    def read() -> list[float]:
        arrival.synchronize()
        return copies.tolist()

    return read


class Wire:
    def __init__(self, device: torch.device) -> None:
        self._device, self.waits_for_verdicts = device, device.type == "cpu"
        self._make_room(FIRST_ROOM)
        self._verdicts: LateVerdicts[bytes] = LateVerdicts()

    def exchange(self, group: Any, message: Tensor, label: bytes, rows: int) -> Tensor:
        if rows > 1:  # adding zeros is exact, so this gathers
            width, rank = message.numel(), group.rank()
            message = torch.constant_pad_nd(message, (rank * width, (rows - 1 - rank) * width))
        length = message.numel()
        header = _header(label, length, self._device)
        if length > self._room:
            self._judge(group, label, self._add(group, header, self._zeros(self._room))[0])
            self._make_room(length)
        headers, total = self._add(group, header, message, self._zeros(self._room - length))[:2]
        if self.waits_for_verdicts:
            self._judge(group, label, headers)
            return total
        verdict = headers.amax(0, True)
        if not torch.cuda.is_current_stream_capturing():
            for earlier, found in self._verdicts.add(label, verdict, _fetch):
                if math.isnan(found):
                    raise _disagreement(group, earlier)
        # +inf leaves the sum as it is. A mixed sum becomes NaN, which no running statistic takes.
        return total.minimum(verdict)

    def stand_in(self, group: Any) -> bool:
        """Add zeros to whatever the others bring, and say whether any brought something."""
        headers, _ = self._add(group, self._zeros(HEADER), self._zeros(self._room))
        self._judge(group, None, headers)
        count, lengths = map(int, headers[:2].tolist())
        if lengths > count * self._room:
            self._make_room(lengths // count)
        return count > 0

    def _make_room(self, room: int) -> None:
        zeros = torch.zeros(room, dtype=torch.float64, device=self._device)
        self._room, self._zeros = room, functools.cache(lambda length: zeros[:length])

    def _add(self, group: Any, *parts: Tensor) -> tuple[Tensor, ...]:
        """Each part's sum over the ranks."""
        joined = torch.cat(parts)
        dist.all_reduce(joined, group=group)
        return joined.split_with_sizes([*map(Tensor.numel, parts)])

    def _judge(self, group: Any, label: bytes | None, headers: Tensor) -> None:
        if math.isnan(headers.max()):
            raise _disagreement(group, label)
