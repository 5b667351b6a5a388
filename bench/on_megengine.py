"""The suites' view of MegEngine: see `framework.Framework`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import megengine
from megengine import functional as F
from megengine import module as nn
from megengine.autodiff import GradManager
from megengine.optimizer import SGD

import mge_syncbn.module as ours
from bench.framework import (
    Layer,
    Step,
    Usage,
    followed_by,
    l1_plain,
    l1_subgraph,
    our_module,
    per_channel_shape,
)
from bench.problems import LRN, LRN_KINDS, groups_of, padding_mask
from bench.tables import OURS
from mge_syncbn.cli.reference import Array, Case
from mge_syncbn.functional import sync_batch_norm
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

VERSION = f"MegEngine {megengine.__version__.partition('+')[0]}"
DTYPES = (DType.FLOAT32, DType.FLOAT16)
LAYOUTS = (Layout.CHANNELS_FIRST,)
ABSENT_ROUTES: tuple[str, ...] = ()
PEERS = {
    "native": "the stock layer, on one thread",
    "subgraphs": 'stock\'s sync_batch_norm(eps_mode="max"), on one thread',
}

megengine.set_default_device("cpu0")


def tensor(
    array: Array, dtype: DType = DType.FLOAT32, layout: Layout = Layout.CHANNELS_FIRST
) -> Any:
    values = array.astype(dtype.value)
    if layout is Layout.CHANNELS_LAST and values.ndim == 4:
        # As a convolution leaves it. Setting the format alone would not move the values.
        in_memory = megengine.Tensor(values.transpose(0, 2, 3, 1).copy())
        return _formatted(in_memory.transpose(0, 3, 1, 2), layout)
    return megengine.Tensor(values)


def _formatted(tensor: Any, layout: Layout) -> Any:
    if layout is Layout.CHANNELS_LAST and tensor.ndim == 4:
        tensor.format = "nhwc"
    return tensor


def to_numpy(tensor: Any) -> Array:
    return tensor.numpy()


def wait() -> None:
    megengine._full_sync()


def _as_images(norm: Callable[[Any], Any], shape: tuple[int, ...]) -> Callable[[Any], Any]:
    """Stock's ops take 4-D input only. Its modules reshape too, but more slowly."""
    if len(shape) == 4:
        return norm
    return lambda x: norm(x.reshape(*shape[:2], -1, 1)).reshape(shape)


def _module_for(usage: Usage, channels: int, is_ours: bool) -> Any:
    library, fused = (ours, {"activation": usage.activation}) if is_ours else (nn, {})
    if is_ours and usage.kind == "cross-map":
        return ours.CrossMapLRN2d(**LRN)
    if usage.kind in LRN_KINDS:  # MegEngine's alpha weighs the window's sum, not its mean
        size, alpha, beta, k = LRN.values()
        return library.LocalResponseNorm(size, k, alpha / size, beta)
    if usage.kind == "group":
        return library.GroupNorm(groups_of(channels), channels, **fused)
    if usage.kind == "instance":
        return library.InstanceNorm(channels, **fused)
    freeze, backend = usage.mode == "frozen", "portable" if usage.route == "portable" else "auto"
    if is_ours:
        return our_module(ours, usage, channels, freeze=freeze, backend=backend)
    return nn.BatchNorm2d(channels, freeze=freeze)


def layer(name: str, usage: Usage, case: Case, state: Mapping[str, Array]) -> Layer:
    is_ours = name == OURS
    module = _module_for(usage, case.shape[1], is_ours)
    for key, array in state.items():
        old = getattr(module, key)
        shape = per_channel_shape(case.shape) if usage.route == "l1" else old.shape
        value = type(old)(array.reshape(shape), dtype="float32")
        setattr(module, key, _formatted(value, case.layout) if len(case.shape) == 4 else value)
    module.train(usage.mode != "inference")

    forward, tensors = module, {key: getattr(module, key) for key in state}
    if usage.kind == "masked":
        forward = partial(module, mask=megengine.Tensor(padding_mask(case.shape)))
    if usage.route == "l1":
        l1_norm = l1_subgraph(case) if is_ours else l1_plain
        return Layer(lambda x: l1_norm(x, module.weight, module.bias), module)
    if name == "subgraphs":
        forward = partial(F.sync_batch_norm, **tensors, training=case.training, eps_mode="max")
    elif usage.route == "functional":
        forward = partial(sync_batch_norm if is_ours else F.batch_norm, **tensors, training=True)
    if not is_ours:
        activation = usage.activation and getattr(F, usage.activation)
        forward = followed_by(_as_images(forward, case.shape), activation)
    return Layer(forward, module)


def step(layer: Layer, usage: Usage, inputs: Sequence[Any], dy: Any) -> Step:
    if usage.mode == "inference":
        return lambda: [layer.forward(*inputs)]
    inputs = [tensor.detach() for tensor in inputs]
    module, parameters = layer.module, []
    if usage.mode == "training":
        is_norm = hasattr(module, "weight")  # `parameters` would give the bias first
        parameters = [module.weight, module.bias] if is_norm else list(module.parameters())
    manager, leaves = GradManager().attach(inputs + parameters), inputs + parameters
    is_half = dy.dtype == "float16"

    def run(dy: Any, *inputs: Any) -> Sequence[Any]:
        with manager:
            y = layer.forward(*inputs)
            if is_half:
                y = y.astype(dy.dtype)  # stock's plain ops promote it
            manager.backward(y, dy)
        results = [y, *(leaf.grad for leaf in leaves)]
        for leaf in leaves:
            leaf.grad = None
        return results

    is_traced = usage.route == "traced"
    return partial(megengine.jit.trace(run, symbolic=True) if is_traced else run, dy, *inputs)


def seed() -> None:
    megengine.random.seed(0)


def training_step(model: Any, images: Any, labels: Array) -> Callable[[], Any]:
    optimizer, targets = SGD(model.parameters(), 1e-3, 0.9), megengine.Tensor(labels, "int32")
    manager = GradManager().attach(model.parameters())

    def run() -> Any:
        with manager:
            loss = F.loss.cross_entropy(model(images), targets)
            manager.backward(loss)
        optimizer.step().clear_grad()
        return loss

    return run
