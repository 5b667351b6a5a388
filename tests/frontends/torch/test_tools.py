"""A converted PyTorch model is still itself to other tools."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mge_syncbn import torch as layers
from tests.frontends.torch.job import leave_job
from tests.frontends.torch.steps import random, saved_by, trained

timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")

X = random((2, 3, 8, 8))
CONVERTERS = [
    nn.SyncBatchNorm.convert_sync_batchnorm,
    timm.layers.convert_sync_batchnorm,
    timm.layers.freeze_batch_norm_2d,
]


@pytest.fixture
def pair():
    """A stock model in eval mode, and its converted copy."""
    stock = nn.Sequential(
        *(nn.Conv2d(3, 4, 1), trained(nn.BatchNorm2d(4)), nn.ReLU()),
        torchvision.models.resnet.BasicBlock(4, 4),
        timm.layers.ConvNormAct(4, 4, act_layer=nn.SiLU),
    ).eval()
    return stock, layers.convert_sync_batchnorm(copy.deepcopy(stock))


def test_freezing_stops_the_statistics(pair):
    def by_class(model):
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()

    for freeze in (timm.utils.freeze, by_class):
        model = nn.Sequential(copy.deepcopy(pair[1]), layers.SyncBatchNorm(4)).train()
        freeze(model)
        before = copy.deepcopy(model.state_dict())
        assert_close(model[0](X), pair[0](X))
        model(X)
        assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("converter", CONVERTERS)
def test_other_converters_treat_it_as_stock(pair, converter):
    stock, model = (converter(model).eval() for model in pair)
    assert_close(model(X), stock(X))
    assert not any(isinstance(module, layers.SyncBatchNorm) for module in model.modules())


@pytest.mark.parametrize("converter", CONVERTERS)
def test_other_converters_leave_an_activated_layer_alone(converter):
    activated = [layers.SyncBatchNorm(3, activation="relu"), layers.InPlaceABNSync(3)]
    assert list(converter(nn.Sequential(*activated))) == activated


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_folding_and_quantizing(pair):
    stock, model = pair
    folded = copy.deepcopy(model)
    folded[0], folded[1] = fuse_conv_bn_eval(folded[0], folded[1]), nn.Identity()
    assert_close(folded(X), stock(X))
    for each in pair:
        torch.ao.quantization.fuse_modules(each, [["0", "1", "2"]], inplace=True)
    assert type(model[0]) is type(stock[0]) is not nn.Conv2d
    assert_close(model(X), stock(X))


def test_feature_extractors_see_the_values_between(pair):
    def by_child(model):
        return torchvision.models._utils.IntermediateLayerGetter(model, {"1": "norm", "3": "block"})

    def by_node(model):
        extraction = torchvision.models.feature_extraction
        return extraction.create_feature_extractor(model[:4], ["1", "3.bn2", "3.add"])

    for extractor in (by_child, by_node):
        assert_close(*(extractor(model)(X) for model in pair))


def test_fx_keeps_each_layer_whole(pair):
    model = pair[1].append(layers.SyncBatchNorm(4, activation="relu"))
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    for training in (False, True):
        assert_close(traced.train(training)(X), model.train(training)(X))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_timm_layer_sees_each_batch_once(use_reentrant):
    stock = timm.layers.BatchNormAct2d(3, momentum=None)
    layer = layers.convert_sync_batchnorm(copy.deepcopy(stock))
    checkpoint(layer, X.clone().requires_grad_(), use_reentrant=use_reentrant).sum().backward()
    stock(X)
    assert_close(layer.state_dict(), stock.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_unfused_program(pair, strict):
    stock, model = pair
    program = torch.export.export(model, (X,), strict=strict)
    assert "mge_syncbn" not in str(program.graph)
    assert_close(program.module()(X), stock(X))


def test_compiled_it_is_one_fused_graph_also_under_ddp(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stock, model = (each.train() for each in pair)
    model.append(layers.convert_sync_batchnorm(nn.SyncBatchNorm(4)))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        found = nn.parallel.DistributedDataParallel(compiled)(X)
        with pytest.raises(ValueError, match="only work with GPU"):
            nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(4))
    finally:
        leave_job()
    assert_close(found, nn.BatchNorm2d(4)(stock(X)), atol=1e-4, rtol=1e-4)
    (graph,) = graphs
    assert not {"relu", "silu", "iadd"} & {node.name for node in graph.graph.nodes}


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("resnet18", 17),
        ("mobilenet_v2", 35),
        ("timm/test_byobnet", None),
        ("timm/test_efficientnet", None),
    ],
)
def test_real_models_equal_stock_in_float64(name, activations):
    make = timm.create_model if "/" in name else torchvision.models.get_model
    stock = make(name.removeprefix("timm/")).double()
    model, x = layers.convert_sync_batchnorm(copy.deepcopy(stock)), random((3, 3, 33, 33)).double()
    results = []
    for each in (stock, model):
        torch.manual_seed(0)
        y = each(x)
        results.append(
            (y, torch.autograd.grad(y.square().mean(), [*each.parameters()]), each.state_dict())
        )
    assert_close(*results)
    assert activations in (None, layers.fusion_report(model).count("relu"))


def test_mobilenet_v2_keeps_three_quarters_of_stocks_memory_at_most():
    def kept_by(model):
        _, saved = saved_by(lambda: model(random((2, 3, 96, 96))))
        storages = [
            tensor.untyped_storage() for tensor in saved if not isinstance(tensor, nn.Parameter)
        ]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    stock = torchvision.models.mobilenet_v2()
    assert kept_by(layers.convert_sync_batchnorm(copy.deepcopy(stock))) <= 0.75 * kept_by(stock)
