import numpy as np
import pytest
from megengine import Tensor

from mge_syncbn import module
from mge_syncbn.module import SyncBatchNorm
from tests import semantics
from tests.frontends.megengine.steps import step
from tests.megengine_group import stand_in_group

ONE_AND_THREE = np.array([[1], [3]], "float32")


def check_case(case, rank, backend):
    if rank in case.idle:
        return
    layer = getattr(module, case.layer)(1, backend=backend, **case.options)
    layer.load_state_dict({k: np.full((1, 1, 1, 1), v, "float32") for k, v in case.state.items()})
    layer.train(case.training)
    y, dx, _, *small = step(
        layer, case.x(rank), case.dy(rank), x_needs_gradient=rank not in case.constant_on
    )
    semantics.check(case, rank, semantics.Observed(y, dx, *small))


def running(layer):
    return layer.running_mean.item(), layer.running_var.item()


@pytest.mark.parametrize("name", semantics.cases(ranks=1))
def test_cases_of_one_rank(backend, name):
    check_case(semantics.CASES[name], 0, backend)


def test_freeze_uses_running_statistics_and_no_collective(backend):
    with stand_in_group(size=2) as collectives:
        layer = SyncBatchNorm(1, freeze=True, backend=backend)
        result = step(layer, ONE_AND_THREE, ONE_AND_THREE)
    assert result.y.ravel() == pytest.approx([0.999995, 2.999985], abs=1e-6)
    assert (running(layer), collectives) == ((0, 1), [])


def test_momentum_weighs_the_old_value(backend):
    layer = SyncBatchNorm(1, momentum=0.9, backend=backend)
    layer(Tensor(ONE_AND_THREE))
    assert running(layer) == pytest.approx((0.2, 1.1))


def test_tracking_switched_off_later_leaves_the_buffers(backend):
    layer = SyncBatchNorm(1, backend=backend)
    layer.track_running_stats = False
    assert layer(Tensor(ONE_AND_THREE)).numpy().ravel() == pytest.approx([-1, 1], abs=1e-5)
    assert running(layer) == (0, 1)


def test_one_value_leaves_the_buffers(backend):
    layer = SyncBatchNorm(1, backend=backend)
    assert layer(Tensor([[5.0]])).item() == 0
    assert running(layer) == (0, 1)


def test_an_overflow_spares_the_other_channels(backend):
    layer = SyncBatchNorm(3, backend=backend)
    y = layer(Tensor([[1, 1, 1], [np.inf, 3, np.nan]])).numpy()
    assert np.isfinite(y).tolist() == [[False, True, False]] * 2
    assert layer.running_mean.numpy().ravel() == pytest.approx([0, 0.2, 0])
    assert layer.running_var.numpy().ravel() == pytest.approx([1, 1.1, 1])
