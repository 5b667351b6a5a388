"""The layer on MegEngine tensors."""

from megengine import Tensor
from megengine.core._imperative_rt.core2 import Tensor as RawTensor
from megengine.core.tensor import amp

from mge_syncbn.frontends.megengine.autodiff import apply
from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.placement import from_site, place, to_site
from mge_syncbn.frontends.megengine.routes import current_mode, device_for
from mge_syncbn.frontends.megengine.site import EAGER
from mge_syncbn.frontends.megengine.tensors import as_bytes, describe, format_of, latest_values
from mge_syncbn.frontends.megengine.transports import transport_for
from mge_syncbn.frontends.names import restart_counts
from mge_syncbn.ir.extents import MAX_NDIM
from mge_syncbn.layer import ALONE, Options, must_keep_input, prepare
from mge_syncbn.runtime.program import Call
from mge_syncbn.variants import BATCH_NORM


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
    caller: str = "",
    mask: Tensor | None = None,
) -> Tensor:
    mode, momentum = current_mode(), None
    if isinstance(options.momentum, RawTensor):
        # Outside a trace its value is known, and can be checked like any number's.
        known = mode is EAGER and options.momentum.size == 1
        momentum = None if known else options.momentum
        options = options._replace(momentum=options.momentum.item() if known else None)
    if amp._enabled and residual is not None:
        residual = residual.astype(x.dtype)

    tensors = (x, residual, mask, weight, bias, running_mean, running_var, momentum)
    like = shape, _, comp_node = describe(x)
    if len(shape) > MAX_NDIM:
        raise ValueError(f"expected up to {MAX_NDIM}-D input, got {len(shape)}-D input {shape}")
    described = [like, *[None if t is None else describe(t) for t in tensors[1:]]]
    device, is_local = device_for(comp_node, backend, mode), group is ALONE or not options.training
    transport = None if is_local else transport_for(group, str(comp_node), device)
    # A trace will meet other weights.
    keeps_input = options.is_invertible and (
        mode is not EAGER or must_keep_input(mask, weight, bias, latest_values, options, like[1])
    )
    has_float64 = device is not None
    operation, numbers = prepare(described, options, bool(transport), has_float64, keeps_input)

    shapes = [description[0] for description in described if description]
    shapes += [shape, *[shapes[index] for index in operation.updates.values()]]
    call, is_nhwc = Call(shape, numbers, transport, caller, options.groups), format_of(x) == "nhwc"
    restart_counts(call)
    placed = place(operation, call, like, shapes, device, mode, is_nhwc)
    originals = [tensor for tensor in tensors if tensor is not None]
    operands = to_site(placed, originals if mask is None else [*map(as_bytes, originals)])
    y, *statistics = apply(placed, call, operands, operands[0])
    for index, new in zip(operation.updates.values(), statistics, strict=True):
        old = originals[index]
        if operands[index] is not old:
            new.format = old.format
        old._reset(new)
    y = from_site(placed, y) if is_nhwc else y
    is_cast = amp._enabled and options.norm == BATCH_NORM  # the other stock norms are not
    return y.astype(amp._get_amp_low_prec_dtype()) if is_cast else y
