"""A layer's name in its messages, in the two forms that eager calls and traced graphs need."""

import torch
from torch import Tensor


class Caller:
    """As a tensor, the name is an input of a compiled graph, so that equal blocks share one."""

    def __init__(self, text: str) -> None:
        self.text = text
        data = [*text.encode(errors="replace")]
        self.encoded = torch.tensor(data, dtype=torch.uint8, device="cpu") if data else None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Caller, (self.text,)


def decode(encoded: Tensor | None) -> str:
    return "" if encoded is None else encoded.numpy().tobytes().decode()


NOBODY = Caller("")
