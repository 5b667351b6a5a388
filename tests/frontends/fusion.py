"""Tests of fusion that hold in both frameworks. Each front end's tests derive from this."""

import copy
import functools
import pickle
import random
import traceback

import numpy as np
import pytest

from tests.frontends.random_blocks import block_source, import_text, random_blocks
from tests.reference import relative_error

IMAGES = np.random.default_rng(0).normal(size=(4, 3, 5, 5)).astype("float32")

BLOCK = """
import contextlib
from {nn} as nn
from {functional} as F

def passed_on(value, is_on=False):
    return value * 2 if is_on else value

def inherited(block, x):
    return super(Block, block).forward(x)

class Stranger:
    def twice(self, value):
        return self.total(value, value)

    def total(self, a, b):
        return a + b

class Parent(nn.Module):
    def forward(self, x):
        return self.bn(x)

class Block(Parent):
    def __init__(self):
        super().__init__()
        self.bn, self.other = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.relu, self.skip, self.nothing = nn.ReLU(), nn.Identity(), None
        self.inner = nn.Sequential(nn.Sequential(nn.ReLU(), nn.BatchNorm2d(3)), nn.Dropout(0.0))
        self.chain = nn.Sequential(nn.BatchNorm2d(3), nn.LeakyReLU(0.3))
        self.function, self.__slope = F.relu, 0.25

    def helper(self, value):
        return self.relu(value)

    def forward(self, x):
        {body}
"""
# A forward, and what each norm that runs is fused with.
FORWARDS = {
    "return self.relu(self.bn(x))": ["relu"],
    "return self.function(self.bn(x))": ["relu"],
    "return self.helper(super().forward(x))": ["relu"],
    "return F.relu(passed_on(self.skip(self.bn(x))))": ["relu"],
    "return F.leaky_relu(self.bn(x), self.__slope)": ["leaky_relu"],
    "return F.relu6(self.bn(x) + x)": ["add, relu6"],
    "return F.silu(x + self.bn(x))": ["add, silu"],
    "return F.gelu(self.bn(x))": ["gelu"],
    "y = self.bn(x)|return y * F.sigmoid(y)": ["silu"],
    "y = self.bn(x)|return y * F.relu6(y + 3.0) / 6": ["hardswish"],
    "y = self.bn(x)|return F.tanh(F.softplus(y)) * y": ["mish"],
    "return x + self.inner(x)": ["add"],
    "return F.relu(self.bn(x * x) + self.skip(x))": ["add, relu"],
    "return F.relu(self.bn(x) + self.other(x))": ["", "add, relu"],
    "y = self.bn(x)|y += self.other(x)|return F.relu(y)": ["", "add, relu"],
    "y = self.bn(x)|if self.nothing is not None: y = y * 2|y += x|return F.relu(y)": ["add, relu"],
    "for _, layer in enumerate(self.chain): x = layer(x)|return x": ["leaky_relu"],
    "x = self.chain[0](x)|return self.chain[1](x)": ["leaky_relu"],
    "return [F.relu(norm(x)) for norm in (self.bn, self.other)]": ["relu", "relu"],
    "with contextlib.nullcontext():|    x = self.bn(x)|    return F.relu(x)": ["relu"],
    "return [F.relu(norm(y)) for norm, y in zip([self.bn], x[None])]": ["relu"],
    "return F.relu(self.bn(x)) if x.shape[0] < 3 else self(x[:2])": ["relu"],
    "y = self.bn(x)|return F.relu(getattr(self, 'absent', y))": [""],
    "y = self.bn(x)|return F.relu(y) - y": [""],
    "y = self.bn(x)|z = y|return F.relu(y), z": [""],
    "y = self.bn(x) + x|return F.relu(y), y": ["add"],
    "y = self.bn(x)|late = lambda: y|return F.relu(y), late()": [""],
    "y = self.bn(x)|for _ in range(2): x = x - F.relu(y)|return x": [""],
    "x = x * 1|alias = x|x += self.bn(x * 2)|return F.relu(x), alias": [""],
    "y = self.bn(x)|self.bn.eval()|return F.relu(y)": [""],
    "y = self.bn(x)|mean = self.bn.running_mean * 1|return F.relu(y), mean": [""],
    "y = self.bn(x)|return F.relu(y), locals()['y']": [""],
    "try: y = self.bn(x[:, :2])|except ValueError: y = x|return F.relu(y)": [],
    "with contextlib.suppress(ValueError): x = self.bn(x[:, :2])|return F.relu(x)": [],
    "with contextlib.suppress(KeyError): y = self.bn(x); z = F.relu(y); y = {}[0]|return y": [""],
    "return F.relu(inherited(self, x) - x)": [""],
    "return Stranger.twice(Stranger(), self.bn(x))": [""],
}


