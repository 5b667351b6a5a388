"""Run an operation on MegEngine tensors and record its backward, to any order."""

import functools
from collections.abc import Sequence
from typing import Any

from megengine import Tensor
from megengine import functional as F
from megengine.core._imperative_rt.core2 import get_grad_key, set_grad
from megengine.core.autodiff.grad import Grad

from mge_syncbn.frontends.megengine.placement import Placed
from mge_syncbn.frontends.megengine.tensors import device_of, dtype_of, known_shape, snapshot
from mge_syncbn.ir.extents import Extent
from mge_syncbn.runtime.operation import Derivative, Shape
from mge_syncbn.runtime.program import Call
from mge_syncbn.runtime.tape import Tape, tape_for


def apply(placed: Placed, call: Call, operands: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """The outputs. `like` is a tensor of the full shape, with the site's dtype."""
    operation, key = placed.operation, get_grad_key(operands)
    if key is None:
        return [*placed.run(call, operands, like)[operation.outputs]]

    # This is what autodiff.Function does, less its copies of tensors that nothing keeps.
    recorders = Grad.key2grad[key]._group
    for recorder in recorders:
        recorder().suppress()
    try:
        slots = placed.run(call, operands, like)
    finally:
        for recorder in reversed(recorders):
            recorder().resume()
    outputs, refuse = [*slots[operation.outputs]], functools.partial(_refuse, placed)
    if not operation.is_differentiable:
        return set_grad(refuse, operands, outputs)
    tape = tape_for(operation, tuple([get_grad_key([each]) is not None for each in operands]))
    if tape.derivative is None:
        return outputs

    kept = [*map(snapshot, tape.keep(slots))]
    if operation.source.refusal:
        # It keeps an output, which must depend on the operands for a second derivative to fail.
        kept = set_grad(refuse, operands, kept)
    shaped = None if placed.has_gradient_like else like.detach()
    backward = functools.partial(_backward, placed, call, tape, kept, shaped, known_shape(like))
    attached = set_grad(backward, operands, [outputs[k] for k in placed.differentiable])
    for index, tensor in zip(placed.differentiable, attached, strict=True):
        outputs[index] = tensor
    return outputs


def _backward(
    placed: Placed,
    call: Call,
    tape: Tape,
    kept: list[Tensor],
    like: Tensor | None,
    full_shape: Shape | None,
    *arrived: Tensor | None,
) -> Sequence[Tensor | None]:
    operation = placed.operation
    cotangents = [None] * len(operation.has_gradient)
    for k, gradient in zip(placed.differentiable, arrived, strict=True):
        if gradient is not None:
            dtype = placed.dtypes[k]
            cotangents[k] = gradient if dtype_of(gradient) == dtype else gradient.astype(dtype)
            _check_gradient(placed, k, cotangents[k], full_shape)
            like = cotangents[k] if like is None else like
    if like is None or all(cotangent is None for cotangent in cotangents):
        return ()

    def zeros(output: int) -> Tensor:
        shape = placed.shapes[operation.outputs.start + output]
        shape = like.shape if shape is None else shape
        return F.zeros(shape, dtype=placed.dtypes[output], device=like.device)

    def run(derivative: Derivative, operands: list[Tensor]) -> list[Tensor]:
        return apply(placed.backward(derivative), call, operands, like)

    gradients = tape.pull_back(kept, cotangents, zeros, run)
    if () in placed.shapes:  # no op of ours gives a tensor without axes
        pairs = zip(gradients, placed.shapes, strict=False)
        return tuple(g.sum() if shape == () and g is not None else g for g, shape in pairs)
    return tuple(gradients)


def _check_gradient(placed: Placed, output: int, gradient: Tensor, full: Shape | None) -> None:
    """GradManager passes on whatever it is given, and no queue waits for another's tensor."""
    graph, shape = placed.operation.graph, known_shape(gradient)
    if (device := device_of(gradient).logical_name) != placed.site.comp_node:
        raise ValueError(
            f"a gradient of {graph.name} is on device {device}, "
            f"but its output is on {placed.site.comp_node}"
        )
    is_known = shape is not None and full is not None  # not always, in a symbolic trace
    if shape != full and is_known and graph.outputs[output].extent is Extent.FULL:
        raise ValueError(f"a gradient of {graph.name} has shape {shape}, but its output has {full}")


def _refuse(placed: Placed, *gradients: Tensor | None) -> tuple[Any, ...]:
    if any(gradient is not None for gradient in gradients):
        raise RuntimeError(placed.operation.source.refusal)
    return ()
