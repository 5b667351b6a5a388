"""Small cases with their right values, reduced from bug reports on other implementations.

    for name, case in cases(ranks=2).items():
        check(case, rank, run(case, rank))    # each front end's tests write their own `run`

`run` makes a one-channel layer with default settings, gives it `case.state`, and sends
`case.x(rank)` forward and `case.dy(rank)` backward. Cases about one framework's own arguments
(freeze, momentum, buffer shapes) and about conversion are among that framework's tests.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.reference import relative_error, sync_batch_norm

INITIAL_STATE = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
UNCHANGED = (0, 1)


class Observed(NamedTuple):
    """One rank's results, as NumPy arrays of any shape. `dx` is None if x needed no gradient."""

    y: np.ndarray
    dx: np.ndarray | None
    dweight: np.ndarray
    dbias: np.ndarray
    running_mean: np.ndarray
    running_var: np.ndarray


@dataclass(frozen=True)
class Case:
    shards: tuple  # each rank's values
    y: tuple | None = None  # each rank's, as are the values below where they are given
    running: tuple | None = None  # mean and variance afterwards, on every rank
    layer: str = "SyncBatchNorm"
    options: dict = field(default_factory=dict)  # keywords that both frameworks' layers take
    state: dict = field(default_factory=lambda: INITIAL_STATE)
    training: bool = True
    dtype: str = "float32"  # of x; the layer stays float32
    constant_on: tuple = ()  # the ranks whose x needs no gradient
    idle: tuple = ()  # the ranks that do not call the layer
    is_recoverable: bool = True  # if not, the output has lost x, and gradients need only be finite

    def x(self, rank):
        return np.array(self.shards[rank], self.dtype).reshape(-1, 1)

    def dy(self, rank):
        count = len(self.shards[rank])
        return np.cos(np.arange(count) + rank).astype(self.dtype).reshape(-1, 1)


UNEVEN = ([0], [4, 4, 4])
NAIVE, ABN = "NaiveSyncBatchNorm", "InPlaceABNSync"
TRAINED = {"weight": -0.0059, "bias": 0.1408, "running_mean": 13.97, "running_var": 313.7588}

CASES = {
    "large mean": Case(
        ([1000, 1000.3],), ([-0.999778, 0.999778],), (100.015, 0.9 + 0.2 * 0.0224982)
    ),
    "overflow": Case(([1, np.inf],), ([np.nan, np.nan],), UNCHANGED),
    "more values than float16 counts": Case(
        ([1, 3] * 65536,), ([-1, 1] * 65536,), (0.2, 0.9 + 0.1 * 131072 / 131071), dtype="float16"
    ),
    "x needs no gradient": Case(([1, 3, 8],), constant_on=(0,)),
    "eval": Case(([-9.333],), ([0.148562],), (13.97, 313.7588), state=TRAINED, training=False),
    "in-place eval scales by |w|": Case(
        ([-9.333],),
        ([0.133025],),
        layer=ABN,
        options={"activation": "identity"},
        state=TRAINED,
        training=False,
    ),
    "in-place with zero weight": Case(
        ([1, 3, 8],), layer=ABN, state=INITIAL_STATE | {"weight": 0}, is_recoverable=False
    ),
    "in-place with saturated ELU": Case(
        ([1, 3, 8],),
        layer=ABN,
        options={"activation": "elu", "activation_param": 1.0},
        state=INITIAL_STATE | {"weight": 30},
        is_recoverable=False,
    ),
    "uneven": Case(UNEVEN, ([-1.732048], [0.577349] * 3), (0.3, 1.3)),
    "naive by batch size": Case(UNEVEN, None, (0.3, 1.2), NAIVE, {"stats_mode": "N"}),
    "naive by rank": Case(UNEVEN, None, (0.2, 1.3), NAIVE, {"stats_mode": ""}),
    "one value each": Case(([1], [3]), ([-0.999995], [0.999995]), (0.2, 1.1)),
    "one empty rank": Case(([], [1, 3]), ([], [-0.999995, 0.999995]), (0.2, 1.1)),
    "all ranks empty": Case(([], []), ([], []), UNCHANGED),
    "eval on one rank": Case(([1, 3], []), ([0.999995, 2.999985], []), training=False, idle=(1,)),
    "x needs no gradient on one rank": Case(([1, 3], [8, 2]), constant_on=(0,)),
    "x needs no gradient on any rank": Case(([1, 3], [8, 2]), constant_on=(0, 1)),
}


def cases(ranks):
    return {name: case for name, case in CASES.items() if len(case.shards) == ranks}


def check(case, rank, observed):
    """Hold one rank's results to the case's own values, and all the rest to the reference."""
    ranks = range(len(case.shards))
    is_invertible = case.layer == ABN
    expected = sync_batch_norm(
        [case.x(k) for k in ranks],
        **case.state,
        dys=[case.dy(k) for k in ranks],
        training=case.training,
        is_invertible=is_invertible,
        **({"activation": "leaky_relu"} if is_invertible else {}) | case.options,
    )[rank]._asdict()
    if case.y is not None:
        expected["y"] = case.y[rank]
    if case.running is not None:
        expected["running_mean"], expected["running_var"] = case.running

    assert (observed.dx is None) == (rank in case.constant_on)
    for name, actual in observed._asdict().items():
        if actual is None:
            continue
        actual, right = np.ravel(actual), np.ravel(expected[name])
        if name.startswith("d") and not case.is_recoverable:
            assert np.isfinite(actual).all(), f"{name} is {actual}"
        elif not np.isfinite(right).all():
            assert not np.isfinite(actual).any(), f"{name} is {actual}"
        else:
            is_half = case.dtype == "float16" and not name.startswith("running")
            floor = 1 if name.startswith("d") else 0  # gradients are differences of terms near 1
            error = relative_error(actual, right, floor)
            assert error <= (1e-3 if is_half else 4e-6), f"{name} is {actual}, not {right}"
