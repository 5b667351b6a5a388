"""MegEngine's own groups, with real ranks behind a stand-in for its collective op."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from megengine import Tensor, jit
from megengine import module as M
from megengine.distributed import WORLD, functional, get_rank, new_group

from mge_syncbn import subgraph
from mge_syncbn.comm import mpi_job
from mge_syncbn.comm.protocol import make_label, text_of
from mge_syncbn.comm.verdicts import VERDICTS_AT_ONCE
from mge_syncbn.frontends.megengine import headers
from mge_syncbn.frontends.megengine.headers import header_words, label_in, make_header
from mge_syncbn.frontends.megengine.wire import room_in, wire_for
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, Store
from mge_syncbn.ir.nodes import load, make
from mge_syncbn.ir.types import Buffer, DType, Place, Span
from mge_syncbn.module import InPlaceABNSync, SyncBatchNorm
from mge_syncbn.ops import AllReduce
from mge_syncbn.passes.partition import gathered_from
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
            with pytest.raises(RuntimeError, match=f"layer {rank} .*, but .* layer {1 - rank} "):
                for _ in range(2 * VERDICTS_AT_ONCE - 2):
                    assert_spoils_only_its_output(layer, run)
    with stand_in_group():  # rank 1 reads its verdict in the middle of what rank 0 traces
        layers = M.Sequential(*(named(f"{k} of {rank}", backend="portable") for k in range(2)))
        run = jit.trace(lambda x: layers(x)) if rank == 0 else layers
        x = Tensor(batch((4, 3, 2))[0])
        layers[0](x)
        with pytest.raises(RuntimeError, match=f"0 of {rank} .*, but .* 0 of {1 - rank} "):
            for _ in range(VERDICTS_AT_ONCE):
                run(x)
        if rank == 1:
            layers[1](x)
    return disagree(rank)


def test_ranks_that_disagree_get_nan_and_then_an_error():
    sides = [("left (", "right ("), ("left (", "right ("), ("3 ch", "70 ch"), ("32)", "portable)")]
    for rank, errors in enumerate(on_ranks(2, two_ranks)):
        for error, words in zip(errors, sides, strict=True):
            own, other = error.split(", but ")
            assert f"rank {rank} is in" in own and words[rank] in own
            assert f"rank {1 - rank} is in" in other and words[1 - rank] in other


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize(("ranks", "shown"), [(2, 303), (256, 42), (5000, 0)])
def test_a_large_groups_header_is_short_but_finds_a_known_label(dtype, ranks, shown):
    label = make_label("x" * 400)
    header = make_header(label, 1, ranks, dtype, "cpu0").numpy()
    assert label_in(header) == label
    with mock.patch.dict(headers._labels, clear=True):
        assert text_of(label_in(header)) == "x" * shown


@contextlib.contextmanager
def counting(owner, name, count):
    """Yields a list of `count(arguments, result)` for each call."""
    counts, function = [], getattr(owner, name)

    def counted(*arguments):
        counts.append(count(arguments, result := function(*arguments)))
        return result

    with mock.patch.object(owner, name, counted):
        yield counts


@subgraph("Deviation", "float32", None, 2)
def deviation(inputs, f, c):
    """Its second all-reduce is no polynomial in the first."""
    own = inputs[1]
    mean = f("/", f(AllReduce(), own), f(AllReduce(), c(1)))
    return (f(AllReduce(), f("abs", f("-", own, mean))),), (False,)


def check_sums(group, members):
    """Float64 keeps its bits on the way, and is added in rank order."""
    total = Buffer("total", DType.FLOAT64, Extent.CHANNEL, pack=Span(values=1))
    gathered = gathered_from(total)
    value = make("sum_ranks", load(Place(gathered), Extent.CHANNEL))
    adding, wire = Graph("Add", (gathered,), (Store(Place(total), value),)), wire_for(group, "xpux")
    one_round = group.size * room_in(group.size) // 2
    for length in (2 * one_round + 1, one_round, 1):
        rows = [np.random.default_rng([k, length]).normal(size=length) * 10.0**k for k in members]
        found = wire.reduce(Tensor(rows[group.rank].view("int32")), LABEL, adding, length)
        assert found.numpy().tobytes() == sum(rows).tobytes()


def check_sliced_layers(backend, group, members):
    """Returns the bits that all members must share."""

    def layer(kind=SyncBatchNorm, width=3):
        return randomized(kind(width, backend=backend, group=group))

    values = np.random.default_rng(0).normal(size=(RANKS, 7)).astype("float32")
    total = deviation(Tensor(values), Tensor(values[get_rank()]), group=group, backend=backend)[0]
    expected = abs(values[members] - values[members].mean(0)).sum(0)
    np.testing.assert_allclose(total.numpy().ravel(), expected, 1e-5)
    wide = [(1 + k % 2, 2500, 2) for k in range(RANKS)]
    return [
        check_shards(layer(), SHAPES, members, mean=1e4),
        check_shards(layer(InPlaceABNSync), SHAPES, members, mean=1e4),
        check_shards(layer(width=2500), wide, members),
    ]


def check_traced(backend):
    x, eager = Tensor(batch((4, 3, 2), get_rank(), 1e4)[0]), SyncBatchNorm(3, backend=backend)
    run = jit.trace(lambda x: eager(x))
    for _ in range(2):
        if backend == "portable":  # a trace's optimiser fuses its ops in another way
            np.testing.assert_allclose(run(x).numpy(), eager(x).numpy(), atol=1e-5)
        else:
            np.testing.assert_equal(run(x).numpy(), eager(x).numpy())


def six_ranks():
    rank, world, statistics = get_rank(), [*range(RANKS)], []
    with stand_in_group():
        check_sums(WORLD, world)
        if rank:
            check_sums(new_group(world[:0:-1]), world[:0:-1])
    for backend in BACKENDS:
        with stand_in_group():
            with counting(functional, "apply", lambda _, result: result[0].size) as words:
                statistics.append(check_sliced_layers(backend, WORLD, world))
            assert {count // RANKS - room_in(RANKS) for count in words} == {0, header_words(RANKS)}
            check_traced(backend)
            if rank:
                check_sliced_layers(backend, new_group(world[:0:-1]), world[:0:-1])
        with on_another_host():
            statistics.append(check_sliced_layers(backend, WORLD, world))
            check_traced(backend)
    with counting(mpi_job.Job, "exchange", lambda arguments, _: arguments[-1].nbytes) as received:
        SyncBatchNorm(600, backend="portable")(Tensor(batch((2, 600))[0]))
    assert 0 < sum(received) < 2 * 4 * (4 * 600 + RANKS)

    errors = []
    for other in (named("right"), named("left", backend="portable"), named("left", 3000)):
        with stand_in_group():
            assert_spoils_only_its_output(other if rank == 4 else named("left"))
            if rank != 4 and other.num_features > 2048:  # its second frame
                assert_spoils_only_its_output(named("left"))
            errors.append(error_within_two_batches())
    return statistics, errors


def test_past_a_few_ranks_each_receives_two_frames():
    for statistics, errors in (results := on_ranks(RANKS, six_ranks)):
        assert statistics == results[0][0]
        for error, word in zip(errors, ("layer right", "portable", "3000 channels"), strict=True):
            assert word in error and "layer left" in error
            assert "rank 4 is in the forward pass of layer" in error
        assert "rank 4 is in the forward pass of layer right" in errors[0]
