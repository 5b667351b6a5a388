import functools

import megengine.functional as F
import megengine.module as M
import numpy as np
import pytest
from megengine import Tensor, jit
from megengine.autodiff import GradManager
from megengine.optimizer import SGD
from megengine.utils.comp_graph_tools import GraphInference
from megengine.utils.network import Network

from mge_syncbn.comm.verdicts import VERDICTS_AT_ONCE
from mge_syncbn.module import InPlaceABNSync, SyncBatchNorm
from tests.frontends.megengine.steps import (
    assert_matches,
    batch,
    check_step,
    expected_on_ranks,
    forward_and_backward,
    output_of,
    randomized,
    start_python,
    step,
)
from tests.megengine_group import stand_in_group
from tests.reference import relative_error

SHAPES = [
    (4, 3, 5, 5),
    (2, 3, 4, 7),
    (0, 3, 4, 4),
    (3, 3, 1, 1),
    (2, 3, 0, 4),
    (0, 3, 0, 0),
    (5, 3, 2, 2),
]

EVICT_IMAGES = jit.DTRConfig(eviction_threshold=1, evictee_minimum_size=256)

both_ways = pytest.mark.parametrize("symbolic", [False, True])


def traced_step(**options):
    return jit.trace(forward_and_backward, **options)


@both_ways
@pytest.mark.parametrize("first", [0, 2, 3], ids=["ordinary", "empty", "one pixel"])
def test_changing_batches_far_from_zero(backend, symbolic, first):
    layer, run = randomized(SyncBatchNorm(3, backend=backend)), traced_step(symbolic=symbolic)
    for seed, shape in enumerate([SHAPES[first], *SHAPES]):
        check_step(layer, *batch(shape, seed, mean=1e4), run=run)


@both_ways
@pytest.mark.parametrize(
    ("kind", "options", "tail"),
    [
        (SyncBatchNorm, {"momentum": Tensor(0.5), "activation": "silu"}, (3, 2, 2, 2)),
        (SyncBatchNorm, {"affine": False, "track_running_stats": False}, (3,)),
        (SyncBatchNorm, {"freeze": True}, (3, 4)),
        (InPlaceABNSync, {}, (3, 4, 4)),
    ],
    ids=str,
)
def test_variants(backend, symbolic, kind, options, tail):
    layer = randomized(kind(3, backend=backend, **options))
    run = traced_step(symbolic=symbolic, symbolic_shape=not symbolic)
    for count in (5, 0, 8):
        check_step(layer, *batch((count, *tail), count), run=run)


@both_ways
def test_later_ops_take_an_empty_output(symbolic):
    layer = randomized(SyncBatchNorm(3, track_running_stats=False))

    def block(x):
        return F.relu(layer(x)) + layer(x * 2)

    run = jit.trace(block, symbolic=symbolic)
    for shape in SHAPES:
        x = Tensor(batch(shape)[0])
        np.testing.assert_allclose(run(x).numpy(), block(x).numpy(), 1e-6, 1e-6)


@both_ways
def test_half_precision_with_a_residual(backend, symbolic):
    layer = randomized(SyncBatchNorm(3, activation="relu", backend=backend))
    run = traced_step(symbolic=symbolic)
    for shape in SHAPES[:4]:
        residual, _ = batch(shape, 1, dtype="float16")
        check_step(layer, *batch(shape, dtype="float16"), residual, tolerance=1e-3, run=run)


@both_ways
@pytest.mark.parametrize(("ranks", "each_way"), [(2, 1), (6, 2)])
def test_megengines_group_traces_its_collectives(backend, symbolic, ranks, each_way):
    layer, run = randomized(SyncBatchNorm(3, backend=backend)), traced_step(symbolic=symbolic)
    with stand_in_group(size=ranks) as collectives:
        for seed, shape in enumerate(SHAPES):
            x, dy = batch(shape, seed, mean=1e4)
            expected, *_ = expected_on_ranks(layer, [x] * ranks, [dy] * ranks)
            assert_matches(step(layer, x, dy, run=run), expected, absent=["dresidual"])
        assert len(collectives) == 2 * each_way * len(SHAPES)
        for _ in range(VERDICTS_AT_ONCE):  # so that those of the first call are read
            step(layer, x, dy, run=run)


def small_model(norm):
    model = M.Sequential(
        M.Conv2d(3, 4, 3, bias=False), norm(4), M.ReLU(), M.Conv2d(4, 2, 1, bias=False), norm(2)
    )
    for index, layer in enumerate(model):
        if isinstance(layer, M.Conv2d):
            layer.weight._reset(Tensor(batch(layer.weight.shape, index)[1]))
        elif not isinstance(layer, M.ReLU):
            randomized(layer)
    return model


