"""Train torchvision's ResNet-18 on two images a rank, beside one process with the joined batch.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/torch_ddp.py [--compile]
"""

import argparse
import copy

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18

from mge_syncbn.torch import convert_sync_batchnorm

IMAGES_PER_RANK, CLASSES, STEPS = 2, 4, 12
IMAGE = (3, 40, 40)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> Tensor:
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(is_compiled: bool) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank draws the same model and batches
    # In float32, training soon magnifies the rounding in which any two runs differ.
    torch.set_default_dtype(torch.float64)
    patterns = torch.randn(CLASSES, *IMAGE)
    alone = resnet18(num_classes=CLASSES)
    model = DistributedDataParallel(convert_sync_batchnorm(copy.deepcopy(alone)))
    model = torch.compile(model) if is_compiled else model
    optimizer, optimizer_alone = (torch.optim.SGD(m.parameters(), lr=0.003) for m in (model, alone))

    if rank == 0:
        print(f"step  {ranks} ranks  one process")
    for step in range(STEPS):
        labels = torch.randint(CLASSES, (ranks * IMAGES_PER_RANK,))
        images = patterns[labels] + torch.randn(len(labels), *IMAGE) / 2
        loss = train_step(model, optimizer, images.chunk(ranks)[rank], labels.chunk(ranks)[rank])
        dist.all_reduce(loss)
        if rank == 0:
            loss_alone = train_step(alone, optimizer_alone, images, labels)
            print(f"{step:4}  {loss / ranks:7.4f}  {loss_alone:11.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.compile)
    # The DDP model must be gone by now. As the group's last owner it would wait for gloo's threads
    # while holding the GIL, which they need to free the last all-reduce's tensor.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
