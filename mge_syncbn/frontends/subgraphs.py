"""A user's subgraph, specialised to the tensors of one call. Every front end shares this."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from mge_syncbn.dsl.dialect import AllReduce, GetVarShape, Reduce
from mge_syncbn.dsl.instantiate import Context, Shape, Typed, instantiate
from mge_syncbn.dsl.record import Record
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.nodes import Node, read, runtime_scalar
from mge_syncbn.ir.types import MAX_NDIM, Buffer, DType, Extent
from mge_syncbn.layer import Description, choice
from mge_syncbn.runtime.operation import Operation, operation_for

FRONT_ENDS = {"megengine": "megengine.subgraphs", "torch": "torch.subgraphs", "numpy": "numpy"}


class Specialised(NamedTuple):
    operation: Operation | None  # None if every output is a shape
    shape: tuple[int, ...]  # of the full-size values
    # Each of the subgraph's outputs: the shape of the operation's next one, or else a shape
    # that is itself the output, with its dtype.
    outputs: tuple[tuple[tuple[int, ...], DType | None], ...]

    @property
    def result_shapes(self) -> list[tuple[int, ...]]:
        return [shape for shape, dtype in self.outputs if dtype is None]

    def arrange(
        self, results: Sequence[Any], constant: Callable[[tuple[int, ...], DType], Any]
    ) -> tuple[Any, ...]:
        remaining = iter(results)
        return tuple(
            next(remaining) if dtype is None else constant(shape, dtype)
            for shape, dtype in self.outputs
        )


def is_number(value: object) -> bool:
    return isinstance(value, Real)


def communicates(record: Record) -> bool:
    return any(isinstance(var.op, AllReduce) for var in record.values)


def _classify(record: Record, shapes: dict[int, tuple[int, ...]]) -> tuple[Any, dict[int, Extent]]:
    """The shape that the inputs broadcast to, and each input's extent."""
    first = max(
        shapes,
        key=lambda k: (
            len(shapes[k]) > 1,
            _spans_batch(shapes[k]),
            len(shapes[k]),
            math.prod(shapes[k]),
        ),
    )
    full = shapes[first] if len(shapes[first]) > 1 else (1, math.prod(shapes[first]))
    if len(full) > MAX_NDIM or full[1] == 0:
        raise ValueError(
            f"{record.name}: expected up to {MAX_NDIM}-D input with channels, got {full}"
        )
    # With one value per channel, only the body can tell whether the input is the data.
    reduces = any(isinstance(var.op, Reduce | GetVarShape) for var in record.values)
    extents = {}
    for index, shape in shapes.items():
        if shape == full and (_spans_batch(shape) or (index == first and reduces)):
            extents[index] = Extent.FULL
        elif math.prod(shape) == 1 and (full[1] > 1 or len(shape) <= 1):
            extents[index] = Extent.SCALAR
        elif math.prod(shape) == max(shape) == full[1] and not _spans_batch(shape):
            extents[index] = Extent.CHANNEL
        else:
            raise ValueError(
                f"{record.name}: input {index} has shape {shape}, which is neither the full shape "
                f"{full}, nor one value for each of its {full[1]} channels, nor a scalar"
            )
    return full, extents


def _spans_batch(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and any(size != 1 for size in (shape[0], *shape[2:]))


def _sizes(shape: Shape, full: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(full[size.attr] if isinstance(size, Node) else size for size in shape)


@lru_cache(maxsize=1024)
def specialise(
    record: Record,
    inputs: tuple[Description | None, ...],
    is_synchronized: bool,
    absent_dtypes: tuple[DType, ...] = (),
) -> Specialised:
    """`inputs` has None for a number. Outputs of a dtype that a framework lacks become float32."""
    tensors = {index: tensor for index, tensor in enumerate(inputs) if tensor is not None}
    if len(devices := dict.fromkeys(device for _, _, device in tensors.values())) > 1:
        raise ValueError(f"{record.name}: inputs are on several devices: {list(devices)}")
    full, extents = _classify(record, {index: tuple(t[0]) for index, t in tensors.items()})
    buffers = {k: Buffer(f"in{k}", DType.of(t[1]), extents[k]) for k, t in tensors.items()}
    for buffer in buffers.values():
        if buffer.extent is Extent.FULL and not buffer.dtype.is_float:
            raise TypeError(f"{record.name}: full-size inputs must be floats, not {buffer.dtype}")

    numbers = (Typed(runtime_scalar("number", k), record.dtype) for k in range(len(inputs)))
    typed = [
        Typed(read(buffers[k]), buffers[k].dtype) if k in buffers else next(numbers)
        for k in range(len(inputs))
    ]
    context = Context(len(full), full[1], is_synchronized)
    is_flat = all(len(shape) <= 1 for shape, _, _ in tensors.values())
    stores, outputs = [], []
    for index, (value, dtype) in enumerate(instantiate(record, typed, context)):
        if dtype in absent_dtypes:
            dtype = DType.FLOAT32 if dtype.is_float else DType.INT32
        if isinstance(value, Node):
            has_gradient = record.have_gradient[index] and dtype.is_float
            stores.append(write(Buffer(f"out{index}", dtype, value.extent), value, has_gradient))
            shape = _sizes(context.shape_of(value.extent), full)
            outputs.append((shape[-1:] if is_flat else shape, None))
        else:
            outputs.append((_sizes(value, full), dtype))
    graph = Graph(record.name, tuple(buffers.values()), tuple(stores))
    operation = operation_for(graph, record.name) if stores else None
    return Specialised(operation, full, tuple(outputs))


def _framework(value: object) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((package for package in packages if package in FRONT_ENDS), None)


def call(record: Record, inputs: Sequence[Any], group: Any, backend: str) -> tuple[Any, ...]:
    """Hand the call to its tensors' front end, which is imported only now."""
    if len(inputs) != record.nr_inputs:
        raise TypeError(f"{record.name} takes {record.nr_inputs} inputs, not {len(inputs)}")
    frameworks = {_framework(value) for value in inputs if not is_number(value)}
    if len(frameworks) != 1 or None in frameworks:
        kinds = ", ".join(type(value).__name__ for value in inputs)
        raise TypeError(
            f"{record.name} takes MegEngine tensors, PyTorch tensors or NumPy arrays, "
            f"all of one kind, but got {kinds}"
        )
    framework = str(frameworks.pop())
    backend = choice(
        "backend", backend, ("auto", "portable") if framework == "megengine" else ("auto",)
    )
    front_end = importlib.import_module(f"mge_syncbn.frontends.{FRONT_ENDS[framework]}")
    options = {"backend": backend} if framework == "megengine" else {}
    return front_end.call_subgraph(record, inputs, group, **options)  # type: ignore[no-any-return]
