"""What prune_once leaves alone: frozen layers, and the whole model after bad input or a failure."""

import copy
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import Residual, assert_same, images, network, sgd, train_step
from torch import nn

import prunekit as pk
from prunekit.recovery import layerwise_fit, model_refinement

pytestmark = pytest.mark.filterwarnings("ignore:The batches give too few rows")


def error(model, dense, x):
    with torch.no_grad():
        return ((model.eval()(x) - dense.eval()(x)).norm() / dense(x).norm()).item()


def spoil(failure, parameters, *_):
    parameters[-1].detach().mul_(torch.nan)
    raise failure


@pytest.mark.parametrize(("failure", "words"), [(RuntimeError, "refinement failed"), (MemoryError, "out of memory")])
def test_a_stage_that_fails_is_raised_and_leaves_the_dense_model(monkeypatch, failure, words):
    model = Residual()
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(model_refinement, "refine", partial(spoil, failure))
    with pytest.raises(pk.PruneError, match=f"{words}.*repair=False"):
        pk.prune_once(model, images(), [images(128)], keep=pk.Macs(0.5), rounds=2)
    assert_same(model.state_dict(), before)


def test_a_model_that_cannot_be_copied_is_refused_unless_it_is_only_cut():
    model = Residual()
    model.lock = threading.Lock()
    with pytest.raises(pk.PruneError, match=r"dense copy.*repair=False"):
        pk.prune_once(model, images(), images(64).split(32), keep=pk.Macs(0.5))
    assert pk.count(model, images()) == pk.count(Residual(), images())
    assert pk.prune_once(model, images(), images(64).split(32), keep=pk.Macs(0.5), rounds=1, repair=False).done


def test_a_fit_that_fails_in_a_loop_takes_the_cut_back(monkeypatch):
    model = network()
    optimizer = sgd(model)
    pruner = pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.2), rounds=1, blocks=True, min_channels=6)
    with pruner.scoring():
        for step in range(4):
            train_step(model, optimizer, step)
    assert any("(block)" in name for name in pruner.plan().removed)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], pruner.groups])
    monkeypatch.setattr(layerwise_fit.LayerwiseFit, "run", lambda *_: spoil(MemoryError, [*model.parameters()]))
    with pytest.raises(torch.OutOfMemoryError):
        pruner.prune()
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before[:2])
    assert pruner.groups == before[2] and not pruner.history


def is_cut_from(small, large):
    return all(torch.isin(a, b).all() for a, b in zip(*(m.state_dict().values() for m in (small, large)), strict=True))


@pytest.mark.parametrize("how", ["frozen", "module", "name", "class"])
def test_frozen_and_ignored_layers_keep_their_values(how):
    model = Residual().eval()
    model.wide[1].running_mean.normal_()
    dense, ignore = copy.deepcopy(model), {"module": [model.wide], "name": ["wide"], "class": [nn.BatchNorm2d]}
    if how == "class":
        model.inner[1] = dense.inner[1] = model.stem[1] = dense.stem[1] = nn.Identity()
    model.wide.requires_grad_(how != "frozen")
    with nullcontext() if how == "class" else pytest.warns(pk.PruneWarning, match="not refitted: `wide.0`"):
        pk.prune_once(model, images(), [images(128)], keep=pk.Macs(0.3), rounds=2, refine=5, ignore=ignore.get(how, ()))
    assert model.wide[0].in_channels < 8 and is_cut_from(model.wide[1], dense.wide[1])
    assert is_cut_from(model.wide[0], dense.wide[0]) == (how != "class")
    assert not is_cut_from(model.back, dense.back)


def test_a_model_that_is_frozen_throughout_is_refitted_like_any_other():
    model, data = Residual().eval(), [images(64)]
    frozen = copy.deepcopy(model).requires_grad_(False)
    for each in (model, frozen):
        pk.prune_once(each, images(), data, keep=pk.Macs(0.5), rounds=2, refine=3)
    assert_same(frozen.state_dict(), model.state_dict())
    assert not any(parameter.requires_grad for parameter in frozen.parameters())


@pytest.mark.parametrize("options", [{}, {"repair": False}, {"blocks": True}])
@pytest.mark.parametrize("stop", ["a later round", "Ctrl-C"])
def test_a_call_that_fails_late_leaves_the_dense_model(monkeypatch, stop, options):
    def loss(model, x):
        if pk.count(model, x).macs < 0.6 * macs and (stop != "Ctrl-C" or options.get("repair") is False):
            raise KeyboardInterrupt if stop == "Ctrl-C" else ValueError
        return model(x).square().mean()

    model, x = Residual(), images()
    model(x).sum().backward()
    before, macs = copy.deepcopy(model), pk.count(model, x).macs
    gradients = [p.grad.clone() for p in model.parameters()]
    monkeypatch.setattr(model_refinement, "refine", partial(spoil, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt if stop == "Ctrl-C" else pk.PruneError):
        pk.prune_once(model, x, images(64).split(32), loss, keep=pk.Macs(0.1), rounds=3, **options)
    assert_same(model.state_dict(), before.state_dict(), 0)
    assert_same([p.grad for p in model.parameters()], gradients, 0)
    assert repr(model) == repr(before) and all(p.requires_grad for p in model.parameters())
    assert_same(model(x), before(x), 0)


@pytest.mark.parametrize("loss", [None, lambda m, x: m(x).square().mean() + (torch.inf if len(x) == 31 else 0)])
def test_a_batch_with_nan_or_an_infinite_loss_is_named_and_left_out(loss):
    dense, data = Residual(), list(images(128).split(32))
    clean, model, bad = copy.deepcopy(dense), copy.deepcopy(dense), images(31) + 2
    bad[0, 0, 0, 0] = 0 if loss else torch.nan
    options = {"keep": pk.Macs(0.5), "score": "l2", "rounds": 2, "refine": 0}
    pk.prune_once(clean, images(), data, loss, **options)
    with pytest.warns(pk.PruneWarning, match="1 of 5 batches give NaN"):
        # The default loss draws new numbers for each batch, so there the bad one comes last.
        pk.prune_once(model, images(), [bad, *data] if loss else [*data, bad], loss, **options)
    assert_same(model.state_dict(), clean.state_dict(), 1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"refine": -1}, "refine must be"),
        ({"refine": True}, "refine must be"),
        ({"refine": 5, "repair": False}, "refine needs"),
        ({"distill": True}, "distill"),
        ({"device": "cdua"}, "device='cdua' cannot be used"),
        ({"batches": [images() * torch.nan]}, "Every batch gives NaN"),
        ({"batches": [images(channels=5)]}, "each batch is an input"),
        ({"batches": images()}, r"x\.split"),
    ],
)
def test_bad_input_changes_nothing(options, words):
    model = Residual()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match=words):
        pk.prune_once(model, images(), **{"batches": [images()], "keep": pk.Macs(0.5), **options})
    assert_same(model.state_dict(), before)
