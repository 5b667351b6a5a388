"""Time forward + backward on a GPU, beside PyTorch's own layers. Results are checked first."""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

from bench import models, on_torch
from bench.networks import MODELS, seeded_loss
from bench.on_torch import training_step
from bench.settings import FEW_SHAPES, SHAPES, Shape, WrongResult
from bench.tables import COPY, OURS, Ratio, Row, Table, format_table
from bench.timing import medians, repeating
from mge_syncbn.cli import values
from mge_syncbn.cli.reference import TOLERANCES
from mge_syncbn.ir.types import DType, Layout
from mge_syncbn.torch import SyncBatchNorm, convert_sync_batchnorm

Step = Callable[[], Sequence[Tensor]]

OURS_ALONE, SYNC, CUDNN, COMPILED = "ours alone", "SyncBatchNorm", "cuDNN", "compiled"
HUGE_SHAPES = ((128, 256, 64, 64), (256, 3, 448, 448))  # over 200 MB in every dtype
HUGE_BYTES = 200e6
IMAGES = (8, 3, 224, 224)
PASSES = 8
ROUNDS = 5
NOTES = {
    OURS: "the path for several ranks, where a small kernel stands in for each collective",
    SYNC: "torch.nn.SyncBatchNorm in the same way",
    OURS_ALONE: "one rank",
    CUDNN: "BatchNorm2d and its kin, which call cuDNN where it applies",
    COMPILED: "torch.compile of those, static shapes",
    COPY: f"{PASSES} passes over memory, as copies on the card",
}


def join_a_twin() -> None:
    """Start a group of two whose other rank is imagined. Each collective is one small kernel."""

    def gather(gathered: Tensor, message: Tensor, *_: Any, **__: Any) -> None:
        gathered.view(2, -1).copy_(message)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    vars(dist).update(
        all_gather_into_tensor=gather,
        all_gather_single=gather,
        all_reduce=lambda message, *_, **__: message.add_(message),
    )


def _layer(name: str, shape: Shape, alone: Any) -> Any:
    if name in (OURS, OURS_ALONE):
        return SyncBatchNorm(shape[1], process_group=None if name == OURS else alone).cuda()
    if name == SYNC:
        return nn.SyncBatchNorm(shape[1]).cuda()
    stock = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)(shape[1]).cuda()
    if name == COMPILED:
        torch.compiler.reset()  # or it would reach its limit of recompilations, and run eagerly
        return torch.compile(stock, dynamic=False, fullgraph=True)
    return stock


def _step(forward: Any, parameters: Sequence[Tensor], x: Tensor, dy: Tensor) -> Step:
    leaves = [x.detach().requires_grad_(), *parameters]

    def run() -> Sequence[Tensor]:
        y = forward(leaves[0])
        return (y.detach(), *torch.autograd.grad(y, leaves, dy))

    return run


def _check(steps: Mapping[str, Step], x: Tensor, dy: Tensor) -> None:
    """The absent rank has this one's samples, so ours must give what one rank would."""
    affine = [x.new_full(x.shape[1:2], v, dtype=torch.float64).requires_grad_() for v in (1, 0)]
    exact = _step(
        lambda x: F.batch_norm(x, None, None, *affine, True), affine, x.double(), dy.double()
    )()
    for name in steps.keys() & {OURS, OURS_ALONE}:
        for found, wanted in zip(steps[name](), exact, strict=True):
            error = ((found - wanted).abs().max() / wanted.abs().max()).item()
            if not error <= TOLERANCES[DType.of(x.dtype)]:
                raise WrongResult(f"{name} is off by {error:.1e} at {tuple(x.shape)} {x.dtype}")


