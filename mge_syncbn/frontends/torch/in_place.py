"""What in-place ABN may do with its input: overwrite it, and forget it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mge_syncbn.frontends.torch import private
from mge_syncbn.frontends.torch.memory import is_channels_last, is_dense
from mge_syncbn.ir.interpreter import Array

# For each parameter: the last copy that arrived, the next one, and the event of its arrival.
_on_their_way = WeakIdKeyDictionary()
_overwritten = WeakIdKeyDictionary()  # for each storage, the layers that have written over it


@torch.library.custom_op("mge_syncbn::set_aside", mutates_args=())
def set_aside(x: Tensor) -> Tensor:
    """A copy that stays one. Inductor would drop a clone, and keep an input that is overwritten."""
    return x.clone()


set_aside.register_fake(lambda x: torch.empty_like(x))
set_aside.register_autograd(lambda ctx, gradient: gradient)


def may_overwrite(x: Tensor) -> bool:
    """Whether x is dense, and autograd would allow it and know of it."""
    if not is_dense(x, is_channels_last(x)):
        return False
    if not torch.compiler.is_dynamo_compiling() and x.is_inference():  # Dynamo cannot ask
        return torch.is_inference_mode_enabled()
    if not torch.is_grad_enabled():
        return not x.requires_grad  # reentrant checkpointing will read it again
    base = private.overwritable_base(x)
    return base is not None and not (base.is_leaf and base.requires_grad)


def note_overwrite(x: Tensor, caller: str) -> None:
    """A checkpoint that holds x would run the layer again on its own output. That is refused."""
    storage = x.untyped_storage()
    if not private.is_in_backward():
        _overwritten.setdefault(storage, set()).add(caller)
    elif caller in _overwritten.get(storage, ()):
        raise RuntimeError(
            "in-place ABN has overwritten the input of a checkpoint, which therefore cannot be "
            "run again: give the checkpoint the op before the layer too, or a clone of its input"
        )


def latest_values(parameter: Tensor) -> Array | None:
    """Without waiting for a GPU: there they are those of an earlier call, or None at first."""
    if parameter.is_cpu:
        return parameter.detach().double().numpy()
    return None if torch.cuda.is_current_stream_capturing() else values_in_transit(parameter)


def values_in_transit(parameter: Tensor) -> Array | None:
    arrived: Any
    arrived, copy, event = _on_their_way.get(parameter, (None, None, None))
    # A checkpoint must keep the same tensors when it is run again.
    if not private.is_in_backward() and (event is None or event.query()):
        arrived = None if copy is None else copy.double().numpy()
        copy = parameter.detach().to("cpu", non_blocking=True, copy=True)
        event = torch.cuda.current_stream(parameter.device).record_event()
        _on_their_way[parameter] = arrived, copy, event
    return arrived
