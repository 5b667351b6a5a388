"""The trial that a GPU must pass, with the CPU in the GPU's place."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from megengine import Tensor, jit

from mge_syncbn.frontends.megengine import routes
from mge_syncbn.ir.nodes import cast
from mge_syncbn.module import SyncBatchNorm
from mge_syncbn.runtime import cuda
from mge_syncbn.runtime.cpu import cpu
from tests.frontends.megengine.steps import batch, check_step, forward_and_backward, randomized


@dataclass(eq=False)
class Card:
    factor: float  # on every result
    workers: int = 1
    launcher: int = 0
    compiled: list = field(default_factory=list)

    def compile(self, segment, layout):
        self.compiled.append(segment)
        values = (cast(value * self.factor, value.dtype) for value in segment.values)
        return cpu(1).compile(segment.with_values(values), layout)


@pytest.fixture
def plug_in(monkeypatch):
    """Makes a comp node that nothing has used yet pass for a GPU."""
    gpu = SimpleNamespace(physical_locator=("gpu", 0, 0))
    monkeypatch.setattr(routes, "CompNode", lambda name: gpu)
    return lambda card: monkeypatch.setattr(cuda, "cuda", lambda ordinal: card)


WAYS = {
    "cpu2:0": forward_and_backward,
    "cpu2:1": jit.trace(forward_and_backward),
    "cpu2:2": jit.trace(forward_and_backward, symbolic=True),
}


@pytest.mark.parametrize("comp_node", WAYS, ids=["eager", "traced", "symbolic"])
def test_a_wrong_device_is_refused_and_a_right_one_is_used(plug_in, comp_node):
    layer = randomized(SyncBatchNorm(3), comp_node)
    tensors = [Tensor(array, device=comp_node) for array in batch((4, 3, 2, 2))]

    plug_in(Card(factor=1.01))
    for call in (layer, layer, jit.trace(layer)):
        with pytest.raises(RuntimeError, match=f'{comp_node}: pass backend="portable"'):
            call(tensors[0])
    check_step(randomized(SyncBatchNorm(3, backend="portable"), comp_node), *tensors)

    plug_in(right := Card(factor=1))
    for seed in range(3):
        tensors = [Tensor(array, device=comp_node) for array in batch((4, 3, 2, 2), seed)]
        check_step(layer, *tensors, run=WAYS[comp_node])
    assert right.compiled
