"""Names for layers that no conversion has named."""

import subprocess
import sys

from mge_syncbn.frontends.names import name_by_birthplace, restart_counts
from mge_syncbn.runtime.program import Call
from tests.ranks import ROOT


class Model:
    def __init__(self):
        self.names = [self.helper(), self.helper()]
        self.names += [self.helper()]

    def helper(self):
        return name_by_birthplace()

    def named_modules(self):
        return []


def test_a_models_names_differ_and_depend_on_nothing_else():
    extra = Model()
    model = (lambda: Model())()
    assert model.names == extra.names and len(set(model.names)) == 3


def test_models_from_one_line_are_named_alike_whatever_ran_between():
    assert len({tuple(model.names) for model in [Model() for _ in range(3)]}) == 1


def row(length, after_each=lambda name: None):
    restart_counts(Call((), transport=object()))
    names = []
    for _ in range(length):
        names.append(name_by_birthplace())
        after_each(names[-1])
    return names


def evaluate(name):
    restart_counts(Call((), caller=f"layer {name} with relu"))


def test_a_row_is_named_alike_whatever_one_rank_evaluates_meanwhile():
    names = row(3)
    assert len(set(names)) == 3
    assert row(3, lambda _: evaluate(name_by_birthplace())) == names
    assert row(3, lambda _: evaluate("stem.bn")) == names


def test_a_loop_that_builds_and_runs_a_layer_may_go_round_more_often_on_one_rank():
    assert row(3, evaluate)[-1] == row(1, evaluate)[-1]


def test_the_top_line_of_a_script():
    code = "from mge_syncbn.frontends.names import *; print(name_by_birthplace())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed == "built at <string>:1\n"
