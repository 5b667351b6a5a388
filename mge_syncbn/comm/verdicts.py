"""What a framework's collective does about ranks that disagree.

Each message carries a digest of its label, and every rank comes to the same *verdict* on whether
all of them are equal.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from mge_syncbn.comm.protocol import text_of

VERDICTS_AT_ONCE = 64

Evidence = TypeVar("Evidence")  # what an error is made from, should the verdict be bad

# Starts to copy a device's verdicts to the host. What it returns waits for them, and gives them.
Fetch = Callable[[Sequence[Any]], Callable[[], Sequence[Any]]]


def digest_of(label: bytes, length: int) -> bytes:
    """What a header carries some of. Messages of different `length` must not look alike."""
    return hashlib.blake2b(b"%d %b" % (length, label)).digest()


def disagreement(labels: Mapping[int, bytes | None], own: int) -> RuntimeError:
    """`labels` are by rank. A rank that has none brought no message."""
    texts = {rank: text_of(label) for rank, label in labels.items() if label}
    own = own if own in texts else min(texts)
    others = [f"rank {rank} is in {text}" for rank, text in texts.items() if text != texts[own]]
    cause = others[0] if others else "another rank brings other tensors to it"
    return RuntimeError(f"mge-syncbn: rank {own} is in {texts[own]}, but {cause}")


class LateVerdicts(Generic[Evidence]):
    """The host does not wait for a GPU's verdict: it reads a batch of them, a batch later."""

    def __init__(self) -> None:
        self._unread: list[tuple[Evidence, Any]] = []
        self._evidence: Sequence[Evidence] = ()
        self._arrival: Callable[[], Sequence[Any]] = tuple

    def add(self, evidence: Evidence, verdict: Any, fetch: Fetch) -> Sequence[tuple[Evidence, Any]]:
        """Returns the earlier verdicts that are now due, on the host, with their evidence."""
        self._unread.append((evidence, verdict))
        if len(self._unread) < VERDICTS_AT_ONCE:
            return ()
        # Read first, since a read could wait behind the next batch's copy.
        due = [*zip(self._evidence, self._arrival(), strict=True)]
        (self._evidence, verdicts), self._unread = zip(*self._unread, strict=True), []
        self._arrival = fetch(verdicts)
        return due
