"""`tests/gpu/run` keeps what it has learnt, whatever becomes of a step."""

from tests.gpu.steps import Step, run_steps


def python(name, code, seconds=20, **options):
    return Step(name, seconds, ("-c", code), **options)


def test_every_outcome_is_saved_as_it_comes(tmp_path, capsys):
    steps = [
        python("hangs", "print('so far'); import time; time.sleep(60)", 3),
        python("fails", "raise SystemExit(3)"),
        python("absent", "", wrapper=(str(tmp_path / "no-such-tool"),)),
        python("too-long", "", 100, is_timing=True),
        python("reads", f"print(open({str(tmp_path / 'summary.txt')!r}).read())", is_timing=True),
    ]
    verdicts = run_steps(python("first", ""), steps, tmp_path, 60)
    assert verdicts == {
        "first": "passed",
        "hangs": "TIMED OUT",
        "fails": "FAILED",
        "absent": "NOT FOUND",
        "too-long": "NOT RUN",
        "reads": "passed",
    }
    assert "TIMED OUT  hangs" in (tmp_path / "reads.log").read_text()
    assert all(text in (tmp_path / "hangs.log").read_text() for text in ("so far", "line 1"))
    assert "# hangs: TIMED OUT" in capsys.readouterr().out


def test_nothing_runs_without_the_requirements(tmp_path):
    first = python("first", "raise SystemExit('no card')")
    assert run_steps(first, [python("next", "")], tmp_path, 60) == {"first": "FAILED"}
