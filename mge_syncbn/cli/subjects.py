"""What `check` can test here: each installed front end, on each of its devices."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mge_syncbn.cli.plans import DIFFERENTIABLE, prepare_layer
from mge_syncbn.cli.reference import Array, Case, in_layout
from mge_syncbn.frontends.numpy import ArrayCall, layout_of
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

Arrays = Mapping[str, Array]
FULL_SIZE = ("x", "residual", "dy")
STATISTICS = ("running_mean", "running_var")


class Subject(NamedTuple):
    name: str
    dtypes: tuple[DType, ...]
    run: Callable[[Case, Arrays], Arrays] | None  # None: it is not available, as its name says


def _run_numpy(case: Case, inputs: Arrays) -> Arrays:
    arrays = {
        name: in_layout(a.astype(case.dtype.value), case.layout) if name in FULL_SIZE else a
        for name, a in inputs.items()
    }
    prepared, derivative = prepare_layer(case)
    forward, backward = prepared.operation, derivative.operation
    call = ArrayCall(case.shape, layout_of(arrays["x"]), prepared.numbers)
    slots = call.run(forward, [arrays[buffer.name] for buffer in forward.operands])
    gradients = call.run(backward, [*(slots[k] for k in derivative.kept), arrays["dy"]])
    buffers = forward.graph.outputs + backward.graph.outputs
    results = slots[forward.outputs] + gradients[backward.outputs]
    return {b.name.removeprefix("new_"): a for b, a in zip(buffers, results, strict=True)}


def _apply(functional: Callable[..., Any], case: Case, tensors: Mapping[str, Any]) -> Any:
    operands = (tensors[name] for name in ("x", *STATISTICS, "weight", "bias"))
    residual = tensors.get("residual")
    return functional(*operands, case.training, activation=case.activation, residual=residual)


def _results(y: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    gradients = {f"d{name}": tensors[name].grad for name in DIFFERENTIABLE if name in tensors}
    return {"y": y, **gradients, **{name: tensors[name] for name in STATISTICS}}


def _run_megengine(device: str, backend: str, case: Case, inputs: Arrays) -> Arrays:
    from megengine import Tensor
    from megengine.autodiff import GradManager

    from mge_syncbn.functional import sync_batch_norm

    def tensor(name: str, array: Array) -> Any:
        if name not in FULL_SIZE:
            return Tensor(array, device=device)
        full = Tensor(array.astype(case.dtype.value), device=device)
        if case.layout is Layout.CHANNELS_LAST:
            full.format = "nhwc"
        return full

    tensors = {name: tensor(name, array) for name, array in inputs.items()}
    with GradManager().attach([tensors[n] for n in DIFFERENTIABLE if n in tensors]) as manager:
        y = _apply(partial(sync_batch_norm, backend=backend), case, tensors)
        manager.backward(y, tensors["dy"])
    return {name: result.numpy() for name, result in _results(y, tensors).items()}


def _run_torch(device: str, case: Case, inputs: Arrays) -> Arrays:
    import torch

    from mge_syncbn.torch import sync_batch_norm

    def tensor(name: str, array: Array) -> Any:
        is_full = name in FULL_SIZE
        dtype = getattr(torch, case.dtype.value) if is_full or case.dtype.bytes > 4 else None
        moved = torch.from_numpy(in_layout(array, case.layout) if is_full else array)
        return moved.to(device, dtype, copy=True).requires_grad_(name in DIFFERENTIABLE)

    tensors = {name: tensor(name, array) for name, array in inputs.items()}
    y = _apply(sync_batch_norm, case, tensors)
    y.backward(tensors["dy"])
    return {n: np.asarray(r.detach().cpu().double()) for n, r in _results(y, tensors).items()}


def _numpy() -> Iterator[Subject]:
    yield Subject("NumPy, cpu", (DType.FLOAT32, DType.FLOAT16), _run_numpy)


def _megengine() -> Iterator[Subject]:
    import megengine

    from mge_syncbn.frontends.megengine.build import bridge_library

    dtypes = (DType.FLOAT32, DType.FLOAT16)
    for device in ("cpu0", *(f"gpu{k}" for k in range(megengine.get_device_count("gpu")))):
        name = f"MegEngine, {device}"
        if bridge_library() is None:
            yield Subject(f"{name}, bridge", (), None)
        else:
            yield Subject(f"{name}, bridge", dtypes, partial(_run_megengine, device, "auto"))
        yield Subject(f"{name}, portable", dtypes, partial(_run_megengine, device, "portable"))


def _torch() -> Iterator[Subject]:
    import torch

    dtypes = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64)
    for device in ("cpu", *(f"cuda:{k}" for k in range(torch.cuda.device_count()))):
        yield Subject(f"PyTorch, {device}", dtypes, partial(_run_torch, device))
    if not torch.cuda.device_count():
        yield Subject("PyTorch, cuda", (), None)


# By the package that each needs.
SUBJECTS = {"numpy": _numpy, "megengine": _megengine, "torch": _torch}
