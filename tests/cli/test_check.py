from importlib.util import find_spec

import numpy as np
import pytest

from mge_syncbn.cli import check, main, subjects
from mge_syncbn.cli.reference import Case, make_problem
from tests.reference import batch_norm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
def test_its_reference_agrees_with_that_of_the_tests(training, activation):
    case = Case((5, 3, 4), training=training, activation=activation, has_residual=True)
    problem = make_problem(case)
    inputs = dict(problem.inputs)
    results = batch_norm(inputs.pop("x"), training=training, activation=activation, **inputs)
    assert max(problem.errors(results._asdict()).values()) < 1e-12


def test_this_installation_passes(capsys):
    status, text = main(["check"]), capsys.readouterr().out
    assert status == 0, text
    passed = {line[:30].strip() for line in text.splitlines() if " ok " in line}
    assert "NumPy, cpu" in passed
    assert ("PyTorch, cpu" in passed) == bool(find_spec("torch"))
    for route in ("bridge", "portable"):
        assert (f"MegEngine, cpu0, {route}" in passed) == bool(find_spec("megengine"))


@pytest.mark.parametrize("name", ["y", "dx", "dweight", "dbias", "running_mean", "running_var"])
@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_result_fails(monkeypatch, capsys, name, factor):
    (right,) = subjects.SUBJECTS["numpy"]()

    def run(case, inputs):
        results = right.run(case, inputs)
        return results | {name: results[name] * factor}

    monkeypatch.setattr(check, "SUBJECTS", {"numpy": lambda: [right._replace(run=run)]})
    assert main(["check"]) == 1
    assert f"FAILED: {name} is off by" in capsys.readouterr().out


def test_errors_fail_and_the_rest_is_still_checked(monkeypatch, capsys):
    (right,) = subjects.SUBJECTS["numpy"]()

    def broken(*arguments):
        raise OSError("no libGL")

    found = {"pytest": broken, "absent": broken}
    found["numpy"] = lambda: [right._replace(run=broken), right]
    monkeypatch.setattr(check, "SUBJECTS", found)
    assert main(["check"]) == 1
    text = capsys.readouterr().out
    assert text.count("FAILED: OSError: no libGL") == 2 and " ok " in text