def train(model, wrap, shard=slice(None), callbacks=None):
    manager = GradManager().attach(model.parameters(), callbacks)
    optimizer = SGD(model.parameters(), 0.1)

    @wrap
    def train_step(x, model, optimizer):
        with manager:
            loss = F.sigmoid(model(x * 2 + 1 - x)).mean()
            manager.backward(loss)
        optimizer.step().clear_grad()
        return loss

    batches = [Tensor(batch((count, 3, 6, 6), count)[0][shard]) for count in (4, 2, 6)]
    return [train_step(x, model, optimizer).item() for x in batches], model.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"symbolic": True},
        {"without_host": True},
        {"symbolic": True, "sublinear_memory_config": jit.SublinearMemoryConfig()},
        {"symbolic": True, "dtr_config": EVICT_IMAGES},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_traced_model_trains_like_stock(backend, options):
    ours = small_model(functools.partial(SyncBatchNorm, backend=backend))
    losses, state = train(ours, jit.trace(**options))
    stock_losses, stock_state = train(small_model(M.BatchNorm2d), lambda function: function)
    assert losses == pytest.approx(stock_losses, rel=1e-5)
    for name, value in stock_state.items():
        assert relative_error(state[name], value) < 1e-5, name


LOAD_DUMP = """
import sys
import numpy as np
from megengine.utils.comp_graph_tools import GraphInference

(y,) = GraphInference(sys.argv[1]).run(np.load(sys.argv[2])).values()
assert "mge_syncbn" not in sys.modules
np.save(sys.argv[2], y)
"""


def dump(model, x, path, **options):
    model.eval()
    traced = jit.trace(model, capture_as_const=True, symbolic=True)
    traced(Tensor(x))
    traced.dump(str(path), **options)
    return [type(op).__name__ for op in Network.load(str(path)).all_oprs]


def test_a_dump_loads_without_this_package(tmp_path):
    model = small_model(functools.partial(SyncBatchNorm, activation="elu"))
    assert not any("Custom" in op for op in dump(model, batch((2, 3, 6, 6))[0], tmp_path / "m"))
    x, _ = batch((5, 3, 7, 4), seed=1)
    np.save(tmp_path / "data.npy", x)
    output_of(start_python(LOAD_DUMP, tmp_path / "m", tmp_path / "data.npy"))
    assert relative_error(np.load(tmp_path / "data.npy"), model(Tensor(x)).numpy()) < 1e-5


def test_a_dump_for_inference_folds_as_stock_does(tmp_path):
    x, _ = batch((2, 3, 6, 6))
    ours = dump(small_model(SyncBatchNorm), x, tmp_path / "ours")
    stock = dump(small_model(M.BatchNorm2d), x, tmp_path / "stock")
    assert sorted(ours) == sorted(stock)


@pytest.mark.parametrize("tail", [(), (1, 1), (2, 2)])
def test_a_dump_reads_a_slice_of_channels(tmp_path, tail):
    layer, (x, _) = randomized(SyncBatchNorm(3)), batch((9, 7, *tail))

    class Sliced(M.Sequential):
        def forward(self, x):
            return super().forward(x[:, 1:4])

    dump(Sliced(layer), x, tmp_path / "m")
    (y,) = GraphInference(str(tmp_path / "m")).run(x).values()
    assert relative_error(y, layer(Tensor(x[:, 1:4])).numpy()) < 1e-5


def test_a_dump_with_batch_statistics_stays_centred(tmp_path):
    layer = randomized(SyncBatchNorm(3, track_running_stats=False))
    x, _ = batch((4, 3, 6, 6), mean=1e4)
    dump(layer, x, tmp_path / "m")
    (y,) = GraphInference(str(tmp_path / "m")).run(x).values()
    assert relative_error(y, layer(Tensor(x)).numpy()) < 1e-5


# Without its host, a trace runs no Python after the first call, so only the bridge sees shapes.
UNDERSIZED = """
import numpy as np
from megengine import Tensor, jit
from mge_syncbn.functional import sync_batch_norm

def call(shapes):
    @jit.trace(without_host=True)
    def norm(x, residual, weight):
        return sync_batch_norm(x, None, None, weight, training=True, residual=residual)

    norm(*(Tensor(np.ones(shape, "float32")) for shape in [(4, 3, 2), (4, 3, 2), 3])).numpy()
    norm(*(Tensor(np.ones(shape, "float32")) for shape in shapes)).numpy()

for shapes in [(4, 9, 2), (4, 9, 2), 3], [(4, 3, 2), (2, 3, 2), 3], [(4, 3, 2), (4, 3, 2), 1]:
    try:
        call(shapes)
    except Exception as error:
        print("refused" if "traced for 3 channels" in str(error) else error)
"""


def test_the_bridge_refuses_buffers_that_no_longer_fit():
    output = output_of(start_python(UNDERSIZED))
    assert output.count("refused") == 3, output
