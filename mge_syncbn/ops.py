"""The op classes that a subgraph's `f` takes, besides operator strings."""

from mge_syncbn.dsl.dialect import AllReduce, GetVarShape, Reduce, TypeCvt, WhereGreater

__all__ = ["AllReduce", "GetVarShape", "Reduce", "TypeCvt", "WhereGreater"]
