"""How residual blocks are ranked: by their gradient, and by what their removal does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    Wired,
    assert_same,
    backward,
    batch,
    hook_count,
    images,
    network,
    zero,
)
from torch import nn

import prunekit as pk
from prunekit.recovery.ablation import ablation_errors
from prunekit.scoring.samples import Sample


def test_a_score_is_the_squared_derivative_by_the_branch():
    model, (x, y) = network().double().eval(), batch(0, dtype=torch.float64)

    def losses(scale):
        with model[2].bn2.register_forward_hook(lambda *call: call[-1] * scale), torch.no_grad():
            return F.cross_entropy(model(x), y, reduction="none") / len(y)

    want = ((losses(1 + 1e-6) - losses(1 - 1e-6)) / 2e-6).square().mean()
    pruner = pk.Pruner(model, None, x, blocks=True)
    with pruner.scoring():
        backward(model)
    assert_same(pruner.scores()["2 (block)"] / want, torch.ones(1).double(), 1e-5)


@pytest.mark.parametrize("keep", [pk.Macs(0.65), pk.Params(0.7), pk.Channels(0.85)])
@pytest.mark.filterwarnings("ignore")
def test_the_faint_block_goes(keep):
    model = network().eval()
    with torch.no_grad():
        model[3].bn2.weight *= 1e-4
    pruner = pk.prune_once(model, images(), [images(16) for _ in range(4)], keep=keep, blocks=True, rounds=1, refine=0)
    assert pruner.history[0].removed["3 (block)"] == [0] and pruner.history[0].macs == pk.count(model, images()).macs
    assert not any(p.requires_grad for p in model[3].conv1.parameters()) and model[0][0].weight.requires_grad


def test_a_block_whose_channels_cancel_in_the_loss_is_not_free():
    def forward(self, x):
        x = x + self.cancelling(x)
        return x + self.faint(x)

    model = Wired(
        forward, **{name: nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4)) for name in ("cancelling", "faint")}
    )
    with torch.no_grad():
        model.cancelling[0].weight.fill_(1), model.cancelling[0].bias.zero_(), model.cancelling[1].bias.zero_()
        model.cancelling[1].weight.copy_(torch.tensor([1.0, -0.999]))
        model.faint[1].weight.mul_(0.05), model.faint[1].bias.zero_()
    x = torch.randn(64, 4)
    pruner = pk.Pruner(model, None, x, blocks=True, keep=pk.Macs(0.5), rounds=1, min_channels=2, repair=False)
    with pruner.scoring():
        model(x).sum().backward()
    assert pruner.scores()["cancelling (block)"] < pruner.scores()["faint (block)"]
    assert list(pruner.plan().removed) == ["faint (block)"]


def test_a_block_is_measured_by_what_its_removal_does_to_the_last_features():
    model, x = network().double().eval(), images(8).double()
    graph = pk.Pruner(model, None, x, blocks=True).engine.submodel.graph
    before = copy.deepcopy(model.state_dict())
    errors = ablation_errors(model, graph, [Sample(((x,), {}), [])], graph.blocks)
    assert_same(model.state_dict(), before)
    assert not model[1].bn1.training and hook_count(model) == 0
    whole = copy.deepcopy(model).train()[:4](x)
    for n in "123":
        without = zero(copy.deepcopy(model), f"{n}.bn2").train()[:4](x)
        want = F.mse_loss(without, whole) / whole.var(correction=0)
        assert errors[graph.numbers[f"{n} (block)"]] == pytest.approx(len(x) * want.item())


@pytest.mark.parametrize(("repair", "goes"), [(False, "loud (block)"), (None, "faint (block)")])
@pytest.mark.filterwarnings("ignore")
def test_a_block_that_the_gradient_misses_is_not_free(repair, goes):
    """The loud block drives a tanh into saturation, where no gradient passes. `repair=False` goes by scores alone."""

    def forward(self, x):
        x = (x + self.loud(x)).tanh()
        return self.head(x + self.faint(x))

    branches = {name: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for name in ("loud", "faint")}
    model, x = Wired(forward, head=nn.Linear(4, 2), **branches), torch.randn(64, 4)
    with torch.no_grad():
        model.loud[1].bias.fill_(6), model.faint[1].weight.mul_(0.1), model.faint[1].bias.zero_()
    pruner = pk.Pruner(model, None, x, blocks=True, keep=pk.Macs(0.6), rounds=1, min_channels=4, repair=repair)
    with pruner.scoring():
        model(x).sum().backward()
    assert list(pruner.plan().removed) == [goes]
