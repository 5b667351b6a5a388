"""Users' subgraphs on PyTorch tensors."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, grad, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from mge_syncbn import subgraph
from mge_syncbn.ops import GetVarShape, Reduce
from tests.frontends.torch.steps import array, needs_torchscript, random
from tests.random_graphs import RandomGraph
from tests.reference import relative_error


@subgraph("L1Norm", "float64", None, 3)
def l1_norm(inputs, f, c):
    x, weight, eps = inputs
    shape = f(GetVarShape(), weight)
    size = f("+", f(Reduce("mean"), f("abs", x), shape), eps)
    return (f("*", f("/", x, size), weight), size, f("exp", x), shape), (True, True, False, False)


def plain(x, weight, eps):
    size = x.abs().mean((0, 2), keepdim=True) + eps
    return x / size * weight, size


def leaves():
    shapes = [(3, 2, 4), (1, 2, 1), ()]
    return [random(s, torch.float64, k).add(0.5).requires_grad_() for k, s in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_with_some_outputs_unused(seed):
    graph = RandomGraph(seed)
    values = graph.inputs((3, 4, 5), "float64")
    inputs = [torch.from_numpy(value).requires_grad_() for value in values]
    transposed = inputs[seed % 2].transpose(1, 2).contiguous().transpose(1, 2)
    outputs = graph.op(*(transposed if k == seed % 2 else t for k, t in enumerate(inputs)))
    for actual, expected in zip(outputs, graph.evaluate(values), strict=True):
        assert relative_error(array(actual), expected, floor=1) < 1e-5

    used, directions = seed % 2, graph.inputs((3, 4, 5), "float64", seed=1)
    cotangents = [random(o.shape, o.dtype) * (k == used) for k, o in enumerate(outputs)]
    gradients = grad(outputs[used], inputs, cotangents[used], materialize_grads=True)
    expected = graph.slope(values, list(map(array, cotangents)), directions)
    slope = sum(map(np.vdot, map(array, gradients), directions))
    assert slope == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_outputs_and_their_gradients():
    inputs = leaves()
    *outputs, constant, shape = l1_norm(*inputs)
    assert not constant.requires_grad and shape.tolist() == [1, 2, 1]
    for actual, expected in zip(outputs, plain(*inputs), strict=True):
        assert_close(actual, expected)
        options = {"retain_graph": True, "materialize_grads": True}
        assert_close(*(grad(y.square().sum(), inputs, **options) for y in (actual, expected)))


def test_second_order():
    assert gradgradcheck(lambda *a: l1_norm(*a)[:2], leaves(), check_undefined_grad=False)


def test_a_scalar_may_be_a_number():
    x, weight, _ = leaves()
    for eps in (0.5, 2):
        assert_close(l1_norm(x, weight, eps)[:2], plain(x, weight, eps))


class Model(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x, weight, eps):
        y, size, *_ = self.op(x.sin(), weight, eps)
        return y.cos() + self.op(y, weight, 0.25)[1] * size


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_compile_with_changing_sizes(backend):
    run = torch.compile(Model(l1_norm), fullgraph=True, backend=backend, dynamic=True)
    for shape in ((3, 2, 4), (5, 2, 7)):
        inputs = [random(shape, torch.float64).requires_grad_(), *leaves()[1:]]
        outputs = run(*inputs), Model(plain)(*inputs)
        assert_close(*((y, grad(y.square().sum(), inputs)) for y in outputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_body(strict, tmp_path):
    inputs = leaves()
    program = torch.export.export(Model(l1_norm), tuple(inputs), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    outputs = torch.export.load(tmp_path / "model.pt2").module()(*inputs), Model(plain)(*inputs)
    assert_close(*((y, grad(y.square().sum(), inputs)) for y in outputs))


def test_meta_and_fake_tensors():
    def shapes():
        x, weight = torch.empty(3, 2, 4, requires_grad=True), torch.empty(1, 2, 1)
        outputs = l1_norm(x, weight, 0.5)
        return [(each.shape, each.dtype) for each in (*outputs, *grad(outputs[0].sum(), x))]

    real = shapes()
    for mode in (torch.device("meta"), FakeTensorMode()):
        with mode:
            assert shapes() == real


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_and_transforms():
    x, weight, _ = (leaf.detach() for leaf in leaves())

    def results(op):
        def run(x):
            return op(x, weight, 0.5)[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()))).tangent
        batched = torch.vmap(run)(torch.stack([x, x + 1]))
        return tangent, batched, torch.func.jacrev(run)(x), make_fx(run)(x + 1)(x)

    assert_close(results(l1_norm), results(plain))


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match="L1Norm: a subgraph cannot run under"):
        torch.jit.trace(lambda *inputs: l1_norm(*inputs)[0], tuple(leaves()))


def test_the_two_zeros_are_different_numbers():
    divide = subgraph("Divide", "float32", None, 2)(lambda xs, f, c: ((f("/", *xs),), (True,)))
    for zero, expected in ((0.0, np.inf), (-0.0, -np.inf), (0.0, np.inf)):
        (y,) = divide(torch.ones(2, 3), zero)
        assert (y.numpy() == expected).all()
