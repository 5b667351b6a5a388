"""A layer call's arguments, checked once for every front end and turned into an operation."""

import json
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from mge_syncbn.activations import ACTIVATIONS
from mge_syncbn.choices import choice
from mge_syncbn.codegen.jit import compiling
from mge_syncbn.dsl.instantiate import Context
from mge_syncbn.inversion import gives_input_back
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.interpreter import Array
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.runtime.operation import Operation, Source
from mge_syncbn.stages import EPS_MODES
from mge_syncbn.variants import BATCH_NORM, Centring, Variant, Weighting, layer_graph

# The tensors of a call, in the order that front ends pass them.
ROLES = {
    "x": Extent.FULL,
    "residual": Extent.FULL,
    "mask": Extent.POSITION,
    "weight": Extent.CHANNEL,
    "bias": Extent.CHANNEL,
    "running_mean": Extent.CHANNEL,
    "running_var": Extent.CHANNEL,
    "momentum": Extent.SCALAR,
    "count": Extent.SCALAR,
}

ALONE: Any = object()  # the group of a layer whose statistics are local

NO_HIGHER_ORDER = (
    "in-place ABN has no second-order gradients, because it does not keep its input: "
    "use SyncBatchNorm with an activation"
)

Description = tuple[tuple[int, ...], Hashable, Hashable]  # a tensor's shape, dtype and device


class Options(NamedTuple):
    """A call's settings, as the user wrote them."""

    training: bool
    momentum: float | None  # None: the `momentum` tensor, or else the average over `count`
    eps: float
    eps_mode: str = "additive"
    activation: str | None = None
    activation_param: float | None = None
    stats_mode: str | None = None  # set by the naive layer
    is_invertible: bool = False
    momentum_weighs_new: bool = False  # PyTorch's meaning
    num_features: int | None = None
    norm: str = BATCH_NORM
    groups: int = 1  # of a group norm


class Prepared(NamedTuple):
    operation: Operation  # it takes the tensors that are present, and its first output is y
    numbers: tuple[float, ...]


def _number(name: str, value: Any, low: float, high: float, wanted: str) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return float(value)


def _numbers(options: Options, activation: str) -> tuple[float, float, float]:
    """eps, momentum as the weight of the new batch, and the parameter of `activation`."""
    eps, momentum, param = options.eps, options.momentum, options.activation_param
    if not (type(eps) is float and 0 <= eps < math.inf):
        eps = _number("eps", eps, 0, math.inf, "finite and not negative")
    if momentum is None:
        momentum = 0.0
    else:
        if not (type(momentum) is float and 0 <= momentum <= 1):
            momentum = _number("momentum", momentum, 0, 1, "between 0 and 1")
        momentum = momentum if options.momentum_weighs_new else 1 - momentum
    if param is None:
        return eps, momentum, ACTIVATIONS[activation].default_param
    param = _number("activation_param", param, -math.inf, math.inf, "finite")
    if options.is_invertible and activation != "identity" and param <= 0:
        raise _not_invertible(activation, param)
    return eps, momentum, param


def _not_invertible(activation: str, param: float | None = None) -> ValueError:
    given = "" if param is None else f" with activation_param={param}"
    return ValueError(
        f"activation {activation!r}{given} cannot be inverted: in-place ABN takes 'identity', or "
        "'leaky_relu' or 'elu' with a positive activation_param"
    )


def _spellings(options: Options) -> tuple[str, str, str | None]:
    """Of eps_mode, the activation and stats_mode."""
    activation = "identity" if options.activation is None else options.activation
    activation, stats_mode = choice("activation", activation, ACTIVATIONS), options.stats_mode
    if options.is_invertible and not ACTIVATIONS[activation].invert:
        raise _not_invertible(activation)
    stats_mode = None if stats_mode is None else choice("stats_mode", stats_mode, ("", "N"))
    return choice("eps_mode", options.eps_mode, EPS_MODES), activation, stats_mode


def check_options(options: Options) -> Options:
    """The same options with one spelling each, and momentum as the weight of the new batch."""
    eps_mode, activation, stats_mode = _spellings(options)
    eps, momentum, param = _numbers(options, activation)
    if not isinstance(options.groups, Integral) or options.groups < 1:
        raise ValueError(f"num_groups must be a positive integer, not {options.groups!r}")
    return options._replace(
        momentum=None if options.momentum is None else momentum,
        momentum_weighs_new=True,
        eps=eps,
        eps_mode=eps_mode,
        activation=activation,
        activation_param=param,
        stats_mode=stats_mode,
    )


