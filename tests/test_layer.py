"""Checking a layer call, and the options that the mathematics takes at run time."""

import math

import numpy as np
import pytest

from mge_syncbn.ir.extents import Layout
from mge_syncbn.layer import ROLES, Options, check_options, prepare
from tests.calls import InterpretedCall, prepare_layer

X = ((4, 3, 5), "float32", "cpu")
CHANNELS = ((3,), "float32", "cpu")
STATISTICS = {"running_mean": CHANNELS, "running_var": CHANNELS}
DEFAULTS = Options(training=True, momentum=0.9, eps=1e-5)


def prepared(tensors=None, is_synchronized=False, **options):
    tensors = {"x": X} | (tensors or {})
    return prepare(tuple(map(tensors.get, ROLES)), DEFAULTS._replace(**options), is_synchronized)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"eps": -1e-5}, ValueError, "eps must be finite and not negative"),
        ({"eps": math.nan}, ValueError, "eps must be"),
        ({"eps": math.inf}, ValueError, "eps must be"),
        ({"eps": "1e-5"}, TypeError, "eps must be a number, not str"),
        ({"momentum": 1.5}, ValueError, "momentum must be between 0 and 1"),
        ({"momentum": -0.1}, ValueError, "momentum must be between 0 and 1"),
        ({"eps_mode": "min"}, ValueError, "unknown eps_mode 'min'.*'additive', 'max'"),
        ({"activation": "swirl"}, ValueError, "unknown activation 'swirl'"),
        ({"activation_param": math.nan}, ValueError, "activation_param must be finite"),
        ({"stats_mode": "C"}, ValueError, "unknown stats_mode"),
        ({"is_invertible": True, "activation": "relu"}, ValueError, "cannot be inverted"),
        ({"is_invertible": True, "activation": "elu", "activation_param": 0}, ValueError, "invert"),
        ({"num_features": 1}, ValueError, "input has 3 channels, but the layer has 1"),
        ({"training": False}, ValueError, "running_mean and running_var are needed"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        prepared(**options)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ({"x": ((3,), "float32", "cpu")}, ValueError, "got 1-D"),
        ({"x": ((2, 0), "float32", "cpu")}, ValueError, "no channels"),
        ({"x": ((2, 3), "int32", "cpu")}, TypeError, "x must have a floating-point dtype"),
        ({"bias": ((3,), "complex64", "cpu")}, TypeError, "bias must have a floating-point"),
        ({"weight": ((1,), "float32", "cpu")}, ValueError, "3 channels, but weight has 1"),
        ({"running_var": ((3, 3), "float32", "cpu")}, ValueError, "running_var has 9"),
        ({"weight": ((3,), "float32", "gpu0")}, ValueError, "weight is on device gpu0"),
        ({"residual": ((4, 3, 1), "float32", "cpu")}, ValueError, "residual has shape"),
        ({"residual": ((4, 3, 5), "float16", "cpu")}, TypeError, "residual has dtype float16"),
        ({"momentum": CHANNELS}, ValueError, "momentum must hold one value"),
    ],
)
def test_bad_tensors(tensors, error, message):
    with pytest.raises(error, match=message):
        prepared(tensors)


def test_bad_combinations():
    with pytest.raises(ValueError, match="takes no residual"):
        prepared({"residual": X}, is_invertible=True)
    with pytest.raises(TypeError, match="momentum must be a number, not None"):
        prepared(STATISTICS, momentum=None)
    with pytest.raises(ValueError, match="cannot weigh an empty batch"):
        prepared({"x": ((0, 3), "float32", "cpu")}, is_synchronized=True, stats_mode="")


def test_checking_options_twice_changes_nothing():
    once = check_options(DEFAULTS._replace(eps_mode="MAX", activation="Leaky_ReLU"))
    assert (once.eps_mode, once.activation, once.activation_param) == ("max", "leaky_relu", 0.01)
    assert check_options(once) == once


def test_sizes_and_numbers_are_no_part_of_the_operation():
    other = {"x": ((9, 64, 7, 7), "float32", "cpu"), "weight": ((1, 64, 1, 1), "float32", "cpu")}
    assert (
        prepared({"weight": CHANNELS}).operation is prepared(other, eps=0.1, momentum=0).operation
    )


def updates(x, extra=None, dtype="float32", **options):
    """The new running mean, running variance and count, if any."""
    tensors = {"x": np.float32(x).reshape(-1, 1), "running_mean": np.zeros(1, dtype)}
    tensors |= {"running_var": np.ones(1, dtype)} | (extra or {})
    layer = prepare_layer(tensors, **options)
    operands = [tensors[buffer.name] for buffer in layer.operation.operands]
    call = InterpretedCall(tensors["x"].shape, Layout.CHANNELS_LAST, layer.numbers)
    _, *outputs = call.run(layer.operation, operands)[layer.operation.outputs]
    for index, output in zip(layer.operation.updates.values(), outputs, strict=True):
        operands[index] = output
    return [array.item() for array in operands[1:]]


def test_each_meaning_of_momentum():
    assert updates([1, 3], momentum=0.9) == pytest.approx([0.2, 1.1])
    assert updates([1, 3], momentum=0.9, momentum_weighs_new=True) == pytest.approx([1.8, 1.9])
    as_tensor = updates([1, 3], {"momentum": np.float32([0.9])}, momentum=None)
    assert as_tensor == pytest.approx([0.2, 1.1, 0.9])
    assert updates([1, 3], {"count": np.int64([3])}, momentum=None) == [0.5, 1.25, 4]


def test_an_empty_batch_is_not_counted():
    assert updates([], {"count": np.int64([0])}, momentum=None) == [0, 1, 0]


def test_statistics_that_overflow_their_buffers_show_it():
    assert updates([-3000, 5000], dtype="float16") == [100, math.inf]
