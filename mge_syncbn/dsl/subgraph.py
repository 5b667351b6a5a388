"""`@subgraph` and `@subgraph_fn`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from mge_syncbn.dsl.instantiate import Context, Typed, instantiate
from mge_syncbn.dsl.record import Body, Record
from mge_syncbn.ir.nodes import Node, stop_gradient


class Subgraph:
    """A recorded body. Call it on tensors, or inline it in a larger graph."""

    # The front ends lie above this module; the package connects them when it is imported.
    runner: ClassVar[Callable[..., tuple[Any, ...]]]

    def __init__(self, record: Record) -> None:
        self.record, self.name = record, record.name

    def __repr__(self) -> str:
        return f"<subgraph {self.name!r} of {self.record.nr_inputs} inputs>"

    def __call__(
        self, *inputs: Any, group: Any = None, backend: str = "auto", channel_groups: int = 1
    ) -> Sequence[Any]:
        """Run on MegEngine tensors, PyTorch tensors or NumPy arrays; scalars may be numbers.

        `group` is the set of ranks that `AllReduce` spans: by default, all of them.
        `channel_groups` lets the channel axis of a shape have one value for each of so many groups.
        """
        outputs = Subgraph.runner(self.record, inputs, group, backend, channel_groups)
        # MegEngine's is a list then, which `GradManager.backward` takes where it refuses a tuple.
        is_list = self.record.follows_megengine and self.record.gradients is not None
        return list(outputs) if is_list else outputs

    def inline(self, context: Context, *inputs: Node) -> list[Node]:
        """The outputs that are not shapes, as nodes."""
        typed = [Typed(node, self.record.dtype) for node in inputs]
        outputs = instantiate(self.record, typed, context)
        return [
            value if has_gradient or not value.args else stop_gradient(value)
            for (value, _), has_gradient in zip(outputs, self.record.have_gradient, strict=True)
            if isinstance(value, Node)
        ]


def subgraph(
    name: str,
    dtype: Any,
    device: Any,
    nr_inputs: int,
    gopt_level: int | None = None,
    jit_fusion: bool = False,
    custom_grad: bool = False,
) -> Callable[[Body], Subgraph]:
    """Decorate `body(inputs, f, c)`, which returns `(outputs, outputs_have_grad)`.

    With `custom_grad` the body yields its outputs, is sent their gradients, and yields a gradient
    or None for each input. `dtype` is that of constants. MegEngine's other arguments change
    nothing: the op runs wherever its tensors are, and is always fused.
    """
    return lambda body: Subgraph(Record(str(name), dtype, nr_inputs, body, bool(custom_grad)))


def subgraph_fn(
    name: str,
    dtype: Any,
    device: Any,
    nr_inputs: int,
    gopt_level: int | None = None,
    jit_fusion: bool = False,
    custom_grad: bool = False,
    *,
    interpret: bool = False,
) -> Callable[[Body], Subgraph]:
    """`subgraph` under MegEngine's rules for broadcasting, dtypes, NaN and slopes at ties."""
    return lambda body: Subgraph(
        Record(str(name), dtype, nr_inputs, body, bool(custom_grad), follows_megengine=True)
    )
