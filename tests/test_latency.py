"""pk.Latency on a simulated device, whose clock advances by what each conv would take."""

import copy
import math
import random
import types

import pytest
import torch
from support import assert_same, backward, chain, images
from torch import nn

import prunekit as pk
from prunekit.costs import stopwatch


class Device:
    """Works on whole blocks of channels. Now and then a call is held up."""

    def __init__(self, block):
        self.block, self.now, self.random = block, 0.0, random.Random(0)

    def cost(self, conv):
        outputs, inputs = (math.ceil(size / self.block) * self.block for size in conv.weight.shape[:2])
        return 1e-3 + 2e-6 * inputs * outputs

    def run(self, conv, *_):
        self.now += self.cost(conv) * (3 if self.random.random() < 0.03 else self.random.uniform(0.98, 1.02))

    def latency(self, model):
        return sum(self.cost(layer) for layer in model if isinstance(layer, nn.Conv2d))


@pytest.fixture
def simulated(monkeypatch):
    def build(block):
        device, model = Device(block), chain(64, 96, 128)
        monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: device.now))
        for layer in model:
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(device.run)
        return device, model

    return build


@pytest.mark.parametrize("block", [1, 8, 16])
@pytest.mark.parametrize("options", [{"rounds": 1}, {"rounds": 3}, {"units": 16, "round_to": 16}])
def test_the_target_is_met_on_the_steps_of_the_device(simulated, block, options):
    device, model = simulated(block)
    dense = device.latency(model)
    pruner = pk.Pruner(model, None, images(), keep=pk.Latency(0.5), **options)
    while not pruner.done:
        with pruner.scoring():
            backward(model)
        assert pruner.plan() == pruner.prune()
    assert 0.4 <= device.latency(model) / dense <= 0.52
    assert pruner.history[-1].latency_ms == pytest.approx(1000 * device.latency(model), rel=0.05)
    assert all(group.width % block == 0 for group in pruner.groups[:-1] if group.width > block)


def test_a_budget_in_milliseconds_and_a_resume(simulated):
    device, model = simulated(8)
    options = {"keep": pk.Latency(count=20), "rounds": 2, "score": "l2"}
    first = pk.Pruner(model, None, images(), **options)
    first.prune()
    second = pk.Pruner(model, None, images(), **options)
    second.load_state_dict(first.state_dict())
    assert not second.done
    second.prune()
    assert second.done and 0.016 < device.latency(model) < 0.0205
    with pytest.raises(pk.PruneError, match="measured at construction"):
        pk.Pruner(model, None, images()).load_state_dict(second.state_dict())


def test_what_overhead_rules_out_is_refused(simulated):
    _, model = simulated(8)
    with pytest.raises(pk.PruneError, match="least that can be reached"):
        pk.Pruner(model, None, images(), keep=pk.Latency(0.02)).__enter__()


def test_timing_leaves_the_model_as_it_was(monkeypatch):
    monkeypatch.setattr(stopwatch, "LEAST_SECONDS", 0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Dropout(), *chain(16)[2:])
    x = images()
    before, text, state = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    pk.Pruner(model, None, x, keep=pk.Latency(0.9))
    assert_same(model.state_dict(), before)
    assert repr(model) == text and model.training and torch.equal(torch.get_rng_state(), state)
