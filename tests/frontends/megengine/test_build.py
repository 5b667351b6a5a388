"""The bridge's cache, with a compiler that counts its runs and copies the real one's result."""

import errno
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import megengine
import pytest

from mge_syncbn.frontends.megengine import build
from tests.frontends.megengine.steps import output_of, start_python

TWO_LAYERS = """
import warnings
warnings.simplefilter("always")
from mge_syncbn.module import SyncBatchNorm
from tests.frontends.megengine.steps import batch, check_step

for channels in (2, 3):
    check_step(SyncBatchNorm(channels), *batch((4, channels, 2)))
"""

load = build.bridge_library.__wrapped__


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Any library with the bridge's symbol will do, and this one builds at once."""
    folder = tmp_path_factory.mktemp("library")
    (folder / "empty.cpp").write_text('extern "C" void define_op() {}')
    subprocess.run(["c++", "-shared", "empty.cpp", "-o", "empty.so"], cwd=folder, check=True)
    return folder / "empty.so"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MGE_SYNCBN_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def builds(tmp_path, monkeypatch, library, folder):
    """Tells how often the compiler has run."""
    log, script = tmp_path / "log", tmp_path / "compiler.sh"
    log.touch()
    script.write_text(f'echo >> "{log}"; sleep 0.1; cp "{library}" "$3"')
    monkeypatch.setenv("CXX", f"sh '{script}'")
    return lambda: len(log.read_text())


def entry_in(folder):
    (entry,) = (path for path in folder.iterdir() if not path.suffix)
    return entry


def test_callers_that_start_together_build_once_and_privately(builds, folder):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: load().define_op, range(4)))
    assert load().define_op and builds() == 1
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, entry_in(folder))] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-100]),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"define_op", b"define_po")),
        lambda entry: entry.chmod(0o666),
    ],
    ids=["empty", "cut short", "changed", "open to others"],
)
def test_a_damaged_entry_is_built_again_once(builds, folder, damage):
    load()
    damage(entry_in(folder))
    assert load().define_op and load().define_op and builds() == 2


def test_a_folder_that_others_can_write_is_not_used(builds, folder):
    load()
    folder.chmod(0o777)
    assert load().define_op and builds() == 2


def test_a_folder_of_another_user_is_not_used(builds, folder, monkeypatch):
    load()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert load().define_op and builds() == 2


def test_a_read_only_folder_is_read_if_it_is_filled_and_passed_over_if_not(builds, folder):
    load()
    folder.chmod(0o500)
    assert load().define_op and builds() == 1
    folder.chmod(0o700)
    entry_in(folder).unlink()
    # Permissions do not stop root, so the refusal is planted.
    with mock.patch("tempfile.NamedTemporaryFile", side_effect=OSError(errno.EROFS, "read-only")):
        assert load().define_op


def test_a_file_in_the_folders_place_is_left_alone(builds, folder):
    folder.write_text("mine")
    assert load().define_op and folder.read_text() == "mine"


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("sh -c 'echo out of disk >&2; exit 1'", "out of disk"), ("true", "compiler failed")],
)
def test_a_failing_compiler_is_quoted(folder, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(UserWarning, match=f"portable route: .*{reason}"):
        assert load() is None


def test_other_versions_of_megengine_get_no_bridge(builds, monkeypatch):
    monkeypatch.setattr(megengine, "__version__", "1.13.2")
    with pytest.warns(UserWarning, match=r"made for MegEngine 1\.13\.0, not 1\.13\.2"):
        assert load() is None
    assert builds() == 0


def test_without_a_compiler_layers_work_and_say_so_once(folder):
    output = output_of(start_python(TWO_LAYERS, CXX=folder / "absent"))
    assert output.count("portable route: there is no C++ compiler") == 1


def test_processes_share_one_real_build(folder):
    for process in [start_python(TWO_LAYERS) for _ in range(2)]:
        assert "portable" not in output_of(process)
    assert entry_in(folder).stat().st_size > 10_000
