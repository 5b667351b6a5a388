"""A user's subgraph, specialised to the tensors of one call. Every front end shares this."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from mge_syncbn.codegen.jit import compiling
from mge_syncbn.dsl.classify import classify, full_shape
from mge_syncbn.dsl.dialect import AllReduce
from mge_syncbn.dsl.instantiate import Context, Shape, Typed, instantiate
from mge_syncbn.dsl.record import Record, located
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.nodes import Node, number, read
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.layer import Description
from mge_syncbn.runtime.operation import Operation, Source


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


def numbers_among(inputs: Sequence[Any]) -> list[float]:
    return [float(value) for value in inputs if is_number(value)]


def communicates(record: Record) -> bool:
    return any(isinstance(var.op, AllReduce) for var in record.values)


def _sizes(shape: Shape, full: tuple[int, ...], groups: int) -> tuple[int, ...]:
    return tuple(n.attr.count(full, groups) if isinstance(n, Node) else n for n in shape)


def _typed(buffer: Buffer) -> Typed:
    """A mask counts as 0 and 1."""
    return Typed(read(buffer), DType.INT32 if buffer.dtype is DType.BOOL else buffer.dtype)


_Outputs = tuple[tuple[Shape, DType | None], ...]


# Equal graphs share one operation, so that a body's code serves every width.
_shared_operation = lru_cache(maxsize=1024)(Operation)


@lru_cache(maxsize=1024)
def subgraph_operation(
    record: Record,
    ndim: int,
    channels: int,
    groups: int,
    is_synchronized: bool,
    absent_dtypes: tuple[DType, ...],
    *types: tuple[DType, Extent] | None,
) -> tuple[Operation | None, _Outputs]:
    """`types` has None for a number. Outputs of a dtype that a framework lacks become float32."""
    with compiling:
        context = Context(ndim, channels, is_synchronized, groups)
        buffers = {k: Buffer(f"in{k}", *each) for k, each in enumerate(types) if each}
        numbers = (Typed(number(k), record.dtype) for k in range(len(types)))
        typed = [_typed(buffers[k]) if k in buffers else next(numbers) for k in range(len(types))]
        stores = []
        outputs: list[tuple[Shape, DType | None]] = []
        for index, (value, dtype) in enumerate(instantiate(record, typed, context)):
            if dtype in absent_dtypes:
                dtype = DType.FLOAT32 if dtype.is_float else DType.INT32
            if isinstance(value, Node):
                has_gradient = record.have_gradient[index] and dtype.is_float
                buffer = Buffer(f"out{index}", dtype, value.extent)
                stores.append(write(buffer, value, has_gradient))
                outputs.append((context.shape_of(value.extent), None))
            else:
                outputs.append((value, dtype))
        if not stores:
            return None, tuple(outputs)
        graph = Graph(record.name, tuple(buffers.values()), tuple(stores))
        named = (each and (each[0], each[1].value) for each in types)
        recipe = ["subgraph", record.text, ndim, channels, groups, is_synchronized, *named]
        subject = ", ".join([record.name, *dict.fromkeys(b.dtype for b in buffers.values())])
        source = Source(json.dumps(recipe), subject, detail=record.text)
        with located(record.name, record.line):
            return _shared_operation(graph, source), tuple(outputs)


def specialise_anew(
    record: Record,
    inputs: Sequence[Description | None],
    is_synchronized: bool,
    absent_dtypes: tuple[DType, ...] = (),
    groups: int = 1,
) -> Specialised:
    """`inputs` has None for a number."""
    tensors = {index: tensor for index, tensor in enumerate(inputs) if tensor is not None}
    if len(devices := dict.fromkeys(device for _, _, device in tensors.values())) > 1:
        raise ValueError(f"{record.name}: inputs are on several devices: {list(devices)}")
    shapes = {index: tuple(shape) for index, (shape, _, _) in tensors.items()}
    dtypes = {index: DType.of(dtype, may_be_mask=True) for index, (_, dtype, _) in tensors.items()}
    full = full_shape(record, shapes)
    extents = classify(record, shapes, dtypes, full, groups)
    types = ((dtypes[k], extents[k]) if k in tensors else None for k in range(len(inputs)))
    operation, outputs = subgraph_operation(
        record, len(full), int(full[1]), groups, is_synchronized, absent_dtypes, *types
    )
    first_axis = -1 if all(len(shape) <= 1 for shape in shapes.values()) else 0
    sized = (
        (_sizes(shape, full, groups)[0 if dtype else first_axis :], dtype)
        for shape, dtype in outputs
    )
    return Specialised(operation, full, tuple(sized))


# Reading the shapes takes longer than a small call's kernels. Symbolic sizes cannot be keys.
specialise = lru_cache(maxsize=256)(specialise_anew)
