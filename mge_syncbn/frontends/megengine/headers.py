"""The header of a frame on MegEngine's own collectives: a digest, then the label's text.

Each word holds three bytes under a fixed fourth, so that it is an ordinary float32 too.
"""

from typing import Any

import numpy as np
from megengine import Tensor

from mge_syncbn.comm.protocol import DIGEST_BYTES, LABEL_BYTES
from mge_syncbn.comm.verdicts import digest_of
from mge_syncbn.ir.interpreter import Array

DIGEST_WORDS, WHOLE_WORDS = 2, 104
ALL_RANKS_WORDS = 4096  # a rank gets a header from every other, so in a large group they are short
_TOP_BYTE = 0x3F

_labels: dict[bytes, bytes] = {}  # those that this process has sent, by their digest


def header_words(ranks: int) -> int:
    return max(DIGEST_WORDS, min(ALL_RANKS_WORDS // ranks, WHOLE_WORDS))


def make_header(label: bytes, remaining: int, ranks: int, dtype: Any, comp_node: str) -> Tensor:
    """With what is `remaining` of a message, no two of its frames look alike."""
    digest = digest_of(label, remaining)[: 3 * DIGEST_WORDS]
    _labels[digest], count = label, header_words(ranks)
    data = np.frombuffer((digest + label[DIGEST_BYTES:]).ljust(3 * count, b"\0"), np.uint8)
    words = np.insert(data[: 3 * count].reshape(count, 3), 3, _TOP_BYTE, axis=1)
    return Tensor(words.ravel().view(dtype), dtype, comp_node)


def label_in(header: Array) -> bytes:
    """The whole label if this process knows it, or else as much text as the header has."""
    data = header.view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
    digest, text = data[: 3 * DIGEST_WORDS], data[3 * DIGEST_WORDS :]
    return _labels.get(digest) or (bytes(DIGEST_BYTES) + text)[:LABEL_BYTES]
