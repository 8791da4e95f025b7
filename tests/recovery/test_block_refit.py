"""The refit that follows the removal of a block in a training loop."""

import copy
import gc

import pytest
import torch
from support import (
    assert_same,
    hook_count,
    images,
    network,
)
from torch import nn

import prunekit as pk
from prunekit.planning import settings


def test_the_loop_refits_the_layers_after_a_block():
    def error(repair):
        torch.manual_seed(0)
        model, x = network().eval(), images(64)
        want = model(x)
        pruner = pk.Pruner(model, None, x, blocks=True, score="l2", repair=repair)
        with pruner.scoring():
            for _ in range(8):
                model(images(32))
        pruner.remove("1 (block)", [0])
        assert not model.training and hook_count(model[0]) == 0
        return (model(x) - want).square().mean()

    assert error(True) < 0.1 * error(False)


@pytest.mark.parametrize("repair", [None, True])
@pytest.mark.filterwarnings("ignore")
def test_frozen_layers_are_refitted_only_on_request(repair):
    model = network().eval()
    model[3].requires_grad_(False)
    before = copy.deepcopy(model)
    options = {"ignore": ["2", "3"], "units": 1, "min_channels": 1000}
    pruner = pk.Pruner(model, None, images(), blocks=True, score="l2", repair=repair, **options)
    with pruner.scoring():
        for _ in range(8):
            model(images(32))
    assert list(pruner.prune().removed) == ["1 (block)"]
    assert not torch.equal(model[2].conv1.weight, before[2].conv1.weight)
    assert all(map(torch.equal, model[3].parameters(), before[3].parameters())) == (repair is None)


def test_the_kept_inputs_are_bounded_and_freed(monkeypatch, request):
    gc.freeze()  # so that a census need not walk what earlier tests left
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(settings, "FOR_BLOCKS", settings.FOR_BLOCKS._replace(examples=40))
    model = network()
    pruner = pk.Pruner(model, None, images(), blocks=True, score="l2", repair=None)

    def held():
        return pk.memory.census().bytes()

    before = held()
    with pruner.scoring():
        for _ in range(20):
            model(images(8))
        with torch.no_grad():
            model(images(100))
    assert held() - before == images(40).nbytes
    pruner.prune()
    assert held() <= before


@pytest.mark.filterwarnings("ignore")
def test_the_fit_holds_in_train_mode_and_for_a_follower():
    model, x = network(), images(256) + 1
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.momentum = 1
    model(x)
    twin = copy.deepcopy(model.eval())
    pruner = pk.Pruner(model, None, x[:4], blocks=True, score="l2", repair=True, followers=[twin])
    with pruner.scoring():
        for part in x.split(32):
            model(part)
    pruner.remove("1 (block)", [0])
    assert_same(twin.state_dict(), model.state_dict(), 1e-4)
    assert_same(model[:4](x), model.train()[:4](x), 1e-3)
