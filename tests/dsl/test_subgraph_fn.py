"""`subgraph_fn` gives the values and gradients of MegEngine's own."""

import random

import numpy as np
import pytest

from mge_syncbn import GraphError, subgraph_fn
from mge_syncbn.dsl.dialect import ELEMENTWISE
from mge_syncbn.dsl.shapes import reduced_axes
from mge_syncbn.dsl.spelling import SYNONYMS

mge = pytest.importorskip("megengine")
stock = pytest.importorskip("megengine.core.tensor.utils")
builtin = stock.builtin

GRID = np.float32([-4, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 7])  # every kink, and so every tie
rng = np.random.default_rng(0)


def results(decorator, body, arrays, **options):
    """The outputs, then the inputs' gradients."""
    tensors = [mge.Tensor(array) for array in arrays]
    op = decorator("Body", "float32", tensors[0].device, len(arrays), **options)(body)
    floats = [tensor for tensor in tensors if np.dtype(tensor.dtype).kind == "f"]
    with mge.autodiff.GradManager().attach(floats) as manager:
        outputs = op(*tensors)
        weights = [np.cos(np.arange(y.numpy().size)).reshape(y.numpy().shape) for y in outputs]
        manager.backward(
            list(outputs), [mge.Tensor(w, y.dtype) for w, y in zip(weights, outputs, strict=True)]
        )
    gradients = [(t * 0 if t.grad is None else t.grad).reshape(t.numpy().shape) for t in floats]
    return [tensor.numpy() for tensor in (*outputs, *gradients)]


def check(body, *arrays, **options):
    both = (results(each, body, arrays, **options) for each in (subgraph_fn, stock.subgraph_fn))
    for actual, expected in zip(*both, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def of(expression):
    return lambda inputs, f, c: ([expression(f, c, *inputs)], [True])


def normal(*shapes):
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


@pytest.mark.parametrize(
    ("op", "count"),
    [key for key in stock._opr_map if key not in (("exp", 2), ("[?:]", 2), ("[:?]", 2))],
)
def test_every_operator_string_at_ties(op, count):
    grid = GRID[5:] if op in ("log1p", "/", "//", "**") else GRID
    arrays = [a.reshape(len(grid), -1) for a in np.meshgrid(*[grid] * count)]
    check(of(lambda f, c, *inputs: f(op, *inputs)), *arrays)


MODES = [key for key in ELEMENTWISE if hasattr(builtin.Elemwise.Mode, str(key[0]).upper())]


@pytest.mark.parametrize(
    ("mode", "count"),
    [key for key in MODES if key not in stock._opr_map and key != ("eq", 2)]
    + [("true_div", 2), ("fuse_mul_add3", 3), ("sin", 1), ("log_sum_exp", 2)],
)
def test_elemwise_modes(mode, count):
    grid = GRID[5:] if SYNONYMS.get(mode, mode) in ("log", "sqrt", "/") else GRID
    arrays = [a.reshape(len(grid), -1) for a in np.meshgrid(*[grid] * count)]
    check(of(lambda f, c, *xs: f("+", xs[0], f(builtin.Elemwise(mode=mode), *xs))), *arrays)


@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_loses_to_the_second_operand(op):
    a, b = np.float32([[np.nan, 1]]), np.float32([[1, np.nan]])
    ours = subgraph_fn("Body", "float32", None, 2)(of(lambda f, c, a, b: f(op, a, b)))
    np.testing.assert_array_equal(ours(a, b)[0], b)


def test_jumps_see_float32():
    tenth = np.float32([0.1, 0.2])
    check(of(lambda f, c, x: f("cond_leq_mov", x, c(0.1), x)), tenth)
    check(of(lambda f, c, x: f("+", x, f("//", c(1), x))), tenth)
    check(of(lambda f, c, x: f("//", x, c(2, "int32"))), np.int32([[7, -7], [2**24 + 3, 0]]))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4, 3), (3,), ()],
        [(2, 3, 4, 5), (3, 1, 1), (1, 3, 1, 1)],
        [(2, 3, 4, 5), (2, 1, 4, 5), (1,)],
        [(2, 3, 4), (3, 1), (4,)],
        [(2, 1), (3,), (1, 1, 1)],
        [(1, 2, 1, 2, 2, 3), (2, 3), (2, 3)],
        [(), (1, 1), ()],
        [(5,), (5,), (1,)],
    ],
    ids=str,
)
def test_broadcasting_starts_from_the_last_axis(shapes):
    """MegEngine's own gradient of a broadcast has a race, so NumPy is the reference."""
    x, w, b = arrays = normal(*shapes)
    y, *gradients = results(subgraph_fn, of(lambda f, c, x, w, b: f("relu", x * w + b)), arrays)
    assert y.shape == np.broadcast_shapes(*shapes)
    np.testing.assert_allclose(y, np.maximum(x * w + b, 0), atol=1e-6)
    g = np.cos(np.arange(y.size)).reshape(y.shape) * (y > 0)
    for actual, share in zip(gradients, (g * w, g * x, g), strict=True):
        expected = share.sum(reduced_axes(y.shape, actual.shape)).reshape(actual.shape)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def reduce(mode, **options):
    return builtin.Reduce(mode=mode, **options)


