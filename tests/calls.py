"""Run operations and the layer on NumPy arrays, with every buffer next to a guard page.

bfloat16 is named by the string "bfloat16", and its arrays are uint16.
"""

import ctypes
import math
import mmap
from dataclasses import dataclass, replace

import numpy as np

from mge_syncbn.dsl.instantiate import Context
from mge_syncbn.frontends.numpy import ArrayCall
from mge_syncbn.frontends.subgraphs import specialise
from mge_syncbn.ir.extents import Extent, Layout
from mge_syncbn.ir.graph import Graph, write
from mge_syncbn.ir.interpreter import convert, interpret
from mge_syncbn.ir.nodes import read
from mge_syncbn.ir.types import Buffer, DType
from mge_syncbn.layer import ROLES, Options, prepare
from mge_syncbn.passes.fuse import fuse
from mge_syncbn.passes.precision import assign_precision
from mge_syncbn.runtime.cpu import default_cpu
from tests.random_graphs import EXTENTS
from tests.reference import Result, relative_error

TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def encode(values, dtype):
    if dtype != "bfloat16":
        return convert(values, DType.of(dtype))
    return (convert(values, DType.BFLOAT16).view(np.uint32) >> 16).astype(np.uint16)


def decode(array):
    if array is None:
        return None
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def describe(array):
    return array.shape, "bfloat16" if array.dtype == np.uint16 else array.dtype, "cpu"


def guarded_like(array, at_end):
    """An array of NaNs like a dense `array`. A step past its end, or else its start, faults."""
    page = mmap.PAGESIZE
    length = math.ceil(array.nbytes / page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    memory[page:-page] = 0xFF
    for offset in (0, page + length):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (length - array.nbytes) * at_end
    return np.ndarray(array.shape, array.dtype, memory, start, array.strides)


@dataclass(frozen=True)
class GuardedCall(ArrayCall):
    guards_end: bool = True

    def _dense(self, buffer, array):
        dense = super()._dense(buffer, array)
        copy = guarded_like(dense, self.guards_end)
        copy[...] = dense
        return copy

    def _allocate(self, buffer):
        return guarded_like(super()._allocate(buffer), self.guards_end)


@dataclass(frozen=True)
class InterpretedCall(ArrayCall):
    """Runs each segment in the interpreter, at the precision that a back end would use."""

    def run(self, operation, operands):
        return ArrayCall.run(replace(self, device=None), operation, operands)

    def _launch(self, program, leg, reads, call):
        (segment,) = leg.segments
        precise = assign_precision(segment)
        inputs = [decode(reads[leg.reads.index(buffer)]) for buffer in segment.inputs]
        outputs = interpret(precise, inputs, self.shape, self.numbers, groups=self.groups)
        return [encode(a, b.dtype.value) for a, b in zip(outputs, leg.writes, strict=True)]


def operation_of(op, inputs, is_synchronized=False, groups=1):
    """What a `@subgraph` compiles to for these arrays."""
    return specialise(
        op.record, tuple(map(describe, inputs)), is_synchronized, (), groups
    ).operation


def segments_of(*operations):
    return [step for each in operations for step in each.steps if isinstance(step, Graph)]


def kernels_of(*operations, layout=Layout.CHANNELS_FIRST):
    return [fused for segment in segments_of(*operations) for fused in fuse(segment, layout)]


def full_derivative(operation):
    return operation.derivative((True,) * len(operation.operands), operation.has_gradient)


def backward(call, derivative, slots, cotangents):
    """The slots of a derivative's call. `cotangents` is indexed by the forward outputs."""
    given = [cotangents[index] for index in derivative.cotangents]
    return call.run(derivative.operation, [slots[index] for index in derivative.kept] + given)


def prepare_layer(tensors, is_synchronized=False, has_float64=True, **options):
    """`tensors` maps roles to arrays."""
    described = (None if tensors.get(role) is None else describe(tensors[role]) for role in ROLES)
    options = Options(**{"training": True, "momentum": 0.9, "eps": 1e-5} | options)
    return prepare(tuple(described), options, is_synchronized, has_float64)


def layer_derivative(operation, roles=("x", "residual", "weight", "bias")):
    wanted = tuple(buffer.name in roles for buffer in operation.operands)
    return operation.derivative(wanted, operation.has_gradient)


def run_layer(
    x,
    weight=None,
    bias=None,
    running_mean=None,
    running_var=None,
    *,
    dy=None,
    residual=None,
    mask=None,
    layout=Layout.CHANNELS_FIRST,
    device=None,
    group=None,
    call_type=GuardedCall,
    **options,
):
    """Like `reference.batch_norm`, on compiled kernels. What was not computed is None."""
    tensors = {"x": x, "residual": residual, "mask": mask, "weight": weight, "bias": bias}
    tensors |= {"running_mean": running_mean, "running_var": running_var}
    prepared = prepare_layer(tensors, group is not None, **options)
    operation = prepared.operation
    call = call_type(
        x.shape, layout, prepared.numbers, group, device or default_cpu(), options.get("groups", 1)
    )
    slots = call.run(operation, [tensors[buffer.name] for buffer in operation.operands])
    names = (buffer.name.removeprefix("new_") for buffer in operation.slots)
    found = dict(zip(names, slots, strict=True))
    if dy is not None:
        derivative = layer_derivative(operation)
        gradients = backward(call, derivative, slots, [dy])
        found |= zip((buffer.name for buffer in derivative.operation.slots), gradients, strict=True)
    return Result(*(found.get(name) for name in Result._fields))


def layer_inputs(shape, dtype="float32", mean=0.0, seed=0):
    """x, weight, bias, running_mean and running_var, then dy. Channels differ from each other."""
    rng = np.random.default_rng(seed)
    small = "float64" if dtype == "float64" else "float32"
    spread = rng.uniform(0.5, 2, (1, shape[1]) + (1,) * (len(shape) - 2))
    x = encode(mean + (rng.standard_normal(shape, small) + 1) * spread, dtype)
    weight, bias, running_mean = rng.standard_normal((3, shape[1]), small)
    running_var = rng.uniform(0.5, 2, shape[1]).astype(small)
    dy = encode(rng.standard_normal(shape, small), dtype)
    return (x, weight, bias, running_mean, running_var), dy


def assert_results_close(actual, expected, tolerance):
    errors = {
        name: relative_error(decode(value), getattr(expected, name))
        for name, value in actual._asdict().items()
        if value is not None
    }
    assert max(errors.values()) <= tolerance, (actual.y.shape, errors)


def written_graph(graph, dtype="float64"):
    """A `RandomGraph` on 3-D input as IR that no pass has touched."""
    dtype, named = DType(dtype), (Extent.SCALAR, Extent.CHANNEL, Extent.FULL)
    inputs = tuple(Buffer(f"in{k}", dtype, named[extent]) for k, extent in enumerate(EXTENTS))
    values = graph.op.inline(Context(3, 2, graph.synchronized), *map(read, inputs))
    stores = (write(Buffer(f"out{k}", dtype, v.extent), v, True) for k, v in enumerate(values))
    return Graph(graph.op.name, inputs, tuple(stores))
