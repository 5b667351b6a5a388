"""A layer call's arguments, checked once for every front end and turned into an operation."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from mge_syncbn.choices import choice
from mge_syncbn.dsl.instantiate import Context
from mge_syncbn.ir.types import MAX_NDIM, Buffer, DType, Extent
from mge_syncbn.runtime.operation import Operation, operation_for
from mge_syncbn.stages import ACTIVATIONS, EPS_MODES, Centring, Variant, Weighting, layer_graph

# The tensors of a call, in the order that front ends pass them.
ROLES = {
    "x": Extent.FULL,
    "residual": Extent.FULL,
    "weight": Extent.CHANNEL,
    "bias": Extent.CHANNEL,
    "running_mean": Extent.CHANNEL,
    "running_var": Extent.CHANNEL,
    "momentum": Extent.SCALAR,
    "count": Extent.SCALAR,
}

ALONE: Any = object()  # the group of a layer whose statistics are local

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


class Prepared(NamedTuple):
    operation: Operation  # it takes the tensors that are present, and its first output is y
    numbers: tuple[float, ...]
    updated: tuple[int, ...]  # the operand that each further output replaces
    shapes: tuple[tuple[int, ...], ...]  # of the operands, then of the outputs


def _number(name: str, value: object, low: float, high: float, wanted: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return float(value)


def check_options(options: Options) -> Options:
    """The same options with one spelling each, and momentum as the weight of the new batch."""
    momentum, stats_mode = options.momentum, options.stats_mode
    if momentum is not None:
        momentum = _number("momentum", momentum, 0, 1, "between 0 and 1")
        momentum = momentum if options.momentum_weighs_new else 1 - momentum
    name = "identity" if options.activation is None else options.activation
    name = choice("activation", name, ACTIVATIONS)
    activation, param = ACTIVATIONS[name], options.activation_param
    param = activation.default_param if param is None else param
    param = _number("activation_param", param, -math.inf, math.inf, "finite")
    if options.is_invertible and (not activation.invert or (name != "identity" and param <= 0)):
        raise ValueError(
            f"activation {name!r} with activation_param={param} cannot be inverted: in-place ABN "
            "takes 'identity', or 'leaky_relu' or 'elu' with a positive activation_param"
        )
    return options._replace(
        momentum=momentum,
        momentum_weighs_new=True,
        eps=_number("eps", options.eps, 0, math.inf, "finite and not negative"),
        eps_mode=choice("eps_mode", options.eps_mode, EPS_MODES),
        activation=name,
        activation_param=param,
        stats_mode=None if stats_mode is None else choice("stats_mode", stats_mode, ("", "N")),
    )


def describe_extras(options: Options) -> str:
    """The settings that a stock layer lacks, for a module's repr."""
    extras = ("eps_mode", "activation", "activation_param", "stats_mode")
    values = {name: getattr(options, name) for name in extras}
    defaults = Options._field_defaults
    return "".join(f", {k}={value!r}" for k, value in values.items() if value != defaults[k])


def _check_tensor(role: str, tensor: Description, x: Description) -> Buffer:
    (shape, dtype, device), extent = tensor, ROLES[role]
    shape, x_shape = tuple(shape), tuple(x[0])
    try:
        checked = DType.of(dtype)
    except TypeError:
        checked = DType.BOOL
    if not checked.is_float and (role != "count" or checked is DType.BOOL):
        raise TypeError(f"{role} must have a floating-point dtype, not {dtype}")
    if device != x[2]:
        raise ValueError(f"{role} is on device {device}, but the input is on {x[2]}")
    if extent is Extent.FULL and shape != x_shape:
        raise ValueError(f"{role} has shape {shape}, but the input has shape {x_shape}")
    if extent is Extent.FULL and dtype != x[1]:
        raise TypeError(f"{role} has dtype {dtype}, but the input has dtype {x[1]}")
    if extent is Extent.SCALAR and math.prod(shape) != 1:
        raise ValueError(f"{role} must hold one value, but has shape {shape}")
    if extent is Extent.CHANNEL and not math.prod(shape) == max(shape, default=1) == x_shape[1]:
        raise ValueError(
            f"the input has {x_shape[1]} channels, but {role} has {math.prod(shape)} "
            f"(shapes {x_shape} and {shape})"
        )
    return Buffer(role, checked, extent)


