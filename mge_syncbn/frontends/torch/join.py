"""Uneven inputs: under PyTorch's `Join`, a rank that has run out of data counts as empty.

Such a rank blocks in DistributedDataParallel's join hook, waiting for gradients that the others
cannot compute without its messages. So threads answer the exchanges meanwhile. They must start
before that hook, wherever `Join` lists it, which is why the hook is wrapped.
"""

import gc
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from mge_syncbn.frontends.torch.groups import live_group
from mge_syncbn.frontends.torch.modules import SyncBatchNorm
from mge_syncbn.frontends.torch.private import timeout_of
from mge_syncbn.frontends.torch.transports import OverTorch, transport_for


class _StandingIn(JoinHook):
    """DistributedDataParallel's `hook`, while this rank brings nothing to every exchange."""

    def __init__(self, hook: JoinHook, transports: list[OverTorch]) -> None:
        self._hook, self._transports = hook, transports
        self._threads: list[Future[None]] = []

    def _start(self) -> None:
        if self._transports and not self._threads:
            pool = ThreadPoolExecutor(len(self._transports), "mge-syncbn join")
            self._threads = [pool.submit(transport.stand_in) for transport in self._transports]
            pool.shutdown(wait=False)

    def main_hook(self) -> None:
        self._start()
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._start()  # a thread ends when all ranks stand in, so the last one must too
        for thread in self._threads:
            thread.result()
        self._hook.post_hook(is_last_joiner)


class _Layers(Joinable):
    """A model's synchronized layers. There is one for each wrapper, which keeps it.

    It refers back weakly: in a cycle the wrapper would outlive its process group, and PyTorch 2.11
    can hang when it frees such a wrapper.
    """

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        super().__init__()
        self._reference, self._is_listed = weakref.ref(wrapper), False
        wrapper.join_hook = self._hook_of_wrapper
        wrapper.register_forward_pre_hook(self._notify)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reference": self._wrapper}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_reference": weakref.ref(state["_reference"])}

    @property
    def _wrapper(self) -> DistributedDataParallel:
        if (wrapper := self._reference()) is None:
            raise RuntimeError("the model that was given to joinable no longer exists")
        return wrapper

    @property
    def join_device(self) -> torch.device:
        return self._wrapper.join_device

    @property
    def join_process_group(self) -> Any:
        return self._wrapper.join_process_group

    def join_hook(self, **options: Any) -> JoinHook:
        self._is_listed = True
        return _Leaving(self)

    def leave(self) -> None:
        self._is_listed = False

    def _notify(self, *_: Any) -> None:
        """`Join` needs this of whichever it lists first, and ignores it from the others."""
        if self._is_listed:
            Join.notify_join_context(self)

    def _hook_of_wrapper(self, **options: Any) -> JoinHook:
        wrapper = self._wrapper
        layers = (module for module in wrapper.modules() if isinstance(module, SyncBatchNorm))
        given = dict.fromkeys([wrapper.process_group, *(layer.process_group for layer in layers)])
        groups = dict.fromkeys(map(live_group, given))
        # Ranks meet to set transports up, so those in several groups keep to one order.
        ordered = sorted(filter(None, groups), key=dist.get_process_group_ranks)
        transports = [transport_for(group, self.join_device) for group in ordered]
        ready = [*filter(None, transports)]
        _make_twins(ready, wrapper.process_group, self.join_device)
        return _StandingIn(type(wrapper).join_hook(wrapper, **options), ready)


def _make_twins(transports: list[OverTorch], everyone: Any, device: torch.device) -> None:
    """A thread's messages need a group of their own, unless they go through a mailbox."""
    lacking = [each for each in transports if not (each.has_mailbox or each.has_twin)]
    own: dict[tuple[tuple[int, ...], str], OverTorch] = {
        (tuple(dist.get_process_group_ranks(each.group)), each.name): each for each in lacking
    }
    # All ranks of the world must make each group, in one order, or else only its members.
    needs: list[Any] = [[*own]] * everyone.size()
    if is_world := everyone.size() == dist.get_world_size():
        dist.all_gather_object(needs, [*own], everyone)
    patience, backend = timeout_of(everyone, device), dist.get_backend(everyone)
    for ranks, name in sorted({key for need in needs for key in need}):
        twin = dist.new_group([*ranks], patience, backend, use_local_synchronization=not is_world)
        if (ranks, name) in own:
            own[ranks, name].use_twin(twin)


class _Leaving(JoinHook):
    def __init__(self, layers: _Layers) -> None:
        self._layers = layers

    def post_hook(self, is_last_joiner: bool) -> None:
        self._layers.leave()


def _wrapper_of(model: nn.Module) -> DistributedDataParallel:
    found = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not found:  # a module does not know what wraps it
        wrappers = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
        found = [wrapper for wrapper in wrappers if model in wrapper.modules()]
    if len(found) != 1:
        raise TypeError(
            f"joinable needs a model with one DistributedDataParallel, and found {len(found)}: "
            "pass the wrapper that goes into Join"
        )
    return found[0]


def joinable(model: nn.Module) -> Joinable:
    """For `with Join([model, joinable(model)]):`, where `model` is a DistributedDataParallel."""
    wrapper = _wrapper_of(model)
    owner = wrapper.join_hook.__self__
    return owner if isinstance(owner, _Layers) else _Layers(wrapper)
