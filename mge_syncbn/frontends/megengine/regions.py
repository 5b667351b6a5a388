"""What MegEngine does between the regions of a subgraph, ops that have no kernel included."""

import megengine.functional as F
from megengine import Tensor
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops import builtin

from mge_syncbn.dsl.shapes import NUMPY_ACTIONS
from mge_syncbn.frontends.megengine.tensors import describe, engine_dtype
from mge_syncbn.frontends.regions import Framework

run_regions = Framework(
    lambda x: describe(x)[0],
    lambda numbers, dtype, like: Tensor(numbers, dtype=engine_dtype(dtype), device=like.device),
    {
        **NUMPY_ACTIONS,
        "broadcast": lambda shape, x: F.broadcast_to(x, shape),
        "concat": lambda axis, *parts: F.concat(parts, axis),
        "detach": lambda _, x: x.detach(),
        "elemwise": lambda mode, *operands: apply(builtin.Elemwise(mode=mode), *operands)[0],
        "reduce": lambda how, x: apply(builtin.Reduce(mode=how[0], axis=how[1]), x)[0],
    },
).run
