"""Suites on whole networks: training steps, and the memory of a deep stack."""

import copy
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import models
from bench.framework import Framework, Layer, Step, Usage, load
from bench.isolated import in_new_process
from bench.settings import NotApplicable, Settings, Shape, WrongResult
from bench.tables import OURS, Ratio, Row, Table
from bench.timing import medians, repeating
from mge_syncbn.cli.reference import Array
from mge_syncbn.cli.values import format_shape
from mge_syncbn.ir.extents import Layout

MODELS = {"ResNet-18": models.resnet18, "MobileNetV2": models.mobilenet_v2}
# MegEngine's CPU convolutions take half a minute a step on 8 images of 224×224.
IMAGES = ((2, 3, 112, 112),)

STACK_DEPTH, STACK_SHAPES = 32, ((8, 32, 56, 56),)
STACK_BLOCKS: dict[str, Callable[[Framework, int], list[Any]]] = {
    OURS: lambda f, width: [f.ours.InPlaceABNSync(width)],
    "stock": lambda f, width: [f.nn.BatchNorm2d(width), f.nn.LeakyReLU(0.01)],
    "fused": lambda f, width: [f.ours.SyncBatchNorm(width, activation="leaky_relu")],
}
# With this, glibc gives every freed tensor back, so resident memory follows the live ones.
RELEASED_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 16)}


def noise(shape: Shape) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def training_step(framework: Framework, model: Any, shape: Shape) -> Callable[[], Any]:
    return framework.training_step(model, framework.tensor(noise(shape)), labels_for(shape))


def labels_for(shape: Shape) -> Array:
    return np.arange(shape[0]) % 1000


def seeded_loss(framework: Framework, step: Callable[[], Any]) -> float:
    framework.seed()
    return step().item()


def _step_times(settings: Settings, stock: Any, shape: Shape) -> dict[str, float]:
    framework = load(settings.framework)
    convert = framework.ours.convert_sync_batchnorm
    contenders = {
        OURS: convert(copy.deepcopy(stock)),
        "unfused": convert(copy.deepcopy(stock), fuse=False),
        "stock": stock,
    }
    steps = {name: training_step(framework, m, shape) for name, m in contenders.items()}
    losses = {name: seeded_loss(framework, step) for name, step in steps.items()}
    if not all(math.isclose(loss, losses["stock"], rel_tol=1e-3) for loss in losses.values()):
        raise WrongResult(f"conversion changed the first loss: {losses}")
    framework.wait()
    runners = {name: repeating(step, framework.wait) for name, step in steps.items()}
    return medians(runners, settings.rounds)


def training(settings: Settings) -> list[Table]:
    """For MegEngine, which has no model library here."""
    offered = settings.shapes(IMAGES)
    shapes = [shape for shape in offered if len(shape) == 4 and shape[1] == 3]
    if not shapes:
        raise NotApplicable("the models take N×3×H×W images")
    if Layout.CHANNELS_LAST in settings.layouts:
        raise NotApplicable("MegEngine's models are measured in nchw")
    nn = load(settings.framework).nn
    rows = [
        Row(f"{name}, {format_shape(shape)}", _step_times(settings, build(nn), shape))
        for name, build in MODELS.items()
        for shape in shapes
    ]
    notes = [f"{OURS}: converted; unfused: converted with fuse=False"]
    title = "a whole training step, float32 nchw"
    return [Table("models", title, rows, [Ratio("vs stock", ["stock"])], notes=notes)]


def _stack(framework: Framework, block: str, width: int) -> Any:
    nn, layers = framework.nn, []
    for _ in range(STACK_DEPTH):
        layers += [nn.Conv2d(width, width, 1, bias=False), *STACK_BLOCKS[block](framework, width)]
    return nn.Sequential(*layers)


def _stack_step(framework: Framework, stack: Any, shape: Shape) -> Step:
    x, dy = (framework.tensor(noise(shape)) for _ in range(2))
    return framework.step(Layer(stack, stack), Usage("a stack"), [x], dy)


def _status_bytes(key: str) -> int:
    (kilobytes,) = re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _peak_bytes(framework_name: str, block: str, shape: Shape) -> float:
    framework = load(framework_name)
    stack = _stack(framework, block, shape[1])
    _stack_step(framework, stack, (2, shape[1], 2, 2))()  # compile before measuring
    step = _stack_step(framework, stack, shape)
    framework.wait()
    before = _status_bytes("VmRSS")
    repeating(step, framework.wait)(1)
    return max(_status_bytes("VmHWM") - before, 1)


def memory(settings: Settings) -> list[Table]:
    framework, peaks, times = load(settings.framework), [], []
    shapes = [shape for shape in settings.shapes(STACK_SHAPES) if len(shape) == 4]
    if not shapes:
        raise NotApplicable("the stack takes 4-D input")
    for shape in shapes:
        peak, runners = {}, {}
        for block in STACK_BLOCKS:
            measure = partial(_peak_bytes, settings.framework, block, shape)
            peak[block] = in_new_process(measure, RELEASED_HEAP)
            step = _stack_step(framework, _stack(framework, block, shape[1]), shape)
            runners[block] = repeating(step, framework.wait)
            runners[block](1)
        peaks.append(Row(format_shape(shape), peak))
        times.append(Row(format_shape(shape), medians(runners, settings.rounds)))
    subject = f"{STACK_DEPTH} blocks of 1×1 convolution, norm and leaky ReLU"
    notes = [f"{OURS}: in-place ABN; stock: BatchNorm2d, LeakyReLU; fused: our layer's activation"]
    shares = [Ratio(f"over {peer}", [OURS], peer, is_gain=False) for peer in ("stock", "fused")]
    return [
        Table("memory", f"peak memory of {subject}", peaks, shares, "MB", notes),
        Table("memory", f"time of {subject}", times, [Ratio("vs stock", ["stock"])], notes=notes),
    ]
