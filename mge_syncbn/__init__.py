"""A subgraph compiler that generates fused kernels for synchronized batch norm."""

from mge_syncbn.dsl.subgraph import Subgraph, subgraph
from mge_syncbn.frontends import subgraphs as _subgraphs
from mge_syncbn.ir.nodes import GraphError

Subgraph.runner = _subgraphs.call

__all__ = ["GraphError", "Subgraph", "subgraph"]
