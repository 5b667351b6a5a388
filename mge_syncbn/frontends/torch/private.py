"""Every private name of PyTorch's that the front end uses, and why nothing public will do."""

import functools
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.distributed import distributed_c10d
from torch.nn.modules import batchnorm
from torch.nn.modules import module as modules

# A kernel that is given addresses bypasses whatever watches PyTorch's ops. Only an op would learn
# of a watcher in public, and going through one doubles the time of a small layer.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_in_transform = torch._C._are_functorch_transforms_active


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_profiling() -> bool:
    """Naming a call for the profiler takes longer than a small layer, even with no profiler."""
    return bool(profiler._is_profiler_enabled)


def current_stream(device: torch.device) -> int:
    """Its handle. The public way builds a `Stream`, which takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_in_backward() -> bool:
    """Checkpointing tells no layer that it is being run again, and autograd tells nobody this."""
    return bool(torch._C._current_graph_task_id() != -1)


# `is_grads_batched` hides an axis in what seems to be a plain tensor.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def overwritable_base(view: Tensor) -> Tensor | None:
    """The tensor that `view` views, itself if none, or None if autograd would refuse a write.

    In public, autograd says so only after the write.
    """
    if view._base is None:
        return view
    if torch.compiler.is_dynamo_compiling():  # which cannot ask further
        return view._base
    creation = torch._C._autograd._get_creation_meta(view)
    return view._base if creation == torch._C._autograd.CreationMeta.DEFAULT else None


def live_groups() -> Iterable[Any]:
    """Pickles and graphs can only name a process group, and no public call finds one."""
    return distributed_c10d._world.pg_map


def timeout_of(group: Any, device: torch.device) -> timedelta:
    """A group's timeout can be set, but not read."""
    return group._get_backend(device).options._timeout


# Tools find batch norms by these classes, and no public class is common to them all.
NormBase, BatchNormBase = batchnorm._NormBase, batchnorm._BatchNorm
LazyNormBase = batchnorm._LazyNormBase

# DataParallel copies a module's attributes in this method, a bound `forward` included.
REPLICATE = "_replicate_for_data_parallel"


def has_hooks(module: nn.Module) -> bool:
    """Hooks can be registered in public, but not listed. `Module.compile` counts as one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or module._compiled_call_impl is not None
    )


def is_child(module: nn.Module, name: str, value: Any) -> bool:
    """PyTorch 2.11 cannot trace `isinstance` on all that an attribute may hold."""
    return name in module._modules


@functools.cache
def let_ddp_take(ours: type) -> None:
    """DistributedDataParallel refuses any `nn.SyncBatchNorm` on a CPU, and has no option not to.

    A converted one is still of that class, so the check is told to pass over it.
    """
    ddp = nn.parallel.DistributedDataParallel
    check = ddp._passing_sync_batchnorm_handle

    def check_the_others(self: Any, model: nn.Module) -> None:
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, ours):
                check(self, layer)

    ddp._passing_sync_batchnorm_handle = check_the_others
