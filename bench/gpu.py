"""Time our layers and converted models on a GPU, beside PyTorch's. Results are checked first.

Every contender computes the same: where ours fuses an add or an activation, the peers run it too.
"""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch import distributed as dist

from bench import on_torch
from bench.framework import Step, Usage, axes_of, per_channel_shape
from bench.layers import MASKED, UNMASKED, USAGES
from bench.settings import FEW_SHAPES, SHAPES, SUITE_SHAPES, Shape, WrongResult
from bench.stand_in import with_an_absent_rank
from bench.tables import COPY, OURS, Ratio, Row, Table, figure, format_table
from bench.timing import medians, repeating
from mge_syncbn.cli import values
from mge_syncbn.cli.reference import EPS, KINK, TOLERANCES, Case
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

DEVICE = "cuda"
LAYERS = ("train", "relu", "add-relu", "silu", "group-norm", "instance-norm", "lrn")
SUITES = {name: USAGES[name] for name in LAYERS} | {"masked": MASKED}
HUGE_SHAPES = ((128, 256, 64, 64), (256, 3, 448, 448))  # over 200 MB in every dtype
HUGE_BYTES = 200e6
MODELS = ("resnet50", "mobilenet_v2", "efficientnet_b0")
IMAGES = ((2, 3, 224, 224), (32, 3, 224, 224))

ALONE, UNFUSED, SYNC, STOCK, COMPILED = (
    "ours alone",
    "unfused",
    "SyncBatchNorm",
    "stock",
    "compiled",
)
NOTES = {
    OURS: "batch norms take the path for several ranks; a small kernel stands in for a collective",
    SYNC: "torch.nn.SyncBatchNorm, with the same stand-in",
    ALONE: "one rank",
    UNFUSED: "converted with fuse=False, so adds and activations are PyTorch's, as the peers' are",
    UNMASKED: "ours with no mask",
    STOCK: "PyTorch's unsynchronized layer, which calls cuDNN where it applies",
    COMPILED: "torch.compile of stock, static shapes",
    COPY: "the layer's least passes over memory, as copies on the card",
}


@contextmanager
def _with_a_twin() -> Iterator[None]:
    """In a group of two, whose other rank has this one's samples."""

    def gather(gathered: Tensor, message: Tensor, *_: Any, **__: Any) -> None:
        gathered.view(2, -1).copy_(message)

    def add(message: Tensor, *_: Any, **__: Any) -> None:
        message.add_(message)

    stand_ins = {"all_gather_into_tensor": gather, "all_gather_single": gather, "all_reduce": add}
    with with_an_absent_rank(), mock.patch.dict(vars(dist), stand_ins):
        yield


def _step(name: str, usage: Usage, case: Case, inputs: Sequence[Tensor], dy: Tensor) -> Step:
    is_ours = name in (OURS, ALONE, UNMASKED)
    usage = USAGES["train"] if name == UNMASKED else usage
    options = {"process_group": dist.new_group([0])} if name == ALONE else {}
    module = on_torch.module_for(usage, case, is_ours, **options).to(DEVICE)
    if name == SYNC:
        module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
    layer = on_torch.layer_around(module, OURS if is_ours else name, usage, case)
    return on_torch.step(layer, usage, inputs, dy)


class _PlainMasked(nn.BatchNorm1d):
    """PyTorch has no masked layer to check ours against."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        def average(tensor: Tensor) -> Tensor:
            return (tensor * mask).sum(axes_of(x), keepdim=True) / mask.sum()

        centred, shape = x - average(x), per_channel_shape(x.shape)
        hat = centred * (average(centred.square()) + EPS).rsqrt()
        return hat * self.weight.view(shape) + self.bias.view(shape)


def _exact(usage: Usage, case: Case, inputs: Sequence[Tensor], dy: Tensor) -> Sequence[Tensor]:
    """The results in float64. This zeroes dy where rounding could cross an activation's kink."""
    # Contiguous, because PyTorch's instance norm can be wrong for one channels-last sample.
    *wide, wide_dy = (tensor.double().contiguous() for tensor in (*inputs, dy))
    case = replace(case, dtype=DType.FLOAT64)
    is_masked = usage.kind == "masked"
    module = _PlainMasked(case.shape[1]) if is_masked else on_torch.module_for(usage, case, False)
    module.to(DEVICE, torch.float64)
    if usage.activation:
        wide_dy.masked_fill_(sum(wide[1:], module(wide[0])).abs() < KINK, 0)
        dy.copy_(wide_dy)
    layer = on_torch.layer_around(module, STOCK, usage, case)
    return on_torch.step(layer, usage, wide, wide_dy)()


