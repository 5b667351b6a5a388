"""Run an operation on PyTorch tensors, with its gradients of every order."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from mge_syncbn.codegen.abi import pack_arguments
from mge_syncbn.comm.protocol import Communicator
from mge_syncbn.frontends.call import BoundCall, picker
from mge_syncbn.frontends.torch.site import Site, element_count
from mge_syncbn.ir.types import Buffer, Extent
from mge_syncbn.runtime.operation import NO_HIGHER_ORDER, Operation, Shape, Step
from mge_syncbn.runtime.script import Script, slots

Group = Communicator[Tensor] | None

_KEPT_CHANGED = (
    "a tensor kept for backward has changed its size, dtype or device since the forward call: "
    "was the model cast or moved in between, or did a saved-tensor hook give back another tensor?"
)


def _in_memory(tensor: Tensor) -> Tensor:
    if tensor.data_ptr() or not tensor.numel():
        return tensor
    if tensor._is_zerotensor():  # some of autograd's zero gradients take no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    raise RuntimeError(
        f"a {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory for a kernel to "
        "use: it is fake, wraps other tensors, or its storage was freed"
    )


def _writable_copy(tensor: Tensor) -> Tensor:
    if torch._debug_has_internal_overlap(tensor) == 1:
        raise ValueError("running statistics whose channels share memory cannot be updated")
    return tensor.contiguous()


class Call(BoundCall[Site]):
    """`overwrites` maps outputs to the operands that they are written over."""

    def __init__(
        self,
        operation: Operation,
        site: Site,
        shapes: Sequence[Shape | None],
        channels: int,
        overwrites: Mapping[int, int] = MappingProxyType({}),
    ) -> None:
        super().__init__(operation, site, shapes, channels)
        start, self.is_in_place = operation.outputs.start, 0 in overwrites
        self._overwrites = {start + output: operand for output, operand in overwrites.items()}
        # Autograd is not told of running statistics, just as with the stock layer.
        self.returned = [
            k for k, has in enumerate(operation.has_gradient) if has or k not in overwrites
        ]
        self.pick_returned = picker([start + k for k in self.returned])
        self.run = self._write_run()

    def allocator(self, buffer: Buffer, shape: Shape | None = None) -> Callable[[], Tensor]:
        site = self.site
        like = torch.empty(0, dtype=getattr(torch, buffer.dtype.value), device=site.torch_device)
        if buffer.extent is Extent.FULL:
            return partial(like.new_empty_strided, site.shape, site.strides)
        return partial(like.new_empty, buffer.span.count(self.channels) if shape is None else shape)

    def _write_run(self) -> Callable[..., list[Tensor]]:
        """`run(group, *operands)` gives all the slots, without autograd."""
        operation, count = self.operation, len(self.operation.operands)
        script = Script(f"group, {slots(range(count), 'given{}')}channels={self.channels}")
        if operation.order:
            self._write_check_of_kept(script)
        strides, dense = script.constant(self.site.strides), script.constant(self.site.dense)
        for k, buffer in enumerate(operation.operands):
            if buffer.extent is Extent.FULL:
                value = f"given{k} if given{k}.stride() == {strides} else {dense}(given{k})"
            elif k in self._overwrites.values():
                copy = script.constant(_writable_copy)
                value = f"given{k} if given{k}.is_contiguous() else {copy}(given{k})"
            else:
                value = f"given{k}.contiguous()"
            # A lazily negated view holds the opposite numbers in memory.
            script.write(f"s{k} = {value}", f"if s{k}.is_neg(): s{k} = s{k}.resolve_neg()")
        operation.write_steps(script, partial(self._write_launch, script))
        for k in self._overwrites.values():
            script.write(f"if s{k} is not given{k}: given{k}.copy_(s{k})")
        made = slots(range(count, len(operation.slots)))
        script.write(f"return [{slots(range(count), 'given{}')}{made}]")
        return script.function()

    def _write_check_of_kept(self, script: Script) -> None:
        """Autograd notices neither an assignment to `.data` nor what a saved-tensor hook does."""
        site, faults = self.site, []
        for k, buffer in enumerate(self.operation.operands):
            size = element_count(buffer, site.shape, site.ranks) * buffer.dtype.bytes
            is_here = f"given{k}.is_{site.torch_device.type}"
            faults.append(f"given{k}.nbytes != {script.constant(size)} or not {is_here}")
        message = script.constant(_KEPT_CHANGED)
        script.write(f"if {' or '.join(faults) or False}: raise RuntimeError({message})")

    def _write_launch(self, script: Script, step: Step) -> None:
        site, device = self.site, self.site.device
        kernel, buffers = step.kernel(device, site.layout), self.operation.slots
        for k in step.writes:
            if k in self._overwrites:
                script.write(f"s{k} = s{self._overwrites[k]}")
            else:
                script.write(
                    f"s{k} = {script.constant(self.allocator(buffers[k], self.shapes[k]))}()"
                )
        spare = range(len(buffers), len(buffers) + len(kernel.workspace))
        for k, buffer in zip(spare, kernel.workspace, strict=True):
            script.write(f"s{k} = {script.constant(self.allocator(buffer))}()")

        passed = (*step.reads, *step.writes, *spare)
        arguments = pack_arguments(
            site.shape, site.ranks, device.workers, device.launcher, site.numbers
        )
        entry, pack, words, stream, in_memory, error = map(
            script.constant,
            (
                kernel.entry,
                struct.Struct(f"{len(passed)}P").pack,
                arguments,
                site.stream,
                _in_memory,
                device.error,
            ),
        )
        addresses = f"addresses = {slots(passed, 's{}.data_ptr()')}"
        script.write(
            addresses,
            "if 0 in addresses:",
            f"    {slots(passed)} = map({in_memory}, ({slots(passed)}))",
            f"    {addresses}",
            f"if status := {entry}({pack}(*addresses), {words}, {stream}()): raise {error}(status)",
        )

    def __call__(self, operands: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
        """The outputs, less the running statistics that it overwrites."""
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
            return _record(*operands, (self, group))
        return self.pick_returned(self.run(group, *operands))

    def zeros(self, output: int) -> Tensor:
        slot = self.operation.outputs.start + output
        return self.allocator(self.operation.slots[slot], self.shapes[slot])().zero_()


class _Differentiable(torch.autograd.Function):
    """Its arguments are the operands, then the call and its group."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Sequence[Tensor]:
        *operands, (call, group) = arguments
        filled, operation, tape = call.run(group, *operands), call.operation, None
        if operation.is_differentiable:
            tape = call.tapes[ctx.needs_input_grad]
            ctx.save_for_backward(*tape.keep(filled))
        ctx.forward_call = call, group, tape
        outputs = tuple(call.pick_returned(filled))
        if call.is_in_place:
            ctx.mark_dirty(outputs[0])
        if not (tape and tape.is_plain and len(outputs) == 1):
            ctx.set_materialize_grads(False)
            pairs = zip(call.returned, outputs, strict=True)
            ctx.mark_non_differentiable(*(y for k, y in pairs if not operation.has_gradient[k]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        call, group, tape = ctx.forward_call
        if tape is None:
            raise RuntimeError(NO_HIGHER_ORDER)
        if tape.is_plain and len(gradients) == 1:
            return tape.place((*tape.backward((*ctx.saved_tensors, *gradients), group), None))
        arrived = {k: g for k, g in zip(call.returned, gradients, strict=True) if g is not None}
        return tape.pull_back(
            ctx.saved_tensors, arrived, call.zeros, lambda backward, given: backward(given, group)
        )


# Function.apply's own Python only serves torch.func, under which no call gets this far.
_record = super(torch.autograd.Function, _Differentiable).apply
