"""What a run is asked to measure, and the shapes that it measures by default."""

from dataclasses import dataclass

from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType

Shape = tuple[int, ...]

SHAPES: tuple[Shape, ...] = (
    # ResNet-50 at batch 32; the first two hold 103 and 51 MB of float32.
    (32, 64, 112, 112),
    (32, 512, 28, 28),
    (32, 64, 56, 56),
    (32, 128, 28, 28),
    (32, 256, 14, 14),
    (32, 2048, 7, 7),
    # The same at the small batches that need synchronizing.
    (2, 256, 56, 56),
    (4, 512, 7, 7),
    # Detection.
    (2, 256, 200, 304),
    (2, 256, 25, 38),
    # Three channels, 2-D, tiny.
    (16, 3, 224, 224),
    (256, 1024),
    (8192, 128),
    (2, 64, 8, 8),
)
FEW_SHAPES = ((32, 512, 28, 28), (32, 128, 28, 28), (4, 512, 7, 7), (256, 1024), (2, 64, 8, 8))
# 2-D to 5-D, odd sizes, and 1 to 4096 channels.
ODD_SHAPES = (
    (100_000, 3),
    (64, 4096),
    (16, 96, 333),
    (32, 1, 128, 128),
    (4, 2, 500, 500),
    (3, 37, 33, 35),
    (1, 64, 100, 100),
    (512, 64, 2, 2),
    (8, 4096, 7, 7),
    (4, 48, 8, 14, 14),
    (2, 24, 16, 56, 56),
)
LARGE_SHAPES = ((32, 64, 112, 112), (32, 512, 28, 28), (2, 256, 200, 304))
# Padded speech, as (N, C, T), then padded images.
MASKED_SHAPES = (
    (32, 256, 400),
    (16, 512, 1000),
    (64, 80, 333),
    (8, 144, 100),
    (32, 128, 28, 28),
    (2, 256, 100, 152),
)
# AlexNet's two, GoogLeNet's two, and a small batch.
LRN_SHAPES = (
    (32, 96, 55, 55),
    (32, 256, 27, 27),
    (16, 64, 56, 56),
    (16, 192, 56, 56),
    (2, 96, 55, 55),
)
# A latent diffusion U-Net and its autoencoder, then a detector's pyramid and box head.
GROUP_SHAPES = (
    (4, 320, 64, 64),
    (4, 640, 32, 32),
    (4, 1280, 16, 16),
    (4, 1280, 8, 8),
    (1, 128, 256, 256),
    (2, 256, 100, 152),
    (2, 256, 25, 38),
    (256, 256, 7, 7),
)
# The other suites of one layer take FEW_SHAPES.
SUITE_SHAPES = {
    "train": SHAPES,
    "add-relu": SHAPES,
    "odd": ODD_SHAPES,
    "masked": MASKED_SHAPES,
    **dict.fromkeys(("lrn", "cross-map"), LRN_SHAPES),
    **dict.fromkeys(("group-norm", "instance-norm"), GROUP_SHAPES),
}


@dataclass(frozen=True)
class Settings:
    framework: str
    dtype: DType
    layouts: tuple[Layout, ...]
    threads: int
    rounds: int
    peers: str  # "all", "fast" or "none"
    extra_shapes: tuple[Shape, ...]
    only_extra_shapes: bool
    models: tuple[str, ...] = ()  # in place of a suite's own
    ranks: int = 2

    def shapes(self, defaults: tuple[Shape, ...]) -> list[Shape]:
        return list(dict.fromkeys((() if self.only_extra_shapes else defaults) + self.extra_shapes))


class NotApplicable(Exception):
    """A suite has nothing to measure with these settings."""


class WrongResult(Exception):
    """Our layer missed the right result, so its time means nothing."""
