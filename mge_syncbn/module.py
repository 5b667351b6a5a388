"""The layers, as MegEngine modules."""

from mge_syncbn.frontends.megengine.modules import (
    InPlaceABN,
    InPlaceABNSync,
    NaiveSyncBatchNorm,
    SyncBatchNorm,
)

__all__ = ["InPlaceABN", "InPlaceABNSync", "NaiveSyncBatchNorm", "SyncBatchNorm"]
