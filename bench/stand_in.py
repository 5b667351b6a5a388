"""Take PyTorch's CPU tensors down the path that a GPU's take, where there is no card."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from llvmlite import ir
from torch import distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from mge_syncbn.codegen import jit
from mge_syncbn.codegen.abi import ENTRY
from mge_syncbn.codegen.builder import I32, Code
from mge_syncbn.codegen.gpu.entry import DriverCalls, Function
from mge_syncbn.frontends.torch import launch, transports, wire
from mge_syncbn.runtime.kernel import Device

STREAM = 1 << 40


class IdleDriver:
    """A driver whose calls are native code that succeeds at once. No kernel runs."""

    multiprocessors = 132

    def __init__(self) -> None:
        code = Code(ir.Module(), ENTRY, I32)
        code.ret(code.constant(I32, 0))
        succeed = jit.load(code.function.module, ENTRY)
        self.calls = DriverCalls(1, succeed, succeed, succeed)

    def load(self, module: ir.Module, names: Sequence[str]) -> dict[str, Function]:
        return dict.fromkeys(names, Function(1, 2))

    def error(self, action: str, status: int) -> Exception:
        return RuntimeError(f"{action} failed with {status}")


@contextmanager
def with_an_absent_rank() -> Iterator[None]:
    """In a group of two whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def as_on_a_card(device: Device) -> Iterator[None]:
    """Kernels go to `device` with a stream, and messages over a wire that waits for no verdict."""
    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event)

    @functools.cache
    def bind(*arguments: Any) -> Any:
        bound = launch._Bound(*arguments)
        bound._gpu = "a card"
        return bound

    class GpuWire(wire.Wire):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.is_on_gpu = True

    with (
        mock.patch.multiple(
            launch, _bound=bind, _device=lambda *_: device, current_stream=lambda _: STREAM
        ),
        mock.patch.multiple(transports, Wire=GpuWire, open_mailbox=lambda *_: None),
        mock.patch.multiple(
            torch.cuda, current_stream=lambda *_: stream, is_current_stream_capturing=lambda: False
        ),
    ):
        yield
