"""Suites on what comes besides the kernels: compiling, and the exchange between ranks."""

import itertools
import tempfile
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from unittest import mock

from bench import models
from bench.framework import Layer, Step, load
from bench.isolated import in_new_process, on_gloo_ranks, rank_environment
from bench.layers import USAGES
from bench.networks import noise, training_step
from bench.settings import NotApplicable, Settings, Shape
from bench.tables import OURS, Ratio, Row, Table
from bench.timing import Runner, medians, repeating, seconds_each
from mge_syncbn.cli.values import format_shape

NOVELTIES = {
    "a process's first layer": (8, 64, 14, 14),
    "a new batch size": (5, 64, 14, 14),
    "a new image size": (5, 64, 17, 23),
    "a new layer of another width": (5, 96, 17, 23),
}
RESNET_IMAGES = (2, 3, 64, 64)  # small, so that compiling stands out

EXCHANGE_SHAPES = ((2, 64, 8, 8), (2, 256, 14, 14), (2, 2048, 1, 2), (2, 2048, 7, 7))
SHARED = "shared memory"
EXCHANGE_BATCH = 100  # fixed, since all ranks must make the same calls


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
    model = framework.ours.convert_sync_batchnorm(model) if is_ours else model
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
    """`groups` gives the module's options for SHARED and for "alone"."""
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
            values["added"] = values[SHARED] - values["alone"]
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
    return _exchange_rows(settings, {SHARED: {}, "alone": {"group": alone}})


def _over_gloo(settings: Settings) -> list[Row]:
    from torch import device, distributed

    from mge_syncbn.frontends.torch import transports

    alone, _ = distributed.new_subgroups(1)
    library = distributed.new_group()
    with mock.patch.object(transports, "open_mailbox", return_value=None):  # as on several hosts
        assert not transports.transport_for(library, device("cpu")).has_mailbox
    groups = {SHARED: None, "gloo": library, "alone": alone}
    return _exchange_rows(settings, {name: {"process_group": g} for name, g in groups.items()})


def exchange(settings: Settings) -> list[Table]:
    if settings.framework == "torch":
        rows = on_gloo_ranks(partial(_over_gloo, settings), settings)
    elif find_spec("mpi4py"):
        environment = rank_environment(settings)
        rows = in_new_process(partial(_over_mpi, settings), environment, settings.ranks)
    else:
        raise NotApplicable('ranks over MPI need the extra "mpi"')
    notes = [
        "alone: all ranks at work, each with its own statistics",
        f"added: {SHARED}, less alone",
        "backward: forward + backward, less forward",
    ]
    return [Table("exchange", f"the layer on {settings.ranks} ranks", rows, [], "µs", notes)]


def changing(settings: Settings) -> list[Table]:
    """No momentum comes twice. The image sizes take turns, and average the repeated one."""
    framework, (batch, channels, *_) = load(settings.framework), EXCHANGE_SHAPES[0]
    module, usage = framework.ours.SyncBatchNorm(channels), USAGES["train"]

    def step_for(height: int, width: int) -> Step:
        x = framework.tensor(noise((batch, channels, height, width)))
        return framework.step(Layer(module, module), usage, [x], x)

    sizes = [(h, w) for h in range(2, 40) for w in range(2, 40) if 48 <= h * w <= 80]
    same, others = step_for(8, 8), itertools.cycle([step_for(*size) for size in sizes])
    momentums = (0.5 + 1 / count for count in itertools.count(3))

    def with_new_momentum() -> None:
        module.momentum = next(momentums)
        same()

    steps = {"repeated": same, "momentum": with_new_momentum, "size": lambda: next(others)()}
    same()
    runners = {name: repeating(step, framework.wait) for name, step in steps.items()}
    rows = [Row(format_shape(EXCHANGE_SHAPES[0]), medians(runners, settings.rounds))]
    ratios = [Ratio(f"a new {n}", [n], "repeated", is_gain=False) for n in ("momentum", "size")]
    return [Table("changing", "a setting that changes at every step", rows, ratios, "µs")]
