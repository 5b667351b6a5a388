"""`mge_syncbn::step`: any operation as one op without a gradient, for whatever watches ops.

A compiled graph outlives the process in PyTorch's caches, so it names its operation by content.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mge_syncbn.frontends.recipes import operation_from
from mge_syncbn.frontends.torch import callers
from mge_syncbn.frontends.torch.launch import launch
from mge_syncbn.frontends.torch.memory import Allocator
from mge_syncbn.frontends.torch.native_op import LIBRARY
from mge_syncbn.frontends.torch.private import is_in_backward
from mge_syncbn.frontends.torch.transports import OverTorch, traced_transport
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call

# `updated` are the last operands. An op that exchanges claims to write its graph's
# `token`, so that no compiler moves it past another. PyTorch's ordered effects would do that too,
# but they break torch.compile(DistributedDataParallel(model)).
_PARAMETERS = (
    "str operation, Tensor[] operands, Tensor(a!)[] updated, Tensor(b!)? token, SymInt[] shape, "
    "int channel_groups, float[] numbers, str? group, int ranks, Tensor? caller"
)
# An op that writes its arguments cannot return a list. So there is an overload for each of these
# numbers of results, and empty tensors fill it up. No graph within the limits has more.
_COUNTS = (2, 3, 4, 5, 6, 8, 16, 128)


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Operation:
    return operation_from(*json.loads(name))


@functools.lru_cache(maxsize=1024)
def _made(operation: Operation) -> list[int]:
    """The slots that the op returns."""
    made = range(len(operation.operands), len(operation.slots))
    return [slot for slot in made if slot not in operation.updates]


def _filled_up(results: list[Tensor], count: int) -> tuple[Tensor, ...]:
    while len(results) < count:
        results.append(results[0].new_empty(0))
    return tuple(results)


def _run(
    count: int,
    name: str,
    operands: list[Tensor],
    updated: list[Tensor],
    token: Tensor | None,
    shape: list[int],
    channel_groups: int,
    numbers: list[float],
    group: str | None,
    ranks: int,
    caller: Tensor | None,
) -> tuple[Tensor, ...]:
    operation, transport = _named(name), traced_transport(group, ranks, operands[0].device)
    call = Call(tuple(shape), numbers, transport, callers.decode(caller), channel_groups)
    slots = launch(operation, call, operands + updated)
    return _filled_up([slots[slot] for slot in _made(operation)], count)


def _run_fake(count: int, name: str, operands: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    operation, (_, _, shape, channel_groups, *_) = _named(name), others
    allocator = Allocator(operation, operands, Call(shape, groups=channel_groups))
    return _filled_up([allocator.empty(operation.slots[slot]) for slot in _made(operation)], count)


for _count in _COUNTS:
    # Without the tag, Inductor would copy its convolutions' channels-last outputs back for us.
    _name, _results = f"step.of{_count}", ", ".join(["Tensor"] * _count)
    LIBRARY.define(f"{_name}({_PARAMETERS}) -> ({_results})", tags=[torch.Tag.flexible_layout])
    LIBRARY.impl(_name, functools.partial(_run, _count), "CompositeExplicitAutograd")
    torch.library.register_fake(f"mge_syncbn::{_name}", functools.partial(_run_fake, _count))


def count_batches(counter: Tensor, count: int) -> None:
    """As an op, it asks about checkpointing when its graph runs, not when that is traced."""
    if not is_in_backward():
        counter.add_(count)


LIBRARY.define("count_batches(Tensor(a!) counter, int count) -> ()")
LIBRARY.impl("count_batches", count_batches, "CompositeExplicitAutograd")
torch.library.register_fake("mge_syncbn::count_batches", lambda counter, count: None)

_tokens = WeakIdKeyDictionary()  # by their graph's anchor


def through_op(
    operation: Operation,
    call: Call,
    operands: Sequence[Tensor],
    *,
    group: str | None = None,
    anchor: Tensor | None = None,
    caller: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`launch`, as an op. A graph that is being traced brings the keywords.

    `anchor` is an input of that graph. Writing to it keeps an exchange whose results are unused.
    """
    transport, split = call.transport, len(operands) - len(operation.updates)
    if isinstance(transport, OverTorch) and group is None:
        group, caller = transport.name, callers.Caller(call.caller).encoded
    if anchor is not None and anchor not in _tokens:
        _tokens[anchor] = anchor.new_zeros(1)
    made, token = _made(operation), None if anchor is None else _tokens[anchor]
    count = next(count for count in _COUNTS if count >= len(made))
    results = getattr(torch.ops.mge_syncbn.step, f"of{count}")(
        json.dumps([operation.source.recipe, operation.path]),
        [*operands[:split]],
        [*operands[split:]],
        token,
        [*call.shape],
        call.groups,
        [*call.numbers],
        group,
        transport.size if transport else 1,
        caller,
    )
    slots = dict(enumerate(operands)) | dict(zip(made, results, strict=False))
    slots |= {slot: operands[operand] for slot, operand in operation.updates.items()}
    if anchor is not None and not (operation.order or operation.updates):
        anchor.copy_(token)
    return tuple(slots[slot] for slot in range(len(slots)))
