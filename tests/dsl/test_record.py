import copy
import pickle

import numpy as np
import pytest

from mge_syncbn import GraphError, subgraph
from mge_syncbn.dsl.record import MOST_VALUES
from mge_syncbn.ops import AllReduce, GetVarShape, Reduce, TypeCvt

X = np.ones((2, 3, 4), "float32")


def build(expression):
    return subgraph("Mine", "float32", None, 1)(lambda xs, f, c: ([expression(f, c, *xs)], [True]))


def assert_points_at(error, expression):
    assert str(error.value).startswith(
        f"{__file__}:{expression.__code__.co_firstlineno}: in subgraph 'Mine': "
    )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda f, c, x: f("tan", x), "op 'tan' with 1 operands"),
        (lambda f, c, x: f("+", x), r"op '\+' with 1 operands"),
        (lambda f, c, x: f(AllReduce, x), "AllReduce.*not supported"),
        (lambda f, c, x: f([], x), r"op \[\]"),
        (lambda f, c, x: f("+", x, 1.5), "must come from inputs, f or c, but one is 1.5"),
        (lambda f, c, x: f("-", x, nr_out=2), "one result"),
        (lambda f, c, x: f(Reduce("any"), x, x), "mode='any'.*not supported"),
        (lambda f, c, x: f(Reduce("sum", axis=2), x, x), "axis=2.*not supported"),
        (lambda f, c, x: x * (x == 0), "but one is False"),
        (lambda f, c, x: x + np.ones(3), "but one is array"),
        (lambda f, c, x: c(2**53 + 1, "int64"), "too many digits"),
        (lambda f, c, x: f(TypeCvt("complex64"), x), "complex64 is not supported"),
        (lambda f, c, x: f(GetVarShape("a"), x), "GetVarShape.*not supported"),
        (lambda f, c, x: c("1"), "not a number"),
        (lambda f, c, x: c(10**400), "not a number"),
        (lambda f, c, x: c([1.0, 2.0]), "pass an array as an input"),
        (lambda f, c, x: c(np.nan, "int32"), "NaN"),
        (lambda f, c, x: c((1, 2**40), "int32"), "not a shape"),
        (lambda f, c, x: c((1, 2.5), "int32"), "not a shape"),
        (lambda f, c, x: [f("-", x) for _ in range(MOST_VALUES)], f"limited to {MOST_VALUES}"),
    ],
)
def test_refused_when_built(expression, message):
    with pytest.raises(GraphError, match=message) as error:
        build(expression)
    assert_points_at(error, expression)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda f, c, x: f(AllReduce(), x), "scalar or per-channel value, not full"),
        (lambda f, c, x: f("+", x, f(GetVarShape(), x)), "a shape is no operand"),
        (lambda f, c, x: f(GetVarShape(3), x), "out of range for a 3-D"),
        (lambda f, c, x: f(Reduce("sum"), x, x), "needs a shape"),
        (lambda f, c, x: f(Reduce("sum"), x, c(1)), "needs a shape"),
        (lambda f, c, x: f(Reduce("sum"), x, c((3, 3, 1), "int32")), "does not fit"),
        (lambda f, c, x: f(Reduce("sum", axis=3), x), "out of range"),
        (lambda f, c, x: f(AllReduce(), f(Reduce("sum", 2), x)), "value, not instance"),
        (lambda f, c, x: f(Reduce("sum"), x, c((1, 5, 1), "int32")), r"\(1, 5, 1\).*\(2, 3, 4\)"),
        (lambda f, c, x: f(Reduce("sum"), x, c((1, 3), "int32")), r"\(1, 3\) does not fit"),
        (lambda f, c, x: f(Reduce("product", axis=0), x), "takes a shape"),
    ],
)
def test_refused_at_the_call_that_reveals_the_types(expression, message):
    op = build(expression)
    with pytest.raises(GraphError, match=message) as error:
        op(X)
    assert_points_at(error, expression)


@pytest.mark.parametrize(
    "result", [lambda x: x, lambda x: ([x], []), lambda x: ([], []), lambda x: ([x] * 33, [1] * 33)]
)
def test_the_result_is_checked(result):
    with pytest.raises(GraphError, match=r"must return \(outputs, outputs_have_grad\)"):
        subgraph("Mine", "float32", None, 1)(lambda inputs, f, c: result(*inputs))


@pytest.mark.parametrize("count", [0, 33, "1"])
def test_the_number_of_inputs_is_checked(count):
    with pytest.raises(GraphError, match="nr_inputs must be from 1 to 32"):
        subgraph("Mine", "float32", None, count)(lambda inputs, f, c: (inputs, [True]))


def test_values_do_not_cross_between_graphs():
    (foreign,) = build(lambda f, c, x: x).record.outputs
    for expression in (lambda f, c, x: f("+", x, foreign), lambda f, c, x: foreign):
        with pytest.raises(GraphError, match="another graph"):
            build(expression)


def test_python_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="WhereGreater"):
        build(lambda f, c, x: x if x else c(0))


def test_a_long_subgraph_survives_deepcopy_and_pickle():
    def negations(f, c, x):
        for _ in range(MOST_VALUES - 1):
            (x,) = f("-", x, nr_out=1)
        return x

    op = build(negations)
    for twin in (copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        assert np.array_equal(twin(X)[0], -X)


def test_a_record_that_0_1_0_pickled_still_runs():
    op = build(lambda f, c, x: f("-", x))
    for name in ("gradients", "follows_megengine", "is_one_graph", "text"):
        delattr(op.record, name)
    assert np.array_equal(pickle.loads(pickle.dumps(op))(X)[0], -X)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a * b + 1,
        lambda a, b: 2 - abs(-a) / b - 0.5,
        lambda a, b: np.float32(3) * a**2 // b + 7 // b + 2**a + 1 / b,
        lambda a, b: (a > b) * a + (a <= 1) * b + (a >= b) * 2 + (a < 2) * b,
    ],
)
def test_pythons_operators(expression):
    a, b = np.float32([[1, 2], [3, -1]]), np.float32([[1, 4], [2, 8]])
    op = subgraph("Mine", "float32", None, 2)(lambda xs, f, c: ([expression(*xs)], [True]))
    np.testing.assert_allclose(op(a, b)[0], expression(a, b), rtol=1e-6)


@pytest.mark.parametrize(
    ("yielded", "message"),
    [
        (lambda x: [], "its outputs"),
        (lambda x: [x], "its outputs"),
        (lambda x: [[None]], "but one is None"),
        (lambda x: [[x]], "each input's gradient"),
        (lambda x: [[x], [x, x]], "each input's gradient"),
        (lambda x: [[x], [1]], "but one is 1"),
    ],
)
def test_what_a_body_yields_is_checked(yielded, message):
    def body(inputs, f, c):
        for values in yielded(*inputs):  # noqa: UP028, as a list cannot be sent anything
            yield values

    with pytest.raises(GraphError, match=message):
        subgraph("Mine", "float32", None, 1, custom_grad=True)(body)