@pytest.mark.parametrize(
    "expression",
    [
        lambda f, c, x: f("-", x, f(reduce("mean", axis=1), x)),
        lambda f, c, x: f("-", f("-", x, f(reduce("max", axis=2), x)), f(reduce("sum", axis=0), x)),
        lambda f, c, x: f(reduce("sum_sqr", axis=-1, keepdim=False), x),
        lambda f, c, x: f("/", x, f(reduce("sum_sqr"), x)),
        lambda f, c, x: f(reduce("sum"), x, c([3, 1], "int32")),
        lambda f, c, x: f(reduce("sum_sqr"), x, f(builtin.GetVarShape(), x)),
        lambda f, c, x: f(reduce("product", axis=0), x),
        lambda f, c, x: f("[?:]", f("[:?]", f("exp", x), c(2, "int32")), c(1, "int32")),
        lambda f, c, x: f(builtin.Concat(axis=2), x, f("abs", x)),
        lambda f, c, x: f(
            builtin.Reshape(axis=0), f(builtin.Dimshuffle([2, 0, 1]), x), c([-1, 2], "int32")
        ),
        lambda f, c, x: f(
            builtin.Broadcast(), f(reduce("sum", axis=1), x), f(builtin.GetVarShape(), x)
        ),
        lambda f, c, x: f(
            "*", x, f(builtin.TypeCvt(dtype="float32"), f(builtin.GetVarShape(axis=2), x))
        ),
        lambda f, c, x: f(
            "*",
            x,
            f(
                builtin.TypeCvt(dtype="float32"),
                f("[:?]", f(builtin.GetVarShape(), x), c(1, "int32")),
            ),
        ),
    ],
)
def test_reductions_and_rearrangements(expression):
    check(of(expression), *normal((2, 3, 4)))


@pytest.mark.parametrize("seed", range(25))
def test_random_bodies_on_random_shapes(seed):
    chooser = random.Random(seed)
    full = [chooser.choice([1, 2, 3]) for _ in range(3)]
    shapes = [full] + [[chooser.choice([1, size]) for size in full] for _ in range(2)]

    def body(inputs, f, c):
        values, choose = list(inputs), random.Random(seed).choice
        for _ in range(6):
            op = choose(["+", "*", "-", "max", "switch_gt0", "sum", "mean"])
            if op in ("sum", "mean"):
                values.append(f(reduce(op, axis=choose([0, 1, 2])), values[-1]))
            else:
                values.append(f(op, choose(values[:-1]), values[-1]))
        return [values[-1], f("+", values[-3], inputs[0])], [True, True]

    # MegEngine's own gradient of a broadcast has a race, so its values alone are compared.
    arrays = normal(*shapes)
    op = stock.subgraph_fn("Body", "float32", mge.Tensor(0).device, 3)(body)
    expected = [y.numpy() for y in op(*map(mge.Tensor, arrays))]
    for actual, y in zip(
        subgraph_fn("Body", "float32", None, 3)(body)(*arrays), expected, strict=True
    ):
        assert actual.shape == y.shape
        np.testing.assert_allclose(actual, y, rtol=2e-5, atol=2e-5)


