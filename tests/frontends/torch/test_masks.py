"""`mask=`: only the positions where it is true count for the statistics."""

import copy
import functools

import pytest
import torch
from torch import nn

from mge_syncbn.torch import InPlaceABNSync, SyncBatchNorm, convert_sync_batchnorm, sync_batch_norm
from tests.frontends.torch.job import jobs_of
from tests.frontends.torch.steps import (
    TOLERANCES,
    array,
    assert_close,
    assert_unchanged,
    expected_step,
    random,
    state_of,
    step,
    trained,
)

SHAPE = (4, 6, 21)
MASK = torch.arange(21) < torch.tensor([[21], [3], [0], [12]])


def check(layer, x, mask, run=None, dy=None, residual=None):
    dy = random(x.shape, x.dtype, seed=1) if dy is None else dy
    (expected,) = expected_step(
        layer, [x], [dy], (residual is not None and [residual]) or None, [array(mask)]
    )
    actual = step(
        layer, x, dy, residual, functools.partial(layer if run is None else run, mask=mask)
    )
    assert_close(actual, expected, TOLERANCES[x.dtype])


@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float32, 1e4), (torch.float16, 9), (torch.float64, 1e3)], ids=str
)
def test_padding_far_from_the_mean(dtype, mean):
    layer = trained(SyncBatchNorm(6, dtype=torch.promote_types(dtype, torch.float32)))
    x, dy = (
        (random(SHAPE, dtype, seed) + shift) * MASK[:, None] for seed, shift in enumerate((mean, 0))
    )
    check(layer, x, MASK, dy=dy)


def test_every_spelling_of_the_mask_and_the_input():
    layer, x = trained(SyncBatchNorm(6)), random(SHAPE)
    check(layer, x, MASK[:, None])
    check(layer, x.mT.contiguous().mT, MASK.T.contiguous().T)
    check(layer, x[:, :, 0], MASK[:, 5])
    check(layer, x.view(4, 6, 3, 7), MASK.view(4, 3, 7))
    check(layer, x, MASK[:1].expand(4, -1))
    check(trained(InPlaceABNSync(6)), x, MASK)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_padding_that_is_not_finite_spoils_only_its_own_outputs(poison, is_training):
    layer = trained(SyncBatchNorm(6, activation="silu")).train(is_training)
    x, residual, dy = (random(SHAPE, seed=k) * MASK[:, None] for k in range(3))
    (expected,) = expected_step(layer, [x], [dy], [residual], [array(MASK)])
    x[1, :, 10], residual[2, :, 4] = poison, poison
    actual = step(layer, x, dy, residual, functools.partial(layer, mask=MASK))
    is_clean = (x + residual).isfinite().numpy()
    assert (is_clean == (abs(actual.y) < torch.inf)).all()
    for spoilt, right in ((actual.y, expected.y), (actual.dresidual, expected.dresidual)):
        spoilt[~is_clean] = right[~is_clean]
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [
        ("gelu", torch.float16),
        ("silu", torch.float32),
        ("gelu_tanh", torch.float32),
        ("relu", torch.float32),
    ],
    ids=str,
)
def test_padding_that_overflows_adds_nothing_to_the_gradients(activation, dtype):
    layer = SyncBatchNorm(6, activation=activation)
    x, dy = (random(SHAPE, dtype, seed) * MASK[:, None] / 8 for seed in range(2))
    run = functools.partial(layer, mask=MASK)
    expected = step(layer, x, dy, None, run)
    x[1, :, 10], x[2, :, 4] = torch.finfo(dtype).min, torch.finfo(dtype).max
    x[2, :, 5] = torch.finfo(dtype).max ** 0.7
    actual = step(layer, x, dy, None, run)
    for name in ("dx", "dweight", "dbias"):
        assert (getattr(actual, name) == getattr(expected, name)).all()


def test_a_batch_of_padding_leaves_the_statistics():
    layer = trained(SyncBatchNorm(6))
    before = state_of(layer)
    assert layer(random(SHAPE), mask=torch.zeros_like(MASK)).isfinite().all()
    assert_unchanged(layer, before)


def test_a_cumulative_average_counts_each_batch_once():
    layer = trained(SyncBatchNorm(6, momentum=None))
    for seed in range(3):
        check(layer, random(SHAPE, seed=seed), MASK)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)

    def forward(self, x, mask):
        return (self.norm(x, mask=mask) + x).relu()


def test_fused_compiled_functional_and_transformed():
    block, x = convert_sync_batchnorm(Block()), random(SHAPE)
    expected = (copy.deepcopy(block.norm)(x, mask=MASK) + x).relu()
    y = block(x, MASK)
    assert torch.equal(y, expected) and y.grad_fn.name().startswith("SyncBatchNorm")
    assert torch.equal(sync_batch_norm(x, None, None, training=True, mask=MASK).add(x).relu(), y)
    layer = trained(SyncBatchNorm(6))
    check(layer, x, MASK, torch.compile(layer, backend="aot_eager", fullgraph=True))

    def loss(x):
        return sync_batch_norm(x, None, None, training=True, mask=MASK).sin().sum()

    torch.testing.assert_close(
        torch.func.grad(loss)(x), *torch.autograd.grad(loss(x.requires_grad_()), x)
    )


def test_second_order():
    layer, x = trained(SyncBatchNorm(2, dtype=torch.float64)), random((4, 2, 5), torch.float64)
    assert torch.autograd.gradgradcheck(
        functools.partial(layer, mask=MASK[:, :5]), x.requires_grad_()
    )


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (MASK.float(), TypeError, "mask must have dtype bool"),
        (MASK.T, ValueError, r"mask must have shape \(4, 1, 21\) or \(4, 21\)"),
        (MASK[:, None].expand(SHAPE), ValueError, "mask must have shape"),
        (MASK.tolist(), TypeError, "expected a torch.Tensor"),
    ],
)
def test_a_bad_mask_is_refused(mask, error, message):
    layer = SyncBatchNorm(6)
    before = state_of(layer)
    with pytest.raises(error, match=message):
        layer(random(SHAPE), mask=mask)
    assert_unchanged(layer, before)


def one_rank_is_all_padding_and_one_has_no_mask(rank):
    for dtype in (torch.float32, torch.float64):
        layer = trained(SyncBatchNorm(6, dtype=dtype))
        masks = [MASK, torch.zeros_like(MASK), torch.ones_like(MASK)]
        xs = [random(SHAPE, dtype, seed) + 100 for seed in range(3)]
        dys = [random(SHAPE, dtype, 9) * mask[:, None] for mask in masks]
        expected = expected_step(layer, xs, dys, None, [*map(array, masks)])[rank]
        x = xs[rank].masked_fill(~masks[rank][:, None], torch.nan)
        actual = step(
            layer,
            x,
            dys[rank],
            run=functools.partial(layer, mask=masks[rank] if rank < 2 else None),
        )
        actual.y[x.isnan()] = expected.y[x.isnan()]
        assert_close(actual, expected, TOLERANCES[dtype])


failures, test_on_every_rank = jobs_of({3: [one_rank_is_all_padding_and_one_has_no_mask]})
