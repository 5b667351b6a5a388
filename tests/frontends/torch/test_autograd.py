"""Gradients of every order, and autograd's modes."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mge_syncbn import activations
from mge_syncbn.torch import InPlaceABN, SyncBatchNorm, convert_sync_batchnorm, sync_batch_norm
from tests.frontends.torch.steps import check_step, random, saved_by, trained

ACTIVATIONS = [None, *list(activations.ACTIVATIONS)[1:]]


@pytest.mark.parametrize(
    ("activation", "training"),
    [(None, True), ("relu", True), ("elu", True), ("silu", False)],
    ids=str,
)
def test_first_and_second_order_against_differences(activation, training):
    shapes = [(3, 2, 2), (3, 2, 2), (2,), (2,)]
    inputs = [random(s, torch.float64, k).requires_grad_() for k, s in enumerate(shapes)]
    mean, var = random((2, 2), torch.float64).abs()

    def layer(x, residual, weight, bias):
        extras = {"activation": activation, "residual": residual}
        return sync_batch_norm(x, mean.clone(), var.clone(), weight, bias, training, **extras)

    assert gradcheck(layer, inputs)
    assert gradgradcheck(layer, inputs, check_undefined_grad=not training)  # each compiles anew


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_an_activation_saves_no_tensor_and_a_residual_only_itself(activation, training):
    param = 0.3 if activation in ("leaky_relu", "elu") else None
    layer = trained(SyncBatchNorm(3, activation=activation, activation_param=param)).train(training)
    x, residual = (random((4, 3, 25), seed=seed).requires_grad_() for seed in (2, 3))
    for given in (None, residual):
        check_step(layer, x, residual=given)
        _, saved = saved_by(lambda given=given: layer(x, given))
        large = [tensor for tensor in saved if tensor.numel() == x.numel()]
        assert any(tensor is x for tensor in large) and len(large) == 1 + (given is not None)


def test_with_relu_the_residual_may_be_overwritten_before_backward():
    layer, x = trained(SyncBatchNorm(3, activation="relu")), random((4, 3, 5))

    def run(x, residual):
        residual = residual.clone()
        y = layer(x, residual)
        residual.add_(1)
        return y

    check_step(layer, x, residual=random(x.shape, seed=2), run=run)


def test_only_the_wanted_gradients_are_made():
    layer, x = trained(SyncBatchNorm(3)), random((4, 3, 5))
    check_step(layer.requires_grad_(False), x)
    assert layer.weight.grad is None and not layer(x).requires_grad


def test_a_retained_graph_gives_the_same_bits_after_other_calls():
    layer, x = trained(SyncBatchNorm(3)), random((4, 3, 5)).requires_grad_()
    y, dy = layer(x), random(x.shape, seed=1)
    first = grad(y, (x, layer.weight), dy, retain_graph=True)
    layer(x * 3 + 1)
    assert_close(grad(y, (x, layer.weight), dy), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        grad(y, x, dy)


@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
def test_eval_gradients_ignore_later_updates_of_the_statistics(kind):
    layer, x = trained(kind(3, activation="elu")).eval(), random((4, 3, 5)).requires_grad_()
    y, dy = layer(x * 1), random(x.shape, seed=1)
    before = grad(y, (x, layer.weight), dy, retain_graph=True)
    layer.train()(x * 3 + 5)
    assert_close(grad(y, (x, layer.weight), dy), before, rtol=0, atol=0)


def test_changing_the_input_before_backward_is_an_error():
    x = random((4, 3)).requires_grad_() * 1
    y = SyncBatchNorm(3)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_zero_gradient_that_takes_no_memory():
    x = random((4, 3)).requires_grad_()
    (dx,) = grad(SyncBatchNorm(3)(x), x, torch._efficientzerotensor(x.shape))
    assert not dx.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
def test_without_autograd(kind, mode):
    layer, twin, x = trained(kind(3)), trained(kind(3)), random((4, 3, 5))
    for training in (True, False):
        with mode():
            y = layer.train(training)(x.clone())
        assert not y.requires_grad
        assert_close(y, twin.train(training)(x.clone()), rtol=0, atol=0)
        assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
def test_checkpointing(kind, use_reentrant):
    model = nn.Sequential(nn.Conv1d(3, 3, 1, bias=False), trained(kind(3)), nn.Tanh())
    found = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=use_reentrant)):
        x = random((4, 3, 5)).requires_grad_()
        model.zero_grad()
        run(x).backward(random(x.shape, seed=1))
        found.append([x.grad, *(parameter.grad for parameter in model.parameters())])
    assert_close(*found)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_checkpointing_updates_the_statistics_once(use_reentrant, momentum):
    layer, x = SyncBatchNorm(1, momentum=momentum), torch.tensor([[0.0], [2.0]], requires_grad=True)
    checkpoint(layer, x, use_reentrant=use_reentrant).sum().backward()
    assert layer.num_batches_tracked == 1
    assert layer.running_mean.item() == pytest.approx(momentum or 1)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_a_compiled_layer_updates_the_statistics_once(use_reentrant):
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            self.num_batches_tracked.add_(1)
            return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=True)

    torch.compiler.reset()
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(1), Counting(1)))
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    x = torch.tensor([[0.0], [2.0]], requires_grad=True)
    checkpoint(run, x, use_reentrant=use_reentrant).sum().backward()
    assert model[0].running_mean.item() == pytest.approx(0.1)
    run(x)
    assert [layer.num_batches_tracked for layer in model] == [2, 2]


def test_selective_checkpointing():
    layer, x = trained(SyncBatchNorm(3, activation="relu")), random((4, 3, 5))
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    check_step(layer, x, run=partial(checkpoint, layer, use_reentrant=False, context_fn=contexts))
    assert layer.num_batches_tracked == 1


def test_a_layer_cast_between_forward_and_backward_is_refused():
    layer = SyncBatchNorm(3)
    y = layer(random((4, 3, 5)).requires_grad_())
    layer.half()
    with pytest.raises(RuntimeError, match="changed its size, dtype or device"):
        y.sum().backward()


@pytest.mark.parametrize("pack", [torch.Tensor.bfloat16, lambda t: t[:1], lambda t: t.to("meta")])
def test_a_hook_that_does_not_restore_a_saved_tensor_is_refused(pack):
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = SyncBatchNorm(3)(random((4, 3, 5)))
    with pytest.raises(RuntimeError, match="changed its size, dtype or device"):
        y.sum().backward()


def test_lazily_negated_tensors_keep_their_sign():
    weight, mean = (torch.tensor([value * -1j]).conj().imag for value in (2, 10))
    assert weight.is_neg() and weight.is_contiguous()
    y = sync_batch_norm(torch.tensor([[1.0], [3.0]]), mean, torch.ones(1), weight, training=True)
    assert y.flatten().tolist() == pytest.approx([-2, 2], rel=1e-4)
    assert mean.item() == pytest.approx(9.2)
