"""The suites' view of PyTorch: see `framework.Framework`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import mge_syncbn.torch as ours
from bench.framework import (
    STATE,
    Layer,
    Step,
    Usage,
    followed_by,
    l1_plain,
    l1_subgraph,
    our_module,
)
from bench.problems import LRN, LRN_KINDS, groups_of, padding_mask
from bench.tables import OURS
from mge_syncbn.cli.reference import Array, Case, in_layout
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

VERSION = f"PyTorch {torch.__version__}"
DTYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64)
LAYOUTS = tuple(Layout)
ABSENT_ROUTES = ("portable",)
PEERS = {"eager": "the stock layer", "compiled": "torch.compile of eager, static shapes"}

_STOCK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_ACTIVATIONS = {"relu": F.relu_, "leaky_relu": F.leaky_relu_, "silu": F.silu}


def tensor(
    array: Array, dtype: DType = DType.FLOAT32, layout: Layout = Layout.CHANNELS_FIRST
) -> Any:
    return torch.from_numpy(in_layout(array, layout)).to(getattr(torch, dtype.value), copy=True)


def to_numpy(tensor: Any) -> Array:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()


def seed() -> None:
    torch.manual_seed(0)


def wait() -> None:
    """PyTorch's CPU ops are done when they return."""


def module_for(usage: Usage, case: Case, is_ours: bool, **options: Any) -> Any:
    """`options` are for our layer."""
    channels, library = case.shape[1], ours if is_ours else nn
    fused = {"activation": usage.activation} if is_ours else {}
    if usage.kind in LRN_KINDS:
        is_cross_map = is_ours and usage.kind == "cross-map"
        module = (ours.CrossMapLRN2d if is_cross_map else library.LocalResponseNorm)(**LRN)
    elif usage.kind == "group":
        module = library.GroupNorm(groups_of(channels), channels, **fused)
    elif usage.kind == "instance":
        module = library.InstanceNorm2d(channels, affine=True, **fused)
    elif is_ours:
        module = our_module(ours, usage, channels, **options)
    else:
        module = _STOCK[len(case.shape)](channels)
    module.to(torch.float64 if case.dtype is DType.FLOAT64 else torch.float32)
    return module.train(case.training).requires_grad_(case.training)


def layer(name: str, usage: Usage, case: Case, state: Mapping[str, Array]) -> Layer:
    module = module_for(usage, case, name == OURS)
    module.load_state_dict({key: torch.from_numpy(a) for key, a in state.items()}, strict=False)
    return layer_around(module, name, usage, case)


def layer_around(module: Any, name: str, usage: Usage, case: Case) -> Layer:
    """A peer's module is followed by the ops that ours has fused."""
    forward, is_ours = module, name == OURS
    if usage.kind == "masked":
        mask = torch.from_numpy(padding_mask(case.shape)).to(module.weight.device)
        forward = partial(module, mask=mask)
    elif usage.route == "functional":
        function = ours.sync_batch_norm if is_ours else F.batch_norm
        forward = partial(function, **{key: getattr(module, key) for key in STATE}, training=True)
    elif usage.route == "l1":
        l1_norm = l1_subgraph(case) if is_ours else l1_plain
        forward = lambda x: l1_norm(x, module.weight, module.bias)  # noqa: E731
    if not is_ours:
        forward = followed_by(forward, usage.activation and _ACTIVATIONS[usage.activation])
    if is_ours:  # the first contender for each shape
        torch.compiler.reset()  # or it would reach its limit of recompilations, and run eagerly
    if name == "compiled" or (is_ours and usage.route == "traced"):
        forward = torch.compile(forward, dynamic=False, fullgraph=True)
    return Layer(forward, module)


def step(layer: Layer, usage: Usage, inputs: Sequence[Any], dy: Any) -> Step:
    if usage.mode == "inference":
        return lambda: [layer.forward(*inputs)]  # nothing here requires a gradient
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    leaves = inputs + [p for p in layer.module.parameters() if p.requires_grad]

    def run() -> Sequence[Any]:
        y = layer.forward(*inputs)
        return (y, *torch.autograd.grad(y, leaves, dy))

    return run


def training_step(
    model: Any, images: Any, labels: Array, dtype: DType = DType.FLOAT32
) -> Callable[[], Any]:
    """A 16-bit `dtype` is that of autocast."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)
    targets, device = torch.from_numpy(labels).to(images.device), images.device.type

    def run() -> Any:
        with torch.autocast(device, getattr(torch, dtype.value), enabled=dtype.bytes == 2):
            loss = F.cross_entropy(model(images), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return run
