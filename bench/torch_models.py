"""Suites on unmodified torchvision and timm models: whole steps, the chains in them, two ranks."""

import copy
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from bench import on_torch
from bench.isolated import on_gloo_ranks
from bench.networks import seeded_loss
from bench.settings import NotApplicable, Settings, Shape, WrongResult
from bench.tables import OURS, Ratio, Row, Table
from bench.timing import medians, repeating
from mge_syncbn.cli.values import format_shape
from mge_syncbn.ir.types import DType, Layout
from mge_syncbn.torch import convert_sync_batchnorm

IMAGES = ((2, 3, 224, 224), (8, 3, 224, 224))
STEP_MODELS = ("resnet18", "resnet50", "mobilenet_v2", "timm/efficientnet_b0")
CHAIN_MODELS = ("resnet50", "mobilenet_v2", "timm/efficientnet_b0", "densenet121")
RANK_MODELS = ("resnet50", "mobilenet_v2", "mobilenet_v3_small", "timm/efficientnet_b0")

_ACTIVATIONS = ("relu", "hardtanh", "relu6", "silu", "hardswish", "gelu", "leaky_relu")
_FORWARD = ("batch_norm", "add", *_ACTIVATIONS)
_BACKWARD = ("NativeBatchNorm", *(name.title().replace("_", "") for name in _ACTIVATIONS))
# The profiler's names for a chain's ops. Both sides are charged for all of them, fused or not.
CHAIN_EVENTS = {"SyncBatchNorm", "SyncBatchNormBackward"}
CHAIN_EVENTS |= {f"aten::{name}{suffix}" for name in _FORWARD for suffix in ("", "_")}
CHAIN_EVENTS |= {f"{name}Backward{variant}" for name in _BACKWARD for variant in (0, 1)}


def build(name: str) -> Any:
    """torchvision's model of that name, or timm's after "timm/"."""
    torch.manual_seed(0)
    if name.startswith("timm/"):
        return timm.create_model(name.removeprefix("timm/"))
    return torchvision.models.get_model(name)


def _cases(settings: Settings, models: tuple[str, ...], images: Any) -> Iterator[tuple[str, Shape]]:
    shapes = [shape for shape in settings.shapes(images) if len(shape) == 4 and shape[1] == 3]
    if not shapes or settings.dtype not in (DType.FLOAT32, DType.BFLOAT16):
        raise NotApplicable("the models take N×3×H×W images, in float32 or bfloat16 autocast")
    return ((name, shape) for name in settings.models or models for shape in shapes)


def _step(
    model: Any, settings: Settings, shape: Shape, layout: Layout, wrap: Callable[[Any], Any]
) -> Callable[[], Any]:
    """One step of SGD, which returns the loss."""
    is_last = layout is Layout.CHANNELS_LAST
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    images, labels = images.contiguous(memory_format=memory_format), torch.arange(shape[0])
    run = wrap(model.to(memory_format=memory_format))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)

    def step() -> Any:
        with torch.autocast("cpu", enabled=settings.dtype is DType.BFLOAT16):
            loss = F.cross_entropy(run(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _warm_steps(
    settings: Settings, name: str, shape: Shape, layout: Layout, wraps: dict[str, Any]
) -> dict[str, Callable[[], Any]]:
    """Stock and converted, under each wrapper. All ranks have one batch, so the losses agree."""
    stock, steps = build(name), {}
    for suffix, wrap in wraps.items():
        models = {OURS: convert_sync_batchnorm(copy.deepcopy(stock)), "stock": copy.deepcopy(stock)}
        pair = {
            side + suffix: _step(m, settings, shape, layout, wrap) for side, m in models.items()
        }
        losses = [seeded_loss(on_torch, step) for step in pair.values()]
        for step in pair.values():
            step()
        if not math.isclose(*losses, rel_tol=1e-3 if settings.dtype is DType.FLOAT32 else 0.1):
            raise WrongResult(f"conversion changed the first loss of {name}: {losses}")
        steps |= pair
    return steps


def _unwrapped(model: Any) -> Any:
    return model


def _step_times(settings: Settings, *case: Any) -> dict[str, float]:
    runners = {name: repeating(step, int) for name, step in _warm_steps(settings, *case).items()}
    return medians(runners, settings.rounds, batch=1)


def steps(settings: Settings) -> list[Table]:
    wraps: dict[str, Any] = {"": _unwrapped}
    ratios, tables = [Ratio("vs stock", ["stock"])], []
    if settings.peers == "all":
        wraps[" compiled"] = partial(torch.compile, fullgraph=True, dynamic=False)
        ratios.append(Ratio("compiled vs compiled", ["stock compiled"], f"{OURS} compiled"))
        ratios.append(Ratio("eager vs best", ["stock", "stock compiled"]))
    for layout in settings.layouts:
        rows = []
        for name, shape in _cases(settings, STEP_MODELS, IMAGES):
            torch.compiler.reset()
            times = _step_times(settings, name, shape, layout, wraps)
            rows.append(Row(f"{name}, {format_shape(shape)}", times))
        title = f"a whole training step, {settings.dtype} {layout}"
        tables.append(Table("models", title, rows, ratios))
    return tables


def _seconds_in_chains(step: Callable[[], Any]) -> float:
    with torch.profiler.profile() as profile:
        step()

    def is_counted(event: Any) -> bool:
        parent = event.cpu_parent  # an op inside another is the optimizer's, or counted with it
        return event.name in CHAIN_EVENTS and (parent is None or "Backward" in event.name)

    return sum(event.cpu_time_total for event in profile.events() if is_counted(event)) / 1e6


def chains(settings: Settings) -> list[Table]:
    tables = []
    for layout in settings.layouts:
        rows = []
        for name, shape in _cases(settings, CHAIN_MODELS, IMAGES):
            warm = _warm_steps(settings, name, shape, layout, {"": _unwrapped})
            rounds = [[*map(_seconds_in_chains, warm.values())] for _ in range(settings.rounds)]
            times = map(statistics.median, zip(*rounds, strict=True))
            rows.append(Row(f"{name}, {format_shape(shape)}", dict(zip(warm, times, strict=True))))
        title = f"norms, adds and activations inside a training step, {settings.dtype} {layout}"
        tables.append(Table("chains", title, rows, [Ratio("vs stock", ["stock"])]))
    return tables


def _rank_rows(settings: Settings, layout: Layout) -> list[Row]:
    rows = []
    for name, shape in _cases(settings, RANK_MODELS, IMAGES[:1]):
        times = _step_times(settings, name, shape, layout, {"": DistributedDataParallel})
        rows.append(Row(f"{name}, {format_shape(shape)}", times))
        dist.barrier()
    return rows


def ranks(settings: Settings) -> list[Table]:
    tables = []
    for layout in settings.layouts:
        rows = on_gloo_ranks(partial(_rank_rows, settings, layout), settings)
        title = f"a step on {settings.ranks} gloo ranks under DDP, {settings.dtype} {layout}"
        cost = Ratio("our time over stock's", [OURS], "stock", is_gain=False)
        notes = [f"{OURS}: converted, so synchronized; stock: each rank's own statistics"]
        tables.append(Table("ranks", title, rows, [cost], notes=notes))
    return tables
