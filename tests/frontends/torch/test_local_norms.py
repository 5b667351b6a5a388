"""Group norm, instance norm and local response norm, against PyTorch's own in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mge_syncbn import torch as layers
from tests.frontends.torch.steps import TOLERANCES, array, random, saved_by
from tests.reference import relative_error

TRACKING = {"affine": True, "track_running_stats": True}
CASES = {
    "groups": ("GroupNorm", (3, 12), {}, (4, 12, 5, 6)),
    "one group, 2-D": ("GroupNorm", (1, 12), {"affine": False}, (4, 12)),
    "many axes": ("GroupNorm", (4, 8), {}, (2, 8, 2, 3, 2, 2)),
    "instances": ("InstanceNorm2d", (5,), TRACKING, (3, 5, 4, 6)),
    "no batch": ("InstanceNorm1d", (5,), {}, (5, 33)),
    "volumes": ("InstanceNorm3d", (2,), {"momentum": None, **TRACKING}, (2, 2, 3, 3, 3)),
    "window": ("LocalResponseNorm", (5, 0.3), {}, (2, 20, 4, 5)),
    "even window": ("LocalResponseNorm", (2, 0.3, 0.4, 2), {}, (2, 5, 2, 2, 2, 3)),
    "negative base": ("LocalResponseNorm", (3, -0.3, 2, -1), {}, (2, 5, 3)),
    "cross map": ("CrossMapLRN2d", (4, 0.3), {"k": 2}, (2, 3, 4, 5)),
}


def twins(case, **extras):
    """Ours and stock's in float64, with the same state, and an input."""
    name, args, options, shape = CASES[case]
    stock = getattr(nn, name.replace("CrossMapLRN2d", "LocalResponseNorm"))(*args, **options)
    for seed, parameter in enumerate(stock.parameters()):
        parameter.data = random(parameter.shape, seed=seed)
    ours = getattr(layers, name)(*args, **options, **extras)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, getattr(nn, name))
    return ours, stock.double(), random(shape)


def outcome(layer, run, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = run(*inputs)
    dy = random(y.shape, torch.bfloat16, seed=9).to(y.dtype)
    return [y, *torch.autograd.grad(y, [*inputs, *layer.parameters()], dy), *layer.buffers()]


def assert_alike(actual, expected, tolerance=1e-5):
    pairs = zip(actual, expected, strict=True)
    assert max(relative_error(array(a), array(e)) for a, e in pairs) <= tolerance


@pytest.mark.parametrize("case", CASES)
def test_each_is_the_stock_layer_in_both_modes(case):
    ours, stock, x = twins(case)
    ours = pickle.loads(pickle.dumps(ours))
    for is_training in (True, False):
        results = (outcome(m.train(is_training), m, v) for m, v in ((ours, x), (stock, x.double())))
        assert_alike(*results)


@pytest.mark.parametrize("case", ["groups", "instances"])
@pytest.mark.parametrize(
    ("dtype", "mean", "activation"),
    [(torch.float32, 1e4, "silu"), (torch.bfloat16, 10, "silu"), (torch.float64, 1e9, "relu")],
    ids=str,
)
def test_large_means_in_channels_last_with_an_activation_and_a_residual(
    case, dtype, mean, activation
):
    ours, stock, x = twins(case, activation=activation)
    ours, stock.running_mean, stock.running_var = (
        ours.to(torch.promote_types(dtype, torch.float32)),
        None,
        None,
    )
    x, residual = (
        t.to(dtype, memory_format=torch.channels_last) for t in (x.double() + mean, x.flip(0))
    )
    actual, saved = saved_by(lambda: outcome(ours, ours, x, residual))
    expected = outcome(
        stock,
        lambda x, r: getattr(F, activation)(stock(x) + r),
        x.double() - mean,
        residual.double(),
    )
    assert_alike(actual[:5], expected[:5], TOLERANCES[dtype])
    assert actual[0].stride() == actual[1].stride() == x.stride()
    kept = {tensor.data_ptr() for tensor in saved if tensor.numel() >= x.numel()}
    assert kept <= {x.data_ptr(), residual.data_ptr(), actual[0].data_ptr()}


@pytest.mark.parametrize("case", ["groups", "instances", "window"])
def test_second_order(case):
    ours, stock, x = twins(case)

    def penalty(layer):
        return lambda x: torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)[0]

    results = (outcome(m, penalty(m), x.double()) for m in (ours.double(), stock))
    assert_alike(*results, 1e-10)


@pytest.mark.parametrize("case", ["groups", "instances", "window"])
def test_compiled_exported_and_transformed(case):
    ours, stock, x = twins(case)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (x, x.repeat(2, 1, 1, 2)):
        assert_alike(outcome(ours, compiled, batch), outcome(stock, stock, batch.double()))
    program = torch.export.export(ours.eval(), (x,))
    assert "mge_syncbn" not in program.graph_module.code
    assert_alike([program.module()(x)], [stock.eval()(x.double())])
    gradients = (
        torch.func.grad(lambda v, m=m: m(v).sin().sum())(v)
        for m, v in ((ours, x), (stock, x.double()))
    )
    assert_alike(*([each] for each in gradients))


@pytest.mark.parametrize(
    ("case", "shape", "message"),
    [
        ("groups", (2, 6, 3), "6 channels, but weight has 12"),
        ("groups", (2, 13, 3), "13 channels do not fall into 3 groups"),
        ("instances", (3, 5, 1, 1), "more than 1 spatial element"),
        ("instances", (3, 5), "expected 3D or 4D"),
        ("instances", (3, 4, 2, 2), "4 channels, but weight has 5"),
        ("window", (3, 4), "3 or more axes"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(case, shape, message):
    ours, _, _ = twins(case)
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(ValueError, match=message):
        ours(random(shape))
    torch.testing.assert_close(ours.state_dict(), before)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="activation"):
        layers.GroupNorm(2, 4, activation="swirl")
    with pytest.raises(ValueError, match="positive number of channels"):
        layers.LocalResponseNorm(0)
    with pytest.raises(TypeError, match="k must be a number"):
        layers.LocalResponseNorm(3, k=None)


@pytest.mark.parametrize("case", ["groups", "instances"])
def test_skip_init_takes_them_as_it_takes_the_stock_layers(case):
    name, args, options, _ = CASES[case]
    layer = nn.utils.skip_init(getattr(layers, name), *args, **options, activation="relu")
    assert (layer.weight.shape, layer.activation) == (args[-1:], "relu")


@pytest.mark.parametrize("case", ["groups", "instances", "window"])
def test_fx_is_told_to_make_them_leaves(case):
    with pytest.raises(RuntimeError, match="is_leaf_module"):
        torch.fx.symbolic_trace(nn.Sequential(twins(case)[0]))
