"""Suites on what comes besides the kernels: compiling, and the exchange between ranks."""

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from bench import models
from bench.framework import Layer, load
from bench.isolated import in_new_process
from bench.layers import USAGES
from bench.networks import noise, training_step
from bench.settings import NotApplicable, Settings, Shape
from bench.tables import OURS, Row, Table
from bench.timing import Runner, medians, repeating, seconds_each
from mge_syncbn.cli.values import format_shape

NOVELTIES = {
    "a process's first layer": (8, 64, 14, 14),
    "a new batch size": (5, 64, 14, 14),
    "a new image size": (5, 64, 17, 23),
    "a new layer of another width": (5, 96, 17, 23),
}
RESNET_IMAGES = (2, 3, 64, 64)  # small, so that compiling stands out

EXCHANGE_SHAPES = ((2, 64, 8, 8), (2, 256, 14, 14), (2, 2048, 7, 7))
EXCHANGE_BATCH = 100  # fixed, since both ranks must make the same calls


def _first_call_excess(run: Runner) -> float:
    first = seconds_each(run)
    return first - min(seconds_each(run) for _ in range(2))


def _layer_excesses(framework_name: str, is_ours: bool) -> dict[str, float]:
    framework, excesses = load(framework_name), {}
    kind = framework.ours.SyncBatchNorm if is_ours else framework.nn.BatchNorm2d
    modules = {shape[1]: kind(shape[1]) for shape in NOVELTIES.values()}
    # The framework's own first backward pass loads much of it.
    plain, ones = framework.nn.ReLU(), framework.tensor(noise((2, 2)))
    framework.step(Layer(plain, plain), USAGES["train"], [ones], ones)()
    for label, shape in NOVELTIES.items():
        module, x = modules[shape[1]], framework.tensor(noise(shape))
        step = framework.step(Layer(module, module), USAGES["train"], [x], x)
        excesses[label] = _first_call_excess(repeating(step, framework.wait))
    return excesses


def _resnet_excess(framework_name: str, is_ours: bool) -> dict[str, float]:
    framework = load(framework_name)
    model = models.resnet50(framework.nn)
    model = framework.ours.convert_sync_batchnorm(model, fuse=True) if is_ours else model
    run = repeating(training_step(framework, model, RESNET_IMAGES), framework.wait)
    framework.wait()
    return {"ResNet-50's first step": _first_call_excess(run)}


def first_calls(settings: Settings) -> list[Table]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        cache = {"MGE_SYNCBN_CACHE": folder}
        if settings.framework == "megengine":
            cold = in_new_process(partial(_layer_excesses, settings.framework, True), cache)
        for measure in (_layer_excesses, _resnet_excess):
            ours, stock = (
                in_new_process(partial(measure, settings.framework, is_ours), cache)
                for is_ours in (True, False)
            )
            rows += [Row(label, {OURS: ours[label], "stock": stock[label]}) for label in ours]
    if settings.framework == "megengine":
        values = rows[0].values | {OURS: cold[rows[0].label]}
        rows.insert(0, Row("a machine's first layer, which builds the bridge", values))
    title = "what the first forward + backward takes beyond a later one"
    return [Table("first-call", title, rows, [], notes=["one sample each, from new processes"])]


def _exchange_rows(settings: Settings, groups: Mapping[str, Mapping[str, object]]) -> list[Row]:
    """`groups` gives the module's options for "two ranks" and for "alone"."""
    rows = []
    for shape in settings.shapes(EXCHANGE_SHAPES):
        runners = {
            f"{name} {way}": _synchronized_runner(settings, shape, options, suite)
            for way, suite in (("forward", "inference"), ("both", "train"))
            for name, options in groups.items()
        }
        times = medians(runners, settings.rounds, EXCHANGE_BATCH)
        forward = {name: times[f"{name} forward"] for name in groups}
        backward = {name: times[f"{name} both"] - forward[name] for name in groups}
        for way, values in (("forward", forward), ("backward", backward)):
            values["added"] = values["two ranks"] - values["alone"]
            rows.append(Row(f"{format_shape(shape)}, {way}", values))
    return rows


def _synchronized_runner(
    settings: Settings, shape: Shape, options: Mapping[str, object], suite: str
) -> Runner:
    """The module trains in any case: `suite` only says whether there is a backward pass."""
    framework = load(settings.framework)
    module, x = framework.ours.SyncBatchNorm(shape[1], **options), framework.tensor(noise(shape))
    step = framework.step(Layer(module, module), USAGES[suite], [x], x)
    run = repeating(step, framework.wait)
    run(1)
    return run


def _over_mpi(settings: Settings) -> list[Row]:
    from mge_syncbn import distributed

    alone = distributed.new_group([distributed.get_rank()])
    return _exchange_rows(settings, {"two ranks": {}, "alone": {"group": alone}})


def _over_gloo(settings: Settings, store: Path, rank: int) -> list[Row]:
    from torch import distributed

    distributed.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    alone, _ = distributed.new_subgroups(1)
    rows = _exchange_rows(settings, {"two ranks": {}, "alone": {"process_group": alone}})
    distributed.destroy_process_group()
    return rows


def exchange(settings: Settings) -> list[Table]:
    variables = {"OMP_NUM_THREADS": str(max(1, settings.threads // 2)), "GLOO_SOCKET_IFNAME": "lo"}
    if settings.framework == "torch":
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
            ranks = [partial(_over_gloo, settings, Path(folder, "store"), rank) for rank in (0, 1)]
            library, (rows, _) = "gloo", pool.map(in_new_process, ranks, [variables] * 2)
    elif find_spec("mpi4py"):
        library, rows = "MPI", in_new_process(partial(_over_mpi, settings), variables, ranks=2)
    else:
        raise NotApplicable('ranks over MPI need the extra "mpi"')
    notes = [
        "alone: both ranks at work, each with its own statistics",
        "backward: forward + backward, less forward",
    ]
    return [Table("exchange", f"the layer on two {library} ranks", rows, [], notes=notes)]
