"""A subgraph compiler that generates fused kernels for synchronized batch norm."""

from mge_syncbn.dsl.subgraph import Subgraph, subgraph, subgraph_fn
from mge_syncbn.frontends import dispatch as _dispatch
from mge_syncbn.ir.nodes import GraphError

Subgraph.runner = _dispatch.call

__all__ = ["GraphError", "Subgraph", "subgraph", "subgraph_fn"]