def _captured(step: Step) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def _rows(
    names: Sequence[str], shape: Shape, dtype: DType, layout: Layout, alone: Any
) -> list[Row]:
    """The eager row, and the row under graph replay."""
    axis = -1 if layout is Layout.CHANNELS_LAST else 1
    x, dy = (
        torch.randn(shape, dtype=getattr(torch, dtype.value), device="cuda")
        .movedim(1, axis)
        .contiguous()
        .movedim(axis, 1)
        for _ in range(2)
    )
    layers = {name: _layer(name, shape, alone) for name in names}
    steps = {name: _step(layer, list(layer.parameters()), x, dy) for name, layer in layers.items()}
    _check(steps, x, dy)
    target = torch.empty_like(x)
    steps[COPY] = lambda: [target.copy_(source) for source in (x, dy) * (PASSES // 4)]
    for step in steps.values():
        repeating(step, torch.cuda.synchronize)(3)
    rows = []
    for mode in (steps, {name: _captured(step) for name, step in steps.items()}):
        runners = {name: repeating(step, torch.cuda.synchronize) for name, step in mode.items()}
        rows.append(Row(values.format_shape(shape), medians(runners, ROUNDS), x.nbytes))
    return rows


def _model_row(name: str, build: Callable[[Any], Any]) -> Row:
    plain, images = build(nn).cuda(), torch.randn(IMAGES, device="cuda")
    contenders = {
        OURS: convert_sync_batchnorm(copy.deepcopy(plain)),
        SYNC: nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)),
        CUDNN: plain,
    }
    labels = np.arange(len(images))
    steps = {key: training_step(model, images, labels) for key, model in contenders.items()}
    losses = {key: seeded_loss(on_torch, step) for key, step in steps.items()}
    if not math.isclose(losses[OURS], losses[CUDNN], rel_tol=1e-2):  # convolutions use TF32
        raise WrongResult(f"conversion changed the first loss: {losses}")
    runners = {key: repeating(step, torch.cuda.synchronize) for key, step in steps.items()}
    return Row(name, medians(runners, 3 * ROUNDS, batch=3))


def _models_table() -> Table:
    rows = [_model_row(*each) for each in (MODELS | {"ResNet-50": models.resnet50}).items()]
    title = f"a whole training step, float32 {values.format_shape(IMAGES)}"
    notes = [f"{name}: {NOTES[name]}" for name in (OURS, SYNC, CUDNN)]
    notes.append(f"{OURS} is also fused with its adds and activations, as conversion leaves it")
    return Table("gpu", title, rows, [Ratio(f"vs {SYNC}", [SYNC])], notes=notes)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    option = parser.add_argument
    option("--shape", type=values.shape, action="append", help="run only these: 8,64,56,56")
    option("--dtype", type=values.dtype, default=DType.FLOAT32, help="default: float32")
    option("--compiled", action="store_true", help="compare with torch.compile, on fewer shapes")
    option("--models", action="store_true", help="time whole training steps instead")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and PyTorch built for it")

    join_a_twin()
    alone = dist.new_group([0])
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.manual_seed(0)
    print(f"## PyTorch {torch.__version__} on {torch.cuda.get_device_name()}\n", flush=True)
    if arguments.models:
        print(format_table(_models_table()))
        return 0

    if arguments.compiled:
        names, shapes = [OURS_ALONE, COMPILED], FEW_SHAPES
        ratios = [Ratio(f"vs {COMPILED}", [COMPILED], OURS_ALONE)]
    else:
        names, shapes = [OURS, SYNC, OURS_ALONE, CUDNN], SHAPES + HUGE_SHAPES
        ratios = [
            Ratio(f"vs {SYNC}", [SYNC]),
            Ratio(f"alone vs {CUDNN}", [CUDNN], OURS_ALONE),
            Ratio("of copy speed", [COPY], least_bytes=HUGE_BYTES),
        ]
    notes = [f"{name}: {NOTES[name]}" for name in [*names, COPY]]
    for layout in Layout:
        # Both layouts of a 2-D tensor are the same bytes.
        distinct = [s for s in arguments.shape or shapes if len(s) > 2 or layout is Layout("nchw")]
        pairs = [_rows(names, shape, arguments.dtype, layout, alone) for shape in distinct]
        for mode, rows in zip(("eager", "graph replay"), zip(*pairs, strict=True), strict=False):
            title = f"forward + backward, {arguments.dtype} {layout}, {mode}"
            print(format_table(Table("gpu", title, list(rows), ratios, notes=notes)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
