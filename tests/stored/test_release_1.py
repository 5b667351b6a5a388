"""What release 0.1.0 stored must load, and compute what it computed then."""

import pickle
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.ranks import on_ranks
from tests.stored.write import megengine_step, model_of, rows_of, torch_step

FOLDER = Path(__file__).with_name("v1")
needs = {
    name: pytest.mark.skipif(not find_spec(name), reason=f"needs {name}")
    for name in ("megengine", "torch")
}


def assert_as_stored(found, name):
    stored = np.load(FOLDER / f"{name}.npz")
    assert sorted(found) == sorted(stored)
    for key, value in found.items():
        np.testing.assert_allclose(value, stored[key], rtol=1e-4, atol=1e-5, err_msg=key)


def torch_models(program, group):
    import torch

    from mge_syncbn import torch as layers

    rebuilt = model_of(torch.nn, layers, {"process_group": group})
    rebuilt.load_state_dict(torch.load(FOLDER / "torch-state.pt"))
    pickled = torch.load(FOLDER / "torch-model.pt", weights_only=False)
    return rebuilt, pickled, torch.export.load(FOLDER / program).module()


@needs["torch"]
def test_pytorch_alone():
    import torch

    for model in torch_models("torch-alone.pt2", None):
        assert_as_stored(torch_step(model), "torch-alone")
    *_, program = torch_models("torch-alone.pt2", None)
    program.compile(backend="aot_eager", fullgraph=True)
    assert_as_stored(torch_step(program), "torch-alone")
    torch.compiler.reset()


def check_pytorch_on_ranks(rank):
    from torch import distributed

    group = distributed.new_group([0, 1])
    for model in torch_models("torch-ranks.pt2", group):
        assert_as_stored(torch_step(model, rows_of(rank)), f"torch-rank{rank}")


@needs["torch"]
def test_pytorch_on_ranks(tmp_path):
    from tests.frontends.torch.job import run_checks

    assert not any(run_checks(2, [check_pytorch_on_ranks], tmp_path).values())


def megengine_steps():
    import megengine

    from mge_syncbn import distributed, module

    rebuilt = model_of(megengine.module, module, {"group": distributed.new_group([0, 1])})
    rebuilt.load_state_dict(megengine.load(str(FOLDER / "megengine-state.pkl")))
    pickled = pickle.loads((FOLDER / "megengine-model.pkl").read_bytes())
    return [megengine_step(model, rows_of(distributed.get_rank())) for model in (rebuilt, pickled)]


@needs["megengine"]
def test_megengine_on_ranks():
    for rank, steps in enumerate(on_ranks(2, megengine_steps)):
        for found in steps:
            assert_as_stored(found, f"megengine-rank{rank}")
