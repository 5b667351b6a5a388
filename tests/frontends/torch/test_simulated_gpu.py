"""What only a GPU asks of the front end, with the simulator in its place."""

import pytest
import torch

from mge_syncbn.frontends.torch import launch
from mge_syncbn.torch import SyncBatchNorm
from tests.frontends.torch.steps import check_step, random, trained
from tests.gpu.simulator import simulated_gpu

STREAM = 1 << 40


@pytest.fixture
def on_the_simulator(monkeypatch):
    gpu = simulated_gpu()

    def bind(*arguments):
        bound = launch._Bound(*arguments)
        bound._gpu = "a card"
        return bound

    monkeypatch.setattr(launch, "_bound", bind)
    monkeypatch.setattr(launch, "_device", lambda *_: gpu)
    monkeypatch.setattr(launch, "_stream", lambda place: STREAM)
    return gpu


def test_repeated_steps_with_workspace(on_the_simulator):
    layer = trained(SyncBatchNorm(3))
    for seed in (2, 3):
        check_step(layer, random((4, 3, 20, 20), seed=seed))
    check_step(layer, random((4, 3, 20, 20)), run=torch.compile(layer, backend="aot_eager"))
    assert all(kernel.workspace for kernel in on_the_simulator._kernels.values())
    assert len(on_the_simulator._kernels) == 2
    assert {each.stream for each in on_the_simulator.driver.launches} == {STREAM}
