"""pk.Latency on a simulated device, whose clock advances by what each conv would take."""

import copy
import logging
import math
import random
import sys
import types

import onnx
import pytest
import torch
from support import Wired, assert_same, backward, chain, conv, images, network
from torch import nn

import prunekit as pk
from prunekit.graph.example import Example
from prunekit.planning.targets import stopwatch
from prunekit.planning.targets.onnx_stopwatch import Int8Stopwatch, OnnxStopwatch
from prunekit.runtime.gauges import OtherLoad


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


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    monkeypatch.setattr(OtherLoad, "took_needed_cores", lambda self: False)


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


@pytest.mark.parametrize(
    ("block", "options"),
    [(1, {"rounds": 1}), (8, {"rounds": 3}), (16, {"rounds": 1}), (8, {"units": 16, "round_to": 16})],
)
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
    monkeypatch.setattr(stopwatch, "MIN_SECONDS", 0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Dropout(), *chain(16)[2:])
    x = images()
    before, text, state = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    pk.Pruner(model, None, x, keep=pk.Latency(0.9))
    assert_same(model.state_dict(), before)
    assert repr(model) == text and model.training and torch.equal(torch.get_rng_state(), state)


def test_a_block_goes_where_width_saves_no_time(monkeypatch):
    device, model = Device(64), network()
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: device.now))
    convs = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for layer in convs:
        layer.register_forward_hook(lambda layer, *_: device.run(layer) if layer.weight.numel() else None)
    with pytest.raises(pk.PruneError, match="least that can be reached"):
        pk.Pruner(model, None, images(), keep=pk.Latency(0.6)).__enter__()
    options = {"keep": pk.Latency(0.6), "blocks": True, "score": "l2", "repair": False}
    first = pk.Pruner(model, None, images(), **options)
    first.prune()
    second = pk.Pruner(model, None, images(), **options)  # traced without the block that has gone
    second.load_state_dict(first.state_dict())
    second.prune()
    assert second.done and [len(convs), sum(layer.weight.numel() > 0 for layer in convs)] == [8, 4]
    assert second.history[-1].latency_ms == pytest.approx(4000 * device.cost(convs[0]), rel=0.05)


def test_a_warning_when_little_time_is_saved(simulated):
    device, model = simulated(1)
    device.cost = lambda conv: 1e-3 + 1e-7 * conv.weight.shape[:2].numel()
    with pytest.warns(pk.PruneWarning, match=r"of the MACs but takes 7\d% of the time.*blocks=True, or --blocks\)\.$"):
        pk.Pruner(model, None, images(), keep=pk.Latency(0.75), rounds=1, score="l2").prune()


@pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")
def test_time_in_onnx_runtime(monkeypatch):
    """The runtime really runs each export, and the clock counts the weights that it was given."""
    session, run = OnnxStopwatch._session, OnnxStopwatch._run
    monkeypatch.setattr(stopwatch, "MIN_SECONDS", 0)

    def sized(export, *profile):
        made = session(export, *profile)
        made.seconds = 1e-6 * sum(math.prod(x.dims) for x in onnx.load(export.path).graph.initializer)
        return made

    monkeypatch.setattr(OnnxStopwatch, "_session", staticmethod(sized))
    monkeypatch.setattr(OnnxStopwatch, "_run", staticmethod(lambda made, inputs: run(made, inputs) and made.seconds))
    model, keep = chain(32, 32), pk.Latency(0.6, runtime="onnxruntime")
    dense = pk.count(model, images()).params
    pruner = pk.Pruner(model, None, {"input": images()}, keep=keep, rounds=1, score="l2")
    assert pruner.engine.submodel.cost._stopwatch.by_layer([32, 32, 5]).keys() == {"0", "2", "6"}
    event = pruner.prune()
    assert pruner.done and 0.4 < event.params / dense <= 0.6
    assert event.latency_ms == pytest.approx(event.params / 1000, rel=0.01)
    with pytest.raises(pk.PruneError, match=r"runtime='onnxruntime'.*Pass it again"):
        pk.Pruner(model, None, images(), keep=pk.Latency(0.6)).load_state_dict(pruner.state_dict())


