"""How pickles hold a PyTorch process group. Stored ones name this module, so it cannot move."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SavedGroup:
    """What copies and pickles hold in place of a process group, which cannot leave its process."""

    name: str
    ranks: tuple[int, ...]  # none if the group had been destroyed
