"""The op classes that a subgraph's `f` takes, besides operator strings."""

from mge_syncbn.dsl.dialect import (
    MEMBERS,
    AllReduce,
    Broadcast,
    ChannelWindow,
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
    "MEMBERS",
    "AllReduce",
    "Broadcast",
    "ChannelWindow",
    "Concat",
    "Dimshuffle",
    "GetVarShape",
    "Reduce",
    "Reshape",
    "Subtensor",
    "TypeCvt",
    "WhereGreater",
]