def _check(name: str, case: Case, results: Sequence[Tensor], exact: Sequence[Tensor]) -> None:
    for found, wanted in zip(results, exact, strict=True):
        error = ((found - wanted).abs().max() / wanted.abs().max()).item()
        if not error <= TOLERANCES[case.dtype]:
            raise WrongResult(f"{name} is off by {error:.1e} at {case}")


def _captured(step: Step) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def _times(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    runners = {name: repeating(step, torch.cuda.synchronize) for name, step in steps.items()}
    return medians(runners, rounds, least_batch=3)


def _layer_row(names: Sequence[str], usage: Usage, case: Case, arguments: Any) -> Row:
    axis = -1 if case.layout is Layout.CHANNELS_LAST else 1
    dy, *inputs = (
        torch.randn(case.shape, dtype=getattr(torch, case.dtype.value), device=DEVICE)
        .movedim(1, axis)
        .contiguous()
        .movedim(axis, 1)
        for _ in range(2 + usage.has_residual)
    )
    exact = _exact(usage, case, inputs, dy)
    steps = {name: _step(name, usage, case, inputs, dy) for name in names}
    for name in steps.keys() & {OURS, ALONE}:
        _check(name, case, steps[name](), exact)
    del exact
    target, sources = torch.empty_like(dy), ([inputs[0], dy] * usage.passes)[: usage.passes // 2]
    steps[COPY] = lambda: [target.copy_(source) for source in sources]
    for step in steps.values():
        repeating(step, torch.cuda.synchronize)(3)
    timed = {name: _captured(step) for name, step in steps.items()} if arguments.replay else steps
    times = _times(timed, arguments.rounds)
    times[COPY] *= usage.passes / (2 * len(sources))  # a copy is two passes
    return Row(values.format_shape(case.shape), times, dy.nbytes)


def _reported(rows: Iterable[Row]) -> Iterator[Row]:
    """A run that is cut short still leaves its figures."""
    for row in rows:
        times = ", ".join(f"{name} {figure(time, 'ms')}" for name, time in row.values.items())
        print(f"{row.label} (ms): {times}", file=sys.stderr, flush=True)
        yield row


def _table(suite: str, title: str, rows: Iterable[Row], ratios: list[Ratio]) -> Table:
    measured = list(_reported(rows))
    notes = [f"{name}: {NOTES[name]}" for name in measured[0].values if name in NOTES]
    return Table(suite, title, measured, ratios, notes=notes)


def _contest(usage: Usage, has_compiled: bool) -> tuple[list[str], list[Ratio]]:
    """The contenders, and the ratios between them."""
    if usage.kind == "masked":
        return [OURS, UNMASKED], [Ratio(f"over {UNMASKED}", [OURS], UNMASKED, is_gain=False)]
    peers = [STOCK, COMPILED] if has_compiled else [STOCK]
    if usage.kind != "batch":
        return [OURS, *peers], [Ratio(f"vs {peer}", [peer]) for peer in peers]
    alone = [Ratio(f"alone vs {peer}", [peer], ALONE) for peer in peers]
    return [OURS, SYNC, ALONE, *peers], [Ratio(f"vs {SYNC}", [SYNC]), *alone]


def _shapes(suite: str, arguments: Any) -> Sequence[Shape]:
    own = {**SUITE_SHAPES, "train": SHAPES + HUGE_SHAPES}.get(suite, FEW_SHAPES)
    return arguments.shape or (own[:3] if arguments.compiled else own)


def _layer_table(suite: str, layout: Layout, arguments: Any) -> Table | None:
    usage, dtype = SUITES[suite], arguments.dtype or DType.FLOAT32
    names, ratios = _contest(usage, arguments.compiled)
    ratios.append(Ratio("of copy speed", [COPY], least_bytes=HUGE_BYTES))
    # Both layouts of a 2-D tensor are the same bytes.
    shapes = [s for s in _shapes(suite, arguments) if len(s) > 2 or layout is Layout.CHANNELS_FIRST]
    rows = (_layer_row(names, usage, usage.case(s, dtype, layout), arguments) for s in shapes)
    title = f"{usage.title}, {dtype} {layout}, {'graph replay' if arguments.replay else 'eager'}"
    return _table(suite, title, rows, ratios) if shapes else None


def _model_table(layout: Layout, arguments: Any) -> Table:
    from bench.torch_models import SIDES, Job, compiled, unchanged, warm_steps

    dtype, ratios = arguments.dtype or DType.BFLOAT16, [Ratio(f"vs {STOCK}", [STOCK])]
    if arguments.compiled:
        wraps, sides = {"": unchanged, f" {COMPILED}": compiled}, SIDES
        ratios.append(Ratio(f"vs {COMPILED}", [f"{STOCK} {COMPILED}"]))
        ratios.append(Ratio("both compiled", [f"{STOCK} {COMPILED}"], f"{OURS} {COMPILED}"))
    else:
        unfused, synchronized = (
            partial(SIDES[OURS], fuse=False),
            nn.SyncBatchNorm.convert_sync_batchnorm,
        )
        wraps, sides = {"": unchanged}, SIDES | {UNFUSED: unfused, SYNC: synchronized}
        ratios += [Ratio(f"vs {SYNC}", [SYNC]), Ratio(f"unfused vs {SYNC}", [SYNC], UNFUSED)]
    jobs = [
        Job(name, shape, dtype, layout, DEVICE)
        for name in arguments.model or MODELS
        for shape in arguments.shape or IMAGES
    ]
    rows = (Row(j.label, _times(warm_steps(j, wraps, sides), arguments.rounds)) for j in jobs)
    precision = f"{dtype} autocast" if dtype.bytes == 2 else dtype
    return _table("models", f"a whole training step, {precision} {layout}", rows, ratios)


def _print_table(suite: str, layout: Layout, arguments: Any) -> bool:
    """Whether it went well. Time on a card is scarce, so the other tables are still measured."""
    measure = _model_table if suite == "models" else partial(_layer_table, suite)
    try:
        if table := measure(layout, arguments):
            print(format_table(table), flush=True)
    except Exception:
        traceback.print_exc()
        return False
    return True


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    option = parser.add_argument
    option("suites", nargs="+", choices=[*SUITES, "models"])
    option("--shape", type=values.shape, action="append", help="run only these: 8,64,56,56")
    option("--model", action="append", help="run only these: resnet50, timm/NAME")
    option("--dtype", type=values.dtype, help="default: float32, and bfloat16 autocast for models")
    option("--layout", type=values.layout, help="nchw or nhwc (default: both)")
    option("--compiled", action="store_true", help="add torch.compile; layers take three shapes")
    option("--replay", action="store_true", help="time the layers as captured CUDA graphs")
    option("--rounds", type=values.count, default=5, help="turns for each contender (default: 5)")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if not torch.get_device_module(DEVICE).is_available():
        parser.error("this needs an NVIDIA GPU, and PyTorch built for it")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.manual_seed(0)
    print(f"## PyTorch {torch.__version__} on {torch.cuda.get_device_name()}\n", flush=True)
    layouts = [arguments.layout] if arguments.layout else Layout
    with _with_a_twin():
        passed = [
            _print_table(s, layout, arguments) for s in arguments.suites for layout in layouts
        ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
