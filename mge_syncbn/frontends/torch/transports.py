"""How a PyTorch rank reaches its group: through a mailbox on one host, or torch.distributed."""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from mge_syncbn.comm.mailbox import Mailbox, exchange_function, open_mailbox
from mge_syncbn.comm.protocol import Delivery
from mge_syncbn.frontends.torch.groups import group_named
from mge_syncbn.frontends.torch.private import timeout_of
from mge_syncbn.frontends.torch.roll_call import wait_for_everyone
from mge_syncbn.frontends.torch.wire import Wire


def _alive(reference: weakref.ref[Any]) -> Any:
    if (group := reference()) is None:
        raise RuntimeError("the layer's process group has been destroyed since its forward pass")
    return group


def _timeout(group: weakref.ref[Any], device: torch.device) -> float:
    return timeout_of(_alive(group), device).total_seconds()


class OverTorch:
    """A group's `Transport` for the tensors of one device. Nothing is sent until it is used."""

    def __init__(self, group: Any, device: torch.device) -> None:
        # A strong reference would keep a destroyed group's threads and sockets.
        self._group, self._device = weakref.ref(group), device
        self.size: int = group.size()
        self.name: str = group.group_name
        self._lock = threading.RLock()
        self._address: int | None = None
        self._mailbox: Mailbox | None = None
        # A group of the same ranks, so that exchanges need keep no order with other collectives.
        self.twin: Any = None

    @property
    def group(self) -> Any:
        return _alive(self._group)

    def _open_mailbox(self) -> Mailbox | None:
        group = self.group
        if self._device.type != "cpu" or "cpu:gloo" not in dist.get_backend_config(group):
            return None

        def gather(data: bytes) -> Sequence[bytes]:
            own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            rows = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(rows, own, group)
            return [bytes(row.tolist()) for row in rows]

        # A group's timeout can be changed, but reading it takes longer than an exchange.
        timeout = functools.partial(_timeout, self._group, self._device)
        wait_for_everyone(group, timeout())
        members = dist.get_process_group_ranks(group)
        if mailbox := open_mailbox(gather, exchange_function, group.rank(), members):
            mailbox.follow_timeout(timeout)
        return mailbox

    @property
    def address(self) -> int:
        if self._address is None:
            with self._lock:
                if self._address is None:
                    self._mailbox, self._wire = self._open_mailbox(), Wire(self._device)
                    self._address = self._mailbox.address if self._mailbox else 0
        return self._address

    @property
    def delivery(self) -> Delivery:
        return Delivery.ROWS if self.address else Delivery.SUM

    def turn(self, label: bytes) -> AbstractContextManager[Any]:
        return self._lock

    def error(self) -> BaseException:
        assert self._mailbox is not None
        return self._mailbox.error()

    def exchange(self, message: Tensor, label: bytes, rows: int) -> Tensor:
        with self._lock:
            return self._wire.exchange(self.twin or self.group, message, label, rows)

    def stand_in(self) -> None:
        """Bring nothing to every exchange, until all ranks do."""
        is_needed = True
        while is_needed:
            with self.turn(b""):
                mailbox = self._mailbox
                is_needed = mailbox.stand_in() if mailbox else self._wire.stand_in(self.twin)


_transports: weakref.WeakKeyDictionary[Any, dict[torch.device, OverTorch]]
_transports = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_transports.clear)  # a child must not write its parent's slots


def transport_for(group: Any, device: torch.device) -> OverTorch | None:
    """`group` comes from `live_group`."""
    if group is None:
        return None
    try:
        return _transports[group][device]
    except KeyError:
        transport = OverTorch(group, device)
        return _transports.setdefault(group, {}).setdefault(device, transport)


def traced_transport(name: str | None, ranks: int, device: torch.device) -> OverTorch | None:
    """For a graph, which holds its group's name and size."""
    transport = None if name is None else transport_for(group_named(name), device)
    if (found := transport.size if transport else 1) != ranks:
        raise RuntimeError(
            f"this graph was traced for {ranks} rank(s), but the layer's group now has {found}: "
            "compile or export after init_process_group"
        )
    return transport
