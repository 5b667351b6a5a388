"""Suites that time one layer across shapes, after checking it against float64."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from bench.framework import STATE, Framework, Step, Usage, load
from bench.isolated import in_new_process
from bench.problems import problem_for
from bench.settings import (
    FEW_SHAPES,
    LARGE_SHAPES,
    SUITE_SHAPES,
    NotApplicable,
    Settings,
    Shape,
    WrongResult,
)
from bench.tables import COPY, LARGE_BYTES, OURS, Ratio, Row, Table
from bench.timing import copying, medians, repeating
from mge_syncbn.cli.reference import EPS, TOLERANCES, Case, Problem
from mge_syncbn.cli.values import format_shape
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

USAGES = {
    "train": Usage("forward + backward"),
    "odd": Usage("unusual shapes, forward + backward"),
    "inference": Usage("forward with running statistics", 2, mode="inference"),
    "frozen": Usage("frozen, forward + backward", 4, mode="frozen"),
    "functional": Usage("the functional, forward + backward", route="functional"),
    "relu": Usage("norm + ReLU, forward + backward", activation="relu"),
    "silu": Usage("norm + SiLU, forward + backward", activation="silu"),
    "add-relu": Usage(
        "norm + add + ReLU, forward + backward", 11, activation="relu", has_residual=True
    ),
    "abn": Usage("in-place ABN, forward + backward", route="invertible", activation="leaky_relu"),
    "naive": Usage("the naive layer, forward + backward", route="naive"),
    "l1": Usage("L1 norm as a user's subgraph, forward + backward", 9, route="l1"),
    "portable": Usage("the portable route, forward + backward", route="portable"),
    "trace": Usage("under jit.trace or torch.compile, forward + backward", route="traced"),
    "group-norm": Usage("group norm + SiLU, forward + backward", activation="silu", kind="group"),
    "instance-norm": Usage("instance norm, forward + backward", kind="instance"),
    "lrn": Usage("LocalResponseNorm, forward + backward", 5, kind="lrn"),
    "cross-map": Usage("CrossMapLRN2d, forward + backward", 5, kind="cross-map"),
}
MASKED = Usage("masked, forward + backward", kind="masked")
UNMASKED = "unmasked"
PEER_TOLERANCE = 1e-3  # peers sum in float32: only a plainly wrong result is marked
# With these, glibc keeps freed tensors, so new ones cost no page faults.
RETAINED_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def checked_step(
    framework: Framework, name: str, usage: Usage, case: Case, problem: Problem
) -> tuple[Step, float]:
    """A contender's warm step, and its largest error. If ours is wrong, this raises."""
    arrays = problem.inputs
    state = {key: arrays[key] for key in STATE if key in arrays}
    if name == OURS and usage.route == "invertible":
        state["weight"] = state["weight"].astype(float) - EPS  # its scale is |weight| + eps
    inputs = ["x", "residual"] if case.has_residual else ["x"]
    dy, *tensors = (framework.tensor(arrays[k], case.dtype, case.layout) for k in ["dy", *inputs])
    step = framework.step(framework.layer(name, usage, case, state), usage, tensors, dy)
    step()  # the first call compiles or traces; later ones are what is timed
    parameters = [key for key in ("weight", "bias") if key in state]
    sources = {"inference": [], "frozen": inputs, "training": [*inputs, *parameters]}
    names = ["y", *(f"d{source}" for source in sources[usage.mode])]
    errors = problem.errors(dict(zip(names, map(framework.to_numpy, step()), strict=True)))
    worst = max(errors, key=errors.__getitem__)
    if name == OURS and errors[worst] > TOLERANCES[case.dtype]:
        raise WrongResult(
            f"{worst} is off by {errors[worst]:.1e} at {format_shape(case.shape)} "
            f"{case.dtype} {case.layout} ({usage.title})"
        )
    return step, errors[worst]


def _peers(settings: Settings, usage: Usage) -> list[str]:
    peers = list(load(settings.framework).PEERS)[: {"none": 0, "fast": 1}.get(settings.peers)]
    # MegEngine's subgraphs are plain batch norm, and fail on nhwc and on mixed dtypes.
    is_plain = (settings.dtype, *settings.layouts) == (DType.FLOAT32, Layout.CHANNELS_FIRST)
    has_subgraphs = is_plain and usage.route != "l1" and usage.kind == "batch"
    return [peer for peer in peers if peer != "subgraphs" or has_subgraphs]


def _layouts(settings: Settings, shape: Shape) -> Sequence[Layout]:
    """Both layouts of a 2-D tensor are the same bytes."""
    return settings.layouts if len(shape) > 2 else settings.layouts[:1]


