"""A process group of PyTorch's as pickles hold it. They name this module, so the class stays."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SavedGroup:
    """What copies and pickles hold in place of a process group, which cannot leave its process."""

    name: str
    ranks: tuple[int, ...]  # none if the group had been destroyed
