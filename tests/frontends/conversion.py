"""Tests of conversion that hold in both frameworks. Each front end's tests derive from this."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bench.models import resnet18
from mge_syncbn.layer import ALONE
from tests.reference import relative_error

STORED = Path(__file__).parents[1] / "stored" / "v1"
IMAGES = np.random.default_rng(0).normal(size=(4, 3, 5, 5)).astype("float32")
PHOTOS = np.random.default_rng(0).normal(size=(4, 3, 48, 48)).astype("float32")


def kinds(model):
    return [id(type(module)) for module in model.modules()]


class ConversionTests:
    nn = functional = None  # the framework's
    layers = modules = None  # our layers, and where they are defined
    group_attribute = None

    def step(self, model, images):
        """The output, each parameter's gradient and then the state, as a list of arrays."""
        raise NotImplementedError

    def stored_model(self):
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
            assert len(norms) == 20 and self.layers.fusion_report(model).count("silu") == 17 * fuse
            self.assert_same_function(model, stock, PHOTOS)
        assert kinds(self.layers.revert_sync_batchnorm(model)) == kinds(stock)

        stock = resnet18(self.nn, classes=10)
        model = self.layers.convert_sync_batchnorm(copy.deepcopy(stock), fuse=True)
        assert relative_error(self.step(model, PHOTOS)[0], self.step(stock, PHOTOS)[0]) < 1e-4

    def test_a_bare_layer_stays_the_same_object(self):
        layer, calls = self.nn.BatchNorm2d(3, eps=0.1, momentum=0.3), []
        layer.eval()
        handle = layer.register_forward_hook(lambda module, *_: calls.append(module))
        before = dict(vars(layer)), [*layer.parameters(), *layer.buffers()]
        assert self.layers.convert_sync_batchnorm(layer) is layer
        self.step(layer, IMAGES)
        handle.remove()
        self.step(layer, IMAGES)
        assert (
            calls == [layer] and isinstance(layer, self.layers.SyncBatchNorm) and not layer.training
        )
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
        assert isinstance(stock_sync, self.layers.SyncBatchNorm)
        assert isinstance(stock_sync, self.nn.SyncBatchNorm)
        assert getattr(stock_sync, self.group_attribute) is own
        self.layers.convert_sync_batchnorm(model, given)
        assert [getattr(layer, self.group_attribute) for layer in model] == [given] * 3
        assert type(model[2]) is self.layers.InPlaceABNSync
        assert type(self.layers.revert_sync_batchnorm(stock_sync)) is self.nn.SyncBatchNorm

    def test_a_layer_is_of_its_old_class_and_no_other(self):
        nn = self.nn
        model = nn.Sequential(nn.BatchNorm2d(3), nn.Sequential(nn.BatchNorm1d(3)))
        self.layers.convert_sync_batchnorm(model)
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            flat, deep = twin[0], twin[1][0]
            assert isinstance(flat, nn.BatchNorm2d) and not isinstance(flat, nn.BatchNorm1d)
            assert isinstance(deep, nn.BatchNorm1d) and not isinstance(deep, nn.BatchNorm2d)
            assert isinstance(deep, self.layers.SyncBatchNorm) and deep.layer_name == "1.0"
        assert not isinstance(nn.BatchNorm2d(3), self.layers.SyncBatchNorm)

    def test_only_a_plain_layer_passes_for_a_stock_one(self):
        layers, stock = self.layers, self.nn.BatchNorm2d
        converted = layers.convert_sync_batchnorm(stock(3))
        for layer in (layers.SyncBatchNorm(3), layers.NaiveSyncBatchNorm(3), converted):
            assert isinstance(pickle.loads(pickle.dumps(layer)), stock)
            layer.activation = "relu"
            assert not isinstance(layer, stock) and self.step(layer, IMAGES)[0].min() == 0
            layer.activation = None
            assert isinstance(layer, stock)
        assert not isinstance(layers.InPlaceABN(3, activation="identity"), stock)

    def test_subclasses_keep_their_behaviour(self, monkeypatch):
        nn, functional, groups, normalize = self.nn, self.functional, [], self.modules.normalize

        class Preset(nn.BatchNorm2d):
            def __init__(self):
                super().__init__(3, eps=0.1)
                self.activation = nn.Sigmoid()

        class Squared(Preset):
            def forward(self, x):
                return self.activation(super().forward(x)) ** 2

        class Functional(Preset):
            def forward(self, x):
                return functional.relu(self.norm(x))

            def norm(self, x):
                state = (self.running_mean, self.running_var, self.weight * 2, self.bias)
                return functional.batch_norm(x, *state, training=True, eps=self.eps)

        class Inherited(Functional):
            def forward(self, x):
                return Functional.forward(self, x) + nn.BatchNorm2d.forward(self, x)

        def record(*args):
            groups.extend(arg for arg in args if arg is group)
            return normalize(*(ALONE if arg is group else arg for arg in args))

        monkeypatch.setattr(self.modules, "normalize", record)
        for kind, norms in ((Preset, 1), (Squared, 1), (Functional, 1), (Inherited, 2)):
            for fuse in (False, True):
                group, layer = object(), kind()
                self.layers.convert_sync_batchnorm(layer, group, fuse=fuse)
                self.assert_same_function(layer, kind())
                assert isinstance(layer, kind) and groups.count(group) == norms
                self.layers.revert_sync_batchnorm(layer)
                assert type(layer) is kind and vars(layer).keys() == vars(kind()).keys()

    def test_a_layer_built_from_a_converted_class_keeps_its_own_names(self):
        class Labelled(self.nn.BatchNorm2d):
            def __init__(self, width):
                super().__init__(width)
                self.activation, self.classes = "relu", 10  # which its forward does not use

        rebuilt = type(self.layers.convert_sync_batchnorm(Labelled(3)))(3)
        self.assert_same_function(rebuilt, Labelled(3))

    def test_what_cannot_be_synchronized_is_refused(self):
        nn, functional = self.nn, self.functional

        class Centred(nn.BatchNorm2d):
            def forward(self, x):
                return x - x.mean(0)

        class Hidden(nn.BatchNorm2d):
            forward = eval("lambda self, x: functional.batch_norm(x)", {"functional": functional})

        class Namesake(nn.BatchNorm2d):
            def _normalize(self, x, residual):
                return x

        patched = nn.BatchNorm2d(3)
        patched.forward = abs
        layers = Centred(3), Hidden(3), patched, Namesake(3)
        causes = "neither", "source", "replaced", "_normalize"
        for layer, cause in zip(layers, causes, strict=True):
            model = nn.Sequential(nn.BatchNorm2d(3), nn.Sequential(nn.ReLU(), layer))
            message = rf"'1\.1' \({type(layer).__name__}\).*{cause}"
            self.assert_refused(self.layers.convert_sync_batchnorm, model, message)

    def test_a_model_of_the_first_release_reverts(self):
        fused = self.stored_model()[0]
        assert [layer.activation for layer in list(fused)[::2]] == ["leaky_relu", "relu"]
        self.assert_refused(self.layers.revert_sync_batchnorm, fused[0], "activation 'leaky_relu'")
        reverted = self.layers.revert_sync_batchnorm(copy.deepcopy(fused))
        nn = self.nn
        assert list(map(type, reverted)) == [nn.BatchNorm2d, nn.LeakyReLU, nn.BatchNorm2d, nn.ReLU]
        assert not isinstance(reverted[0], self.layers.SyncBatchNorm)
        self.assert_same_function(self.layers.convert_sync_batchnorm(fused), reverted)

    def test_mapillarys_arguments(self):
        layers, group = self.layers, object()
        layer = layers.InPlaceABNSync(3, 1e-5, 0.1, True, False, "elu", 0.5, group)
        assert (layer.running_mean, layer.activation_param, layer.group) == (None, 0.5, group)
        layer.set_group(None)
        assert getattr(layer, self.group_attribute) is None and isinstance(layer, layers.ABN)
        assert layers.InPlaceABNSync(3, 1e-5, 0.1, True, "elu", 0.5, group).group is group
        assert layers.InPlaceABN(3, activation="none").activation == "identity"
        stock = self.nn.Sequential(self.nn.BatchNorm2d(3), self.nn.LeakyReLU(0.2))
        self.assert_same_function(self.nn.Sequential(layers.ABN(3, slope=0.2)), stock)
        with pytest.raises(TypeError, match="multiple values for argument 'eps'"):
            layers.ABN(3, 1e-5, eps=1e-5)

    def test_paddleocrs_order_is_named(self):
        with pytest.raises(ValueError, match=r"order is \(num_features, eps, momentum\)"):
            self.layers.NaiveSyncBatchNorm(4, 0.9)

    def test_revert_refuses_what_no_stock_layer_computes(self):
        nn, layers, revert = self.nn, self.layers, self.layers.revert_sync_batchnorm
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
