"""The layer's forward and backward operations as custom ops, for torch.compile and fake tensors.

They are functional: the forward op returns every slot that its operation fills, and the new
running statistics are copied from there. Each op exists twice. The one for several ranks has an
ordered effect, so that no compiler drops, repeats or reorders its collective.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import _resolve_process_group

from mge_syncbn.frontends.torch.call import Call
from mge_syncbn.frontends.torch.groups import OverTorch, communicator
from mge_syncbn.frontends.torch.layer_call import layer_call
from mge_syncbn.frontends.torch.site import dense_strides, describe, describe_all, is_channels_last
from mge_syncbn.ir.types import Buffer, Extent
from mge_syncbn.layer import ROLES, Options, prepare
from mge_syncbn.runtime.operation import Operation, Shape
from mge_syncbn.stages import UPDATED

Tensors = Sequence[Tensor | None]  # following ROLES

_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", float: "float", str: "str", int: "int"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}
# `_Settings`, with its `Options` spread out. Exported programs hold their arguments in this order.
_SETTINGS = "bool is_channels_last, str? group, int ranks" + "".join(
    f", {_SCHEMA_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items()
)


class _Settings(NamedTuple):
    is_channels_last: bool  # of the outputs, whatever strides a compiler gives the inputs
    group: str | None  # its name; "" for the world, and None for local statistics
    ranks: int
    options: Options

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_Settings":
        return _Settings(arguments[0], arguments[1], arguments[2], Options(*arguments[3:]))

    def call(self, tensors: Tensors) -> Call:
        return _call(self, describe_all(tensors), torch.get_num_threads())

    def peers(self) -> OverTorch | None:
        if self.group is None:
            return None
        peers = communicator(_resolve_process_group(self.group) if self.group else None)
        if (ranks := peers.size if peers else 1) != self.ranks:
            raise RuntimeError(
                f"this graph was traced for {self.ranks} rank(s), but the layer's group now has "
                f"{ranks}: compile or export after init_process_group"
            )
        return peers

    def operation(self, tensors: Tensors) -> tuple[Operation, Sequence[Shape]]:
        """For tensors whose sizes may be symbols. Only the number of channels is fixed."""
        described = list(describe_all(tensors))
        shape, dtype, device = describe(tensors[0])
        described[0] = (*shape[:1], *map(int, shape[1:2]), *shape[2:]), dtype, device
        prepared = prepare(described, self.options, self.ranks > 1)
        return prepared.operation, prepared.shapes

    def fakes(self, buffers: Sequence[Buffer], shapes: Sequence[Shape], x: Tensor) -> list[Tensor]:
        """Stand-ins for `buffers`, the first of which have `shapes`. The rest are packs."""
        strides, fakes = dense_strides(x.shape, self.is_channels_last), []
        for buffer, shape in zip_longest(buffers, shapes):
            count = buffer.count(x.shape, self.ranks)
            dtype = getattr(torch, buffer.dtype.value)
            if buffer.extent is Extent.FULL:
                fakes.append(x.new_empty_strided(x.shape, strides, dtype=dtype))
            else:
                fakes.append(x.new_empty(count if shape is None else shape, dtype=dtype))
        return fakes


@lru_cache(maxsize=1024)
def _call(settings: _Settings, described: tuple[Any, ...], threads: int) -> Call:
    strides = dense_strides(described[0][0], settings.is_channels_last)
    return layer_call(described, settings.options, strides, threads, settings.ranks)


def _present(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _split(arguments: Sequence[Any]) -> tuple[Tensors, _Settings]:
    return arguments[: len(ROLES)], _Settings.of(arguments[len(ROLES) :])


def _slots(call: Call, operands: list[Tensor], settings: _Settings) -> list[Tensor]:
    return call.checked(operands).launch(settings.peers(), *operands)


def _forward(*arguments: Any) -> list[Tensor]:
    tensors, settings = _split(arguments)
    operands = _present(tensors)
    return _slots(settings.call(tensors), operands, settings)[len(operands) :]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    tensors, settings = _split(arguments)
    operation, shapes = settings.operation(tensors)
    start = operation.outputs.start
    return settings.fakes(operation.slots[start:], shapes[start:], tensors[0])


def _backward(
    alike: Tensors, operands: list[Tensor], wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    """`alike` has the shapes and dtypes of the forward op's tensors, which need not be kept."""
    settings = _Settings.of(arguments)
    call = settings.call(alike)
    derivative = call.operation.derivative(tuple(wanted), call.operation.has_gradient)
    assert derivative is not None
    # A compiler's cache may hold a graph from a release whose operations kept other tensors.
    if len(operands) != len(derivative.operation.operands):
        raise RuntimeError("the graph kept other tensors than backward needs: compile it afresh")
    return _slots(call.backward_call(derivative), operands, settings)[derivative.operation.outputs]


