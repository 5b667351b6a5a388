"""Suites on unmodified torchvision and timm models: whole steps, the chains in them, two ranks."""

import copy
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench import on_torch
from bench.isolated import on_gloo_ranks
from bench.networks import labels_for, noise, seeded_loss
from bench.settings import NotApplicable, Settings, Shape, WrongResult
from bench.tables import OURS, Ratio, Row, Table
from bench.timing import medians, repeating
from mge_syncbn.cli.values import format_shape
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType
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
# Inductor names a kernel after all the ops in it.
_COMPILED_OPS = "|".join((*_FORWARD, "threshold_backward"))
COMPILED_CHAIN = re.compile(rf".*cpp_fused.*_({_COMPILED_OPS})_.*")

STOCK, COMPILED = "stock", " compiled"
Change = Callable[[Any], Any]  # of a model


def unchanged(model: Any) -> Any:
    return model


def compiled(model: Any, **options: Any) -> Any:
    return torch.compile(model, fullgraph=True, dynamic=False, options=options or None)


SIDES = {OURS: convert_sync_batchnorm, STOCK: unchanged}


class Job(NamedTuple):
    model: str
    shape: Shape
    dtype: DType
    layout: Layout
    device: str = "cpu"

    @property
    def label(self) -> str:
        return f"{self.model}, {format_shape(self.shape)}"


def build(name: str) -> Any:
    """torchvision's model of that name, or timm's after "timm/"."""
    torch.manual_seed(0)
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"))
    return torchvision.models.get_model(name)


def _jobs(
    settings: Settings, models: tuple[str, ...], images: Any, layout: Layout
) -> Iterator[Job]:
    shapes = [shape for shape in settings.shapes(images) if len(shape) == 4 and shape[1] == 3]
    if not shapes or settings.dtype not in (DType.FLOAT32, DType.BFLOAT16):
        raise NotApplicable("the models take N×3×H×W images, in float32 or bfloat16 autocast")
    for name in settings.models or models:
        for shape in shapes:
            yield Job(name, shape, settings.dtype, layout)


def warm_steps(
    job: Job, wraps: Mapping[str, Change], sides: Mapping[str, Change] = SIDES
) -> dict[str, Callable[[], Any]]:
    """Each side under each wrapper. All ranks have one batch, so the sides' losses agree."""
    torch.compiler.reset()
    is_last = job.layout is Layout.CHANNELS_LAST
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    stock, steps = build(job.model).to(job.device, memory_format=memory_format), {}
    images = on_torch.tensor(noise(job.shape), layout=job.layout).to(job.device)
    # A GPU's float32 convolutions round their inputs to 11 bits.
    tolerance = 1e-3 if (job.dtype, job.device) == (DType.FLOAT32, "cpu") else 0.1
    for suffix, wrap in wraps.items():
        losses = {}
        for side, change in sides.items():
            model = wrap(change(copy.deepcopy(stock)))
            step = on_torch.training_step(model, images, labels_for(job.shape), job.dtype)
            steps[side + suffix], losses[side] = step, seeded_loss(on_torch, step)
            step()
        if not all(math.isclose(x, losses[STOCK], rel_tol=tolerance) for x in losses.values()):
            raise WrongResult(f"conversion changed the first loss of {job.model}: {losses}")
    return steps


def _step_row(settings: Settings, job: Job, wraps: Mapping[str, Change]) -> Row:
    runners = {name: repeating(step, int) for name, step in warm_steps(job, wraps).items()}
    return Row(job.label, medians(runners, settings.rounds, batch=1))


def steps(settings: Settings) -> list[Table]:
    wraps, ratios, tables = {"": unchanged}, [Ratio("vs stock", [STOCK])], []
    if settings.peers == "all":
        wraps[COMPILED] = compiled
        ratios.append(Ratio("compiled vs compiled", [STOCK + COMPILED], OURS + COMPILED))
        ratios.append(Ratio("eager vs best", [STOCK, STOCK + COMPILED]))
    for layout in settings.layouts:
        jobs = _jobs(settings, STEP_MODELS, IMAGES, layout)
        rows = [_step_row(settings, job, wraps) for job in jobs]
        title = f"a whole training step, {settings.dtype} {layout}"
        tables.append(Table("models", title, rows, ratios))
    return tables


def _seconds_in_chains(step: Callable[[], Any]) -> float:
    with torch.profiler.profile() as profile:
        step()

    def is_counted(event: Any) -> bool:
        parent = event.cpu_parent  # an op inside another is the optimizer's, or counted with it
        is_eager = event.name in CHAIN_EVENTS and (parent is None or "Backward" in event.name)
        return is_eager or bool(COMPILED_CHAIN.fullmatch(event.name))

    return sum(event.cpu_time_total for event in profile.events() if is_counted(event)) / 1e6


def _chain_row(settings: Settings, job: Job) -> Row:
    warm = warm_steps(job, {"": unchanged})
    if settings.peers == "all":
        profiled = partial(compiled, **{"cpp.enable_kernel_profile": True})
        warm |= warm_steps(job, {COMPILED: profiled}, {STOCK: unchanged})
    rounds = [[*map(_seconds_in_chains, warm.values())] for _ in range(settings.rounds)]
    times = map(statistics.median, zip(*rounds, strict=True))
    return Row(job.label, dict(zip(warm, times, strict=True)))


def chains(settings: Settings) -> list[Table]:
    ratios, notes, tables = [Ratio("vs stock", [STOCK])], [], []
    if settings.peers == "all":
        ratios.append(Ratio("vs compiled", [STOCK + COMPILED]))
        notes.append(
            f"{STOCK}{COMPILED}: Inductor's kernels that hold such an op, with all else that it "
            "has fused into them, such as pooling"
        )
    for layout in settings.layouts:
        rows = [_chain_row(settings, job) for job in _jobs(settings, CHAIN_MODELS, IMAGES, layout)]
        title = f"norms, adds and activations inside a training step, {settings.dtype} {layout}"
        tables.append(Table("chains", title, rows, ratios, notes=notes))
    return tables


def _rank_rows(settings: Settings, layout: Layout) -> list[Row]:
    rows = []
    for job in _jobs(settings, RANK_MODELS, IMAGES[:1], layout):
        rows.append(_step_row(settings, job, {"": DistributedDataParallel}))
        dist.barrier()
    return rows


def ranks(settings: Settings) -> list[Table]:
    tables = []
    for layout in settings.layouts:
        rows = on_gloo_ranks(partial(_rank_rows, settings, layout), settings)
        title = f"a step on {settings.ranks} gloo ranks under DDP, {settings.dtype} {layout}"
        cost = Ratio("our time over stock's", [OURS], STOCK, is_gain=False)
        notes = [f"{OURS}: converted, so synchronized; stock: each rank's own statistics"]
        tables.append(Table("ranks", title, rows, [cost], notes=notes))
    return tables