def softplus(inputs, f, c):
    (x,) = inputs
    tail = f("exp", f("-", f("abs", x)))
    (g,) = yield (f("+", f("relu", x), f("log1p", tail)),)
    of_tail = f("*", g, f("/", tail, f("+", tail, c(1))))
    yield (f("-", f("switch_gt0", x, g), f("abs_grad", x, of_tail)),)


def clipped(inputs, f, c):
    """Its gradient is no linear function of the two that it is sent."""
    x, y, mask = inputs
    gx, gy = yield (x, f("*", y, mask))
    yield (f("min", f("+", gx, gy), c(0.5)), f("*", gy, gy), None)


def total(inputs, f, c):
    (x,) = inputs
    (g,) = yield (f(reduce("sum", axis=0), x),)
    yield (f(builtin.Broadcast(), f("+", g, g), f(builtin.GetVarShape(), x)),)


def test_custom_gradients():
    check(softplus, GRID, custom_grad=True, jit_fusion=True)
    check(clipped, *normal((2, 3, 4), (2, 3, 4), (4,)), custom_grad=True, gopt_level=2)
    check(total, *normal((5, 2, 3)), custom_grad=True)


def test_a_custom_gradients_outputs_can_be_handed_to_backward():
    x = mge.Tensor([0.0])
    with mge.autodiff.GradManager().attach([x]) as manager:
        manager.backward(subgraph_fn("Body", "float32", None, 1, custom_grad=True)(softplus)(x))
    assert x.grad.tolist() == [0.5]


def test_a_custom_gradient_that_cannot_fuse_is_refused():
    def body(inputs, f, c):
        (g,) = yield (f(builtin.Concat(axis=0), *inputs),)
        yield (g,)

    with pytest.raises(GraphError, match=f"{__file__}.*must fuse into one graph"):
        subgraph_fn("Body", "float32", None, 1, custom_grad=True)(body)(GRID)


def test_an_op_without_a_kernel_needs_megengine():
    op = subgraph_fn("Body", "float32", None, 1)(
        of(lambda f, c, x: f(builtin.Elemwise(mode="sin"), x))
    )
    with pytest.raises(GraphError, match=r"only MegEngine's tensors.*sin"):
        op(GRID)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_trace_sees_new_sizes(symbolic):
    def centre(f, c, x):
        shape, product = c((1, 3, 1), "int32"), reduce("product", axis=0)
        size = f("//", f(product, f(builtin.GetVarShape(), x)), f(product, shape))
        return x - f(reduce("sum"), x, shape) / f(builtin.TypeCvt(dtype="float32"), size)

    op = subgraph_fn("Body", "float32", None, 1)(of(centre))
    traced = mge.jit.trace(lambda x: op(x)[0], symbolic=symbolic)
    for x in normal((2, 3, 4), (2, 3, 4), (5, 3, 7)):
        expected = x - x.mean((0, 2), keepdims=True)
        np.testing.assert_allclose(traced(mge.Tensor(x)).numpy(), expected, atol=1e-6)


def test_a_trace_refuses_new_sizes_where_it_holds_one_as_a_number():
    def scale(f, c, x):
        return x * f("[:?]", f(builtin.GetVarShape(), x), c(1, "int32"))

    op = subgraph_fn("Body", "float32", None, 1)(of(scale))
    traced = mge.jit.trace(lambda x: op(x)[0])
    for _ in range(2):
        assert traced(mge.Tensor(np.ones((2, 3), "float32"))).numpy().max() == 2
    with pytest.raises(Exception, match=r"(?i)trace|tensors not equal"):
        traced(mge.Tensor(np.ones((5, 3), "float32"))).numpy()
