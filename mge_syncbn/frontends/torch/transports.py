"""How a PyTorch rank reaches its group: through a mailbox on one host, or torch.distributed."""

import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from mge_syncbn.comm.mailbox import Mailbox, exchange_function, open_mailbox
from mge_syncbn.frontends.torch.groups import group_named
from mge_syncbn.frontends.torch.private import timeout_of
from mge_syncbn.frontends.torch.wire import Wire


class OverTorch:
    """A group's `Transport` for the tensors of one device. Nothing is sent until it is used."""

    def __init__(self, group: Any, device: torch.device) -> None:
        # A strong reference would keep a destroyed group's threads and sockets.
        self._group, self._device = weakref.ref(group), device
        self.size: int = group.size()
        self.name: str = group.group_name
        self._lock = threading.RLock()
        self._twin: Any = None  # a group of the same ranks, for exchanges alone

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError(
                "the layer's process group has been destroyed since its forward pass"
            )
        return group

    @cached_property
    def _mailbox(self) -> Mailbox | None:
        group = self.group
        if self._device.type != "cpu" or "cpu:gloo" not in dist.get_backend_config(group):
            return None

        def gather(data: bytes) -> Sequence[bytes]:
            own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            rows = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(rows, own, group)
            return [bytes(row.tolist()) for row in rows]

        members = dist.get_process_group_ranks(group)
        if mailbox := open_mailbox(gather, exchange_function, group.rank(), members):
            mailbox.set_timeout(timeout_of(group, self._device).total_seconds())
        return mailbox

    @cached_property
    def _wire(self) -> Wire:
        return Wire(self._device)

    @cached_property
    def adds(self) -> bool:
        return self._mailbox is None

    @cached_property
    def address(self) -> int:
        return self._mailbox.address if self._mailbox else 0

    def turn(self, label: bytes) -> AbstractContextManager[Any]:
        return self._lock

    def error(self) -> BaseException:
        assert self._mailbox is not None
        return self._mailbox.error()

    def exchange(self, message: Tensor, label: bytes, rows: int) -> Tensor:
        with self._lock:
            return self._wire.exchange(self._twin or self.group, message, label, rows)

    def apart_from_gradients(self) -> "OverTorch":
        """Every rank calls this, so that exchanges need keep no order with other collectives."""
        if self._mailbox is None and self._twin is None:
            group = self.group
            self._twin = dist.new_group(
                dist.get_process_group_ranks(group),
                timeout_of(group, self._device),
                dist.get_backend(group),
                use_local_synchronization=self.size < dist.get_world_size(),
            )
        return self

    def stand_in(self) -> None:
        """Bring nothing to every exchange, until all ranks do."""
        is_needed = True
        while is_needed:
            with self._lock:
                mailbox = self._mailbox
                is_needed = mailbox.stand_in() if mailbox else self._wire.stand_in(self._twin)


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
