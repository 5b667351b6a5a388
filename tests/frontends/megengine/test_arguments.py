import numpy as np
import pytest
from megengine import Tensor

from mge_syncbn.functional import sync_batch_norm
from mge_syncbn.module import InPlaceABNSync, NaiveSyncBatchNorm, SyncBatchNorm
from tests.frontends.megengine.steps import batch, check_step, randomized, state_of, step
from tests.megengine_group import stand_in_group

SHAPE = (4, 3, 2, 2)


def ones(*shape, **options):
    return Tensor(np.ones(shape, "float32"), **options)


BAD_CALLS = [
    ({"inp": ones(4, 5, 2, 2)}, ValueError, "5 channels, but weight has 3"),
    ({"inp": ones(3)}, ValueError, "got 1-D"),
    ({"inp": Tensor(1.0)}, ValueError, "got 0-D"),
    ({"inp": ones(2, 3, 1, 1, 1, 1)}, ValueError, "got 6-D"),
    ({"inp": ones(*SHAPE, dtype="int32")}, TypeError, "floating-point dtype, not .*int32"),
    ({"inp": ones(*SHAPE, dtype="bool")}, TypeError, "floating-point dtype, not .*bool"),
    ({"inp": np.ones(SHAPE, "float32")}, TypeError, "MegEngine Tensor, not ndarray"),
    ({"inp": None}, TypeError, "MegEngine Tensor, not NoneType"),
    ({"inp": ones(*SHAPE, device="cpu1")}, ValueError, "weight is on device .* on cpu1"),
    ({"weight": ones(1)}, ValueError, "weight has 1"),
    ({"weight": 2.0}, TypeError, "MegEngine Tensor, not float"),
    ({"bias": ones(3, dtype="int32")}, TypeError, "bias must have a floating-point"),
    ({"running_var": ones(2)}, ValueError, "running_var has 2"),
    ({"residual": ones(1, 3, 1, 1)}, ValueError, "residual has shape"),
    ({"residual": ones(*SHAPE, dtype="float16")}, TypeError, "residual has dtype"),
    ({"eps": -1e-5}, ValueError, "eps must be"),
    ({"eps": float("nan")}, ValueError, "eps must be"),
    ({"eps": [1e-5]}, TypeError, "eps must be a number"),
    ({"momentum": 1.1}, ValueError, "momentum must be between 0 and 1"),
    ({"momentum": Tensor(-0.1)}, ValueError, "momentum must be between 0 and 1"),
    ({"momentum": ones(3)}, ValueError, "momentum must hold one value"),
    ({"momentum": None}, TypeError, "momentum must be a number"),
    ({"eps_mode": "min"}, ValueError, "unknown eps_mode 'min'"),
    ({"activation": "swirl"}, ValueError, "unknown activation 'swirl'"),
    ({"backend": "fast"}, ValueError, "unknown backend 'fast'"),
    ({"group": [0, 1]}, TypeError, "group must be"),
    ({"training": False, "running_var": None}, ValueError, "running_var are needed"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_calls_change_nothing_and_reach_no_other_rank(backend, change, error, message):
    state = {name: ones(3) for name in ("weight", "bias", "running_mean", "running_var")}
    arguments = {"inp": Tensor(batch(SHAPE)[0]), "training": True, "backend": backend} | state
    with stand_in_group(size=2) as collectives, pytest.raises(error, match=message):
        sync_batch_norm(**arguments | change)
    assert [tensor.tolist() for tensor in state.values()] == [[1, 1, 1]] * 4
    assert collectives == []


@pytest.mark.parametrize("options", [{}, {"affine": False, "track_running_stats": False}])
def test_a_layer_refuses_other_channel_counts_and_works_afterwards(backend, options):
    layer = randomized(SyncBatchNorm(1, backend=backend, **options))
    before = state_of(layer)
    with pytest.raises(ValueError, match="3 channels, but the layer has 1"):
        layer(ones(*SHAPE))
    np.testing.assert_equal(state_of(layer), before)
    check_step(layer, *batch((4, 1, 2, 2)))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (SyncBatchNorm, {"eps": -1}, "eps must be"),
        (SyncBatchNorm, {"momentum": 2}, "momentum must be"),
        (SyncBatchNorm, {"momentum": Tensor(2.0)}, "momentum must be"),
        (SyncBatchNorm, {"eps_mode": "min"}, "unknown eps_mode"),
        (SyncBatchNorm, {"activation": "swirl"}, "unknown activation"),
        (SyncBatchNorm, {"backend": "fast"}, "unknown backend"),
        (NaiveSyncBatchNorm, {"stats_mode": "C"}, "unknown stats_mode"),
        (InPlaceABNSync, {"activation": "relu"}, "cannot be inverted"),
        (InPlaceABNSync, {"activation_param": 0}, "cannot be inverted"),
    ],
)
def test_bad_settings_are_refused_at_construction(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(3, **options)


def test_in_place_abn_refuses_a_residual():
    with pytest.raises(ValueError, match="takes no residual"):
        InPlaceABNSync(3)(ones(*SHAPE), ones(*SHAPE))


def test_tracking_cannot_be_switched_on_later():
    layer = SyncBatchNorm(3, track_running_stats=False)
    layer.track_running_stats = True
    with pytest.raises(ValueError, match="track_running_stats was false"):
        layer(ones(*SHAPE))


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(
    ("shape", "device", "words"),
    [
        ((4, 3, 2), "cpu1", "is on device cpu1"),
        ((1, 3, 2), None, r"has shape \(1, 3, 2\), but its output has \(4, 3, 2\)"),
        ((), None, r"has shape \(\)"),
    ],
)
def test_a_gradient_that_does_not_fit_the_output_is_refused(shape, device, words, backend):
    dy = Tensor(np.ones(shape, "float32"), device=device)
    with pytest.raises(ValueError, match=words):
        step(SyncBatchNorm(3, backend=backend), batch((4, 3, 2))[0], dy)
