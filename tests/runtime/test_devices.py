"""Nothing travels to the host in a scored step or a cut."""

import itertools

import pytest
import torch
from support import Residual, chain, images, sgd, train_step
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit as pk
from prunekit.planning.limits import kernel_multiples
from prunekit.runtime import tensors_in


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
        by_position = func is torch.ops.aten.index.Tensor and torch.bool not in {x.dtype for x in tensors_in(args[1])}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) and not by_position:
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


def test_a_prune_waits_equally_often_for_any_width_and_depth():
    def cost(*widths):
        model = chain(*widths)
        optimizer = sgd(model)
        pruner = pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5))
        for step in range(2):
            with pruner.scoring():
                train_step(model, optimizer, step)
        with HostCalls() as calls, HostOperations() as operations:
            pruner.prune()
        return len(calls.sizes) + len(operations.waits), operations.launches

    (few, shallow), (deep_waits, deep), (wide_waits, _) = cost(*[16] * 3), cost(*[16] * 9), cost(*[64] * 3)
    assert few == deep_waits == wide_waits <= 4
    assert deep < 2 * shallow


@pytest.mark.parametrize(
    ("device", "dtype", "wanted"),
    [("cpu", torch.half, [4, 4, 8]), ("cuda", torch.float, [4, 8, 32]), ("cuda", torch.bfloat16, [4, 8, 64])],
)
def test_default_multiples_suit_the_device_and_the_type(device, dtype, wanted):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise([4, 8, 32, 4096, 256, 4])]
    submodel = pk.Pruner(nn.Sequential(*layers), None, torch.randn(2, 4)).engine.submodel
    assert kernel_multiples(submodel.graph, submodel.costs["macs"], torch.device(device), dtype)[:3] == wanted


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
