"""Try a device on one small layer before any real work is trusted to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from megengine.core.tensor import megbrain_graph

from mge_syncbn.frontends.megengine import bridge
from mge_syncbn.frontends.megengine.site import EAGER, Site
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.interpreter import Array, interpret
from mge_syncbn.ir.types import DType
from mge_syncbn.layer import Options, prepare
from mge_syncbn.runtime.kernel import Device
from mge_syncbn.runtime.operation import Operation
from mge_syncbn.runtime.program import Call, Leg, Program

SHAPE = (8, 3, 64, 64)  # enough for a GPU to split each channel over blocks


def _run(operation: Operation, call: Call, arrays: list[Array], site: Site) -> list[Array]:
    """In a graph of its own, so that no trace or tape that is recording sees it."""
    graph = megbrain_graph.Graph()
    operands = [graph.make_const(array, device=site.comp_node) for array in arrays]

    def launch(program: Program, leg: Leg, reads: list[Any], call: Call) -> Sequence[Any]:
        shapes, apply = [None] * len(leg.writes), megbrain_graph.apply_normal_varnode
        return bridge.leg_op(program, leg, site, shapes, apply)(call, reads, operands[0])

    program = operation.program(site.device, site.layout, call.carriage)
    results = program.run(call, operands, launch)[operation.outputs]
    outputs = [megbrain_graph.OutputNode(result) for result in results]
    graph.compile(*(output.outputs[0] for output in outputs))()
    return [output.get_value().numpy() for output in outputs]


def check_device(device: Device, comp_node: str) -> None:
    x, *state = np.random.default_rng(0).uniform(1, 2, (5, *SHAPE)).astype("float32")
    arrays = [x, *(values[0, :, 0, 0] for values in state)]
    x_description, *small = ((array.shape, "float32", comp_node) for array in arrays)
    operation, numbers = prepare(
        (x_description, None, None, *small), Options(True, 0.9, 1e-5), False
    )
    layout, channels = Layout.CHANNELS_FIRST, SHAPE[1]
    site = Site(
        comp_node,
        device,
        DType.FLOAT32,
        len(SHAPE),
        channels,
        layout,
        False,
        1,
        len(numbers),
        EAGER,
    )
    actual = _run(operation, Call(SHAPE, numbers), arrays, site)
    expected = interpret(operation.graph, arrays, SHAPE, numbers)
    if not all(np.allclose(*pair, 1e-4, 1e-4) for pair in zip(actual, expected, strict=True)):
        raise RuntimeError(
            f"mge-syncbn's kernels gave a wrong result in a trial on {comp_node}: "
            'pass backend="portable" to use MegEngine\'s own ops instead'
        )
