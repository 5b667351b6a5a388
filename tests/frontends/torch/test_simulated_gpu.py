"""What only a GPU asks of the front end, with the simulator in its place."""

import weakref
from unittest import mock

import pytest
import torch

from bench.host import tensor_ops
from bench.stand_in import STREAM, as_on_a_card, with_an_absent_rank
from mge_syncbn.frontends.torch import wire
from mge_syncbn.torch import SyncBatchNorm
from tests.frontends.torch.steps import check_step, random, trained
from tests.gpu.simulator import simulated_gpu


@pytest.fixture
def on_the_simulator():
    gpu = simulated_gpu()
    with as_on_a_card(gpu):
        yield gpu


def test_repeated_steps_with_workspace(on_the_simulator):
    layer = trained(SyncBatchNorm(3))
    for seed in (2, 3):
        check_step(layer, random((4, 3, 20, 20), seed=seed))
    check_step(layer, random((4, 3, 20, 20)), run=torch.compile(layer, backend="aot_eager"))
    assert all(kernel.workspace for kernel in on_the_simulator._kernels.values())
    assert len(on_the_simulator._kernels) == 2
    assert {each.stream for each in on_the_simulator.driver.launches} == {STREAM}


@pytest.mark.parametrize("activation", ["relu6", "hardswish", "gelu", "gelu_tanh", "mish"])
def test_activations_in_both_kinds_of_kernel(on_the_simulator, activation):
    layer = trained(SyncBatchNorm(4, activation=activation))
    layer.weight.data *= 3  # to reach the flat parts on both sides
    for shape in [(3, 4, 6), (2, 4, 259)]:
        check_step(layer, random(shape), residual=random(shape, seed=2))
    launched = {each.kernel for each in on_the_simulator.driver.launches}
    assert launched == {"columns_x4", "rows_x4"}


@with_an_absent_rank()
def test_an_exchange_takes_no_kernel_of_pytorchs(on_the_simulator):
    layer, x = trained(SyncBatchNorm(3)), random((4, 3, 5)).requires_grad_()
    check_step(layer, x)
    ops = tensor_ops(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x))
    assert ops == []
    assert tensor_ops(lambda: x.amax()) == ["amax"]


@with_an_absent_rank()
def test_nothing_from_a_captured_call_is_kept(on_the_simulator):
    """torch.compile's CUDA graphs refuse memory that outlives the call without being an output."""
    layer, x, made = SyncBatchNorm(3), random((4, 3, 5)), []
    memory = wire._Memory

    def noted(*arguments, **options):
        made.append(weakref.ref(fresh := memory(*arguments, **options)))
        return fresh

    layer(x)
    with (
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        mock.patch.object(wire, "_Memory", noted),
    ):
        layer(x)
    assert [each() for each in made] == [None]
