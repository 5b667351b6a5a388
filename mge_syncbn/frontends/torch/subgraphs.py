"""Users' subgraphs on PyTorch tensors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends.subgraphs import (
    Specialised,
    communicates,
    is_number,
    numbers_among,
    specialise,
)
from mge_syncbn.frontends.torch.call import Call
from mge_syncbn.frontends.torch.groups import communicator
from mge_syncbn.frontends.torch.modes import is_intercepted, needs_stock_ops
from mge_syncbn.frontends.torch.site import describe, locate
from mge_syncbn.layer import Description
from mge_syncbn.runtime.operation import Shape


@lru_cache(maxsize=1024)
def _prepare(
    record: Record,
    inputs: tuple[Description | None, ...],
    strides: tuple[Shape, ...],
    numbers: tuple[float, ...],
    threads: int,
    ranks: int,
) -> tuple[Specialised, Call | None]:
    special = specialise(record, inputs, ranks > 1)
    if special.operation is None:
        return special, None
    shapes, _, devices = zip(*filter(None, inputs), strict=True)
    full = (each for shape, each in zip(shapes, strides, strict=True) if shape == special.shape)
    first = next(full, (0,) * len(special.shape))
    site = locate(special.shape, first, devices[0], threads, ranks, numbers)
    return special, Call(special.operation, site, [*shapes, *special.result_shapes])


def _refuse_tracers(record: Record, tensors: Sequence[Tensor]) -> None:
    mode = needs_stock_ops(tuple(tensors))
    if any(each.is_infra_mode() for each in _get_current_dispatch_mode_stack()):
        mode = "torch.export, make_fx or fake tensors"
    if mode:
        raise RuntimeError(f"{record.name}: a subgraph cannot run under {mode}")


@torch.compiler.disable
def call_subgraph(record: Record, inputs: Sequence[Any], group: Any) -> tuple[Tensor, ...]:
    peers = communicator(group) if communicates(record) else None
    tensors = [value for value in inputs if not is_number(value)]
    if is_intercepted(tensors[0]):
        _refuse_tracers(record, tensors)
    special, call = _prepare(
        record,
        tuple(None if is_number(value) else describe(value) for value in inputs),
        tuple(tensor.stride() for tensor in tensors),
        numbers_among(inputs),
        torch.get_num_threads(),
        peers.size if peers else 1,
    )
    return special.arrange(
        call.run(tensors, peers) if call else [],
        lambda sizes, dtype: tensors[0].new_tensor(sizes, dtype=getattr(torch, dtype.value)),
    )
