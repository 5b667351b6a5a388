"""The trial that a GPU must pass, with the CPU in the GPU's place."""

import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pytest
from megengine import Tensor, jit

from mge_syncbn.frontends.megengine import routes
from mge_syncbn.ir.nodes import cast
from mge_syncbn.module import SyncBatchNorm
from mge_syncbn.passes.fuse import fuse
from mge_syncbn.runtime import cuda
from mge_syncbn.runtime.cpu import cpu
from tests.frontends.megengine.steps import batch, check_step, forward_and_backward, randomized
from tests.runtime import test_cuda_driver

GPU = SimpleNamespace(physical_locator=("gpu", 0, 0))
OLD_CARDS = {
    "it is sm_61": {"capability": (6, 1)},
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": {"cuModuleLoadDataEx": 222},
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": {"cuInit": 803},
}


@dataclass(eq=False)
class Card:
    factor: float  # on every result
    workers: int = 1
    launcher: int = 0
    compiled: list = field(default_factory=list)

    def compile(self, fused):
        self.compiled.append(fused)
        values = (cast(value * self.factor, value.dtype) for value in fused.graph.values)
        return cpu(1).compile(*fuse(fused.graph.with_values(values), fused.view.layout))


@pytest.fixture
def plug_in(monkeypatch):
    """Makes a comp node that nothing has used yet pass for a GPU."""
    monkeypatch.setattr(routes, "CompNode", lambda name: GPU)
    return lambda card: monkeypatch.setattr(cuda, "cuda", lambda ordinal: card)


def test_a_wrong_device_is_refused_and_a_right_one_is_used(plug_in):
    layer = randomized(SyncBatchNorm(3), "cpu2:0")
    tensors = [Tensor(array, device="cpu2:0") for array in batch((4, 3, 2, 2))]

    plug_in(Card(factor=1.01))
    for _ in range(2):
        with pytest.raises(RuntimeError, match='cpu2:0: pass backend="portable"'):
            layer(tensors[0])
    check_step(randomized(SyncBatchNorm(3, backend="portable"), "cpu2:0"), *tensors)

    plug_in(right := Card(factor=1))
    check_step(layer, *tensors)
    assert right.compiled


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_trace_on_a_gpu_has_no_custom_op_to_wait_for(plug_in, symbolic):
    plug_in(card := Card(factor=1))
    layer = randomized(SyncBatchNorm(3), "cpu2:1")
    run = jit.trace(forward_and_backward, symbolic=symbolic)
    for seed in range(3):
        check_step(layer, *(Tensor(a, device="cpu2:1") for a in batch((4, 3, 2, 2), seed)), run=run)
    assert not card.compiled


def warnings_of_old_cards():
    """Each card takes steps on two streams. This runs against the stand-in for the driver."""
    seen = []
    for stream, settings in enumerate(OLD_CARDS.values()):
        test_cuda_driver.stand_in.reset(**settings)
        cuda.cuda.cache_clear()
        with (
            mock.patch.object(routes, "CompNode", lambda name: GPU),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            for comp_node in [f"cpu{k}:{stream}" for k in (2, 2, 3)]:
                tensors = [Tensor(array, device=comp_node) for array in batch((4, 3, 2, 2))]
                check_step(randomized(SyncBatchNorm(3), comp_node), *tensors)
        assert not test_cuda_driver.stand_in.launches
        seen.append([str(warning.message) for warning in caught])
    return seen


def test_a_card_or_driver_that_is_too_old_takes_the_portable_route(tmp_path):
    with test_cuda_driver.process_with_stand_in(tmp_path) as process:
        seen = process.submit(warnings_of_old_cards).result()
    for cause, (warning,) in zip(OLD_CARDS, seen, strict=True):
        assert "portable route" in warning and cause in warning
