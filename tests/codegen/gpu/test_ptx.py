"""What the simulator cannot see is asserted on the PTX, and by NVIDIA's assembler."""

import functools
import importlib.metadata
import re
import subprocess

import pytest
from llvmlite import ir

from mge_syncbn import subgraph
from mge_syncbn.codegen.builder import VOID, Code
from mge_syncbn.codegen.gpu.kernel import generate
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.ops import FUNCTIONS
from mge_syncbn.lrn import local_response_norm
from mge_syncbn.runtime.cuda import ptx
from mge_syncbn.runtime.cuda.assembly import TARGETS, assemble
from tests.calls import (
    encode,
    full_derivative,
    kernels_of,
    layer_derivative,
    layer_inputs,
    operation_of,
    prepare_layer,
)
from tests.random_graphs import RandomGraph

DTYPES = ["float32", "float16", "bfloat16"]
both_layouts = pytest.mark.parametrize("layout", Layout, ids=str)
cached_ptx = functools.cache(ptx)


def layer_kernels(dtype, layout, has_residual=False, has_mask=False, **options):
    """Forward and backward."""
    (x, *small), _ = layer_inputs((2, 3, 4), dtype)
    tensors = dict(zip(("weight", "bias", "running_mean", "running_var"), small, strict=True))
    residual, tensors["mask"] = x if has_residual else None, x[:, 0] > 0 if has_mask else None
    operation = prepare_layer({"x": x, "residual": residual, **tensors}, **options).operation
    return kernels_of(operation, layer_derivative(operation).operation, layout=Layout(layout))


def functions_of(text):
    return {body.partition("(")[0]: body for body in text.split(".entry ")[1:]}


@pytest.fixture
def ptxas(tmp_path):
    """Assembles PTX, and returns the bytes of stack and spills that each kernel has."""
    files = importlib.metadata.files("nvidia-cuda-nvcc")
    (program,) = (file.locate() for file in files if file.name == "ptxas")

    def run(text, sm):
        (tmp_path / "in.ptx").write_text(text)
        command = [program, "-v", "--warning-as-error", f"-arch={sm}", "in.ptx", "-o", "out.cubin"]
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        sizes = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", finished.stderr)
        assert len(sizes) == len(functions_of(text))
        return [int(stack) + int(spills) for stack, spills in sizes]

    return run


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sm", ["sm_75", "sm_80", "sm_90"])
def test_every_variant_assembles_without_spills(ptxas, sm, dtype, layout):
    for fused in layer_kernels(dtype, layout):
        assert ptxas(cached_ptx(fused, sm), sm) == [0, 0]


@pytest.mark.parametrize(
    ("sm", "dtype", "layout", "options"),
    [
        (
            "sm_75",
            "float16",
            "nhwc",
            {"is_synchronized": True, "activation": "relu", "has_residual": True},
        ),
        ("sm_80", "bfloat16", "nhwc", {"activation": "silu", "has_residual": True}),
        ("sm_90", "float16", "nchw", {"activation": "elu", "is_invertible": True}),
        (
            "sm_90",
            "bfloat16",
            "nhwc",
            {"activation": "leaky_relu", "training": False, "has_residual": True},
        ),
        ("sm_90", "float32", "nchw", {"is_synchronized": True}),
    ],
)
def test_ranks_and_activations_assemble_without_spills(ptxas, sm, dtype, layout, options):
    for fused in layer_kernels(dtype, layout, **options):
        assert ptxas(ptx(fused, sm), sm) == [0, 0]


@pytest.mark.parametrize("activation", ["relu6", "hardswish", "gelu", "gelu_tanh", "mish"])
def test_long_activations_assemble_without_spills(ptxas, activation):
    """Eight lanes and one rank take the most registers, and NCHW has both kinds of kernel."""
    for fused in layer_kernels("float16", "nchw", activation=activation):
        assert ptxas(ptx(fused, "sm_90"), "sm_90") == [0, 0]


@both_layouts
@pytest.mark.parametrize(
    "options",
    [
        {"has_mask": True, "activation": "relu", "is_synchronized": True},
        {"norm": "GroupNorm", "groups": 3, "activation": "silu"},
        {"norm": "InstanceNorm"},
    ],
    ids=["mask", "group", "instance"],
)
def test_masks_and_other_extents_assemble_without_spills(ptxas, layout, options):
    for fused in layer_kernels("float16", layout, **options):
        assert not any(ptxas(ptx(fused, "sm_90"), "sm_90"))


