"""The census on planted leaks, the pruner's watch, and the training-memory budget."""

import copy
import gc
import warnings

import pytest
import torch
from support import Residual, backward, chain, images, sgd, train_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import prunekit as pk
from prunekit.memory import census, peak
from prunekit.runtime import gauges


@pytest.fixture
def small_heap():
    """Hides all older objects from the census, which is then quick. The first test goes without it."""
    gc.freeze()
    yield
    gc.unfreeze()


def growth(plant):
    gc.collect()
    before = census()
    kept = plant()
    grown = census() - before
    del kept
    return grown


def test_each_storage_counts_once_under_its_kind():
    def plant():
        model = nn.Sequential(nn.Linear(100, 10, bias=False), nn.BatchNorm1d(10, affine=False))
        optimizer = sgd(model)
        model(torch.randn(4, 100)).sum().backward()
        optimizer.step()
        loose = torch.zeros(300)
        return model, optimizer, loose, loose[5:], model[0].weight.detach().T, torch.zeros(9, device="meta")

    grown = growth(plant)
    sizes = {"parameters": 4000, "gradients": 4000, "optimizer state": 4000, "buffers": 88, "other": 1200}
    assert {kind: grown.bytes(kind, "cpu") for kind in sizes} == sizes
    assert (grown.bytes(), grown.bytes(device="cuda")) == (sum(sizes.values()), 0)
    assert "SGD momentum_buffer of Sequential.0.weight" in repr(grown)
    with pytest.raises(pk.PruneError, match="Did you mean 'gradients'"):
        grown.bytes("gradient")


@pytest.mark.parametrize("trains", [False, True])
def test_a_running_total_holds_graphs(trains, small_heap):
    model = nn.Sequential(nn.Linear(50, 50), nn.Tanh())

    def plant():
        total = 0
        for _ in range(10):
            loss = model(torch.randn(20, 50)).sum()
            if trains:
                loss.backward()
            total += loss
        return total

    grown = growth(plant)
    assert grown.bytes("autograd graphs") == (0 if trains else 10 * 2 * 4000)
    assert grown.graph_nodes >= 10 * 4


@pytest.mark.parametrize("through_hook", [False, True])
def test_kept_outputs_are_named_by_their_list(through_hook, small_heap):
    model, outputs = nn.Linear(50, 50), []
    if through_hook:
        model.features = []
        model.register_forward_hook(lambda module, _, output: module.features.append(output.detach()))

    def plant():
        for _ in range(10):
            outputs.append(model(torch.randn(20, 50)).detach()[: 20 - 20 * through_hook].clone())

    name = "in `features`" if through_hook else "in `outputs`"
    assert growth(plant).largest(1) == [("cpu", "other", name, 40_000, 10)]


def test_a_stale_optimizer_is_named(small_heap):
    model = nn.Sequential(nn.Linear(50, 50, bias=False))

    def plant():
        optimizer = sgd(model)
        model(torch.randn(2, 50)).sum().backward()
        optimizer.step()
        model[0].weight = nn.Parameter(model[0].weight[:10].clone())
        return optimizer

    grown = growth(plant)
    assert grown.bytes("optimizer state") == 10_000
    assert "SGD momentum_buffer of a parameter that no module holds" in repr(grown)


def test_a_census_reruns_no_checkpoint_and_holds_nothing(small_heap):
    calls = []
    result = checkpoint(
        lambda x: calls.append(1) or x.sin().sin(), torch.ones(9, requires_grad=True), use_reentrant=False
    )
    gc.disable()
    try:
        doomed = torch.zeros(1 << 20)
        before = census()
        del doomed
        assert (census() - before).bytes() == -(4 << 20)
    finally:
        gc.enable()
    assert calls == [1] and result.grad_fn


@pytest.mark.parametrize(
    ("mebibytes", "warns"), [([100 + 9 * n for n in range(8)], 1), ([100, 400] + [400, 401] * 3, 0)]
)
def test_the_pruner_warns_once_when_memory_climbs(monkeypatch, mebibytes, warns):
    readings = iter(mebibytes)
    monkeypatch.setattr(gauges, "_figures", lambda model: {"resident": next(readings) << 20})
    pruner = pk.Pruner(chain(12), None, images(), score="l1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        events = [pruner.prune() for _ in mebibytes]
    assert ["total += loss" in str(w.message) and "LRU_CACHE_CAPACITY" in str(w.message) for w in caught] == [
        True
    ] * warns
    assert events[-1].metrics()["prune/memory/resident"] == mebibytes[-1] << 20


def test_peak_follows_allocations():
    with peak() as measured:
        first = torch.zeros(1000)
        second = torch.zeros(500)
        del first, second
        torch.zeros(1200)
    assert measured.bytes == 6000


def step_bytes(model, optimizer, x):
    """From real tensors: the sum that TrainingMemory stands for."""
    held = {}

    def hold(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor):
        output = model(x)
    output.sum().backward()
    optimizer.step()
    states = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
    for tensor in [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.requires_grad), *states]:
        hold(tensor)
    return sum(storage.nbytes() for storage in held.values())


def transformer():
    return pk.adapt(
        nn.Sequential(nn.Flatten(2), nn.Linear(36, 16), nn.TransformerEncoderLayer(16, 4, 32), nn.Linear(16, 2))
    )


def partly_frozen():
    model = Residual()
    model.stem.requires_grad_(False)
    return model


@pytest.mark.parametrize("build", [Residual, partly_frozen, transformer])
@pytest.mark.parametrize("make_optimizer", [sgd, lambda model: torch.optim.Adam(model.parameters(), amsgrad=True)])
def test_training_memory_matches_the_real_tensors(build, make_optimizer):
    model, x = build(), images(16)
    twin, optimizer = copy.deepcopy(model), make_optimizer(model)
    pruner = pk.Pruner(model, optimizer, x, keep=pk.TrainingMemory(0.6), rounds=1, score="l2")
    assert not optimizer.state
    estimate = pruner.prune().memory["training_step"]
    assert estimate == pytest.approx(step_bytes(model, optimizer, x), rel=0.01)
    assert 0.55 < estimate / step_bytes(twin, make_optimizer(twin), x) <= 0.601


def test_training_memory_resumes():
    model = Residual()
    optimizer = sgd(model)
    train_step(model, optimizer)
    options = {"keep": pk.TrainingMemory(0.5), "rounds": 2, "score": "l2"}
    pruner = pk.Pruner(model, optimizer, images(), **options)
    pruner.prune()
    resumed = pk.Pruner(model, optimizer, images(), **options)
    resumed.load_state_dict(pruner.state_dict())
    assert resumed.plan() == pruner.plan()
    with pytest.raises(pk.PruneError, match="Pass it again"):
        pk.Pruner(model, optimizer, images()).load_state_dict(pruner.state_dict())
    backward(model)
