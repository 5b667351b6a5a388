"""What the suites need from a framework. `on_megengine` and `on_torch` each provide it."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from mge_syncbn import subgraph
from mge_syncbn.cli.reference import EPS, Array, Case
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType
from mge_syncbn.ops import Reduce

FRAMEWORKS = ("megengine", "torch")
STATE = ("weight", "bias", "running_mean", "running_var")
Step = Callable[[], Sequence[Any]]


class Usage(NamedTuple):
    """A way to use the layer."""

    title: str
    passes: int = 8  # over memory, at the least
    route: str = "module"  # or functional, portable, traced, naive, invertible, l1
    mode: str = "training"  # or frozen, inference
    activation: str | None = None
    has_residual: bool = False
    kind: str = "batch"  # or masked, group, instance, lrn, cross-map

    def case(self, shape: tuple[int, ...], dtype: DType, layout: Layout) -> Case:
        training, power = self.mode == "training", 1 if self.route == "l1" else 2
        return Case(shape, dtype, layout, training, self.activation, self.has_residual, power=power)


class Layer(NamedTuple):
    forward: Callable[..., Any]  # of x, then the residual if there is one
    module: Any  # holds its parameters and statistics


class Framework(Protocol):
    VERSION: str
    DTYPES: tuple[DType, ...]
    LAYOUTS: tuple[Layout, ...]  # by default
    ABSENT_ROUTES: tuple[str, ...]
    PEERS: Mapping[str, str]  # what each name stands for; the first one is the plain stock layer
    nn: Any
    ours: Any

    def tensor(self, array: Array, dtype: DType = ..., layout: Layout = ...) -> Any: ...

    def to_numpy(self, tensor: Any) -> Array: ...

    def seed(self) -> None:
        """Make dropout draw the same masks again."""

    def wait(self) -> None:
        """Return when all queued work is done."""

    def layer(self, name: str, usage: Usage, case: Case, state: Mapping[str, Array]) -> Layer:
        """Ours or a peer, with the parameters and statistics in `state`."""

    def step(self, layer: Layer, usage: Usage, inputs: Sequence[Any], dy: Any) -> Step:
        """Gives y; unless in inference, then the inputs' gradients; in training, then the rest."""

    def training_step(self, model: Any, images: Any, labels: Array) -> Callable[[], Any]:
        """One step of SGD on the cross-entropy, which it returns."""


def load(name: str) -> Framework:
    return importlib.import_module(f"bench.on_{name}")


def axes_of(x: Any) -> list[int]:
    return [0, *range(2, x.ndim)]


def per_channel_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (1, shape[1], *[1] * (len(shape) - 2))


def l1_subgraph(case: Case) -> Callable[..., Any]:
    """L1 batch norm, as a user would write it."""

    @subgraph("L1BatchNorm", case.dtype.value, None, 3)
    def l1_norm(inputs: Any, f: Any, c: Any) -> Any:
        x, weight, bias = inputs
        shape = c(per_channel_shape(case.shape), dtype="int32")
        centred = f("-", x, f(Reduce("mean"), x, shape))
        deviation = f("+", f(Reduce("mean"), f("abs", centred), shape), c(EPS))
        return (f("fma3", centred, f("/", weight, deviation), bias),), (True,)

    return lambda *tensors: l1_norm(*tensors)[0]


def l1_plain(x: Any, weight: Any, bias: Any) -> Any:
    """The same in a framework's own ops."""
    shape = per_channel_shape(x.shape)
    centred = x - x.mean(axes_of(x), keepdims=True)
    deviation = abs(centred).mean(axes_of(x), keepdims=True) + EPS
    return centred * (weight.reshape(shape) / deviation) + bias.reshape(shape)


def our_module(ours: Any, usage: Usage, channels: int, **options: Any) -> Any:
    classes = {"naive": ours.NaiveSyncBatchNorm, "invertible": ours.InPlaceABNSync}
    return classes.get(usage.route, ours.SyncBatchNorm)(
        channels, activation=usage.activation, **options
    )


def followed_by(norm: Callable[[Any], Any], activation: Any) -> Callable[..., Any]:
    """The separate ops that a fused layer replaces."""

    def forward(x: Any, residual: Any = None) -> Any:
        return activation(norm(x) if residual is None else norm(x) + residual)

    return forward if activation else norm
