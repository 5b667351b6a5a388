"""The functions of mapillary's `inplace_abn` package."""

import functools
import weakref
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist

from mge_syncbn.frontends.torch.layer import normalize
from mge_syncbn.layer import ALONE, Options


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: Any = None,
) -> Tensor:
    """What `InPlaceABNSync` computes."""
    options = Options(training, momentum, eps, "additive", activation, activation_param)
    options = options._replace(is_invertible=True, momentum_weighs_new=True)
    return normalize(x, None, weight, bias, running_mean, running_var, None, options, group)


def inplace_abn(*args: Any, **kwargs: Any) -> Tensor:
    """`inplace_abn_sync` with this rank's statistics alone, and no `group`."""
    return functools.partial(inplace_abn_sync, group=ALONE)(*args, **kwargs)


# For each world, by ranks. A strong reference would keep a destroyed world's threads and sockets.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def _group_of(world: Any, ranks: tuple[int, ...]) -> Any:
    if len(ranks) == world.size():
        return world
    if ranks not in (made := _groups.setdefault(world, {})):
        made[ranks] = dist.new_group(list(ranks))
    return made[ranks]


def active_group(active: bool) -> Any:
    """The group of the ranks that say True, or None if none does. Every rank must call this."""
    answers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(answers, bool(active))
    ranks = tuple(rank for rank, is_active in enumerate(answers) if is_active)
    return _group_of(dist.group.WORLD, ranks) if ranks else None


def set_active_group(module: nn.Module, group: Any) -> None:
    """Give `group` to every layer in `module` that has a `set_group` method."""
    for layer in module.modules():
        if hasattr(layer, "set_group"):
            layer.set_group(group)
