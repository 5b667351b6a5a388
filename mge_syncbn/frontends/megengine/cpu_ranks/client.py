"""What MegEngine asks its server for, answered by the ranks themselves."""

import hashlib
import os
import pickle
import re
import tempfile
import time
import xmlrpc.client
from pathlib import Path
from typing import Any

import numpy as np

from mge_syncbn.comm import environment, mpi
from mge_syncbn.comm.mpi import MpiGroup

_POLL_SECONDS = 0.005


def group_of(key: str) -> MpiGroup:
    """MegEngine names a group "2,0", and a sender with its receiver "0->1"."""
    return mpi.new_group(map(int, re.findall(r"\d+", key)))


def gather_objects(group: MpiGroup, value: object, purpose: str) -> list[Any]:
    """Every rank's `value`, in rank order."""
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = group.gather(np.array([message.size]), purpose).max()
    rows = group.gather(np.pad(message, (0, longest - message.size)), purpose)
    return [pickle.loads(row.data) for row in rows.reshape(group.size, -1)]


class Client:
    """Stands for `megengine.distributed.Client`."""

    def group_barrier(self, key: str, size: int) -> None:
        group_of(key).gather(np.zeros(1, np.uint8), "group_barrier")

    def bcast_val(self, val: Any, key: str, size: int) -> Any:
        """One rank gives a value, and the others give None and get it."""
        values = gather_objects(group_of(key), val, "the broadcast of a Python value")
        return next(each for each in values if each is not None) if val is None else None

    # A value is set and read while the other ranks do anything else, so it waits in a file.

    def user_set(self, key: Any, val: Any) -> None:
        # In the server's encoding, so that bytes come back as `Binary`, and tuples as lists.
        text, path = xmlrpc.client.dumps((val,), allow_none=True), _path_of(key)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(text.encode())
        os.replace(file.name, path)

    def user_get(self, key: Any) -> Any:
        path, seconds = _path_of(key), environment.timeout()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                return xmlrpc.client.loads(path.read_text("utf-8"))[0][0]
            except FileNotFoundError:
                time.sleep(_POLL_SECONDS)
        raise TimeoutError(
            f"no rank set {key!r} within {seconds:g} s ({environment.TIMEOUT_VARIABLE})"
        )

    def user_pop(self, key: Any) -> Any:
        value = self.user_get(key)
        _path_of(key).unlink()
        return value


def _path_of(key: Any) -> Path:
    folder = os.environ.get(environment.FOLDER_VARIABLE)
    if folder is None:
        raise RuntimeError(
            "user_set, user_get and user_pop need a job of `mge-syncbn run` on one host"
        )
    return Path(folder, hashlib.sha256(repr(key).encode()).hexdigest())
