"""Subgraphs called on arrays as users write them."""

import numpy as np
import pytest

from mge_syncbn import subgraph, subgraph_fn
from mge_syncbn.comm import mpi
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ops import AllReduce, GetVarShape, Reduce, TypeCvt
from tests.calls import operation_of
from tests.ranks import on_ranks
from tests.reference import relative_error


@subgraph("Centre", "float32", None, 3)
def centre(inputs, f, c):
    w, x, offset = inputs
    mean = f(Reduce("mean"), x, f(GetVarShape(), w))
    return (f("fma3", f("-", x, mean), w, offset), mean), (True, True)


def data(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def check_centre(w, x, offset=0.5):
    y, mean = centre(w, x, offset)
    expected = np.mean(x, (0, *range(2, x.ndim)), np.float64, keepdims=True)
    assert relative_error(mean, expected, floor=1) < 1e-6
    assert relative_error(y, (x - expected) * w.reshape(expected.shape) + np.ravel(offset)) < 1e-6
    assert y.dtype == mean.dtype == np.float32
    return y


@pytest.mark.parametrize(
    ("x", "w"),
    [
        *[((4, 3, 5, 3), w) for w in [(3,), (1, 3, 1, 1), (3, 1, 1), (1, 3)]],
        *[((1, 3, 1, 1), w) for w in [(3,), (1, 3, 1, 1), (3, 1, 1)]],
        *[((4, 1, 5), w) for w in [(1,), (), (1, 1, 1)]],
        *[(x, w) for x in [(3, 3), (1, 3)] for w in [(3,), (1, 3)]],
        ((1, 1), (1,)),
        ((1, 3, 2, 1, 2), (3,)),
    ],
    ids=str,
)
def test_shapes_of_per_channel_inputs(x, w):
    check_centre(data(*w) + np.float32(2), data(*x))


@pytest.mark.parametrize(
    "offset", [2, 0.5, True, np.float64(3), np.array(2.0), np.ones(1), np.ones((1, 1, 1), "int32")]
)
def test_spellings_of_a_scalar(offset):
    check_centre(data(3), data(4, 3, 5), offset)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[..., ::-1],
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: np.broadcast_to(a[:1], a.shape),
        lambda a: a.astype(a.dtype.newbyteorder()),
        np.asfortranarray,
        unaligned,
    ],
)
def test_memory_layout_does_not_matter_and_inputs_are_not_changed(view):
    w, x = view(data(3)), view(data(4, 3, 5))
    before = x.copy()
    check_centre(w, x)
    assert np.array_equal(x, before)


def test_channels_last_input_gives_channels_last_output():
    x = np.moveaxis(data(2, 4, 5, 3), -1, 1)
    assert check_centre(data(3), x).strides == x.strides


def test_an_empty_batch():
    y, mean = centre(data(3), data(0, 3, 5), 0)
    assert y.shape == (0, 3, 5) and np.isnan(mean).all()


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((data(3), data(4, 3)), TypeError, "takes 3 inputs, not 2"),
        ((data(3), [[1.0]], 0), TypeError, "got ndarray, list, int"),
        ((1, 2, 3), TypeError, "got int, int, int"),
        ((data(4), data(4, 3), 0), ValueError, r"input 0 has shape \(4,\).*3 channels"),
        ((data(3, 1), data(4, 3), 0), ValueError, r"input 0 has shape \(3, 1\)"),
        ((data(3), data(4, 3, 2), data(2, 3, 2)), ValueError, "input 2 has shape"),
        ((data(3), data(3), 0), ValueError, r"Reduce needs input of shape \(N, C"),
        ((data(1), data(2, 0, 2), 0), ValueError, "with channels"),
        ((data(3), data(2, 3, 1, 1, 1, 2), 0), ValueError, "up to 5-D"),
        ((data(3), np.ones((4, 3), "int32"), 0), TypeError, "must be floats or masks, not int32"),
        ((data(3), np.ones((4, 3), "complex64"), 0), TypeError, "complex64 is not supported"),
        ((data(3), np.ma.ones((4, 3)), 0), TypeError, "masked array"),
    ],
)
def test_bad_calls(inputs, error, message):
    with pytest.raises(error, match=message):
        centre(*inputs)


