"""The layer on MegEngine tensors."""

from functools import lru_cache

from megengine import Tensor
from megengine.core._imperative_rt.core2 import Tensor as RawTensor
from megengine.core.tensor import amp

from mge_syncbn.frontends.megengine.call import Call
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.placement import from_site, place, to_site
from mge_syncbn.frontends.megengine.routes import current_mode, device_for
from mge_syncbn.frontends.megengine.site import EAGER
from mge_syncbn.frontends.megengine.tensors import describe, format_of
from mge_syncbn.frontends.megengine.transports import communicator
from mge_syncbn.layer import ALONE, Description, Options, Prepared, check_options, prepare


@lru_cache(maxsize=1024)
def _prepare(
    tensors: tuple[Description | None, ...],
    options: Options,
    ranks: int,
    backend: str,
    mode: str,
    is_nhwc: bool,
) -> tuple[Prepared, Call]:
    x = tensors[0]
    assert x is not None
    device = device_for(x[2], backend, mode)
    prepared = prepare(tensors, options, ranks > 1, has_float64=device is not None)
    operation, numbers, _, shapes = prepared
    return prepared, place(operation, x, shapes, numbers, ranks, device, mode, is_nhwc)


def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    options: Options,
    group: AnyGroup,
    backend: str,
) -> Tensor:
    mode, momentum = current_mode(), None
    if isinstance(options.momentum, RawTensor):
        # Outside a trace its value is known, and can be checked like any number's.
        known = mode is EAGER and options.momentum.size == 1
        momentum = None if known else options.momentum
        options = options._replace(momentum=options.momentum.item() if known else None)
    if amp._enabled and residual is not None:
        residual = residual.astype(x.dtype)

    tensors = (x, residual, weight, bias, running_mean, running_var, momentum)
    described = (describe(x), *[None if t is None else describe(t) for t in tensors[1:]])
    peers = communicator(group) if options.training and group is not ALONE else None
    is_nhwc = format_of(x) == "nhwc"
    ranks = peers.size if peers else 1
    try:
        prepared, call = _prepare(described, options, ranks, backend, mode, is_nhwc)
    except TypeError:
        check_options(options)  # names a setting that the cache could not hash
        raise

    originals = [tensor for tensor in tensors if tensor is not None]
    operands = to_site(call, originals)
    y, *statistics = call(operands, operands[0], peers)
    for index, new in zip(prepared.updated, statistics, strict=True):
        old = originals[index]
        if operands[index] is not old:
            new.format = old.format
        old._reset(new)
    y = from_site(call, y) if is_nhwc else y
    return y.astype(amp._get_amp_low_prec_dtype()) if amp._enabled else y