class FusionTests:
    nn = layers = modules = None  # the framework's modules, ours, and where ours are defined
    imports = None  # for generated source
    narrow_dtypes = None

    def step(self, model, images=IMAGES, dtype="float32"):
        """The outputs, the gradients of the input and parameters, and the state, as arrays."""
        raise NotImplementedError

    @pytest.fixture
    def calls(self, monkeypatch):
        """What each norm that has run was fused with."""
        found, normalize = [], self.modules.normalize

        def record(x, residual, *args):
            y, (options,) = normalize(x, residual, *args), filter(self.is_options, args)
            steps = ["add"] * (residual is not None) + [options.activation]
            found.append(", ".join(filter(None, steps)))
            return y

        monkeypatch.setattr(self.modules, "normalize", record)
        return found

    @pytest.fixture
    def block(self, tmp_path):
        def make(forward):
            text = BLOCK.format(body=forward.replace("|", "\n        "), **self.imports)
            return import_text(tmp_path, "block_under_test", text).Block()

        return make

    @staticmethod
    def is_options(argument):
        return hasattr(argument, "activation_param")

    def pair(self, stock):
        """The model unfused, and fused."""
        convert = self.layers.convert_sync_batchnorm
        return convert(copy.deepcopy(stock), fuse=False), convert(copy.deepcopy(stock))

    def reported(self, model):
        rows = (row.split(None, 1) for row in self.layers.fusion_report(model).splitlines()[1:])
        return dict(rows)

    def assert_same(self, unfused, fused, tolerance=0, **options):
        expected, found = self.step(unfused, **options), self.step(fused, **options)
        for ours, theirs in zip(found, expected, strict=True):
            assert relative_error(ours, theirs, floor=1) <= tolerance

    @pytest.mark.parametrize("forward", FORWARDS)
    def test_forwards(self, block, calls, forward):
        expected = FORWARDS[forward]
        unfused, fused = self.pair(block(forward))
        reported = [row for row in self.reported(fused).values() if "not fused" not in row]
        assert calls == [] and set(filter(None, expected)) <= set(reported)
        is_exact = set(expected) <= {"", "add", "relu", "add, relu"}
        self.assert_same(unfused, fused, 0 if is_exact else 2e-5)
        assert calls == [""] * len(expected) + expected

    def test_sixteen_bits_round_as_separate_ops_do(self, block):
        images = np.random.default_rng(0).normal(size=(4, 3, 19, 19))
        for forward in ("return F.relu(self.bn(x * x) + x)", "return F.relu(self.bn(x))"):
            for dtype in self.narrow_dtypes:
                self.assert_same(*self.pair(block(forward)), images=images, dtype=dtype)

    def test_random_blocks(self, tmp_path, calls, seeds=range(150)):
        for seed, kind in zip(seeds, random_blocks(tmp_path, seeds, **self.imports), strict=True):
            unfused, fused = self.pair(kind())
            watched = random.Random(seed).choice(["relu", "norm1", "ending", *[None] * 5])
            for model in (unfused, fused) if watched else ():
                getattr(model, watched).register_forward_hook(lambda _, __, output: output * 3)
            self.layers.fusion_report(fused)
            for _ in range(2):
                try:
                    expected = self.step(unfused)
                except RuntimeError as error:  # the block overwrites what its own backward needs
                    assert "inplace operation" in str(error)
                    break
                for ours, theirs in zip(self.step(fused), expected, strict=True):
                    np.testing.assert_array_equal(ours, theirs, block_source(seed))
        assert all(calls.count(kind) > 10 for kind in ("relu", "add", "add, relu"))

    def chain(self):
        nn = self.nn
        return nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3), nn.ReLU())

    def test_modules_keep_their_classes_and_places(self, block):
        stock = block("return self.chain(x)")
        for before, after in zip(stock.modules(), self.pair(stock)[1].modules(), strict=True):
            is_norm = isinstance(before, self.nn.BatchNorm2d)
            assert isinstance(after, type(before)) if is_norm else type(after) is type(before)

    def test_hooks_added_later_see_and_change_what_they_would_unfused(self, calls):
        models, seen = self.pair(self.chain()), []

        def halve(module, inputs, output=None):
            value = inputs[0] if output is None else output
            seen.append(float(value.min().item()))
            return value * 0.5

        handles = [model[0].register_forward_hook(halve) for model in models]
        handles += [model[3].register_forward_pre_hook(halve) for model in models]
        self.assert_same(*models)
        assert seen[:2] == seen[2:] and max(seen) < 0 and calls == [""] * 4
        assert all("has hooks" in row for row in self.reported(models[1]).values())
        for handle in handles:
            handle.remove()
        self.assert_same(*models)
        assert calls[-2:] == ["relu", "relu"]

    def test_swapped_and_sliced_children(self, calls):
        unfused, fused = self.pair(self.chain())
        self.assert_same(unfused[:1], fused[:1])
        for model in (unfused, fused):
            model[1], model[2] = self.nn.GELU(), self.nn.Sigmoid()
        self.assert_same(unfused, fused, 2e-5)
        assert calls == ["", "", "", "gelu"]

    def test_a_forward_that_is_replaced_later_runs(self, block, monkeypatch):
        models = self.pair(block("return self.relu(self.bn(x))"))
        for model in models:
            model.relu.forward = lambda x: x * 5
        self.assert_same(*models)
        monkeypatch.setattr(type(models[0]), "forward", lambda self, x: self.bn(x) * 7)
        self.assert_same(*models)

    @pytest.mark.parametrize(
        "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
    )
    def test_a_copy_is_fused_and_its_own(self, block, calls, duplicate):
        model = self.pair(block("return self.relu(self.bn(x)) * self.scale"))[1]
        model.scale = 1
        twin = duplicate(model)
        twin.scale = 0
        assert not self.step(twin)[0].any() and self.step(model)[0].any()
        assert calls == ["relu", "relu"]

    def test_fusion_can_be_taken_back(self, calls):
        stock = self.chain()
        model = self.layers.convert_sync_batchnorm(self.pair(stock)[1], fuse=False)
        self.step(model)
        assert calls == ["", ""] and vars(model).keys() == vars(stock).keys()

    def test_a_forward_without_its_source_runs_unfused(self, block, calls, tmp_path):
        stale = block("return F.relu(self.bn(x))")
        path = tmp_path / "block_under_test.py"
        path.write_text(path.read_text().replace("F.relu(self.bn", "F.silu(self.bn"))
        namespace = {}
        exec(path.read_text(), namespace)

        class Decorated(type(stale)):
            forward = functools.wraps(abs)(lambda self, x: self.relu(self.bn(x)))

        for stock, cause in (
            (stale, "differs from its source file"),
            (namespace["Block"](), "has no source"),
            (Decorated(), "is decorated"),
        ):
            unfused, fused = self.pair(stock)
            self.assert_same(unfused, fused)
            assert self.reported(fused)["bn"].endswith(f".forward {cause}")
        assert set(calls) == {""}

    @pytest.mark.parametrize("name", ["forward", "helper"])
    def test_code_that_is_reloaded_in_place_runs(self, block, name):
        stock = block("return self.helper(self.bn(x))")
        direct, nested = self.pair(stock), self.pair(self.nn.Sequential(stock))
        getattr(type(stock), name).__code__ = (lambda self, x: x * 7).__code__
        self.assert_same(*direct)
        self.assert_same(*nested)

    def test_a_child_whose_forward_is_no_function(self):
        stock = self.chain()
        stock[1] = type("Abs", (self.nn.Module,), {"forward": abs})()
        self.assert_same(*self.pair(stock))

    def test_a_norm_before_an_exception_has_run(self, block, calls):
        with pytest.raises(AttributeError, match="absent"):
            self.step(self.pair(block("y = self.bn(x)|return self.absent(y)"))[1])
        assert calls == [""]

    def test_a_traceback_names_the_line(self, block):
        with pytest.raises(ZeroDivisionError) as caught:
            self.step(self.pair(block("y = F.relu(self.bn(x))|return y, 1 / 0"))[1])
        assert traceback.extract_tb(caught.tb)[-1].line == "return y, 1 / 0"

    def test_the_report_gives_reasons_and_changes_nothing(self, block):
        forward = "self.calls += 1|y = self.bn(x)|z = F.relu(y) * y|z += self.other(x)|return z"
        model = self.pair(block(forward))[1]
        model.calls = 0
        assert self.reported(model) == {
            "bn": "not fused: its output is used twice",
            "other": "not fused: it is added in place to another tensor",
            "inner.0.1": "not fused: no add or activation follows",
            "chain.0": "leaky_relu",
        }
        assert model.calls == 0
