"""What PyTorch does between the regions of a subgraph."""

import torch

from mge_syncbn.dsl.shapes import NUMPY_ACTIONS
from mge_syncbn.frontends.regions import Framework

_TORCH = Framework(
    lambda x: x.shape,
    lambda numbers, dtype, like: like.new_tensor(numbers, dtype=getattr(torch, dtype.value)),
    {
        **NUMPY_ACTIONS,
        "broadcast": lambda shape, x: x.expand(shape).contiguous(),
        "permute": lambda order, x: x.permute(order),
        "concat": lambda axis, *parts: torch.cat(parts, axis),
        "detach": lambda _, x: x.detach(),
    },
    torch.Tensor.int,
)
run_regions = torch.compiler.disable(_TORCH.run)  # the cut depends on the sizes
