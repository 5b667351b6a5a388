"""Where operations meet real tensors: allocation, streams, autograd and modules."""

from importlib import import_module

from mge_syncbn.comm.environment import launched_rank_count
from mge_syncbn.frontends.after_import import after_import

if launched_rank_count() is not None:
    after_import("megengine", lambda: import_module(f"{__name__}.megengine.cpu_ranks").install())