@both_layouts
def test_a_window_assembles_without_spills(ptxas, layout):
    x, number = encode([[[1, 2]] * 3] * 2, "float16"), encode([1], "float32")
    operation = operation_of(local_response_norm(5, "roots"), [x, *[number] * 3])
    backward = operation.derivative((True, False, False, False), (True,)).operation
    for fused in kernels_of(operation, backward, layout=layout):
        assert not any(ptxas(ptx(fused, "sm_90"), "sm_90"))


@pytest.mark.parametrize(
    ("seed", "dtype", "layout"), [(0, "float16", Layout("nchw")), (3, "float64", Layout("nhwc"))]
)
def test_random_graphs_assemble(ptxas, seed, dtype, layout):
    graph = RandomGraph(seed)
    operation = operation_of(
        graph.op, [encode(a, dtype) for a in graph.inputs((2, 3, 4), "float64")]
    )
    for fused in kernels_of(operation, full_derivative(operation).operation, layout=layout):
        assert ptxas(ptx(fused, "sm_90"), "sm_90")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_assembles(ptxas, dtype):
    @subgraph("Functions", dtype, None, 2)
    def op(inputs, f, c):
        x, count = inputs
        return [sum(f(name, x) for name in FUNCTIONS), count // (count - 1)], [True, False]

    operation = operation_of(op, [encode([[1, 2]] * 2, dtype), encode([1, 2], "int64")])
    assert ptxas(ptx(*kernels_of(operation), "sm_90"), "sm_90")


@pytest.mark.parametrize("sm", sorted(TARGETS.keys() - {"sm_75", "sm_80", "sm_90"}))
def test_other_targets_assemble(ptxas, sm):
    text = ptx(layer_kernels("float16", "nhwc", training=False)[0], sm)
    assert f".target {sm}\n" in text
    # From CUDA 13 on, ptxas makes no code for cards before sm_75, but still reads their PTX.
    assert ptxas(text, sm if TARGETS[sm] >= 75 else "sm_75") == [0, 0]


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_vector_kernels_move_128_bits(dtype, layout):
    for fused in layer_kernels(dtype, layout):
        text = cached_ptx(fused, "sm_80")
        assert ".extern" not in text
        for name, body in functions_of(text).items():
            for access in ("ld", "st"):
                wide = re.search(rf"{access}\.global\.(v4\.[bfu]32|v2\.[bfu]64)", body)
                assert bool(wide) == (name != "columns_x1")


@both_layouts
def test_blocks_meet_through_fences_and_integer_atomics(layout):
    for fused in layer_kernels("float32", layout):
        for body in functions_of(cached_ptx(fused, "sm_80")).values():
            found = re.findall(r"(fence\.\S+);|(?:atom|red)\.\S*(cas\.\w+|add\.\w+)", body)
            fence = "fence.acq_rel.gpu"
            assert list(map("".join, found)) == ["cas.b64", fence, "add.u64", fence]
            # This cache would not see another block's partial sums.
            assert "ld.global.nc" not in body


@both_layouts
def test_llvm_copies_no_barrier(layout):
    """Threads that waited at two copies of one barrier would have undefined behaviour."""
    for fused in layer_kernels("float32", layout):
        written = str(generate(fused)).count('call void @"llvm.nvvm.barrier0"')
        assert cached_ptx(fused, "sm_80").count("bar.sync") == written


@pytest.mark.parametrize("sm", ["sm_60", "sm_999", "hopper"])
def test_a_bad_target_is_refused(sm):
    with pytest.raises(ValueError, match=f"{sm}.*expected sm_70"):
        ptx(layer_kernels("float32", "nhwc")[0], sm)


def test_an_unknown_intrinsic_is_refused():
    code = Code(ir.Module(), "kernel", VOID)
    code.call("llvm.nvvm.misspelt", VOID)
    code.ret()
    with pytest.raises(RuntimeError, match="misspelt"):
        assemble(code.function.module, "sm_80")
