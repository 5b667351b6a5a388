"""Run a body that is not one graph: its regions as subgraphs, and the actions between them."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mge_syncbn.dsl.cutting import cut
from mge_syncbn.dsl.record import Record
from mge_syncbn.dsl.shapes import NUMPY_ACTIONS
from mge_syncbn.ir.interpreter import convert
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import DType


class Framework(NamedTuple):
    shape_of: Callable[[Any], Sequence[int]]
    constant: Callable[[Any, DType, Any], Any]  # from numbers, beside a tensor
    actions: Mapping[str, Callable[..., Any]]

    def run(
        self, record: Record, inputs: Sequence[Any], call: Callable[..., Sequence[Any]]
    ) -> tuple[Any, ...]:
        """`call(record, inputs)` runs a region."""
        types = tuple(
            None if isinstance(x, Real) else (tuple(self.shape_of(x)), DType.of(x.dtype))
            for x in inputs
        )
        steps, outputs = cut(record, types)
        slots, like = list(inputs), next(x for x in inputs if not isinstance(x, Real))
        for action, setting, reads in steps:
            operands = [slots[slot] for slot in reads]
            if action == "subgraph":
                slots += call(setting, operands)
            elif action == "number":
                slots.append(setting)
            elif action == "constant":
                slots.append(self.constant(operands[0], setting, like))
            elif action == "view":
                (x,) = operands
                slots.append(x if tuple(self.shape_of(x)) == setting else x.reshape(setting))
            elif action in self.actions:
                slots.append(self.actions[action](setting, *operands))
            else:
                raise GraphError(
                    f"{record.name}: only MegEngine's tensors can run the {action} op {setting}"
                )
        return tuple(slots[slot] for slot in outputs)


run_regions = Framework(
    np.shape,
    lambda numbers, dtype, _: convert(numbers, dtype),
    NUMPY_ACTIONS | {"detach": lambda _, x: x},
).run
