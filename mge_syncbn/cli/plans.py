"""The layer's operations for a described input, without tensors, and their plans as text."""

from collections.abc import Sequence

from mge_syncbn.cli.reference import BATCH_WEIGHT, EPS, Case
from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.types import DType
from mge_syncbn.layer import ROLES, Options, Prepared, prepare
from mge_syncbn.passes.fuse import format_fused, fuse
from mge_syncbn.passes.partition import Exchange
from mge_syncbn.runtime.operation import Derivative, Operation

DIFFERENTIABLE = ("x", "residual", "weight", "bias")


def prepare_layer(case: Case, ranks: int = 1) -> tuple[Prepared, Derivative]:
    """The layer with float32 parameters and running statistics, and its gradients."""
    full, small = (case.shape, case.dtype, "cpu"), (case.shape[1:2], DType.FLOAT32, "cpu")
    tensors = {role: small for role, extent in ROLES.items() if extent is Extent.CHANNEL}
    tensors |= {"x": full, "residual": full} if case.has_residual else {"x": full}
    options = Options(case.training, 1 - BATCH_WEIGHT, EPS, activation=case.activation)
    prepared = prepare(tuple(map(tensors.get, ROLES)), options, ranks > 1)
    forward = prepared.operation
    wanted = tuple(buffer.name in DIFFERENTIABLE for buffer in forward.operands)
    derivative = forward.derivative(wanted, forward.has_gradient)
    assert derivative is not None
    return prepared, derivative


def layer_operations(case: Case, ranks: int = 1) -> list[Operation]:
    """Forward, and backward if the case is one of training."""
    prepared, derivative = prepare_layer(case, ranks)
    return [prepared.operation, derivative.operation] if case.training else [prepared.operation]


def memory_passes(operations: Sequence[Operation]) -> int:
    segments = (segment for each in operations for segment in each.plan.segments)
    return sum(kernel.passes for segment in segments for kernel in fuse(segment))


def format_plan(operation: Operation) -> str:
    return "\n\n".join(
        f"exchange {step.message} -> {step.gathered}"
        if isinstance(step, Exchange)
        else "\n\n".join(map(format_fused, fuse(step)))
        for step in operation.plan.steps
    )