def test_there_is_no_portable_route():
    with pytest.raises(ValueError, match="unknown backend 'portable'"):
        centre(data(3), data(4, 3), 0, backend="portable")


def binary(op):
    return subgraph("Binary", "float32", None, 2)(lambda xs, f, c: ([f(op, *xs)], [True]))


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("*", np.full((2, 2), 2, "f2"), np.full(2, 3, "f4"), np.full((2, 2), 6, "f2")),
        ("*", np.full((1, 2), 2, "f2"), np.full((1, 2), 3, "f4"), np.full((1, 2), 6, "f2")),
        ("*", np.full((2, 2), 2, "f2"), np.full((2, 2), 3, "f8"), np.full((2, 2), 6, "f8")),
        ("+", np.int32([1, 2]), np.float16([0.5]), np.float16([1.5, 2.5])),
        ("//", np.int32([7, -7]), np.int64([2, 2]), np.int64([3, -4])),
        ("/", np.int32([7, -7]), np.int32([2]), np.float32([3.5, -3.5])),
        ("**", np.int32([2, 3]), np.int32([10, 2]), np.float32([1024, 9])),
        ("MAX", np.float64([1, 5]), 2, np.float64([2, 5])),
    ],
)
def test_result_dtypes(op, a, b, expected):
    np.testing.assert_array_equal(*binary(op)(a, b), expected, strict=True)


def test_shapes_as_outputs():
    @subgraph("Shapes", "float32", None, 1)
    def shapes(inputs, f, c):
        shape = f(GetVarShape(), *inputs)
        last = f(TypeCvt("float64"), f(GetVarShape(axis=-1), *inputs))
        return (shape, f(Reduce("product", axis=0), shape), last), (False,) * 3

    found = [(a.tolist(), a.dtype.name) for a in shapes(data(2, 3, 4))]
    assert found == [([2, 3, 4], "int32"), ([24], "int32"), ([4], "float64")]


@subgraph("SyncCentre", "float32", None, 3)
def sync_centre(inputs, f, c):
    w, x, residual = inputs
    total = f("+", x, residual)
    count = f(AllReduce(), f(GetVarShape(axis=0), x))
    mean = f("/", f(AllReduce(), f(Reduce("sum"), total, f(GetVarShape(), w))), count)
    return (f("*", f("-", total, mean), w),), (True,)


def test_a_batch_of_one_gets_the_plan_of_its_peers():
    plans = [operation_of(sync_centre, [data(3), data(n, 3), data(n, 3)], True) for n in (0, 1, 2)]
    assert plans[0] is plans[1] is plans[2]
    alike = operation_of(sync_centre, [data(1, 3)] * 3, True)
    assert [buffer.extent for buffer in alike.operands[:2]] == [Extent.CHANNEL, Extent.FULL]


def centre_on_rank(shards):
    x = shards[mpi.world().rank]
    return sync_centre(np.ones(3, "float32"), x, x)[0]


def test_all_reduce_spans_the_mpi_world():
    x = data(5, 3)
    outputs = on_ranks(3, centre_on_rank, np.split(x, [1, 1]))
    assert relative_error(np.concatenate(outputs), 2 * (x - x.mean(0))) < 1e-6


def centre_in_regions_on_rank(shards):
    @subgraph_fn("Centre", "float32", None, 1)
    def op(inputs, f, c):
        return (inputs[0] - f(AllReduce(), f(Reduce("sum", axis=0), *inputs)),), (True,)

    return op(shards[mpi.world().rank])[0]


def test_ranks_that_cut_a_body_differently_agree_on_their_messages():
    x = data(5, 2, 3)
    outputs = on_ranks(2, centre_in_regions_on_rank, np.split(x, [1]))
    assert relative_error(np.concatenate(outputs), x - x.sum(0)) < 1e-6
