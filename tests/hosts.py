"""Make ranks of this machine count as those of several hosts."""

from contextlib import nullcontext
from unittest import mock

from mge_syncbn.comm import mailbox


def on_another_host(is_elsewhere=True):
    """A group that first exchanges meanwhile finds no shared memory, as on several hosts."""
    patch = mock.patch.object(mailbox, "_accept", side_effect=FileNotFoundError)
    return patch if is_elsewhere else nullcontext()
