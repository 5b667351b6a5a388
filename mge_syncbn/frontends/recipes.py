"""Make an operation again from its `Source.recipe` and its `path`, in any process."""

import functools
import json
from collections.abc import Sequence

from mge_syncbn.dsl.record import Record
from mge_syncbn.frontends.subgraphs import subgraph_operation
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.types import DType
from mge_syncbn.layer import layer_operation
from mge_syncbn.runtime.operation import Operation

parse_record = functools.lru_cache(maxsize=1024)(Record.parse)


def operation_from(recipe: str, path: Sequence[Sequence[Sequence[bool]]]) -> Operation:
    operation: Operation | None
    match json.loads(recipe):
        case ["layer", *arguments]:
            operation, _ = layer_operation(*arguments)
        case ["subgraph", text, ndim, channels, groups, is_synchronized, *inputs]:
            types = (each and (DType(each[0]), Extent(each[1])) for each in inputs)
            record = parse_record(text)
            operation, _ = subgraph_operation(
                record, ndim, channels, groups, is_synchronized, (), *types
            )
        case _:
            operation = None
    for wanted, given in path:
        derivative = operation and operation.derivative(tuple(wanted), tuple(given))
        operation = derivative.operation if derivative else None
    if operation is None:
        raise ValueError(f"this release of mge-syncbn knows no operation {recipe}")
    return operation
