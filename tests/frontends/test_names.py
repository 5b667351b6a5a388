"""Names for layers that no conversion has named."""

import subprocess
import sys

from mge_syncbn.frontends.names import name_by_birthplace, restart_counts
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
    restart_counts()
    extra = Model()
    model = (lambda: Model())()
    assert model.names == extra.names and len(set(model.names)) == 3


def test_models_from_one_line_are_named_alike_whatever_ran_between():
    assert len({tuple(model.names) for model in [Model() for _ in range(3)]}) == 1


def test_the_top_line_of_a_script():
    code = "from mge_syncbn.frontends.names import *; print(name_by_birthplace())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed == "built at <string>:1\n"
