"""`megengine.functional.sync_batch_norm`, on fused kernels."""

from megengine import Tensor
from megengine.distributed import WORLD
from megengine.traced_module import wrap

from mge_syncbn.frontends.megengine.groups import AnyGroup
from mge_syncbn.frontends.megengine.layer import normalize
from mge_syncbn.layer import Options

__all__ = ["sync_batch_norm"]


@wrap  # a traced module records the call, not what it does
def sync_batch_norm(
    inp: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.9,
    eps: float = 1e-5,
    eps_mode: str = "additive",
    group: AnyGroup = WORLD,
    *,
    activation: str | None = None,
    activation_param: float | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`activation(norm(inp) + residual)`, with statistics over all ranks of `group` in training.

    Training also updates the running statistics, in which `momentum` weighs the old value.
    With a bool `mask`, only the positions where it is true count for the statistics.
    `backend="portable"` runs the same graphs on MegEngine's own ops.
    """
    options = Options(training, momentum, eps, eps_mode, activation, activation_param)
    return normalize(
        inp, residual, weight, bias, running_mean, running_var, options, group, backend, mask=mask
    )
