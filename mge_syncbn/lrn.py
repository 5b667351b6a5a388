"""Local response normalization across channels, as a subgraph."""

from functools import lru_cache
from numbers import Integral
from typing import Any

from mge_syncbn.dsl.dialect import ChannelWindow
from mge_syncbn.dsl.subgraph import Subgraph, subgraph

USUAL_BETA = 0.75


def check_window(size: Any) -> int:
    if not isinstance(size, Integral) or not 0 < int(size) < 2**31:
        raise ValueError(f"the window must be a positive number of channels, not {size!r}")
    return int(size)


@lru_cache(maxsize=64)
def local_response_norm(size: int, has_usual_beta: bool) -> Subgraph:
    """x / (k + alpha Σ x²) ** beta. An even window has its odd channel before the centre."""

    @subgraph("LocalResponseNorm", "float32", None, 4)
    def body(inputs: Any, f: Any, c: Any) -> Any:
        x, k, alpha, beta = inputs
        base = f(ChannelWindow(size // 2, (size - 1) // 2), x * x) * alpha + k
        if has_usual_beta:  # two roots take far less time than a logarithm and an exponential
            root = f("sqrt", base)
            return (x / (root * f("sqrt", root)),), (True,)
        return (x * f("exp", f("log", base) * -beta),), (True,)

    return body
