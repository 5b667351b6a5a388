"""Kernels over a long run: caches, threads, forks and very large tensors."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import ir

from mge_syncbn import subgraph
from mge_syncbn.codegen import jit
from mge_syncbn.codegen.builder import F16, F64, I16, Code
from mge_syncbn.frontends.numpy import ArrayCall
from mge_syncbn.frontends.subgraphs import subgraph_operation
from mge_syncbn.ir.extents import Layout
from mge_syncbn.runtime.cpu import cpu, thread_count
from tests import reference
from tests.calls import assert_results_close, layer_inputs, run_layer
from tests.ranks import HANG_SECONDS, ROOT
from tests.reference import relative_error

both_layouts = pytest.mark.parametrize("layout", Layout, ids=str)


def bits(result):
    return b"".join(value.tobytes() for value in result if value is not None)


@pytest.fixture
def compilations(monkeypatch):
    modules, load = [], jit.load

    def counted(module, *arguments):
        modules.append(module)
        return load(module, *arguments)

    monkeypatch.setattr(jit, "load", counted)
    return modules


@both_layouts
def test_300_identical_calls_give_identical_bits(layout):
    tensors, dy = layer_inputs((4, 3, 96, 97))
    options = {"dy": dy, "layout": layout, "device": cpu(3), "call_type": ArrayCall}
    first = bits(run_layer(*tensors, **options))
    assert all(bits(run_layer(*tensors, **options)) == first for _ in range(299))


def test_new_shapes_widths_and_numbers_compile_nothing(compilations):
    for index, shape in enumerate([(2, 3, 4), (9, 1), (5, 64, 7, 7), (0, 2, 3), (1, 700, 2, 3, 4)]):
        tensors, dy = layer_inputs(shape)
        run_layer(*tensors, dy=dy, eps=0.1**index, momentum=0.2 * index, device=cpu(1 + index % 2))
        if index == 0:
            compilations.clear()
    assert not compilations


def scaling(factor):
    return subgraph("Scale", "float32", None, 1)(lambda x, f, c: ([f("*", *x, c(factor))], [True]))


def test_changing_shapes_share_one_kernel_and_one_cache_entry(compilations):
    op, before = scaling(12.5), subgraph_operation.cache_info().misses
    for batch in range(2, 100):
        assert op(np.ones((batch, 2)))[0].sum() == 25 * batch
    assert subgraph_operation.cache_info().misses == before + 1
    assert sum("team_member" in str(module) for module in compilations) == 1


def test_threads_may_call_at_once_and_compile_each_kernel_once(compilations):
    def work(index):
        tensors, dy = layer_inputs((6, 2 + index, 70, 70), seed=index)
        actual = run_layer(*tensors, dy=dy, device=cpu(2), call_type=ArrayCall)
        assert_results_close(actual, reference.batch_norm(*tensors, dy=dy), 1e-5)
        return scaling(100 + index // 4)(np.ones((2, 2)))[0][0, 0]

    work(0)
    compilations.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [100] * 4 + [101] * 4 + [102] * 4
    assert len(compilations) == 2


FORK = """
import multiprocessing
import threading
import ctypes
import numpy as np
from llvmlite import ir
from mge_syncbn.codegen import jit
from mge_syncbn.codegen.builder import F16, F64, I16, Code
from mge_syncbn import subgraph

def total(op):
    unary = subgraph(op, "float32", None, 1)(lambda x, f, c: ([f(op, *x)], [True]))
    return unary(np.ones((512, 512)))[0].sum()

assert total("-") == -512 * 512
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(total, ["-", "abs"]).get(60) == [-512 * 512, 512 * 512]

compiler = threading.Thread(target=lambda: [total(op) for op in ("exp", "log1p", "relu")])
compiler.start()
while compiler.is_alive():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(total, ["abs"]).get(60) == 512 * 512
"""


def test_a_child_forked_after_threads_ran_or_while_one_compiles_can_call_and_compile():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run(
        [sys.executable, "-c", FORK], env=environment, cwd=ROOT, check=True, timeout=HANG_SECONDS
    )


@pytest.mark.parametrize(("setting", "count"), [("3", 3), (" 4,2", 4)])
def test_threads_follow_omp_num_threads(monkeypatch, setting, count):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert thread_count() == count


@pytest.mark.parametrize("setting", ["0", "-1", "many"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="OMP_NUM_THREADS must be a positive integer"):
        thread_count()


@pytest.mark.skipif(
    not os.environ.get("MGE_SYNCBN_TEST_HUGE"), reason="needs 13 GB: set MGE_SYNCBN_TEST_HUGE=1"
)
@both_layouts
def test_more_than_2_to_the_31_elements(layout):
    (x, *rest), _ = layer_inputs((1, 2, 2**18), "float16")
    copies = 2**12 + 1
    is_last = layout is Layout.CHANNELS_LAST
    huge = np.repeat(x.swapaxes(1, 2), copies, 0).swapaxes(1, 2) if is_last else x.repeat(copies, 0)
    assert huge.size > 2**31
    # x doubles as dy, to save memory. The ReLU keeps its gradient from cancelling.
    actual = run_layer(huge, *rest, dy=huge, layout=layout, call_type=ArrayCall, activation="relu")
    expected = reference.batch_norm(x, *rest, dy=x, activation="relu")
    for sample in (0, copies // 2, -1):
        assert relative_error(actual.y[sample], expected.y[0]) < 2e-3
        assert relative_error(actual.dx[sample], expected.dx[0]) < 2e-3
    assert relative_error(actual.dweight, expected.dweight * copies) < 1e-5


def test_a_conversion_that_llvm_leaves_to_a_library_is_linked():
    code = Code(ir.Module(), "narrow", I16, F64)
    code.ret(code.parameters[0].to(F16).bitcast(I16))
    narrow = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_double)(
        jit.load(code.function.module, "narrow")
    )
    assert narrow(0.3) == np.float16(0.3).view(np.uint16)
