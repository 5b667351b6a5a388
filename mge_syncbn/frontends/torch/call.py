"""Run an operation on PyTorch tensors, with its gradients of every order.

A small layer costs more here than in its kernels, so all that a call can know is worked out once.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mge_syncbn.codegen.abi import pack_arguments
from mge_syncbn.comm.protocol import Communicator
from mge_syncbn.frontends.torch.site import Site, dense_strides
from mge_syncbn.ir.types import Buffer, Extent
from mge_syncbn.runtime.operation import NO_HIGHER_ORDER, Derivative, Operation, Shape, Step

Group = Communicator[Tensor] | None


class _Launch(NamedTuple):
    entry: Callable[[bytes, bytes, int], int]
    pack_addresses: Callable[..., bytes]
    outputs: list[tuple[int, Callable[[], Tensor]]]  # each slot, and how to allocate it
    workspace: list[Callable[[], Tensor]]


def _in_memory(tensor: Tensor) -> Tensor:
    if tensor.data_ptr() or not tensor.numel():
        return tensor
    if tensor._is_zerotensor():  # some of autograd's zero gradients take no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    raise RuntimeError(
        f"a {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory for a kernel to "
        "use: it is fake, wraps other tensors, or its storage was freed"
    )


class Call:
    """An operation at a site. `shapes` are those of its operands and outputs; packs have None."""

    def __init__(self, operation: Operation, site: Site, shapes: Sequence[Shape | None]) -> None:
        self.operation, self.site = operation, site
        self.shapes = [*shapes, *[None] * (len(operation.slots) - len(shapes))]
        self._strides = list(map(self._dense_strides, operation.operands, self.shapes))
        device = site.device
        self._arguments = pack_arguments(
            site.shape, site.ranks, device.workers, device.launcher, site.numbers
        )
        self._launches = {step: self._prepare(step) for step in operation.steps if step.segment}
        self._backward_calls: dict[Derivative, Call] = {}

    def _dense_strides(self, buffer: Buffer, shape: Shape | None) -> Shape:
        if buffer.extent is Extent.FULL:
            return self.site.strides
        return (1,) if shape is None else dense_strides(shape, is_last=False)

    def _allocator(self, buffer: Buffer, shape: Shape | None = None) -> Callable[[], Tensor]:
        site = self.site
        like = torch.empty(0, dtype=getattr(torch, buffer.dtype.value), device=site.torch_device)
        if buffer.extent is Extent.FULL:
            return partial(like.new_empty_strided, site.shape, site.strides)
        return partial(like.new_empty, buffer.span.count(site.shape[1]) if shape is None else shape)

    def _prepare(self, step: Step) -> _Launch:
        kernel, slots = step.kernel(self.site.device, self.site.layout), self.operation.slots
        count = len(step.reads) + len(step.writes) + len(kernel.workspace)
        return _Launch(
            kernel.entry,
            struct.Struct(f"{count}P").pack,
            [(slot, self._allocator(slots[slot], self.shapes[slot])) for slot in step.writes],
            [self._allocator(buffer) for buffer in kernel.workspace],
        )

    def _launch(self, step: Step, slots: list[Any]) -> Sequence[Tensor]:
        entry, pack_addresses, outputs, workspace = self._launches[step]
        tensors = [*map(slots.__getitem__, step.reads)]
        for slot, allocate in outputs:
            if slots[slot] is None:
                slots[slot] = allocate()
            tensors.append(slots[slot])
        for allocate in workspace:
            tensors.append(allocate())
        addresses = [*map(Tensor.data_ptr, tensors)]
        if 0 in addresses:
            tensors = [*map(_in_memory, tensors)]
            addresses = [*map(Tensor.data_ptr, tensors)]
        if status := entry(pack_addresses(*addresses), self._arguments, self.site.stream()):
            raise self.site.device.error(status)
        return ()  # the slots are filled already

    def run(
        self, operands: Sequence[Tensor], group: Group, into: Sequence[Tensor | None] = ()
    ) -> list[Tensor]:
        """All the slots, without autograd. Outputs go `into` the given dense tensors, if any."""
        site, dense = self.site, operands
        if [*map(Tensor.stride, operands)] != self._strides:
            dense = [
                site.dense(tensor) if buffer.extent is Extent.FULL else tensor.contiguous()
                for tensor, buffer in zip(operands, self.operation.operands, strict=True)
            ]
        slots = self.operation.run([*dense, *into], self._launch, group, site.shape[1])
        slots[: len(operands)] = operands
        return slots

    def __call__(
        self, operands: Sequence[Tensor], group: Group, into: Sequence[Tensor | None] = ()
    ) -> Sequence[Tensor]:
        """The outputs, less those after the first that go `into` a tensor."""
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
            return _record((self, group, into), *operands)
        return self.run(operands, group, into)[self.operation.outputs]

    def backward_call(self, derivative: Derivative) -> Call:
        if derivative not in self._backward_calls:
            shapes = self.operation.backward_shapes(derivative, self.shapes, self.site.shape[1])
            self._backward_calls[derivative] = Call(derivative.operation, self.site, shapes)
        return self._backward_calls[derivative]

    def cotangent(self, output: int, gradient: Tensor | None) -> Tensor:
        if gradient is not None:
            return gradient
        slot = self.operation.outputs.start + output
        return self._allocator(self.operation.slots[slot], self.shapes[slot])().zero_()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: tuple[Call, Group, Sequence[Tensor | None]], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        call, group, into = how
        operation = call.operation
        slots = call.run(operands, group, into)
        outputs = slots[operation.outputs]
        if into:
            del outputs[1:]
            if into[0] is not None:
                ctx.mark_dirty(into[0])
        elif not all(operation.has_gradient):
            pairs = zip(outputs, operation.has_gradient, strict=True)
            ctx.mark_non_differentiable(*(output for output, has in pairs if not has))

        wanted, derivative = ctx.needs_input_grad[1:], None
        if operation.is_differentiable:
            derivative = operation.derivative(wanted, operation.has_gradient)
        if derivative:
            ctx.save_for_backward(*map(slots.__getitem__, derivative.kept))
        ctx.set_materialize_grads(False)
        ctx.forward_call = call, group, wanted, derivative
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, group, wanted, derivative = ctx.forward_call
        operation = call.operation
        if not operation.is_differentiable:
            raise RuntimeError(NO_HIGHER_ORDER)
        operands = [*ctx.saved_tensors, *gradients]
        if derivative and (len(gradients) > 1 or gradients[0] is None):
            saved = dict(zip(derivative.kept, operands, strict=False))
            given = [gradient is not None for gradient in gradients]
            given += [False] * (len(operation.has_gradient) - len(given))
            if derivative := operation.derivative(wanted, tuple(given)):
                operands = [saved[slot] for slot in derivative.kept]
                operands += [call.cotangent(k, gradients[k]) for k in derivative.cotangents]

        results: list[Tensor | None] = [None] * (1 + len(wanted))
        if derivative:
            outputs = call.backward_call(derivative)(operands, group)
            for index, gradient in zip(derivative.gradients, outputs, strict=True):
                if index in operation.scalar_operands:
                    gradient = gradient.sum().reshape(call.shapes[index])
                results[1 + index] = gradient
        return tuple(results)


# Function.apply's own Python only serves torch.func, under which no call gets this far.
_record = super(torch.autograd.Function, _Differentiable).apply
