"""What a user does on a GPU. Each test also runs on the CPU, so that it cannot fall behind where there is none."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, batch, block, chain, conv, images, sgd, train_step
from torch import nn

import prunekit as pk

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


@contextmanager
def waits_refused(device):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize("options", [{}, {"keep": pk.Macs(0.5)}, {"keep": pk.Macs(0.5), "refine": 0}])
@pytest.mark.filterwarnings("ignore:The pruner closed")
def test_scored_steps_do_not_synchronise(device, options):
    model, (x, y) = Residual().to(device), on(device, *batch(0))
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, x, window=3, **options) as pruner:
        with waits_refused(device):
            for _ in range(4):
                step(model, optimizer, x, y)
                pruner.prune_every(5)
        assert len(pruner.scores()) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_under_autocast_are_those_in_float32(device, dtype):
    def scores(enabled):
        model = copy.deepcopy(dense)
        scaler = torch.amp.GradScaler(device, init_scale=256, enabled=enabled)
        pruner = pk.Pruner(model, None, x, scaler=scaler)
        with pruner.scoring():
            with torch.autocast(device, dtype, enabled):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
        return torch.cat(list(pruner.scores().values()))

    dense, (x, y) = chain(8, 8).to(device), on(device, *batch(0, 32))
    assert (scores(True) - scores(False)).norm() < 0.05 * scores(False).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loop_learns_under_autocast_with_a_teacher_and_refinement(device, dtype):
    model, (x, y), losses = Residual().to(device), on(device, *batch(0, 32)), []
    optimizer, scaler = sgd(model), torch.amp.GradScaler(device, init_scale=256, enabled=dtype == torch.float16)
    for _ in range(10):
        step(model, optimizer, x, y)
    with pk.Pruner(model, optimizer, x, keep=pk.Macs(0.6), scaler=scaler, distill=True, refine=10) as pruner:
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast(device, dtype):
                losses.append(F.cross_entropy(model(x), y))
                loss = losses[-1] + pruner.distillation_loss(x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            pruner.prune_every(4)
    assert pruner.done and losses[-1] < 1.2  # guessing gives 1.6
    assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.float32, device)}


@pytest.mark.parametrize(("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})])
def test_a_fused_optimizer_takes_the_steps_of_a_plain_one(device, kind, options):
    def run(fused):
        model = copy.deepcopy(dense)
        optimizer = kind(model.parameters(), 0.01, fused=fused, **options)
        with pk.Pruner(model, optimizer, x, keep=pk.Macs(0.5)) as pruner:
            for _ in range(7):
                step(model, optimizer, x, y)
                pruner.prune_every(2)
        return model.state_dict()

    dense = chain(12, 10).to(device, torch.float64, memory_format=torch.channels_last)
    x, y = on(device, *batch(0, 16, torch.float64))
    assert_same(run(True), run(False), 1e-5)


@pytest.mark.parametrize("lies_on_it", [True, False])
def test_prune_once_beats_a_plain_cut(device, lies_on_it):
    home = device if lies_on_it else "cpu"
    dense, x, errors = chain(16, 16).to(home), images(256).to(home), []
    for options in ({"refine": 10, "device": None if lies_on_it else device}, {"repair": False}):
        pk.prune_once(model := copy.deepcopy(dense), x[:2], x.split(32), keep=pk.Macs(0.5), **options)
        errors.append((model(x) - dense(x)).norm())
        assert {p.device.type for p in model.parameters()} == {home}
    assert errors[0] < errors[1] / 2


def test_a_latency_target_is_met_by_its_own_measurement(device):
    width, rows = (4096, 8192) if device == "cuda" else (512, 256)
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).to(device)
    x = torch.randn(rows, width, device=device)
    pruner = pk.prune_once(model, x, [x], keep=pk.Latency(0.6), repair=False, rounds=1)
    assert pruner.done and model[0].out_features < width and model[0].out_features % 8 == 0


def test_weights_stay_on_their_device_and_memory_never_rises(device):
    model, (x, y) = Residual().to(device), on(device, *batch(0))
    optimizer, allocated, reserved = torch.optim.Adam(model.parameters(), fused=True), [], []
    with pk.Pruner(model, optimizer, x) as pruner:
        for _ in range(20):
            step(model, optimizer, x, y)
            event = pruner.prune_every(1)
            allocated.append(event.memory.get("allocated", event.bytes))
            reserved.append(torch.cuda.memory_reserved() if device == "cuda" else event.bytes)
    assert max(allocated[2:]) <= allocated[1] and max(reserved[2:]) <= reserved[1]
    assert {x.device.type for p in model.parameters() for x in (p, optimizer.state[p]["exp_avg"])} == {device}


def test_a_model_split_over_two_devices(device):
    def run(device):
        torch.manual_seed(0)
        parts = {"a": block(3, 8), "b": block(8, 8).to(device), "out": conv(8, 5).to(device)}
        model = Wired(lambda m, x: m.out(m.b(m.a(x).to(device))).mean((2, 3)).cpu(), **parts).double()
        optimizer = sgd(model)
        with pk.Pruner(model, optimizer, images().double(), units=2) as pruner:
            for number in range(3):
                train_step(model, optimizer, number)
                pruner.prune_every(1)
        assert (model.a[0].weight.device.type, model.b[0].weight.device.type) == ("cpu", device)
        return model.cpu().state_dict()

    assert_same(run(device), run("cpu"), 1e-8)
