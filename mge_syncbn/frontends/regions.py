"""Run a body that is not one graph: its regions as subgraphs, and the actions between them."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mge_syncbn.dsl.cutting import TensorType, cut
from mge_syncbn.dsl.record import Record
from mge_syncbn.dsl.shapes import NUMPY_ACTIONS
from mge_syncbn.ir.interpreter import convert
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.ir.types import DType


def _is_mask(x: Any) -> bool:
    return DType.of(x.dtype, may_be_mask=True) is DType.BOOL


class Framework(NamedTuple):
    shape_of: Callable[[Any], Sequence[int]]
    constant: Callable[[Any, DType, Any], Any]  # from numbers, beside a tensor
    actions: Mapping[str, Callable[..., Any]]
    to_int32: Callable[[Any], Any] = lambda x: x.astype("int32")

    def _type(self, record: Record, x: Any) -> TensorType:
        if not _is_mask(x):
            return tuple(self.shape_of(x)), DType.of(x.dtype)
        if record.follows_megengine:
            raise TypeError(f"{record.name}: subgraph_fn takes no bool: cast it, or use subgraph")
        return tuple(self.shape_of(x)), DType.INT32

    def _counted(self, x: Any) -> Any:
        """A mask stays bool while it is only moved, since no other full-size integers fuse."""
        return self.to_int32(x) if _is_mask(x) else x

    def run(
        self, record: Record, inputs: Sequence[Any], call: Callable[..., Sequence[Any]]
    ) -> tuple[Any, ...]:
        """`call(record, inputs)` runs a region."""
        types = tuple(None if isinstance(x, Real) else self._type(record, x) for x in inputs)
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
                if action in ("concat", "elemwise", "reduce"):
                    operands = [*map(self._counted, operands)]
                slots.append(self.actions[action](setting, *operands))
            else:
                raise GraphError(
                    f"{record.name}: only MegEngine's tensors can run the {action} op {setting}"
                )
        return tuple(self._counted(slots[slot]) for slot in outputs)


run_regions = Framework(
    np.shape,
    lambda numbers, dtype, _: convert(numbers, dtype),
    NUMPY_ACTIONS | {"detach": lambda _, x: x},
).run
