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
        (lambda f, c, x: f("tanh", x), "op 'tanh' with 1 operands"),
        (lambda f, c, x: f("+", x), r"op '\+' with 1 operands"),
        (lambda f, c, x: f(AllReduce, x), "AllReduce.*not supported"),
        (lambda f, c, x: f([], x), r"op \[\]"),
        (lambda f, c, x: f("+", x, 1.5), "must come from inputs, f or c, but one is 1.5"),
        (lambda f, c, x: f("-", x, nr_out=2), "one result"),
        (lambda f, c, x: f(Reduce("max"), x, x), "mode='max'.*not supported"),
        (lambda f, c, x: f(Reduce("sum", axis=2), x), "axis=2.*not supported"),
        (lambda f, c, x: f(Reduce("sum"), x, c((2, 3, 1), "int32")), "per-channel shape"),
        (lambda f, c, x: f(Reduce("sum"), x, c(1)), "per-channel shape"),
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
        (lambda f, c, x: f(AllReduce(), x), "all_reduce cannot take a full"),
        (lambda f, c, x: f("+", x, f(GetVarShape(), x)), "a shape is no operand"),
        (lambda f, c, x: f(GetVarShape(3), x), "out of range for a 3-D"),
        (lambda f, c, x: f(Reduce("sum"), x, x), "needs a shape"),
        (lambda f, c, x: f(Reduce("sum"), x, f(GetVarShape(), x)), "not the full shape"),
        (lambda f, c, x: f(Reduce("sum"), x, c((1, 5, 1), "int32")), r"\(1, 5, 1\).*3 channels"),
        (lambda f, c, x: f(Reduce("sum"), x, c((1, 3), "int32")), r"\(1, 3\) does not fit 3-D"),
        (lambda f, c, x: f(Reduce("sum", axis=0), x), "not give a per-channel shape"),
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
