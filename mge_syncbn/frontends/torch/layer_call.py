"""From the descriptions of a layer's tensors to the call that computes it."""

import math
from collections.abc import Sequence
from functools import lru_cache

from mge_syncbn.frontends.torch.call import Call
from mge_syncbn.frontends.torch.site import locate
from mge_syncbn.layer import Description, Options, Prepared, prepare
from mge_syncbn.runtime.operation import Shape


def prepare_with_shapes(
    tensors: Sequence[Description | None], options: Options, ranks: int
) -> tuple[Prepared, list[Shape]]:
    """The operation, and the shapes of its operands and outputs."""
    prepared = prepare(tuple(tensors), options, ranks > 1)
    shapes = [tensor[0] for tensor in tensors if tensor is not None]
    return prepared, [*shapes, shapes[0], *(shapes[operand] for operand in prepared.updated)]


@lru_cache(maxsize=1024)
def layer_call(
    tensors: tuple[Description | None, ...],
    options: Options,
    strides: Shape,
    threads: int,
    ranks: int,
    overwrites_statistics: bool = False,
    may_overwrite_x: bool = False,
) -> Call:
    prepared, shapes = prepare_with_shapes(tensors, options, ranks)
    assert tensors[0] is not None
    shape, _, device = tensors[0]
    if options.training and ranks == 1 and math.prod(shape) == shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {shape}"
        )
    site = locate(shape, strides, device, threads, ranks, prepared.numbers)
    overwrites = dict(enumerate(prepared.updated, 1)) if overwrites_statistics else {}
    if may_overwrite_x and site.strides == strides:
        overwrites[0] = 0
    return Call(prepared.operation, site, shapes, shape[1], overwrites)
