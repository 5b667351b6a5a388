"""MegEngine's own stage definitions compile as they are, once the op classes are ours."""

import contextlib
import types

import numpy as np
import pytest

from mge_syncbn import ops, subgraph
from tests import reference
from tests.calls import layer_inputs
from tests.reference import relative_error

nn = pytest.importorskip("megengine.functional.nn")


class Enough(Exception):
    """The factory goes on to helpers that pack messages, which are outside the dialect."""


def stock_stages(eps_mode, ndim, channels):
    stages = []

    def collect(*arguments):
        if len(stages) == 4:
            raise Enough
        return lambda body: stages.append(subgraph(*arguments)(body))

    ours = {name: getattr(ops, name) for name in ops.__all__} | {"subgraph": collect}
    factory = types.FunctionType(nn._get_sync_bn_ops.__wrapped__.__code__, vars(nn) | ours)
    with contextlib.suppress(Enough):
        factory("cpu0", np.float32, eps_mode, ndim, channels)
    return stages


@pytest.mark.parametrize(
    ("eps_mode", "shape"), [("additive", (4, 3, 5, 6)), ("max", (9, 3)), ("additive", (4, 1, 5))]
)
def test_they_compute_batch_norm(eps_mode, shape):
    stage0, stage1, inference, update = stock_stages(eps_mode, len(shape), shape[1])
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
