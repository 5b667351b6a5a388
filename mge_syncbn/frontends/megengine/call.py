"""Run an operation on MegEngine tensors, with its gradients of every order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from megengine import Tensor
from megengine import functional as F
from megengine.core._imperative_rt.core2 import get_grad_key, set_grad
from megengine.core.autodiff.grad import Grad

from mge_syncbn.comm.megengine import OverMpi
from mge_syncbn.comm.protocol import Communicator
from mge_syncbn.frontends.megengine import bridge, portable
from mge_syncbn.frontends.megengine.queued_mpi import QueuedMpi
from mge_syncbn.frontends.megengine.site import Launcher, Site
from mge_syncbn.frontends.megengine.tensors import engine_dtype, known_shape, snapshot
from mge_syncbn.ir.types import Extent
from mge_syncbn.runtime.cpu import Cpu
from mge_syncbn.runtime.operation import NO_HIGHER_ORDER, Derivative, Operation, Shape, Step

Group = Communicator[Tensor] | None


class Call:
    """An operation at a site. `shapes` has those of its small operands and outputs, else None."""

    def __init__(self, operation: Operation, site: Site, shapes: tuple[Shape | None, ...]) -> None:
        self.operation, self.site = operation, site
        self.shapes = shapes + (None,) * (len(operation.slots) - len(shapes))
        self._launchers = {step: self._launcher(step) for step in operation.steps if step.segment}
        self._backward_calls: dict[Derivative, Call] = {}
        self._differentiable = [k for k, has in enumerate(operation.has_gradient) if has]

    def _launcher(self, step: Step) -> Launcher:
        shapes = [self.shapes[slot] for slot in step.writes]
        if self.site.device is None:
            return portable.launcher(step, self.site, shapes)
        return bridge.launcher(step, self.site, shapes, self.site.device)

    def _run(self, operands: Sequence[Tensor], like: Tensor, group: Group) -> list[Tensor]:
        def launch(step: Step, slots: list[Tensor]) -> Sequence[Tensor]:
            return self._launchers[step]([slots[k] for k in step.reads], like)

        if isinstance(group, OverMpi) and isinstance(self.site.device, Cpu):
            group = QueuedMpi(group.group, group.rank, group.size, self.site.comp_node)
        return self.operation.run(operands, launch, group, self.site.channels)

    def __call__(self, operands: Sequence[Tensor], like: Tensor, group: Group) -> list[Tensor]:
        """The outputs. `like` is a tensor of the full shape, with the site's dtype."""
        operation = self.operation
        key = get_grad_key(operands)
        if key is None:
            return self._run(operands, like, group)[operation.outputs]

        # This is what autodiff.Function does, less its copies of tensors that nothing keeps.
        tapes = [reference() for reference in Grad.key2grad[key]._group]
        for tape in tapes:
            tape.suppress()
        try:
            slots = self._run(operands, like, group)
        finally:
            for tape in reversed(tapes):
                tape.resume()
        outputs = slots[operation.outputs]
        if not operation.is_differentiable:
            return set_grad(_refuse, operands, outputs)
        wanted = tuple([get_grad_key([operand]) is not None for operand in operands])
        derivative = operation.derivative(wanted, operation.has_gradient)
        if derivative is None:
            return outputs

        kept = {slot: snapshot(slots[slot]) for slot in derivative.kept}
        for slot in kept.keys() & range(len(operands), operation.outputs.stop):
            # A kept output must depend on the operands, or a second derivative would miss it.
            (kept[slot],) = set_grad(_refuse, operands, [kept[slot]])
        first = self._differentiable[0]
        has_shape = self._differentiable == [first] and self._is_like(first)
        backward = functools.partial(
            self._backward, wanted, kept, None if has_shape else like.detach(), group
        )
        attached = set_grad(backward, operands, [outputs[k] for k in self._differentiable])
        for index, tensor in zip(self._differentiable, attached, strict=True):
            outputs[index] = tensor
        return outputs

    def _is_like(self, output: int) -> bool:
        buffer = self.operation.graph.outputs[output]
        return buffer.extent is Extent.FULL and buffer.dtype is self.site.dtype

    def _backward(
        self,
        wanted: tuple[bool, ...],
        kept: dict[int, Tensor],
        like: Tensor | None,
        group: Group,
        *gradients: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        operation, results = self.operation, [None] * len(wanted)
        arrived = {
            k: g for k, g in zip(self._differentiable, gradients, strict=True) if g is not None
        }
        given = tuple([k in arrived for k in range(len(operation.has_gradient))])
        derivative = operation.derivative(wanted, given) if arrived else None
        if derivative is not None:
            like = gradients[0] if like is None else like
            cotangents = [self._cotangent(k, arrived.get(k), like) for k in derivative.cotangents]
            operands = [kept[slot] for slot in derivative.kept] + cotangents
            outputs = self._backward_call(derivative)(operands, like, group)
            for index, gradient in zip(derivative.gradients, outputs, strict=True):
                is_scalar = operation.operands[index].extent is Extent.SCALAR
                results[index] = _total(gradient, self.shapes[index]) if is_scalar else gradient
        return tuple(results)

    def _cotangent(self, output: int, gradient: Tensor | None, like: Tensor) -> Tensor:
        buffer = self.operation.graph.outputs[output]
        dtype, is_full = engine_dtype(buffer.dtype), buffer.extent is Extent.FULL
        shape = self.shapes[self.operation.outputs.start + output]
        if gradient is None:
            return F.zeros(like.shape if is_full else shape, dtype=dtype, device=like.device)
        gradient = gradient if gradient.dtype == dtype else gradient.astype(dtype)
        known_shape(gradient)
        return gradient

    def _backward_call(self, derivative: Derivative) -> Call:
        if derivative not in self._backward_calls:
            shapes = self.operation.backward_shapes(derivative, self.shapes, self.site.channels)
            self._backward_calls[derivative] = Call(derivative.operation, self.site, shapes)
        return self._backward_calls[derivative]


def _total(shares: Tensor, shape: Shape | None) -> Tensor:
    return shares.sum(0).reshape(shape) if shape else shares.sum(0)


def _refuse(*gradients: Tensor | None) -> tuple[Any, ...]:
    if any(gradient is not None for gradient in gradients):
        raise RuntimeError(NO_HIGHER_ORDER)
    return ()


call_for = functools.lru_cache(maxsize=1024)(Call)