def test_a_runtime_that_cannot_be_used_is_refused(monkeypatch):
    with pytest.raises(pk.PruneError, match="Did you mean 'onnxruntime'"):
        pk.Latency(0.5, runtime="onnx_runtime")
    model = Wired(lambda m, x: m.b(m.a(x)) if x.sum() > -1e9 else x, a=conv(3, 8), b=conv(8, 2))
    options = {"keep": pk.Latency(0.5, runtime="onnxruntime"), "score": "l2"}
    with pytest.raises(pk.PruneError, match="cannot export the model"):
        pk.Pruner(model, None, images(), **options)
    assert model.training and isinstance(model.a.weight, nn.Parameter) and model.a.weight.requires_grad
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(pk.PruneError, match=r"needs onnxruntime.*prunekit\[onnx\]"):
        pk.Pruner(model, None, images(), **options)


def test_the_fitted_time_levels_off_below_a_block_of_channels(simulated):
    device, model = simulated(32)
    cost = pk.Pruner(model, None, images(), keep=pk.Latency(0.5)).engine.submodel.cost
    for widths in ([32, 48, 64], [8, 12, 16]):
        assert cost.at([*widths, 5]) / 1e9 == pytest.approx(device.latency(chain(*widths)), rel=0.2)


def test_one_lucky_measurement_does_not_end_the_pruning(simulated, monkeypatch):
    device, model = simulated(8)
    dense, share = device.latency(model), stopwatch.Stopwatch.share
    pruner = pk.Pruner(model, None, images(), keep=pk.Latency(0.5), rounds=3, score="l2")
    monkeypatch.setattr(stopwatch.Stopwatch, "share", lambda *call: share(*call) if call[-1] > 1 else 0.45)
    while not pruner.done:
        pruner.prune()
    assert device.latency(model) / dense <= 0.52


def test_a_device_that_is_mostly_held_up_gives_the_same_model(simulated):
    device, model = simulated(8)
    dense = device.latency(model)

    def wait(*_):
        device.now += 0.05 * (device.random.random() < 0.6)

    model.register_forward_hook(wait)
    pk.Pruner(model, None, images(), keep=pk.Latency(0.5), rounds=1, score="l2").prune()
    assert 0.4 <= device.latency(model) / dense <= 0.52


@pytest.mark.parametrize(("is_busy", "words"), [(False, "misses the target of 50%. It was"), (True, "too noisy")])
def test_the_finished_model_is_timed_again(simulated, monkeypatch, is_busy, words):
    device, model = simulated(8)
    dense, pruner = device.latency(model), pk.Pruner(model, None, images(), keep=pk.Latency(0.5), rounds=1, score="l2")
    pruner.plan()
    device.cost = lambda conv: Device.cost(device, conv) + 0.01  # all that planning measured is now wrong
    monkeypatch.setattr(OtherLoad, "took_needed_cores", lambda self: is_busy)
    with pytest.warns(pk.PruneWarning, match=words):
        event = pruner.prune()
    assert event.latency_ms / 1000 / dense == pytest.approx(device.latency(model) / (dense + 0.03), rel=0.05)


def test_a_time_and_a_count_are_both_met(simulated):
    device, model = simulated(8)
    dense = device.latency(model), pk.count(model, images()).params
    for keep, time, params in (("latency=0.8,params=0.5", 0.8, 0.5), ("params=0.9,latency=0.3", 0.3, 0.9)):
        pruned = copy.deepcopy(model, {id(device): device})
        pk.prune_once(pruned, images(), [images()], keep=keep, repair=False, rounds=2)
        shares = device.latency(pruned) / dense[0] / time, pk.count(pruned, images()).params / dense[1] / params
        assert 0.8 < max(shares) < 1.04


def test_int8_times_integer_kernels_and_leaves_logging_alone(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    model = chain(16, 16)
    watch = Int8Stopwatch(model, Example(images()), pk.Pruner(model, None, images()).engine.submodel.graph)
    export = watch._export([8, 12, 5])
    weights = {tuple(x.dims) for x in onnx.load(export.path).graph.initializer if x.data_type == onnx.TensorProto.INT8}
    assert {(8, 3, 3, 3), (12, 8, 3, 3)} <= weights and not logging.getLogger().handlers
    assert watch.by_layer([16, 16, 5]).keys() == {"0", "2", "6"}
