import json
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

from bench import report
from bench.__main__ import main
from bench.framework import FRAMEWORKS, load
from bench.tables import Ratio, Row, Table
from mge_syncbn.runtime.cpu import thread_count

FRAMEWORK = next(filter(find_spec, FRAMEWORKS), None)
QUICK = ["--only", "--shape", "4x5x6x7", "--peers", "fast", "--rounds", "1", "--layout", "nchw"]
needs_framework = pytest.mark.skipif(not FRAMEWORK, reason="needs a framework")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")


@pytest.fixture(autouse=True)
def restore_thread_setting(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count()))


@needs_framework
def test_it_runs_and_reports(tmp_path, capsys):
    assert main(["train", "l1", *QUICK, "--json", str(tmp_path)]) == 0
    assert "geometric mean" in capsys.readouterr().out
    for suite in ("train", "l1"):
        [table] = json.loads((tmp_path / f"{FRAMEWORK}-{suite}-float32.json").read_text())["tables"]
        [row] = table["rows"]
        assert (row["label"], row["wrong"], len(row["values"])) == ("4×5×6×7", {}, 3)

    chart = ["--chart", str(tmp_path / "chart.svg")] if find_spec("matplotlib") else []
    report.main([str(tmp_path), *chart])
    assert "| forward + backward, float32 nchw " in capsys.readouterr().out
    if chart:
        assert ElementTree.parse(chart[1]).getroot().tag.endswith("svg")


@needs_framework
@pytest.mark.parametrize("suite", ["masked", "group-norm", "instance-norm", "lrn", "cross-map"])
def test_other_layers_and_their_peers_match_float64(suite, tmp_path):
    assert main([suite, *QUICK, "--shape", "2x64x3x3", "--json", str(tmp_path)]) == 0
    [table] = json.loads((tmp_path / f"{FRAMEWORK}-{suite}-float32.json").read_text())["tables"]
    assert [row["wrong"] for row in table["rows"]] == [{}, {}]


@needs_framework
@pytest.mark.parametrize(("index", "name"), list(enumerate(["y", "dx", "dweight", "dbias"])))
def test_a_wrong_result_is_not_timed(monkeypatch, capsys, tmp_path, index, name):
    framework = load(FRAMEWORK)
    make_step = framework.step

    def make_wrong_step(*arguments):
        step = make_step(*arguments)
        return lambda: [t * 1.001 if k == index else t for k, t in enumerate(step())]

    monkeypatch.setattr(framework, "step", make_wrong_step)
    assert main([*QUICK, "--json", str(tmp_path)]) == 1
    assert f"{name} is off by 1.0e-03" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@needs_torch
def test_the_host_is_timed_without_a_card(capsys):
    assert main(["host", *QUICK, "--framework", "torch"]) == 0
    assert "runs 0 of PyTorch's kernels" in capsys.readouterr().out


def test_summaries_take_the_faster_peer_and_the_worst_row():
    rows = [Row("a", {"ours": 1, "p": 8, "q": 9}, 10), Row("b", {"ours": 2, "p": 5, "q": 1}, 20)]
    ratios = [Ratio("gain", ["p", "q"]), Ratio("cost", ["ours"], "q", is_gain=False)]
    gain, cost = Table("suite", "title", rows, ratios).summaries()
    assert gain == ("gain", pytest.approx(2), 0.5, "b")
    assert cost[2:] == (2, "b")
