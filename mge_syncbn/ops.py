"""The op classes that a subgraph's `f` takes, besides operator strings."""

from mge_syncbn.dsl.dialect import (
    AllReduce,
    Broadcast,
    Concat,
    Dimshuffle,
    GetVarShape,
    Reduce,
    Reshape,
    Subtensor,
    TypeCvt,
    WhereGreater,
)

__all__ = [
    "AllReduce",
    "Broadcast",
    "Concat",
    "Dimshuffle",
    "GetVarShape",
    "Reduce",
    "Reshape",
    "Subtensor",
    "TypeCvt",
    "WhereGreater",
]
