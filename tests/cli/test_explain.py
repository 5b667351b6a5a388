import subprocess
import sys

import pytest
from llvmlite import binding

from mge_syncbn.cli import main, values
from mge_syncbn.ir.extents import Layout
from mge_syncbn.ir.types import DType


def explain(capsys, *arguments):
    assert main(["explain", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ([], "8 passes over memory (205.5 MB); segments: 2, exchanges: 0"),
        (["--ranks", "2"], "8 passes over memory (205.5 MB); segments: 4, exchanges: 2"),
        (["--activation", "SiLU", "--dtype", "half"], "8 passes over memory (102.8 MB)"),
        (["--activation", "relu", "--residual"], "11 passes"),
        (["--inference", "--ranks", "2"], "2 passes over memory (51.4 MB); segments: 1, "),
    ],
)
def test_it_counts_the_passes(capsys, options, total):
    text = explain(capsys, "--shape", "32,64,56,56", *options)
    assert f"total:    {total}" in text
    assert "graph SyncBatchNorm" in text and "for each element" in text


def test_it_writes_host_code(capsys, tmp_path):
    folder = tmp_path / "new" / "a folder"
    explain(capsys, "--shape", "8x4", "--out", folder)
    names = ["backward.ll", "backward.s", "forward.ll", "forward.s"]
    assert sorted(path.name for path in folder.iterdir()) == names
    binding.parse_assembly((folder / "backward.ll").read_text()).verify()
    assert ".globl" in (folder / "forward.s").read_text()


def test_it_writes_ptx_without_loading_a_framework(tmp_path):
    script = (
        "import sys; from mge_syncbn.cli import main; main(sys.argv[1:]); "
        "assert not {'torch', 'megengine', 'cuda'} & sys.modules.keys()"
    )
    options = "--shape 24,96,40,40 --dtype float16 --layout nhwc --target SM75 --ranks 2 --out"
    command = [sys.executable, "-c", script, "explain", *options.split(), tmp_path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files.keys() == {f"{way}.{k}.ptx" for way in ("forward", "backward") for k in (0, 1)}
    assert all(".target sm_75" in text and ".entry" in text for text in files.values())


def test_values_are_read_as_people_write_them():
    for text in ("2,3,4", "2x3x4", "2X3X4", "2×3×4", "(2, 3, 4)", "[2, 3, 4,]", "2 3 4"):
        assert values.shape(text) == (2, 3, 4)
    assert {values.dtype(t) for t in ("FP16", "half", "torch.float16")} == {DType.FLOAT16}
    assert {values.layout(t) for t in ("NHWC", "channels-last")} == {Layout.CHANNELS_LAST}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--shape", "64"], "2 to 5 sizes"),
        (["--shape", "1,2,3,4,5,6"], "2 to 5 sizes"),
        (["--shape", "2,0,4"], "positive whole number, not '0'"),
        (["--shape", "2,,4"], "positive whole number, not ''"),
        (["--dtype", "int8"], "unknown dtype 'int8'"),
        (["--layout", "chwn"], "expected nchw, nhwc"),
        (["--target", "sm_61"], "too old target 'sm_61'"),
        (["--ranks", "0"], "positive whole number"),
        (["--out", __file__], "cannot write to"),
    ],
)
def test_bad_input_is_named(capsys, options, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "--shape", "2,3", *options])
    printed = capsys.readouterr()
    assert cause in printed.err and not printed.out
