"""The host's share of a layer on a GPU, against a driver that runs nothing. It needs no card."""

from functools import partial
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from bench import on_torch
from bench.framework import Layer, Step
from bench.isolated import in_new_process
from bench.layers import USAGES
from bench.networks import noise
from bench.overheads import EXCHANGE_SHAPES
from bench.settings import Settings
from bench.stand_in import IdleDriver, as_on_a_card, with_an_absent_rank
from bench.tables import Row, Table
from bench.timing import medians, repeating
from mge_syncbn.cli.values import format_shape
from mge_syncbn.codegen.gpu.schedule import Tuning
from mge_syncbn.runtime.cuda.device import Gpu
from mge_syncbn.torch import SyncBatchNorm, convert_sync_batchnorm

SYNCHRONIZED, ALONE, CONVERTED, COLLECTIVES = "synchronized", "alone", "converted", "c10d"


def tensor_ops(step: Step) -> list[str]:
    """The ops of one call that would each launch a kernel of PyTorch's: those that allocate."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()

    def is_outermost(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is None or not parent.name.startswith("aten::")

    ops = [e for e in profile.events() if e.name.startswith("aten::") and is_outermost(e)]
    return [op.name.removeprefix("aten::") for op in ops if op.cpu_memory_usage > 0]


@with_an_absent_rank()
def _table(settings: Settings) -> Table:
    alone, message, rows = dist.new_group([0]), torch.zeros(1), []
    usage = USAGES["train"]
    with as_on_a_card(Gpu(IdleDriver(), Tuning())):
        for shape in settings.shapes(EXCHANGE_SHAPES):
            case = usage.case(shape, settings.dtype, settings.layouts[0])
            x, steps = on_torch.tensor(noise(shape), case.dtype, case.layout), {}
            stock = on_torch.module_for(usage, case, is_ours=False)
            modules = {
                ALONE: SyncBatchNorm(shape[1], process_group=alone),
                SYNCHRONIZED: SyncBatchNorm(shape[1]),
                CONVERTED: convert_sync_batchnorm(nn.Sequential(stock, nn.ReLU())),
            }
            for name, module in modules.items():
                steps[name] = on_torch.step(Layer(module, module), usage, [x], x)
                steps[name]()
            steps[COLLECTIVES] = lambda: [dist.all_reduce(message) for _ in range(2)]
            times = medians({k: repeating(step, int) for k, step in steps.items()}, settings.rounds)
            times["our exchanges"] = times[SYNCHRONIZED] - times[ALONE] - times[COLLECTIVES]
            rows.append(Row(format_shape(shape), times))
        ops = tensor_ops(steps[SYNCHRONIZED])
    notes = [
        "tensors lie on the CPU; a real driver's launches and NCCL would add to these times",
        f"{CONVERTED}: a Sequential of norm and ReLU, synchronized and fused",
        f"{COLLECTIVES}: two calls of all_reduce, on a back end that does nothing",
        f"our exchanges: {SYNCHRONIZED}, less {ALONE} and {COLLECTIVES}",
        f"{SYNCHRONIZED} also runs {len(ops)} of PyTorch's kernels {ops}",
    ]
    return Table("host", "the host's time for a GPU's forward + backward", rows, [], "µs", notes)


def per_layer(settings: Settings) -> list[Table]:
    return [in_new_process(partial(_table, settings))]
