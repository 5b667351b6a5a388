"""The layers and the functional, for PyTorch."""

from typing import Any

from torch import Tensor

from mge_syncbn.frontends.torch.abn import (
    active_group,
    inplace_abn,
    inplace_abn_sync,
    set_active_group,
)
from mge_syncbn.frontends.torch.convert import (
    convert_sync_batchnorm,
    fusion_report,
    revert_sync_batchnorm,
)
from mge_syncbn.frontends.torch.join import joinable
from mge_syncbn.frontends.torch.layer import normalize
from mge_syncbn.frontends.torch.local_modules import (
    CrossMapLRN2d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LocalResponseNorm,
)
from mge_syncbn.frontends.torch.modules import (
    ABN,
    InPlaceABN,
    InPlaceABNSync,
    NaiveSyncBatchNorm,
    SyncBatchNorm,
)
from mge_syncbn.layer import Options

__all__ = [
    "ABN",
    "CrossMapLRN2d",
    "GroupNorm",
    "InPlaceABN",
    "InPlaceABNSync",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LocalResponseNorm",
    "NaiveSyncBatchNorm",
    "SyncBatchNorm",
    "active_group",
    "convert_sync_batchnorm",
    "fusion_report",
    "inplace_abn",
    "inplace_abn_sync",
    "joinable",
    "revert_sync_batchnorm",
    "set_active_group",
    "sync_batch_norm",
]


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    process_group: Any = None,
    *,
    activation: str | None = None,
    activation_param: float | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`activation(norm(input) + residual)`, with statistics over `process_group` in training.

    Training also updates the running statistics, in which `momentum` weighs the new batch.
    With a bool `mask`, only the positions where it is true count for the statistics.
    """
    options = Options(
        training, momentum, eps, "additive", activation, activation_param, momentum_weighs_new=True
    )
    return normalize(
        input,
        residual,
        weight,
        bias,
        running_mean,
        running_var,
        None,
        options,
        process_group,
        mask=mask,
    )