def _row(settings: Settings, usage: Usage, case: Case, problem: Problem) -> Row:
    framework, size = load(settings.framework), math.prod(case.shape) * case.dtype.bytes
    runners, wrong = {}, {}
    for name in [OURS, *_peers(settings, usage)]:
        step, error = checked_step(framework, name, usage, case, problem)
        runners[name] = repeating(step, framework.wait)
        if error > max(PEER_TOLERANCE, TOLERANCES[case.dtype]):
            wrong[name] = min(error, sys.float_info.max)  # JSON has no infinity
    # Small buffers copy faster on one thread.
    copies = {f"{COPY}{n}": copying(size, usage.passes, n) for n in {1, settings.threads}}
    times = medians(runners | copies, settings.rounds)
    times[COPY] = min(times.pop(name) for name in copies)
    return Row(format_shape(case.shape), times, size, wrong)


def _rows(settings: Settings, usage: Usage, shapes: Sequence[Shape]) -> dict[Layout, list[Row]]:
    rows: dict[Layout, list[Row]] = {}
    for shape in shapes:
        print(".", end="", file=sys.stderr, flush=True)
        case = usage.case(shape, settings.dtype, Layout.CHANNELS_FIRST)
        problem = problem_for(usage.kind, case)
        for layout in _layouts(settings, shape):
            row = _row(settings, usage, replace(case, layout=layout), problem)
            rows.setdefault(layout, []).append(row)
    print(file=sys.stderr)
    return rows


def _gains(peers: Sequence[str], mark: str = "") -> list[Ratio]:
    marked = [peer + mark for peer in peers]
    ratios = [Ratio(f"vs {peer}", [peer], OURS + mark) for peer in marked[:1]]
    return ratios + [Ratio(f"vs best{mark}", marked, OURS + mark)] * (len(peers) > 1)


def compare(suite: str, settings: Settings) -> list[Table]:
    framework, usage = load(settings.framework), USAGES[suite]
    if usage.route in framework.ABSENT_ROUTES:
        raise NotApplicable(f"{framework.VERSION} has no {usage.route} route")
    shapes, peers = settings.shapes(SUITE_SHAPES.get(suite, FEW_SHAPES)), _peers(settings, usage)
    if usage.kind != "batch" and not (shapes := [shape for shape in shapes if len(shape) == 4]):
        raise NotApplicable("the layer takes 4-D input")
    measure = partial(_rows, settings, usage, shapes)
    rows, ratios = measure(), _gains(peers)
    notes = [f"{peer}: {framework.PEERS[peer]}" for peer in peers]
    if usage.route == "l1":
        notes = ["the peers compute the same in the framework's own ops"]
    notes.append(f"{COPY}: {usage.passes} passes over warm buffers at this machine's copy speed")

    if settings.framework == "torch" and settings.peers == "all":
        for layout, again in in_new_process(measure, RETAINED_HEAP).items():
            for row, other in zip(rows[layout], again, strict=True):
                row.values |= {f"{name}*": other.values[name] for name in [OURS, *peers]}
        ratios += _gains(peers, "*")
        notes.append("*: in a process whose heap is retained, so with no page faults")
    ratios.append(Ratio("over copy", [OURS], COPY, is_gain=False, least_bytes=LARGE_BYTES))
    return [
        Table(suite, f"{usage.title}, {settings.dtype} {layout}", found, ratios, notes=notes)
        for layout, found in rows.items()
    ]


def _variant_rows(
    settings: Settings, shapes: tuple[Shape, ...], variants: Mapping[str, tuple[Usage, DType]]
) -> dict[Layout, list[Row]]:
    """Ours against itself."""
    framework, rows = load(settings.framework), {}
    for shape in settings.shapes(shapes):
        for layout in _layouts(settings, shape):
            runners = {}
            for name, (usage, dtype) in variants.items():
                case = usage.case(shape, dtype, layout)
                step, _ = checked_step(framework, OURS, usage, case, problem_for(usage.kind, case))
                runners[name] = repeating(step, framework.wait)
            # In batches, or a variant's time would depend on whose memory it could recycle.
            row = Row(format_shape(shape), medians(runners, settings.rounds, least_batch=3))
            rows.setdefault(layout, []).append(row)
    return rows


def half_precision(settings: Settings) -> list[Table]:
    dtypes = [dtype for dtype in load(settings.framework).DTYPES if dtype.bytes <= 4]
    rows = _variant_rows(settings, LARGE_SHAPES, {str(d): (USAGES["train"], d) for d in dtypes})
    single = str(DType.FLOAT32)
    ratios = [Ratio(f"{d} over {single}", [str(d)], single, False) for d in dtypes if d.bytes < 4]
    return [Table("half", f"ours by dtype, {layout}", r, ratios) for layout, r in rows.items()]


def masked(settings: Settings) -> list[Table]:
    variants = {OURS: (MASKED, settings.dtype), UNMASKED: (USAGES["train"], settings.dtype)}
    cost = Ratio(f"over {UNMASKED}", [OURS], UNMASKED, is_gain=False)
    return [
        Table("masked", f"{MASKED.title}, {settings.dtype} {layout}", rows, [cost])
        for layout, rows in _variant_rows(settings, SUITE_SHAPES["masked"], variants).items()
    ]
