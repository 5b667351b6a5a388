"""The eager layer on one rank: dtypes, strides, options and accuracy."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import profile
from torch.testing import assert_close

from mge_syncbn.torch import SyncBatchNorm, sync_batch_norm
from tests import semantics
from tests.frontends.torch.steps import (
    TOLERANCES,
    assert_unchanged,
    check_case,
    check_step,
    random,
    state_of,
    trained,
)

SHAPES = [(9, 5), (3, 5, 11), (2, 5, 7, 7), (2, 5, 3, 4, 5), (4, 1, 3, 3), (4, 19, 1, 1)]
SHAPES += [(2, 3, 2, 3, 2, 3), (2, 3, 1, 2, 2, 1, 3, 2)]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(x, axis):
    return x.repeat_interleave(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]


STRIDES = {
    "contiguous": lambda x: x,
    "channels last": channels_last,
    "reversed axes": lambda x: (
        x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1])
    ),
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "every other channel": lambda x: sliced(x, 1),
    "every other column": lambda x: sliced(x, x.ndim - 1),
    "cropped channels last": lambda x: channels_last(torch.cat([x, x], 1))[:, : x.shape[1]],
    "expanded channels": lambda x: x[:, :1].expand(x.shape),
    "overlapping": lambda x: x.as_strided(x.shape, (1,) * x.ndim),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_dtype_rank_and_layout(dtype, training):
    for shape in SHAPES:
        for layout in (torch.clone, channels_last):
            layer = SyncBatchNorm(shape[1], dtype=torch.promote_types(dtype, torch.float32))
            x = layout(random(shape, dtype))
            check_step(trained(layer).train(training), x)
            assert layer(x).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_parameters_and_buffers(dtype):
    layer = trained(SyncBatchNorm(5, dtype=dtype))
    check_step(layer, random((4, 5, 6), dtype))
    check_step(layer, random((4, 5, 6)), tolerance=TOLERANCES[dtype])
    assert layer.weight.grad.dtype == layer.running_var.dtype == dtype


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_strides_never_change_the_result(shape):
    for x_strides in STRIDES.values():
        for dy_strides in (*STRIDES.values(), lambda dy: dy.flatten()[0].expand(dy.shape)):
            dy = dy_strides(random(shape, seed=1))
            layer = trained(SyncBatchNorm(5, activation="silu"))
            check_step(
                layer, x_strides(random(shape)), dy, residual=dy_strides(random(shape, seed=2))
            )


def test_parameters_and_buffers_may_be_strided():
    x, table = random((6, 4, 3)), random((4, 4)).abs()
    theirs = table.T.contiguous()
    y = sync_batch_norm(x, *table.unbind(1), training=True)
    assert_close(y, F.batch_norm(x, *theirs, training=True))
    assert_close(table.T, theirs)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dense_layouts_are_kept_and_never_copied(shape, layout):
    x, dy = layout(random(shape)).requires_grad_(), layout(random(shape))
    layer = SyncBatchNorm(shape[1])
    with profile() as recorded:
        y = layer(x)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert y.stride() == dx.stride() == x.stride()
    ops = {event.name for event in recorded.events()}
    assert ops >= {"SyncBatchNorm", "SyncBatchNormBackward"}
    assert not ops & {
        "aten::copy_",
        "aten::clone",
    }


@pytest.mark.parametrize(
    ("mean", "tolerance"), [(0, 1e-5), (1e2, 1e-5), (1e4, 1e-5), (1e5, 1e-4)], ids=str
)
def test_accuracy_far_from_zero(mean, tolerance):
    for layout in (torch.clone, channels_last):
        x = layout(random((16, 3, 32, 32)) + mean)
        check_step(trained(SyncBatchNorm(3)), x, tolerance=tolerance)


def test_accuracy_on_constant_channels_and_long_ones():
    constant = torch.tensor([0, 0.1, -1234.567]).view(1, 3, 1).repeat(8, 1, 99)
    check_step(trained(SyncBatchNorm(3)), constant, tolerance=1e-4)
    check_step(trained(SyncBatchNorm(1)), random((4, 1, 2**20)) + 1e4)


@pytest.mark.parametrize("name", semantics.cases(ranks=1))
def test_small_case(name):
    check_case(semantics.CASES[name], rank=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"momentum": 0.9, "eps": 0.1},
        {"momentum": torch.tensor(0.25)},
        {"affine": False},
        {"bias": False},
        {"track_running_stats": False},
    ],
    ids=str,
)
def test_follows_the_stock_layer_over_several_steps(options):
    if not options.keys() <= inspect.signature(nn.SyncBatchNorm).parameters.keys():
        pytest.skip("this release's own layer lacks the option")
    ours, stock = SyncBatchNorm(3, **options), nn.SyncBatchNorm(3, **options)
    assert isinstance(ours, nn.modules.batchnorm._BatchNorm)
    assert repr(ours) == repr(stock)
    for seed, training in enumerate([True, True, False, True, False]):
        x = random((4 + seed, 3, 5), seed=seed) + seed
        assert_close(ours.train(training)(x), stock.train(training)(x))
        assert_close(ours.state_dict(), stock.state_dict())


def test_checkpoints_load_both_ways():
    ours, stock, again = trained(SyncBatchNorm(3)), nn.BatchNorm1d(3), SyncBatchNorm(3)
    x = random((4, 3))
    ours(x)
    stock.load_state_dict(ours.state_dict())
    again.load_state_dict(stock.state_dict())
    assert again.num_batches_tracked == 1
    for other in (stock, again, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(other.eval()(x), ours.eval()(x))


def test_tracking_can_be_switched_off_later():
    layer = trained(SyncBatchNorm(3))
    layer.track_running_stats, state, x = False, state_of(layer), random((4, 3))
    assert_close(layer(x), F.batch_norm(x, None, None, layer.weight, layer.bias, True))
    assert_unchanged(layer, state)


def test_an_empty_batch_changes_nothing():
    layer = trained(SyncBatchNorm(3))
    state, x = state_of(layer), torch.empty(0, 3, 4, 4, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape and not layer.weight.grad.any() and not layer.bias.grad.any()
    assert_unchanged(layer, state)


def test_autocast_keeps_the_input_dtype_and_casts_the_residual():
    conv, layer = nn.Conv1d(3, 3, 1), trained(SyncBatchNorm(3, activation="relu"))
    x = random((4, 3, 5)).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        z = conv(x)
        y = layer(z, x)
    expected = F.relu(F.batch_norm(z.float(), None, None, layer.weight, layer.bias, True) + x)
    assert_close(y, expected.bfloat16(), atol=0.03, rtol=0.02)
    y.sum().backward()
    assert x.grad.dtype == layer.weight.grad.dtype == torch.float32


X = torch.ones(4, 3, 2)
BAD_CALLS = [
    ({"input": torch.ones(4, 2, 2)}, ValueError, "2 channels.* 3"),
    ({"input": torch.ones(3)}, ValueError, "1-D input"),
    ({"input": torch.ones(1, 3)}, ValueError, "more than 1 value"),
    ({"input": X.long()}, TypeError, "floating-point"),
    ({"input": X.cfloat()}, TypeError, "floating-point"),
    ({"input": X.numpy()}, TypeError, "ndarray"),
    ({"input": None}, TypeError, "NoneType"),
    ({"input": X.to_sparse()}, RuntimeError, "(?i)sparse"),
    ({"input": X.to("meta")}, ValueError, "device"),
    ({"weight": torch.ones(3, device="meta")}, ValueError, "weight is on device meta"),
    ({"bias": torch.ones(2)}, ValueError, "bias has 2"),
    ({"residual": torch.ones(4, 3, 1)}, ValueError, "residual has shape"),
    ({"residual": X.double()}, TypeError, "residual has dtype"),
    ({"eps": -1}, ValueError, "eps"),
    ({"momentum": 1.5}, ValueError, "momentum"),
    ({"momentum": None}, TypeError, "momentum"),
    ({"activation": "swirl"}, ValueError, "swirl"),
    ({"training": False, "running_var": None}, ValueError, "running_var"),
    ({"running_var": torch.ones(1).expand(3)}, ValueError, "running statistics.*memory"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS)
def test_a_bad_call_changes_nothing(change, error, message):
    layer = trained(SyncBatchNorm(3))
    state = state_of(layer)
    good = {"input": X, "training": True, "running_mean": layer.running_mean}
    with pytest.raises(error, match=message):
        sync_batch_norm(**good | {"running_var": layer.running_var} | change)
    assert_unchanged(layer, state)


def test_the_module_refuses_other_channels_and_bad_options():
    layer = SyncBatchNorm(1)
    state = state_of(layer)
    with pytest.raises(ValueError, match="3 channels, but the layer has 1"):
        layer(X)
    assert_unchanged(layer, state)
    with pytest.raises(ValueError, match="momentum"):
        SyncBatchNorm(1, momentum=-1)


@pytest.mark.parametrize("bytes_left", [0, 68])
@pytest.mark.parametrize("view", [slice(0, 30, 10), slice(16, 19), slice(16, 22, 2)], ids=str)
@pytest.mark.parametrize("role", ["weight", "running_var", "input"])
def test_a_tensor_without_memory_never_reaches_a_kernel(role, view, bytes_left):
    flat, mean = torch.ones(32), torch.zeros(3)
    tensors = {"input": X, "running_mean": mean, "running_var": torch.ones(3)}
    tensors[role] = flat[view].view(1, 3, 1).expand(X.shape) if role == "input" else flat[view]
    flat.untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match="storage"):
        sync_batch_norm(**tensors, training=True)
    assert not mean.any()


def test_the_profiler_names_a_call_without_gradients():
    with profile() as recorded, torch.no_grad():
        SyncBatchNorm(3).eval()(X)
    assert "SyncBatchNorm" in {event.name for event in recorded.events()}


def test_a_repeated_call_notices_every_change_to_its_tensors():
    """Each step has the shape and options of the one before, which it must not simply repeat."""
    layer, x = trained(SyncBatchNorm(3)), random((4, 3, 5, 5))
    changes = [
        lambda: x.contiguous(memory_format=torch.channels_last),
        lambda: x.transpose(2, 3),
        x._neg_view,
        x.half,
        lambda: layer.weight.requires_grad_(False).sum() * x,
        lambda: layer.weight.requires_grad_().detach().sum() * x,
        lambda: setattr(layer, "running_var", torch.ones(6)[::2]) or x,
        lambda: layer.double() and x,
    ]
    for change in changes:
        check_step(layer, x)
        changed = change()
        for _ in range(2):
            check_step(layer, changed)
            assert (layer.weight.grad is not None) == layer.weight.requires_grad
    layer.bias.data = torch.zeros(2)
    with pytest.raises(ValueError, match="bias has 2"):
        layer(x)


def test_a_setting_that_cannot_be_hashed_is_named():
    with pytest.raises(TypeError, match="eps must be a number, not list"):
        sync_batch_norm(random((4, 3)), None, None, training=True, eps=[1e-5])