def _check_input(shape: tuple[int, ...], options: Options, is_synchronized: bool) -> None:
    if not 2 <= len(shape) <= MAX_NDIM:
        raise ValueError(f"expected 2-D to {MAX_NDIM}-D input, got {len(shape)}-D input {shape}")
    if options.num_features not in (None, shape[1]):
        raise ValueError(
            f"the input has {shape[1]} channels, but the layer has {options.num_features}"
        )
    if shape[1] == 0:
        raise ValueError(f"the input has no channels: its shape is {shape}")
    if is_synchronized and options.stats_mode == "" and math.prod(shape) == 0:
        raise ValueError('stats_mode="" cannot weigh an empty batch: use stats_mode="N"')


@lru_cache(maxsize=1024)
def _operation(
    buffers: tuple[Buffer, ...], variant: Variant, context: Context, device: Any
) -> Operation:
    graph, recovery = layer_graph({b.name: b for b in buffers}, variant, context, device)
    return operation_for(graph, graph.name, recovery)


def check_tensors(
    tensors: Sequence[Description | None], options: Options, is_synchronized: bool
) -> dict[str, Buffer]:
    """A buffer for each tensor that is present. `tensors` follows `ROLES`, and may stop early."""
    present = {role: t for role, t in zip(ROLES, tensors, strict=False) if t is not None}
    _check_input(tuple(present["x"][0]), options, is_synchronized)
    buffers = {role: _check_tensor(role, tensor, present["x"]) for role, tensor in present.items()}
    if not options.training and not ("running_mean" in buffers and "running_var" in buffers):
        raise ValueError("running_mean and running_var are needed when training is false")
    if options.is_invertible and "residual" in buffers:
        raise ValueError("in-place ABN takes no residual: its output could not be inverted")
    return buffers


def prepare(
    tensors: Sequence[Description | None],
    options: Options,
    is_synchronized: bool,
    has_float64: bool = True,
) -> Prepared:
    """Nothing has run if this raises."""
    options, is_synchronized = check_options(options), is_synchronized and options.training
    buffers = check_tensors(tensors, options, is_synchronized)
    is_cumulative = options.momentum is None and "momentum" not in buffers
    updates = options.training and buffers.keys() & {"running_mean", "running_var"}
    if is_cumulative and updates and "count" not in buffers:
        raise TypeError("momentum must be a number, not None")

    weightings = {None: Weighting.VALUES, "": Weighting.EQUAL, "N": Weighting.BATCH}
    is_wide = any(b.dtype is DType.FLOAT64 and b.extent is Extent.FULL for b in buffers.values())
    variant = Variant(
        training=bool(options.training),
        eps_mode=options.eps_mode,
        activation=str(options.activation),
        weighting=weightings[options.stats_mode if is_synchronized else None],
        centring=Centring.MEAN
        if not has_float64
        else Centring.SAMPLE
        if is_wide
        else Centring.ZERO,
        is_invertible=options.is_invertible,
        is_cumulative=is_cumulative,
    )
    shapes, _, devices = zip(*filter(None, tensors), strict=True)
    context = Context(len(shapes[0]), shapes[0][1], is_synchronized)
    operation = _operation(tuple(buffers.values()), variant, context, devices[0])
    replaced = (output.name.removeprefix("new_") for output in operation.graph.outputs[1:])
    updated = tuple(map(list(buffers).index, replaced))
    return Prepared(
        operation,
        numbers=(options.eps, options.momentum or 0.0, options.activation_param or 0.0),
        updated=updated,
        shapes=(*shapes, shapes[0], *(shapes[operand] for operand in updated)),
    )
