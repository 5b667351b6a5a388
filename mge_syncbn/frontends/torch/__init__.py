"""The front end for PyTorch."""

# A stored program may be loaded after any import of the package's PyTorch face.
from mge_syncbn.frontends.torch import layer, stored_ops, subgraphs

__all__ = ["layer", "stored_ops", "subgraphs"]
