"""Take the steps of `tests/gpu/run` through the simulator, so that no card meets a Python error.

    python -m tests.gpu.rehearsal [STEP...]

They share this process and its compiled kernels, on tiny CPU tensors. It says nothing of speed.
"""

import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

import pytest
import torch
from torch import nn

import bench.gpu
from bench.stand_in import as_on_a_card
from mge_syncbn import cli
from mge_syncbn.cli import check
from tests.gpu import card, requirements
from tests.gpu.simulator import simulated_gpu
from tests.gpu.steps import REQUIREMENTS, STEPS

# Each is replaced by a mock that holds its callers to the real signature.
ONLY_ON_A_CARD = (
    *("CUDAGraph", "Stream", "empty_cache", "get_device_name", "graph", "set_device"),
    *("set_stream", "set_sync_debug_mode", "stream", "synchronize"),
)
TINY_BENCHMARK = ("--shape", "2,3,4,4", "--rounds", "1", "--layout", "nhwc")


def _tiny_model(name):
    from torchvision import models  # slow to import, so a test's ranks do without

    assert name in models.list_models()
    stem, pool = nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(stem, models.resnet.BasicBlock(4, 4), pool, nn.Flatten())


def _traced(model, compile=torch.compile, *, mode=None, **options):
    """Inductor would take longer than all the rest."""
    return compile(model, backend="aot_eager", **options)


@contextmanager
def simulated_card():
    gpu = simulated_gpu()
    patches = (
        *(mock.patch.object(torch.cuda, name, autospec=True) for name in ONLY_ON_A_CARD),
        as_on_a_card(gpu),
        mock.patch.multiple(card, DEVICE="cpu", has_card=lambda: True, cuda=lambda _: gpu),
        mock.patch.object(torch, "compile", _traced),
        # PyTorch's own has no CPU kernels.
        mock.patch.object(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward),
    )
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


class _OneOfEach:
    """Keeps each test's last case. CI runs the back-end suite on the simulator, so one will do."""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        last = {item.originalname: item for item in items}
        one = last.get("test_nothing_before_a_buffer_is_touched")
        items[:] = [one] if one else last.values()


def _requirements(arguments):
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        return requirements.main()


def _check(arguments):
    with mock.patch.object(check, "CASES", check.CASES[:1]):
        return cli.main(arguments)


@mock.patch("torchvision.models.get_model", _tiny_model)
@mock.patch("bench.gpu.DEVICE", "cpu")
def _benchmark(arguments):
    return bench.gpu.main([*arguments, *TINY_BENCHMARK])


PROGRAMS = {
    "tests.gpu.requirements": _requirements,
    "mge_syncbn": _check,
    "pytest": lambda arguments: pytest.main(arguments, [_OneOfEach()]),
    "bench.gpu": _benchmark,
}


def main(names):
    known = {step.name: step for step in (REQUIREMENTS, *STEPS)}
    if unknown := set(names) - set(known):
        return f"no such step: {' '.join(unknown)}; expected {' '.join(known)}"
    with simulated_card():
        for name in names or known:
            _, module, *arguments = known[name].arguments
            with redirect_stdout(StringIO()) as output, redirect_stderr(output):
                status = PROGRAMS[module](arguments)
            if status:
                return f"{output.getvalue()}\n{name} failed: {status}"
            print(f"rehearsed {name}", flush=True)
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
