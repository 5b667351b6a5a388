"""Local response normalization across channels, as a subgraph."""

from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from mge_syncbn.dsl.dialect import ChannelWindow
from mge_syncbn.dsl.subgraph import Subgraph, subgraph


def check_settings(size: Any, k: Any, alpha: Any, beta: Any) -> None:
    if not isinstance(size, Integral) or not 0 < int(size) < 2**31:
        raise ValueError(f"the window must be a positive number of channels, not {size!r}")
    for name, value in {"k": k, "alpha": alpha, "beta": beta}.items():
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def power_for(k: float, alpha: float, beta: float) -> str:
    """The quickest way to raise to `beta` that is right for every base that can arise."""
    is_positive = k > 0 and alpha >= 0
    if beta == 0.75:
        return "roots"
    return "logarithm" if is_positive else "general"


@lru_cache(maxsize=64)
def local_response_norm(size: int, power: str) -> Subgraph:
    """x / (k + alpha Σ x²) ** beta. An even window has its odd channel before the centre."""

    @subgraph("LocalResponseNorm", "float32", None, 4)
    def body(inputs: Any, f: Any, c: Any) -> Any:
        x, k, alpha, beta = inputs
        base = f(ChannelWindow(size // 2, (size - 1) // 2), x * x) * alpha + k
        if power == "roots":
            root = f("sqrt", base)
            return (x / (root * f("sqrt", root)),), (True,)
        if power == "general":
            return (x / base**beta,), (True,)
        return (x * f("exp", f("log", base) * -beta),), (True,)

    return body