def describe_extras(options: Options) -> str:
    """The settings that a stock layer lacks, for a module's repr."""
    extras = ("eps_mode", "activation", "activation_param", "stats_mode")
    values = {name: getattr(options, name) for name in extras}
    defaults = Options._field_defaults
    return "".join(f", {k}={value!r}" for k, value in values.items() if value != defaults[k])


def _check_input(shape: tuple[int, ...], options: Options, is_synchronized: bool) -> None:
    if len(shape) < 2:
        raise ValueError(f"expected input of shape (N, C, ...), got {len(shape)}-D input {shape}")
    if options.num_features not in (None, shape[1]):
        raise ValueError(
            f"the input has {shape[1]} channels, but the layer has {options.num_features}"
        )
    if shape[1] == 0:
        raise ValueError(f"the input has no channels: its shape is {shape}")
    if shape[1] % options.groups:
        raise ValueError(
            f"the input's {shape[1]} channels do not fall into {options.groups} groups"
        )
    if is_synchronized and options.stats_mode == "" and math.prod(shape) == 0:
        raise ValueError('stats_mode="" cannot weigh an empty batch: use stats_mode="N"')


def check_tensors(
    tensors: Sequence[Description | None], options: Options, is_synchronized: bool
) -> None:
    """Their shapes and devices. `tensors` follows `ROLES`, and may stop early."""
    assert tensors[0] is not None
    x_shape, x_device = tuple(tensors[0][0]), tensors[0][2]
    _check_input(x_shape, options, is_synchronized)
    for (role, extent), tensor in zip(ROLES.items(), tensors, strict=False):
        if tensor is None:
            continue
        shape, device = tuple(tensor[0]), tensor[2]
        if device != x_device:
            raise ValueError(f"{role} is on device {device}, but the input is on {x_device}")
        if extent is Extent.FULL:
            if shape != x_shape:
                raise ValueError(f"{role} has shape {shape}, but the input has shape {x_shape}")
        elif extent is Extent.POSITION:
            forms = (x_shape[0], 1, *x_shape[2:]), (x_shape[0], *x_shape[2:])
            if shape != forms[0] and shape != forms[1]:
                raise ValueError(f"{role} must have shape {forms[0]} or {forms[1]}, not {shape}")
        elif extent is Extent.SCALAR:
            if math.prod(shape) != 1:
                raise ValueError(f"{role} must hold one value, but has shape {shape}")
        elif not math.prod(shape) == max(shape, default=1) == x_shape[1]:
            raise ValueError(
                f"the input has {x_shape[1]} channels, but {role} has {math.prod(shape)} "
                f"(shapes {x_shape} and {shape})"
            )


def _buffer(role: str, dtype: Hashable, x_dtype: Hashable) -> Buffer:
    checked: DType | None
    try:
        checked = DType.of(dtype, may_be_mask=role == "mask")
    except TypeError:
        checked = None
    if role == "mask" and checked is not DType.BOOL:
        raise TypeError(f"mask must have dtype bool, not {dtype}")
    if checked is None or not (checked.is_float or role in ("count", "mask")):
        raise TypeError(f"{role} must have a floating-point dtype, not {dtype}")
    if ROLES[role] is Extent.FULL and dtype != x_dtype:
        raise TypeError(f"{role} has dtype {dtype}, but the input has dtype {x_dtype}")
    return Buffer(role, checked, ROLES[role])


def buffers_for(dtypes: Sequence[Hashable], options: Options) -> dict[str, Buffer]:
    """A buffer for each role that has a dtype, once the roles and dtypes are found to fit."""
    present = ((role, each) for role, each in zip(ROLES, dtypes, strict=False) if each is not None)
    buffers = {role: _buffer(role, dtype, dtypes[0]) for role, dtype in present}
    statistics = [role for role in ("running_mean", "running_var") if role in buffers]
    if not options.training and len(statistics) < 2:
        raise ValueError("running_mean and running_var are needed when training is false")
    if options.is_invertible and "residual" in buffers:
        raise ValueError("in-place ABN takes no residual: its output could not be inverted")
    is_weighed = options.momentum is not None or "momentum" in buffers or "count" in buffers
    if options.training and statistics and not is_weighed:
        raise TypeError("momentum must be a number, not None")
    return buffers


