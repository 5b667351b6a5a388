"""MegEngine's own groups, with real ranks behind a stand-in for its collective op."""

import numpy as np
import pytest
from megengine import Tensor, jit
from megengine.distributed import WORLD, functional, get_rank, new_group

from mge_syncbn.comm.protocol import make_label
from mge_syncbn.comm.verdicts import VERDICTS_AT_ONCE
from mge_syncbn.frontends.megengine.wire import FRAME, HEADER, wire_for
from mge_syncbn.module import InPlaceABNSync, SyncBatchNorm
from tests.frontends.megengine.steps import batch, randomized
from tests.frontends.megengine.test_ranks import BACKENDS, check_shards
from tests.hosts import on_another_host
from tests.megengine_group import stand_in_group
from tests.ranks import on_ranks

RANKS, LABEL = 6, make_label("a test")
SHAPES = [((3 * k) % 4, 3, 2 + k) for k in range(RANKS)]


def named(name, width=3, **options):
    layer = randomized(SyncBatchNorm(width, **options))
    layer.layer_name = name
    return layer


def assert_spoils_only_its_output(layer, run=None):
    before = [layer.running_mean.numpy(), layer.running_var.numpy()]
    y = (run or layer)(Tensor(batch((4, layer.num_features, 2))[0]))
    assert np.isnan(y.numpy()).all()
    np.testing.assert_equal([layer.running_mean.numpy(), layer.running_var.numpy()], before)


def error_within_two_batches(group=WORLD):
    message = Tensor(np.ones(2).view("int32"))
    wire = wire_for(group, message.device.logical_name)
    with pytest.raises(RuntimeError) as raised:
        for _ in range(2 * VERDICTS_AT_ONCE - 1):
            assert wire.exchange(message, LABEL, wire.size).numpy().view("float64").min() == 1
    return str(raised.value)


def disagree(rank):
    errors = []
    for layers in (
        [named("left"), named("right")],
        [named("left", backend="portable"), named("right", backend="portable")],
        [named("left"), named("left", 70)],
        [named("left"), named("left", backend="portable")],
    ):
        with stand_in_group():
            assert_spoils_only_its_output(layers[rank])
            errors.append(error_within_two_batches())
    return errors


def two_ranks():
    rank = get_rank()
    for backend in BACKENDS:
        with stand_in_group() as collectives:
            wide = randomized(SyncBatchNorm(3000, backend=backend))
            check_shards(wide, [(2, 3000, 2), (3, 3000, 1)], [0, 1])
            assert len(collectives) > 2
            layer = named(f"layer {rank}", backend=backend)
            run = jit.trace(lambda x, layer=layer: layer(x))
            for _ in range(2):
                assert_spoils_only_its_output(layer, run)
    return disagree(rank)


def test_ranks_that_disagree_get_nan_and_then_an_error():
    sides = [("left (", "right ("), ("left (", "right ("), ("3 ch", "70 ch"), ("32)", "portable)")]
    for rank, errors in enumerate(on_ranks(2, two_ranks)):
        for error, words in zip(errors, sides, strict=True):
            own, other = error.split(", but ")
            assert f"rank {rank} is in" in own and words[rank] in own
            assert f"rank {1 - rank} is in" in other and words[1 - rank] in other


def check_sums(group, members):
    """Returns the words that this rank received for one frame."""
    wire, received, collective = wire_for(group, "xpux"), [], functional.apply
    functional.apply = lambda *args: (received.append(*collective(*args)) or received[-1],)
    for length in (FRAME, (FRAME - HEADER) // 2, 1):
        received.clear()
        rows = [np.random.default_rng([k, length]).normal(size=length) * 10.0**k for k in members]
        total = wire.exchange(Tensor(rows[group.rank].view("int32")), LABEL, 1)
        assert total.numpy().tobytes() == sum(rows).tobytes()
    functional.apply = collective
    return sum(tensor.size for tensor in received)


def six_ranks():
    rank, world = get_rank(), [*range(RANKS)]
    with stand_in_group():
        words = [check_sums(WORLD, world)]
        if rank:
            words.append(check_sums(new_group(world[:0:-1]), world[:0:-1]))
        statistics = [
            check_shards(randomized(kind(3, backend=backend)), SHAPES, world, mean=1e4)
            for kind, backend in [
                (SyncBatchNorm, "auto"),
                (InPlaceABNSync, "auto"),
                (SyncBatchNorm, "portable"),
            ]
        ]
    with stand_in_group():
        assert_spoils_only_its_output(named("right" if rank == 4 else "left"))
        error = error_within_two_batches()
    with on_another_host():  # MPI adds too, also where Python makes the exchange
        layer = randomized(SyncBatchNorm(3))
        x = Tensor(batch((4, 3, 2), rank)[0])
        np.testing.assert_equal(jit.trace(lambda x: layer(x))(x).numpy(), layer(x).numpy())
    return words, statistics, error


def test_past_a_few_ranks_each_receives_two_frames():
    for words, statistics, error in (results := on_ranks(RANKS, six_ranks)):
        assert all(2 * FRAME <= count < 2 * (FRAME + 2 * RANKS) for count in words)
        assert statistics == results[0][1]
        assert "left" in error and "rank 4 is in the forward pass of layer right" in error
