"""Tests of conversion that hold in both frameworks. Each front end's tests derive from this."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from bench.models import resnet18
from tests.reference import relative_error

IMAGES = np.random.default_rng(0).normal(size=(4, 3, 5, 5)).astype("float32")
PHOTOS = np.random.default_rng(0).normal(size=(4, 3, 48, 48)).astype("float32")


def kinds(model):
    return [type(module) for module in model.modules()]


class ConversionTests:
    nn = layers = None  # the framework's modules, and ours
    group_attribute = None

    def step(self, model, images):
        """The output, each parameter's gradient and then the state, as a list of arrays."""
        raise NotImplementedError

    def assert_same_function(self, model, other, images=IMAGES):
        assert list(model.state_dict()) == list(other.state_dict())
        for ours, theirs in zip(self.step(model, images), self.step(other, images), strict=True):
            assert relative_error(ours, theirs, floor=0.1) < 2e-4

    def assert_refused(self, function, model, message):
        before = kinds(model)
        with pytest.raises(TypeError, match=message):
            function(model)
        assert kinds(model) == before

    def test_resnet18(self):
        # Rounding moves some of a million values across ReLU's kink, which gradients would show.
        smooth = {"ReLU": self.nn.SiLU, "MaxPool2d": self.nn.AvgPool2d}
        stock = resnet18(SimpleNamespace(**vars(self.nn) | smooth), classes=10)
        for fuse in (False, True):
            model = self.layers.convert_sync_batchnorm(copy.deepcopy(stock), fuse=fuse)
            norms = [m for m in model.modules() if isinstance(m, self.layers.SyncBatchNorm)]
            assert len(norms) == 20 and sum(m.activation == "silu" for m in norms) == 9 * fuse
            self.assert_same_function(model, stock, PHOTOS)
        assert kinds(self.layers.revert_sync_batchnorm(model)) == kinds(stock)

        stock = resnet18(self.nn, classes=10)
        model = self.layers.convert_sync_batchnorm(copy.deepcopy(stock), fuse=True)
        assert relative_error(self.step(model, PHOTOS)[0], self.step(stock, PHOTOS)[0]) < 1e-4

    def test_a_bare_layer_stays_the_same_object(self):
        layer, calls = self.nn.BatchNorm2d(3, eps=0.1, momentum=0.3), []
        layer.eval()
        handle = layer.register_forward_hook(lambda module, *_: calls.append(type(module)))
        before = dict(vars(layer)), [*layer.parameters(), *layer.buffers()]
        assert self.layers.convert_sync_batchnorm(layer) is layer
        self.step(layer, IMAGES)
        handle.remove()
        self.step(layer, IMAGES)
        assert calls == [self.layers.SyncBatchNorm] and not layer.training
        assert list(map(id, before[1])) == list(map(id, [*layer.parameters(), *layer.buffers()]))
        assert type(self.layers.revert_sync_batchnorm(layer)) is self.nn.BatchNorm2d
        assert vars(layer).keys() == before[0].keys()

    def test_groups(self):
        own, given = object(), object()
        stock_sync = self.nn.SyncBatchNorm(3, **{self.group_attribute: own})
        model = self.nn.Sequential(
            stock_sync, self.nn.BatchNorm1d(3), self.layers.InPlaceABNSync(3)
        )
        self.layers.convert_sync_batchnorm(model)
        assert type(stock_sync) is self.layers.SyncBatchNorm
        assert getattr(stock_sync, self.group_attribute) is own
        self.layers.convert_sync_batchnorm(model, given)
        assert [getattr(layer, self.group_attribute) for layer in model] == [given] * 3
        assert type(model[2]) is self.layers.InPlaceABNSync
        assert type(self.layers.revert_sync_batchnorm(stock_sync)) is self.nn.SyncBatchNorm

    def test_fusion_and_back_through_a_pickle(self):
        nn, shared = self.nn, self.nn.ReLU()
        activations = [nn.LeakyReLU(0.3), shared, nn.SiLU(), shared, nn.Sigmoid()]
        stock = nn.Sequential(*(m for a in activations for m in (nn.BatchNorm2d(3), a)), shared)
        model = self.layers.convert_sync_batchnorm(copy.deepcopy(stock), fuse=True)
        assert [m.activation for m in list(model)[:10:2]] == [
            "leaky_relu",
            "relu",
            "silu",
            "relu",
            None,
        ]
        self.assert_same_function(self.layers.convert_sync_batchnorm(model, fuse=True), stock)
        model = pickle.loads(pickle.dumps(model))
        model.eval()
        self.layers.revert_sync_batchnorm(model)
        assert kinds(model) == kinds(stock) and model[3] is model[7] is model[10]
        assert not any(module.training for module in model.modules())
        model.train()
        self.assert_same_function(model, stock)

    def test_fusion_leaves_alone_what_it_could_change(self):
        nn = self.nn

        class Reversed(nn.Sequential):
            def forward(self, x):
                return self[0](self[1](x))

        class Doubled(nn.ReLU):
            def forward(self, x):
                return 2 * super().forward(x)

        twice, watched, before, after = nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.ReLU(), nn.ReLU()
        watched.register_forward_hook(lambda module, inputs, output: output + 1)
        before.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
        after.register_forward_hook(lambda module, inputs, output: output * output)
        stock = nn.Sequential(
            *(twice, nn.ReLU(), watched, nn.ReLU(), nn.BatchNorm2d(3), before),
            *(nn.BatchNorm2d(3), after, nn.BatchNorm2d(3), Doubled()),
            *(Reversed(nn.BatchNorm2d(3), nn.ReLU()), nn.Sequential(twice)),
        )
        model = self.layers.convert_sync_batchnorm(copy.deepcopy(stock), fuse=True)
        assert model[0] is model[11][0] and nn.Identity not in kinds(model)
        self.assert_same_function(model, stock)

    def test_subclasses(self):
        nn, convert = self.nn, self.layers.convert_sync_batchnorm

        class Preset(nn.BatchNorm2d):
            def __init__(self):
                super().__init__(3, eps=0.1)

        class Squared(nn.BatchNorm2d):
            def forward(self, x):
                return super().forward(x) ** 2

        patched, crowded = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        patched.forward, crowded.activation = abs, "its own"
        for layer, cause in (
            (Squared(3), "forward"),
            (patched, "forward"),
            (crowded, "activation"),
        ):
            model = nn.Sequential(Preset(), nn.Sequential(nn.ReLU(), layer))
            self.assert_refused(convert, model, rf"'1\.1' \({type(layer).__name__}\).*{cause}")
        self.assert_same_function(convert(Preset()), Preset())
        assert type(self.layers.revert_sync_batchnorm(convert(Preset()))) is Preset

    def test_revert_refuses_what_no_stock_layer_computes(self):
        nn, layers, revert = self.nn, self.layers, self.layers.revert_sync_batchnorm
        fused = layers.convert_sync_batchnorm(
            nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()), fuse=True
        )
        self.assert_refused(revert, fused[0], "activation 'relu'")
        for layer in (
            layers.SyncBatchNorm(3, activation="relu"),
            layers.InPlaceABN(3, activation="identity"),
            layers.NaiveSyncBatchNorm(3),
        ):
            self.assert_refused(revert, nn.Sequential(layers.SyncBatchNorm(3), layer), "layer '1'")
        assert type(revert(layers.SyncBatchNorm(3))) is nn.SyncBatchNorm

    def test_only_modules_are_taken(self):
        with pytest.raises(TypeError, match="expected a module, not list"):
            self.layers.convert_sync_batchnorm([self.nn.BatchNorm2d(3)])
