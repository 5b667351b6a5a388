"""MegEngine's own stage definitions compile as they are."""

import types

import numpy as np
import pytest

from mge_syncbn import subgraph, subgraph_fn
from tests import reference
from tests.calls import layer_inputs
from tests.reference import relative_error

nn = pytest.importorskip("megengine.functional.nn")


def stock_stages(eps_mode, ndim, channels, decorator=subgraph):
    code = nn._get_sync_bn_ops.__wrapped__.__code__
    factory = types.FunctionType(code, vars(nn) | {"subgraph": decorator})
    return factory(nn.Tensor(0).device, np.float32, eps_mode, ndim, channels)


@pytest.mark.parametrize(
    ("eps_mode", "shape"), [("additive", (4, 3, 5, 6)), ("max", (9, 3)), ("additive", (4, 1, 5))]
)
def test_they_compute_batch_norm(eps_mode, shape):
    stage0, stage1, inference, update, *_ = stock_stages(eps_mode, len(shape), shape[1])
    assert [op.name for op in (stage0, stage1, inference)] == [
        f"SyncBnStage{suffix}" for suffix in ("0", "1", "1Inference")
    ]
    (x, weight, bias, *running), _ = layer_inputs(shape)
    options = {"eps": 0.5, "eps_mode": eps_mode}
    expected = reference.batch_norm(x, weight, bias, *running, **options)

    reduce_shape, size, x1s, x2s = stage0(x)
    assert tuple(reduce_shape) == x1s.shape == (1, shape[1]) + (1,) * (len(shape) - 2)
    assert size.tolist() == [x.size / shape[1]]
    y, mean, _ = stage1(x, size, x1s, x2s, 0.5, weight, bias)
    assert relative_error(y, expected.y) < 1e-5
    new = update(*running, 0.9, size, x1s, x2s, mean)
    assert relative_error([np.ravel(a) for a in new], expected[-2:]) < 1e-5

    expected = reference.batch_norm(x, weight, bias, *running, training=False, **options)
    assert relative_error(inference(x, *running, 0.5, weight, bias)[0], expected.y) < 1e-5


@pytest.mark.parametrize("decorator", [subgraph, subgraph_fn])
@pytest.mark.parametrize("convert", [np.asarray, nn.Tensor])
@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (1, 3, 1, 1), (2, 1, 3, 1), (5, 3)])
def test_they_pack_and_unpack_a_message(shape, convert, decorator):
    stage0, *_, concat, split = stock_stages("max", len(shape), shape[1], decorator)
    _, *sums = stage0(convert(layer_inputs(shape)[0][0]))
    (message,) = concat(*sums)
    assert message.shape == (1, 2 * shape[1] + 1) + (1,) * (len(shape) - 2)
    assert np.array(message).ravel().tolist() == [v for part in sums for v in np.array(part).flat]
    for unpacked, part in zip(split(message), sums, strict=True):
        np.testing.assert_array_equal(np.array(unpacked), np.array(part), strict=True)
