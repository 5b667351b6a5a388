"""How a PyTorch rank reaches its group: through a mailbox on one host, or torch.distributed."""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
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
        self._opened: Mailbox | Wire | None = None
        self.has_twin = False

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
    def way(self) -> Mailbox | Wire:
        if self._opened is None:
            with self._lock:
                group = functools.partial(_alive, self._group)
                self._opened = self._opened or self._open_mailbox() or Wire(group, self._device)
        return self._opened

    @property
    def address(self) -> int:
        return self.way.address

    @property
    def delivery(self) -> Delivery:
        return Delivery.ROWS if self.has_mailbox else Delivery.HEADED_SUM

    @property
    def has_mailbox(self) -> bool:
        return isinstance(self.way, Mailbox)

    def use_twin(self, twin: Any) -> None:
        """Send through a group of the same ranks, which keeps no order with other collectives."""
        assert isinstance(self.way, Wire)
        self.way.group, self.has_twin = functools.partial(_alive, weakref.ref(twin)), True

    def turn(self, label: bytes) -> AbstractContextManager[Any]:
        return self._lock

    def error(self) -> BaseException:
        return self.way.error()

    def stand_in(self) -> None:
        """Bring nothing to every exchange, until all ranks do."""
        is_needed = True
        while is_needed:
            with self._lock:
                is_needed = self.way.stand_in()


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
