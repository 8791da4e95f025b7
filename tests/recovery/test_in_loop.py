"""Pruner(refine=n), against the dense model, the same loop without it, and a run that was never stopped."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import Residual, assert_same, batch, chain, images, network
from torch.optim.swa_utils import AveragedModel

import prunekit as pk
from prunekit.recovery.model_refinement import ModelRefiner

KEEP = pk.Macs(0.4)
pytestmark = pytest.mark.filterwarnings("ignore:The pruner closed")


def train(model, optimizer, pruner, steps):
    for step in steps:
        x, y = batch(step, 32)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        pruner.prune_every(4)


def settled(build):
    """With the BatchNorm statistics of its data, as a trained model has."""
    torch.manual_seed(0)
    model = build()
    with torch.no_grad():
        for step in range(40):
            model(batch(step, 64)[0])
    return model


def pruned(dense, kind=torch.optim.SGD, **options):
    model = copy.deepcopy(dense)
    optimizer = kind(model.parameters(), 1e-6)
    with pk.Pruner(model, optimizer, images(), keep=KEEP, **options) as pruner:
        train(model, optimizer, pruner, range(13))
    assert pruner.done and model.training and not any(module._forward_pre_hooks for module in model.modules())
    return model


@torch.no_grad()
def error(model, dense, training=False):
    x = batch(99, 512)[0]
    return F.mse_loss(copy.deepcopy(model).train(training)(x), copy.deepcopy(dense).eval()(x))


@pytest.mark.parametrize("options", [{"rounds": 1}, {"rounds": 3}, {"score": "l2"}])
def test_the_result_is_nearer_to_the_dense_model_in_both_modes(options):
    dense = settled(network)
    plain, refined = pruned(dense, **options), pruned(dense, refine=40, **options)
    assert error(refined, dense) < 0.85 * error(plain, dense)
    assert error(refined, dense, training=True) < 1.3 * error(refined, dense)


@pytest.mark.parametrize(("stop", "resizes_first"), [(2, False), (5, False), (6, True), (10, True), (12, True)])
@pytest.mark.parametrize("blocks", [False, True])
def test_a_resumed_run_ends_alike(stop, resizes_first, blocks):
    options, model = {"keep": pk.Macs(0.2), "rounds": 3, "refine": 3, "blocks": blocks}, settled(network)
    optimizer = torch.optim.AdamW(model.parameters())
    with pk.Pruner(model, optimizer, images(), **options) as pruner:
        train(model, optimizer, pruner, range(stop))
        torch.save([part.state_dict() for part in (model, optimizer, pruner)], file := io.BytesIO())
        train(model, optimizer, pruner, range(stop, 14))
    saved, resumed = torch.load(io.BytesIO(file.getvalue()), weights_only=True), network()
    assert ("refinement" in saved[2]) == (4 <= stop < 12)
    second = torch.optim.AdamW(resumed.parameters())
    if resizes_first:
        pk.load_state_dict(resumed, saved[0])
    pruner = pk.Pruner(resumed, second, images(), **options)
    pk.load_state_dict(resumed, saved[0])
    second.load_state_dict(saved[1])
    pruner.load_state_dict(saved[2])
    train(resumed, second, pruner, range(stop, 14))
    assert_same(resumed.state_dict(), model.state_dict())
    assert_same(second.state_dict()["state"], optimizer.state_dict()["state"])


def test_the_dense_weights_are_freed():
    model = Residual()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pk.Pruner(model, optimizer, images(), keep=KEEP, rounds=2, refine=0) as pruner:
        train(model, optimizer, pruner, range(4))
        held = weakref.ref(pruner.state_dict()["refinement"]["tensors"]["head.weight"])
        assert held().shape == (5, 108)
        train(model, optimizer, pruner, range(4))
        gc.collect()
        assert pruner.done and held() is None and "recent" not in pruner.state_dict()


def test_followers_frozen_layers_momentum_and_random_numbers():
    def run(**options):
        model = settled(Residual)
        model.inner.requires_grad_(False)
        optimizer, average = torch.optim.Adam(model.parameters(), 0.0), AveragedModel(model)
        pruner = pk.Pruner(model, optimizer, images(), keep=KEEP, rounds=1, followers=[average], **options)
        train(model, optimizer, pruner, range(4))
        return model, average.module, optimizer.state_dict()["state"], torch.rand(3)

    (model, follower, state, draws), (plain, _, plain_state, plain_draws) = run(refine=10), run()
    assert not torch.equal(model.stem[0].weight, plain.stem[0].weight)
    assert_same(model.inner[0].weight, plain.inner[0].weight)
    assert_same((state, draws), (plain_state, plain_draws))
    assert_same(follower.head.weight, model.head.weight, 1e-5)


def test_an_optimizer_that_returns_to_its_copy_of_the_weights_keeps_the_reconstruction():
    class WithMasters(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.copy_(self.state[weight].setdefault("master", weight.clone()))

    dense = chain(12, 12)
    assert error(pruned(dense, WithMasters, refine=20), dense) < 1.2 * error(pruned(dense, refine=20), dense)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failed_refinement_leaves_the_model_as_it_was_before_that_prune(monkeypatch, failure):
    def fail(*_):
        raise failure

    model = Residual()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    pruner = pk.Pruner(model, optimizer, images(), keep=KEEP, rounds=2, refine=5)
    train(model, optimizer, pruner, range(7))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    with monkeypatch.context() as patch, pytest.raises((pk.PruneError, KeyboardInterrupt)):
        patch.setattr(ModelRefiner, "run", fail)
        pruner.prune()
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before)
    train(model, optimizer, pruner, range(7, 12))
    assert pruner.done


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refine": 5}, "Pass keep"),
        ({"refine": True, "keep": KEEP}, "number of steps"),
        ({"refine": 0, "keep": KEEP, "repair": False}, "Leave out either"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pk.PruneError, match=message):
        pk.Pruner(Residual(), None, images(), **options)
