"""Elementary functions and conversions, against NumPy in a wider type."""

from dataclasses import replace

import numpy as np
import pytest

from mge_syncbn.frontends.numpy import ArrayCall
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.nodes import make, read
from mge_syncbn.ir.ops import OPS
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.runtime.cpu import cpu
from mge_syncbn.runtime.operation import Operation
from tests.calls import decode, encode

SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
pytestmark = pytest.mark.filterwarnings("ignore:The value of the smallest subnormal")
both_widths = pytest.mark.parametrize("dtype", ["float32", "float64"])


def run(build, arrays, source, target, native_half=True):
    inputs = tuple(Buffer(f"in{k}", DType(source), Extent.FULL) for k in range(len(arrays)))
    store = write(Buffer("out", DType(target), Extent.FULL), build(*map(read, inputs)))
    operation, device = Operation(Graph("g", inputs, (store,))), cpu(1)
    device = replace(
        device, host=device.host if native_half else replace(device.host, native_halves=frozenset())
    )
    call = ArrayCall((1, len(arrays[0])), Layout.CHANNELS_LAST, device=device)
    return call.run(operation, [array[None] for array in arrays])[operation.outputs][0][0]


def errors_in_epsilons(op, *arrays):
    dtype = arrays[0].dtype
    actual = run(lambda *args: make(op, *args), arrays, dtype.name, dtype.name)
    with np.errstate(all="ignore"):
        exact = OPS[op].meaning(*(array.astype(np.longdouble) for array in arrays))
        rounded = exact.astype(dtype)
        # MegEngine, once imported, flushes subnormal numbers to zero.
        is_normal = np.isfinite(rounded) & (abs(exact) > 8 * np.finfo(dtype).tiny)
        np.testing.assert_allclose(
            actual[~is_normal], rounded[~is_normal], atol=16 * float(np.finfo(dtype).tiny)
        )
        return np.where(is_normal, abs(actual / exact - 1) / np.finfo(dtype).eps, 0)


@both_widths
@pytest.mark.parametrize(
    "op", ["exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sqrt", "floor"]
)
def test_functions_of_one_operand(op, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edge = np.log(float(info.max))
    sizes = np.exp(rng.uniform(2 - edge, edge, 20_000))
    near = [rng.uniform(-2, 2, 20_000), 1 + rng.normal(size=999) * 1e-4, [info.max, info.min]]
    x = np.concatenate([SPECIAL, sizes, -sizes, np.linspace(-1.2, 1.2, 20_001) * edge, *near])
    assert errors_in_epsilons(op, x.astype(dtype)).max() <= 4


@both_widths
def test_subnormal_numbers(dtype):
    x = np.finfo(dtype).tiny / np.array([2, 3, 1e3, 1e6], dtype)
    if not x.any():
        pytest.skip("subnormal numbers are flushed to zero")
    assert errors_in_epsilons("log", x).max() <= 4
    back = run(lambda a: make("exp", a), [np.log(x)], dtype, dtype)
    assert (abs(back - np.exp(np.log(x))) <= 2 * np.finfo(dtype).smallest_subnormal).all()


@both_widths
def test_powers_lose_digits_in_step_with_their_logarithm(dtype):
    rng = np.random.default_rng(0)
    grid = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    positive = [np.exp(rng.uniform(-9, 9, 9999)), rng.uniform(-8, 8, 9999)]
    negative = [-rng.uniform(0.1, 9, 9999), rng.integers(-9, 9, 9999)]
    base, exponent = np.concatenate([grid, positive, negative], axis=1).astype(dtype)
    with np.errstate(all="ignore"):
        logarithm = np.nan_to_num(abs(exponent * np.log(abs(base))), posinf=0)
    assert (errors_in_epsilons("pow", base, exponent) <= 3 + 2 * logarithm).all()


@both_widths
@pytest.mark.parametrize("op", ["max", "min"])
def test_extremes_pass_nan_on(op, dtype):
    assert not errors_in_epsilons(
        op, *np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1)).astype(dtype)
    ).any()


@pytest.mark.parametrize(
    ("dtype", "native_half"), [("float16", True), ("float16", False), ("bfloat16", False)]
)
def test_every_16_bit_number_and_every_tie_between_two(dtype, native_half):
    bits = np.arange(1 << 16, dtype=np.uint16)
    halves = bits if dtype == "bfloat16" else bits.view(dtype)
    widened = run(lambda x: x, [halves], dtype, "float32", native_half)
    np.testing.assert_array_equal(decode(widened), decode(halves))

    with np.errstate(all="ignore"):
        ties = ((decode(halves[1:]) + decode(halves[:-1])) / 2).astype("float32")
    beside = [(ties.view(np.int32) + step).view(np.float32) for step in (-1, 1)]
    x = np.concatenate(
        [widened, ties, *beside, np.float32([65519, 65520, 1e-10, 3.4e38, *SPECIAL])]
    )
    narrowed = run(lambda x: x, [x], "float32", dtype, native_half)
    np.testing.assert_array_equal(decode(narrowed), decode(encode(x, dtype)))


@pytest.mark.parametrize("target", ["int32", "int64", "float16", "bfloat16", "float32"])
def test_conversions_from_float64(target):
    edges = [2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**62, 2**63, 1e300, 1 + 2**-11 + 2**-40]
    x = np.array(SPECIAL + edges, "float64")
    np.testing.assert_array_equal(
        decode(run(lambda x: x, [x], "float64", target)), decode(encode(x, target))
    )


@pytest.mark.parametrize("op", ["tanh", "erf", "pow", "abs", "neg", "floor", "max"])
def test_a_float64_result_is_stored_as_float16_without_a_library_call(op):
    operands = [np.linspace(-2, 2, 19), np.full(19, 3.0)][: 1 + (op in ("pow", "max"))]
    actual = run(lambda *args: make(op, *args), operands, "float64", "float16")
    np.testing.assert_allclose(actual, OPS[op].meaning(*operands), rtol=1e-3)