@lru_cache(maxsize=1024)
def layer_operation(
    norm: str,
    training: bool,
    lacks_momentum: bool,
    eps_mode: str,
    activation: str | None,
    stats_mode: str | None,
    is_invertible: bool,
    is_synchronized: bool,
    has_float64: bool,
    keeps_input: bool,
    *dtypes: Hashable,
) -> tuple[Operation, str]:
    """The operation, and its activation's name. The arguments are all that changes the code."""
    momentum = None if lacks_momentum else 0.0
    options = Options(training, momentum, 0, eps_mode, activation, None, stats_mode, is_invertible)
    (eps_mode, activation, stats_mode), buffers = _spellings(options), buffers_for(dtypes, options)
    x_dtype, stats_mode = buffers["x"].dtype, stats_mode if is_synchronized else None
    of_float64 = Centring.MEAN if "mask" in buffers else Centring.SAMPLE
    centring = of_float64 if x_dtype is DType.FLOAT64 else Centring.ZERO
    variant = Variant(
        norm=norm,
        training=bool(training),
        eps_mode=eps_mode,
        activation=activation,
        weighting={None: Weighting.VALUES, "": Weighting.EQUAL, "N": Weighting.BATCH}[stats_mode],
        centring=centring if has_float64 else Centring.MEAN,
        is_invertible=bool(is_invertible),
        is_cumulative=lacks_momentum and "momentum" not in buffers,
    )

    settings = [norm, variant.training, lacks_momentum, eps_mode, activation, stats_mode]
    settings += [variant.is_invertible, is_synchronized, has_float64, keeps_input]
    names = (buffers[role].dtype if role in buffers else None for role in ROLES)
    # Fusion may differ between ranks, so a label says nothing of the activation or the residual.
    traits = [x_dtype.value, *["in place"] * variant.is_invertible]
    traits += ["eps_mode='max'"] * (eps_mode == "max") + ["portable"] * (not has_float64)
    traits += [f"{stats_mode=}"] * (stats_mode is not None)
    with compiling:
        # The graph holds no size, so it may be spelled for any number of axes and channels.
        graph, recovery = layer_graph(buffers, variant, Context(4, 2, is_synchronized), None)
        recovery = () if keeps_input else recovery
        source = Source(
            json.dumps(["layer", *settings, *names]),
            ", ".join([graph.name, *traits]),
            refusal=NO_HIGHER_ORDER if variant.is_invertible else "",
        )
        updates = {new: buffers[new.name.removeprefix("new_")] for new in graph.outputs[1:]}
        return Operation(graph, source, updates=updates, recovery=recovery), activation


def must_keep_input(
    mask: Any,
    weight: Any,
    bias: Any,
    values_of: Callable[[Any], Array | None],
    options: Options,
    dtype: Any,
) -> bool:
    """For in-place ABN. `values_of` gives None for what is not known."""
    if mask is not None:
        return True  # padding need not be finite
    parameters = weight, bias
    values = [None if parameter is None else values_of(parameter) for parameter in parameters]
    if any(v is None and p is not None for v, p in zip(values, parameters, strict=True)):
        return True
    _, activation, _ = _spellings(options)
    eps, _, param = _numbers(options, activation)
    return not gives_input_back(values[0], values[1], eps, activation, param, DType.of(dtype))


def prepare_unchecked(
    dtypes: Sequence[Hashable],
    options: Options,
    is_synchronized: bool,
    has_float64: bool = True,
    keeps_input: bool = False,
) -> tuple[Operation, tuple[float, ...]]:
    """For a caller that knows that the shapes and devices pass `check_tensors`."""
    training, momentum, _, eps_mode, activation, _, stats_mode, is_invertible, _, _, norm, _ = (
        options
    )
    try:
        operation, activation = layer_operation(
            norm,
            training,
            momentum is None,
            eps_mode,
            activation,
            stats_mode,
            is_invertible,
            is_synchronized,
            has_float64,
            keeps_input,
            *dtypes,
        )
    except TypeError:
        check_options(options)  # names a setting that the cache could not hash
        raise
    return operation, _numbers(options, activation)


def prepare(
    tensors: Sequence[Description | None],
    options: Options,
    is_synchronized: bool,
    has_float64: bool = True,
    keeps_input: bool = False,
) -> Prepared:
    """Nothing has run if this raises."""
    is_synchronized = bool(is_synchronized and options.training)
    check_tensors(tensors, options, is_synchronized)
    dtypes = [tensor and tensor[1] for tensor in tensors]
    return Prepared(*prepare_unchecked(dtypes, options, is_synchronized, has_float64, keeps_input))
