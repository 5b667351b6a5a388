"""The layers, as MegEngine modules."""

from mge_syncbn.frontends.megengine.convert import convert_sync_batchnorm, revert_sync_batchnorm
from mge_syncbn.frontends.megengine.modules import (
    InPlaceABN,
    InPlaceABNSync,
    NaiveSyncBatchNorm,
    SyncBatchNorm,
)

__all__ = [
    "InPlaceABN",
    "InPlaceABNSync",
    "NaiveSyncBatchNorm",
    "SyncBatchNorm",
    "convert_sync_batchnorm",
    "revert_sync_batchnorm",
]
