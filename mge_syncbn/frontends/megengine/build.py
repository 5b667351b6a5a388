"""Build the bridge at first use, into a cache folder that is private to the user."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import megengine
from filelock import FileLock
from megengine.core.ops.custom import get_custom_op_abi_tag

from mge_syncbn.comm.memory_file import memory_file

# The bridge joins the CPU's queue through a private method. Later versions do that themselves.
SUPPORTED_VERSION = "1.13.0"
SOURCE = Path(__file__).with_name("bridge.cpp")


class BridgeUnavailable(Exception):
    pass


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mge-syncbn")
    return Path(os.environ.get("MGE_SYNCBN_CACHE") or default).expanduser().absolute()


def _flags() -> list[str]:
    core = Path(megengine.__file__).parent / "core"
    return [
        *("-O1", "-std=c++14", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={get_custom_op_abi_tag()}",
        *(f"-I{core / 'include'}", f"-L{core / 'lib'}", "-lmegengine_shared"),
    ]


def _compile() -> bytes:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise BridgeUnavailable(f"there is no C++ compiler ({compiler[0]!r}; set CXX to name one)")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "bridge.so")
        command = [*compiler, str(SOURCE), "-o", str(library), *_flags()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode or not library.exists():
            raise BridgeUnavailable(f"the C++ compiler failed: {result.stderr[-2000:]}")
        return library.read_bytes()


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _compile_through_cache() -> bytes:
    """The cached file is the library's SHA-256, then the library, so damage shows."""
    folder = cache_folder()
    recipe = repr((SOURCE.read_text(), _flags(), megengine.__version__))
    key = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    entry = folder / f"bridge-{key}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder):
        raise PermissionError(f"other users can write to {folder}")

    def intact() -> bytes | None:
        content = entry.read_bytes() if entry.exists() and _is_private(entry) else b""
        return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None

    if library := intact():
        return library
    with FileLock(f"{entry}.lock", timeout=60, mode=0o600):  # ranks start together; one builds
        if library := intact():
            return library
        library = _compile()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(hashlib.sha256(library).digest() + library)
        os.replace(partial.name, entry)
        return library


def _load() -> ctypes.CDLL:
    if megengine.__version__.partition("+")[0] != SUPPORTED_VERSION:
        raise BridgeUnavailable(
            f"the bridge is made for MegEngine {SUPPORTED_VERSION}, not {megengine.__version__}"
        )
    try:
        library = _compile_through_cache()
    except (OSError, RuntimeError):  # the latter if the user has no home folder
        library = _compile()  # an unusable cache costs two seconds a run, not the kernels
    # Load the bytes that were checked. The file stays open: the loader knows it by this path.
    descriptor = memory_file("mge-syncbn-bridge")
    os.write(descriptor, library)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


@functools.cache
def warn_of_portable_route(reason: str) -> None:
    warnings.warn(f"mge-syncbn takes the slower portable route: {reason}", stacklevel=2)


@functools.cache
def bridge_library() -> ctypes.CDLL | None:
    """The bridge, or None after one warning that says why there is none."""
    try:
        return _load()
    except (BridgeUnavailable, OSError) as reason:
        warn_of_portable_route(str(reason))
        return None