def _fake_backward(
    alike: Tensors, operands: list[Tensor], wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    settings, x = _Settings.of(arguments), _present(alike)[0]
    operation, shapes = settings.operation(alike)
    derivative = operation.derivative(tuple(wanted), operation.has_gradient)
    assert derivative is not None
    gradient_shapes = [shapes[index] for index in derivative.gradients]
    return settings.fakes(derivative.operation.graph.outputs, gradient_shapes, x)


def _exempt_from_checkpointing() -> None:
    """Keep the results of the op just traced, even in a region that backward recomputes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    mode, is_recomputing = get_proxy_mode(), torch._C._current_graph_task_id() != -1
    if mode and not is_recomputing:
        effects = torch.ops.higher_order.with_effects
        for node in mode.tracer.graph.find_nodes(op="call_function", target=effects)[-1:]:
            for each in (node, *node.users, *(item for part in node.users for item in part.users)):
                each.meta.pop("recompute", None)  # the op, its token and list, and the list's items


def _keep_for_backward(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, settings = _split(inputs)
    if settings.ranks > 1:
        _exempt_from_checkpointing()
    operation, _ = settings.operation(tensors)
    operands, ctx.arguments = _present(tensors), inputs[len(ROLES) :]
    ctx.wanted = [operand.requires_grad for operand in operands]
    ctx.derivative = operation.derivative(tuple(ctx.wanted), operation.has_gradient)
    ctx.described = describe_all(tensors)
    slots = [*operands, *output]
    ctx.save_for_backward(*(slots[k] for k in ctx.derivative.kept) if ctx.derivative else ())
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    dy, gradients = cotangents[0], {}
    alike = [
        like and (dy if extent is Extent.FULL else dy.new_empty(like[0], dtype=like[1]))
        for like, extent in zip(ctx.described, ROLES.values(), strict=True)
    ]
    if ctx.derivative:
        backward = _BACKWARD[_Settings.of(ctx.arguments).ranks > 1]
        found = backward(alike, [*ctx.saved_tensors, dy], ctx.wanted, *ctx.arguments)
        roles = [role for role, like in enumerate(alike) if like is not None]
        gradients = {roles[k]: g for k, g in zip(ctx.derivative.gradients, found, strict=True)}
    return tuple(map(gradients.get, range(len(ROLES) + len(ctx.arguments))))


def _define(name: str, tensors: str, run: Any, fake: Any) -> dict[bool, Any]:
    """The ops, by whether they span several ranks."""
    schema = f"({tensors}, {_SETTINGS}) -> Tensor[]"
    local, synchronized = (
        torch.library.custom_op(f"mge_syncbn::{each}", run, mutates_args=(), schema=schema)
        for each in (name, f"sync_{name}")
    )
    local.register_fake(fake)
    synchronized.register_fake(fake)
    synchronized.register_effect(EffectType.ORDERED)
    return {False: local, True: synchronized}


_FORWARD = _define(
    "batch_norm", ", ".join(f"Tensor? {role}_" for role in ROLES), _forward, _fake_forward
)
_BACKWARD = _define(
    "batch_norm_backward",
    "Tensor?[] alike, Tensor[] operands, bool[] wanted",
    _backward,
    _fake_backward,
)
for _op in _FORWARD.values():
    _op.register_autograd(_differentiate, setup_context=_keep_for_backward)


def normalize_with_custom_ops(
    tensors: tuple[Any, ...], options: Options, peers: OverTorch | None, spans_world: bool
) -> Tensor:
    x, by_role = tensors[0], dict(zip(ROLES, tensors, strict=True))
    group, ranks = (peers.group.group_name, peers.size) if peers else (None, 1)
    is_last = is_channels_last(x.shape, x.stride())
    y, *rest = _FORWARD[ranks > 1](*tensors, is_last, "" if spans_world else group, ranks, *options)
    if options.training:
        for old, new in zip(_present([by_role[role] for role in UPDATED]), rest, strict=False):
            old.copy_(new)
    return y
