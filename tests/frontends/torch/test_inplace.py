"""In-place activated batch norm."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mge_syncbn.frontends.torch.in_place import values_in_transit
from mge_syncbn.torch import InPlaceABN, InPlaceABNSync
from tests.frontends.torch.steps import (
    TOLERANCES,
    check_step,
    expected_step,
    random,
    saved_by,
    step,
    trained,
)
from tests.reference import relative_error

SHAPE = (4, 3, 5, 5)


def results(run):
    """The output and all gradients of `run(layer, leaf)`."""
    layer, leaf = trained(InPlaceABN(3, activation_param=0.2)), random(SHAPE).requires_grad_()
    y = run(layer, leaf)
    y.backward(random(y.shape, seed=1))
    return y, leaf.grad, layer.weight.grad, layer.bias.grad


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["identity", "leaky_relu", "elu"])
def test_values_and_gradients(activation, training):
    layer = trained(InPlaceABNSync(3, activation=activation, activation_param=0.5)).train(training)
    for layout in (torch.contiguous_format, torch.channels_last):
        check_step(layer, random(SHAPE).contiguous(memory_format=layout), tolerance=1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_overwrites_its_input_and_keeps_nothing_else(training):
    x = random(SHAPE).requires_grad_() * 1
    y, saved = saved_by(lambda: InPlaceABN(3).train(training)(x))
    assert y is x
    assert [t.data_ptr() for t in saved if t.numel() == x.numel()] == [x.data_ptr()]


def test_a_view_is_overwritten_in_its_base():
    def through_the_base(layer, leaf):
        base = leaf * 1
        layer(base[1:3])
        return base

    joined = results(lambda layer, leaf: torch.cat([leaf[:1], layer(leaf[1:3] * 1), leaf[3:]]))
    assert_close(results(through_the_base), joined)


@pytest.mark.parametrize(
    "protect",
    [
        lambda leaf: leaf,
        lambda leaf: leaf[:],
        lambda leaf: torch.cat([leaf, leaf]).chunk(2)[0],
        lambda leaf: leaf.repeat_interleave(2, 3)[..., ::2],
    ],
    ids=["leaf", "view of a leaf", "one of several views", "not dense"],
)
def test_what_cannot_be_overwritten_is_left_alone(protect):
    def run(layer, leaf):
        x = protect(leaf)
        y = layer(x)
        assert torch.equal(x, random(SHAPE))
        return y

    assert_close(results(run), results(lambda layer, leaf: layer(leaf * 1)))


def test_reentrant_checkpointing_gets_its_input_back():
    found = results(lambda layer, leaf: checkpoint(layer, leaf * 1, use_reentrant=True))
    assert_close(found, results(lambda layer, leaf: layer(leaf * 1)))


def test_other_checkpointing_notices_that_its_input_is_gone():
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        results(lambda layer, leaf: checkpoint(layer, leaf * 1, use_reentrant=False))


def test_a_checkpoint_that_cannot_notice_is_refused():
    def offloaded(layer, leaf):
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(layer, leaf * 1, use_reentrant=False)

    def beside_a_constant(layer, leaf):
        return checkpoint(lambda x, leaf: layer(x) * leaf, random(SHAPE), leaf, use_reentrant=True)

    for run in (offloaded, beside_a_constant):
        with pytest.raises(RuntimeError, match="overwritten the input of a checkpoint"):
            results(run)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_overwrites_the_input_too(strict):
    class Block(torch.nn.Module):
        def forward(self, x):
            hidden = x * 2
            return self.layer(hidden) + hidden

    block, x = Block(), random(SHAPE)
    block.layer = trained(InPlaceABN(3)).eval()
    assert_close(torch.export.export(block, (x,), strict=strict).module()(x), block(x))
    assert_close(torch.func.vjp(block, x)[0], block(x))


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_an_earlier_user_of_the_input_notices(needs_gradient):
    x, scale = random(SHAPE), torch.ones((), requires_grad=True)
    earlier = x * scale
    InPlaceABN(3).requires_grad_(needs_gradient)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        earlier.sum().backward()


@pytest.mark.parametrize("training", [True, False])
def test_second_order_raises(training):
    x = random(SHAPE).requires_grad_()
    (dx,) = grad(InPlaceABN(3).train(training)(x * 1), x, random(SHAPE), create_graph=True)
    with pytest.raises(RuntimeError, match="no second-order"):
        dx.square().sum().backward()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("dtype", "activation", "weight", "bias"),
    [
        (torch.bfloat16, "leaky_relu", 0, 0.1),
        (torch.float16, "leaky_relu", 0, 0),
        (torch.float32, "identity", 1e-4, 3),
        (torch.float32, "elu", 8, -1),
    ],
    ids=str,
)
def test_gradients_where_the_output_cannot_be_inverted(dtype, activation, weight, bias, compiles):
    torch.compiler.reset()
    layer = InPlaceABN(3, activation=activation)
    layer.weight.data[1], layer.bias.data[1] = weight, bias
    x, dy = random(SHAPE, dtype), random(SHAPE, dtype, seed=1) * 100
    (expected,) = expected_step(layer, [x], [dy])
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    actual = step(layer, x, dy, run=run)
    assert relative_error(actual.dx[:, 1], expected.dx[:, 1]) < TOLERANCES[dtype]
    assert relative_error(actual.dweight, expected.dweight) < TOLERANCES[dtype]
    hidden = x.clone()
    assert layer(hidden) is hidden


@settings(max_examples=40)
@given(
    st.sampled_from([*TOLERANCES]), st.sampled_from(["identity", "leaky_relu", "elu"]), st.data()
)
def test_gradients_are_accurate_for_any_weights(dtype, activation, data):
    magnitudes = st.floats(-6, 1).map(lambda exponent: 10**exponent)
    layer = InPlaceABN(1, activation=activation, dtype=torch.promote_types(dtype, torch.float32))
    layer.weight.data.fill_(data.draw(magnitudes))
    layer.bias.data.fill_(data.draw(magnitudes) * data.draw(st.sampled_from([-1, 0, 1])))
    x = random((64, 1, 16), dtype)
    dy = ((random(x.shape, seed=1) + x) * 100).to(dtype)
    (expected,) = expected_step(layer, [x], [dy])
    assert relative_error(step(layer, x, dy).dweight, expected.dweight) < 2 * TOLERANCES[dtype]


def test_a_gpu_is_never_waited_for():
    weight, event = torch.ones(3), mock.Mock()
    with mock.patch.object(torch.cuda, "current_stream"):
        torch.cuda.current_stream().record_event = lambda: event
        event.query.return_value = False
        assert values_in_transit(weight) is None and values_in_transit(weight) is None
        weight += 1
        event.query.return_value = True
        assert [values_in_transit(weight)[0] for _ in range(2)] == [1, 2]
    event.synchronize.assert_not_called()


def test_overwriting_the_output_is_named():
    y = InPlaceABN(3, activation="identity")(random(SHAPE).requires_grad_() * 1).relu_()
    with pytest.raises(RuntimeError, match=r"in-place ABN.*ReLU\(inplace=True\)"):
        y.sum().backward()


def test_refusals():
    with pytest.raises(ValueError, match="cannot be inverted"):
        InPlaceABN(3, activation="relu")
    with pytest.raises(ValueError, match="no residual"):
        InPlaceABN(3)(random(SHAPE), random(SHAPE))
    with pytest.raises(TypeError, match="not both"):
        InPlaceABNSync(3, group="one", process_group="another")
