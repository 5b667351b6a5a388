import contextlib
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("megengine")

from megengine import Parameter, Tensor
from megengine.autodiff import GradManager

import mge_syncbn.distributed as dist
from mge_syncbn.comm.mpi_job import Job
from tests.megengine_group import stand_in_group
from tests.ranks import on_ranks, try_on_ranks

SHAPES = [(3,), (2, 3, 4, 5), (3,), (7, 1)]


def draw(seed, shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def backward(manager, parameters, slopes, order):
    with manager:
        terms = [(parameters[index] * Tensor(slopes[index])).sum() for index in order]
        manager.backward(sum(terms))


def check_gradients(method, group, members):
    rank = dist.get_rank()
    parameters = [Parameter(np.ones(shape, "float32")) for shape in SHAPES]
    manager = GradManager().attach(parameters, callbacks=dist.make_allreduce_cb(method, group))
    slopes = {r: [draw([r, i], shape) for i, shape in enumerate(SHAPES)] for r in members}
    for steps in (1, 2):
        backward(manager, parameters, slopes[rank], range(len(SHAPES)))
        for index, parameter in enumerate(parameters):
            rows = np.array([slopes[r][index] for r in members], "float64")
            expected = steps * getattr(rows, method.lower())(axis=0)
            np.testing.assert_allclose(parameter.grad.numpy(), expected, atol=1e-5)


def check_broadcast(group, root):
    def values(rank):
        return [draw(rank, (2, 3)), np.array([rank], "int8"), draw(rank, 3).astype("float16")]

    tensors = [Tensor(value) for value in values(dist.get_rank())]
    dist.bcast_list_(iter(tensors), group)
    for tensor, value in zip(tensors, values(root), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), value, strict=True)


def check_both_kinds_of_group():
    for context in (contextlib.nullcontext(), stand_in_group()):
        with context:
            check_broadcast(dist.WORLD, 0)
            check_gradients("MEAN", dist.WORLD, [0, 1, 2])
            for members in ([2, 0], [1, 2]):
                if dist.get_rank() in members:
                    check_broadcast(dist.new_group(members), members[0])
                    check_gradients("sum", dist.new_group(members), members)
    return dist.get_rank(), dist.get_world_size()


def test_parameters_and_gradients_over_mpi_and_megengine():
    assert on_ranks(3, check_both_kinds_of_group) == [(0, 3), (1, 3), (2, 3)]


def test_one_process_needs_no_launcher():
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    check_broadcast(dist.WORLD, 0)
    check_gradients("mean", dist.new_group([0]), [0])


def test_an_unknown_reduction_is_refused():
    with pytest.raises(ValueError, match="not 'max'"):
        dist.make_allreduce_cb("max")


def broadcast_unusual_tensors(rank):
    dist.bcast_list_([])
    image = draw(rank, (2, 4, 5, 3))
    tensors = [Tensor(float(rank)), Tensor(np.zeros((0, 2))), Tensor([rank == 0], device="cpu1")]
    tensors.append(Tensor(image, format="nhwc"))
    before = [(tensor.shape, tensor.dtype, tensor.device, tensor.format) for tensor in tensors]
    dist.bcast_list_(tensors)
    assert before == [(each.shape, each.dtype, each.device, each.format) for each in tensors]
    assert (tensors[0].item(), tensors[2].item()) == (0.0, True)
    np.testing.assert_array_equal(tensors[3].numpy(), draw(0, image.shape))


def reduce_gradients_that_arrive_in_another_order(rank):
    dtypes = ["float32", "float16"] * 10
    parameters = [Parameter(np.ones(2, dtype)) for dtype in dtypes]
    slopes = [np.full(2, index + rank, dtype) for index, dtype in enumerate(dtypes)]
    manager = GradManager().attach([x := Tensor([1.0])] if rank else [])
    manager.attach(parameters, callbacks=dist.make_allreduce_cb("sum"))
    with mock.patch.object(Job, "exchange", autospec=True, side_effect=Job.exchange) as exchange:
        backward(manager, parameters, slopes, range(20)[:: -1 if rank else 1])
    assert exchange.call_count == 4, "two rounds for each dtype"
    assert [each.grad.tolist() for each in parameters] == [[2 * i + 1] * 2 for i in range(20)]
    assert not rank or x.grad is None


def check_unusual_cases():
    broadcast_unusual_tensors(dist.get_rank())
    reduce_gradients_that_arrive_in_another_order(dist.get_rank())
    return dist.get_rank()


def test_unusual_tensors_and_orders_over_mpi():
    assert on_ranks(2, check_unusual_cases) == [0, 1]


def train_one_parameter_each():
    parameters = [Parameter([1.0]), Parameter([1.0])]
    manager = GradManager().attach(parameters, callbacks=dist.make_allreduce_cb("mean"))
    backward(manager, parameters, [[1.0], [1.0]], [dist.get_rank()])


def test_gradients_of_different_parameters_are_never_mixed():
    finished = try_on_ranks(2, train_one_parameter_each)
    assert finished.returncode != 0
    assert "brings other tensors" in finished.stderr
