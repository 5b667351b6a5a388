"""The layers, as MegEngine modules."""

from mge_syncbn.frontends.megengine.convert import (
    convert_sync_batchnorm,
    fusion_report,
    revert_sync_batchnorm,
)
from mge_syncbn.frontends.megengine.local_modules import (
    CrossMapLRN2d,
    GroupNorm,
    InstanceNorm,
    LocalResponseNorm,
)
from mge_syncbn.frontends.megengine.modules import (
    ABN,
    InPlaceABN,
    InPlaceABNSync,
    NaiveSyncBatchNorm,
    SyncBatchNorm,
)

__all__ = [
    "ABN",
    "CrossMapLRN2d",
    "GroupNorm",
    "InPlaceABN",
    "InPlaceABNSync",
    "InstanceNorm",
    "LocalResponseNorm",
    "NaiveSyncBatchNorm",
    "SyncBatchNorm",
    "convert_sync_batchnorm",
    "fusion_report",
    "revert_sync_batchnorm",
]
