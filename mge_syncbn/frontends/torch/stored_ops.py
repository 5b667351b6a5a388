"""The ops that programs exported by release 0.1.0 hold, in terms of today's."""

from typing import Any

import torch
from torch import Tensor

from mge_syncbn.frontends.torch import graph_ops
from mge_syncbn.variants import BATCH_NORM

_MOST_RESULTS = 8  # y, three new statistics, and four packs that programs take out and never use


def _batch_norm(*arguments: Any) -> list[Tensor]:
    """It changes no argument: the program itself copies the new statistics."""
    x, residual, weight, bias, mean, var, _, count, _, group, ranks, *options = arguments
    count, mean, var = (None if old is None else old.clone() for old in (count, mean, var))
    is_training, is_invertible = options[0], options[7]
    tensors = (x.clone() if is_invertible else x, residual, None, weight, bias, mean, var, count)
    y = torch.ops.mge_syncbn.layer(*tensors, *options, BATCH_NORM, 1, group, ranks, None, None, "")
    results = [y, *(new for new in (count, mean, var) if is_training and new is not None)]
    return results + [x.new_empty(0) for _ in range(_MOST_RESULTS - len(results))]


for _name in ("batch_norm", "sync_batch_norm"):
    graph_ops.define(
        f"{_name}(Tensor? x_, Tensor? residual_, Tensor? weight_, Tensor? bias_, "
        "Tensor? running_mean_, Tensor? running_var_, Tensor? momentum_, Tensor? count_, "
        "bool is_channels_last, str? group, int ranks, bool training, float? momentum, float eps, "
        "str eps_mode, str? activation, float? activation_param, str? stats_mode, "
        "bool is_invertible, bool momentum_weighs_new, int? num_features) -> Tensor[]",
        _batch_norm,
    )
