"""Nothing travels to the host in a scored step or a cut."""

import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, batch, block, chain, conv, images, sgd, train_step
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit as pk
from prunekit.runtime import tensors_in

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


class HostCalls(TorchFunctionMode):
    """The calls that would wait for a device, or copy from it."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("cpu", "item", "tolist", "__array__", "__bool__", "__float__", "__int__"):
            self.sizes.append(args[0].numel())
        return func(*args, **(kwargs or {}))


class HostOperations(TorchDispatchMode):
    """Unlike a function mode, this also sees the backward pass."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.largest = self.launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.waits.append(func)
        result = func(*args, **(kwargs or {}))
        self.launches += isinstance(result, torch.Tensor) and not func.is_view
        self.largest = max([self.largest, *(x.numel() for x in tensors_in(result))])
        return result


def test_a_scored_step_never_waits_for_a_value():
    model = Residual()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    with pk.Pruner(model, optimizer, images(), window=3, scaler=scaler) as pruner:
        with HostCalls() as calls, HostOperations() as operations:
            for step in range(4):
                train_step(model, optimizer, step)
                pruner.prune_every(5)
        assert (calls.sizes, operations.waits) == ([], [])
        assert len(pruner.scores()) == 3


@pytest.mark.parametrize(
    ("options", "most"),
    [({"repair": False}, 2), ({}, 3), ({"keep": pk.Macs(0.5)}, 5)],
    ids=["cut", "light", "detailed"],
)
@pytest.mark.filterwarnings("ignore:The pruner closed before")
def test_scoring_adds_few_operators_to_each_layer(options, most):
    def added(depth):
        model = chain(*[8] * depth)
        optimizer, counts = sgd(model), []
        pruner = pk.Pruner(model, optimizer, images(), window=9, **options)
        for step in range(6):  # two are plain
            with HostOperations() as operations:
                train_step(model, optimizer, step)
                if step > 1:
                    pruner.prune_every(9)
            counts.append(operations.launches)
        return counts[-1] - counts[1]

    assert 0 < added(8) - added(4) <= 4 * most


@pytest.mark.parametrize(("repair", "further"), [(False, []), (None, [4, 34, 34])])
def test_a_prune_reads_only_its_scores(repair, further):
    """Repair adds the row counts of the four consumers, and twice a score for each of their input channels."""
    model = Residual()
    optimizer = torch.optim.Adam(model.parameters())
    with pk.Pruner(model, optimizer, images(), units=10, repair=repair) as pruner:
        train_step(model, optimizer)
        largest = max(p.numel() for p in model.parameters())
        with HostCalls() as calls, HostOperations() as operations:
            pruner.prune()
    assert calls.sizes == [2 * (8 + 6 + 12 + 5 + 1), *further] and operations.waits == []
    assert operations.largest <= largest


def test_surgery_and_scoring_need_no_values():
    """On the meta device, any copy to the host raises."""
    model = Residual()
    pruner = pk.Pruner(model, None, images())
    model.to("meta")
    with pruner.scoring():
        model(images().to("meta")).sum().backward()
    pruner.remove("stem.0", [0, 3])
    assert model.wide[0].weight.grad.shape == (12, 6, 3, 3) and model.wide[0].weight.is_meta


def cuda_step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


@cuda
def test_cuda_scored_steps_do_not_synchronise():
    model, (x, y) = Residual().cuda(), (tensor.cuda() for tensor in batch(0))
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, x, window=3) as pruner:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(4):
                cuda_step(model, optimizer, x, y)
                pruner.prune_every(5)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert len(pruner.scores()) == 3


@on_each_device
def test_weights_stay_on_their_device_and_memory_never_rises(device):
    """It runs on the CPU too, so that what it expects cannot fall behind where there is no GPU."""
    model, (x, y) = Residual().to(device), (tensor.to(device) for tensor in batch(0))
    optimizer, allocated = torch.optim.Adam(model.parameters(), fused=True), []
    with pk.Pruner(model, optimizer, x, repair=False) as pruner:
        for _ in range(20):
            cuda_step(model, optimizer, x, y)
            with HostCalls() as calls:
                pruner.prune_every(1)
            assert calls.sizes == [2 * (8 + 6 + 12 + 5 + 1)]
            allocated.append(torch.cuda.memory_allocated() if device == "cuda" else pruner.history[-1].bytes)
    assert allocated == sorted(allocated, reverse=True)
    assert {x.device.type for p in model.parameters() for x in (p, optimizer.state[p]["exp_avg"])} == {device}


@cuda
def test_cuda_a_model_split_over_two_devices():
    def run(device):
        torch.manual_seed(0)
        parts = {"a": block(3, 8), "b": block(8, 8).to(device), "out": conv(8, 5).to(device)}
        model = Wired(lambda m, x: m.out(m.b(m.a(x).to(device))).mean((2, 3)).cpu(), **parts).double()
        optimizer = sgd(model)
        with pk.Pruner(model, optimizer, images().double(), units=2) as pruner:
            for step in range(3):
                train_step(model, optimizer, step)
                pruner.prune_every(1)
        assert (model.a[0].weight.device.type, model.b[0].weight.device.type) == ("cpu", device)
        return model.cpu().state_dict()

    assert_same(run("cuda"), run("cpu"), 1e-8)
