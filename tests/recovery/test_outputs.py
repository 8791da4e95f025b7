"""Every floating-point output counts, each on its own scale."""

import copy

import pytest
import torch
from support import Wired, assert_same
from torch import nn

import prunekit as pk
from prunekit.recovery.distances import Activations, distances
from prunekit.recovery.outputs import find_columns, outputs_of

X = torch.randn(1024, 12, generator=torch.Generator().manual_seed(0))


def two_tasks(pack):
    """Each task has a branch of its own, so a task that does not count loses all of its branch."""
    branches = {name: nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)) for name in "ab"}
    model = Wired(lambda m, x: m.pack(m.a(x[:, :6]), m.b(x[:, 6:])), **branches)
    model.pack = pack
    return model


PACKS = {
    "beside logits": lambda a, b: {"logits": a, "boxes": b},
    "in other units": lambda a, b: (1e4 * a, b),
    "with an offset": lambda a, b: (a, b + 3000),
    "beside a larger tensor": lambda a, b: (a.repeat(1, 500), b),
    "as columns": lambda a, b: torch.cat([1e3 * a, b], 1),
    "as small columns": lambda a, b: torch.cat([a, 1e-4 * b], 1),
    "as channels": lambda a, b: torch.cat([1e3 * a, b], 1)[..., None, None] * torch.ones(3, 5),
    "as complex numbers": lambda a, b: (a, torch.complex(*b.unbind(1))),
}


@pytest.mark.parametrize("name", PACKS)
def test_no_output_swamps_another(name):
    dense = two_tasks(PACKS[name])
    model = copy.deepcopy(dense)
    pk.prune_once(model, X[:2], X.split(128), keep=pk.Macs(0.5), rounds=1, refine=10, round_to=1, min_channels=2)
    for ours, theirs, x in ((model.a, dense.a, X[:, :6]), (model.b, dense.b, X[:, 6:])):
        assert ours[0].out_features >= 5
        assert (ours(x) - theirs(x)).square().mean() < 0.1 * theirs(x).var(0).mean()


@pytest.mark.parametrize("key", ["logits", "scores"])
def test_masked_logits_are_ordinary(key):
    def error(fill=None):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 6))
        model = Wired(lambda m, x: {key: m.net(x).masked_fill(x[:, :6] > 1, fill) if fill else m.net(x)}, net=net)
        want = net(X).detach()
        pk.prune_once(model, X[:2], X.split(256), keep=pk.Macs(0.5), rounds=1, refine=10)
        return (net(X) - want).square().mean()

    unmasked = error()
    for fill in (-torch.inf, -1e9, torch.finfo(torch.float32).min):
        assert error(fill) < 1.3 * unmasked, fill


def test_a_masked_entry_adds_no_distance_and_no_gradient():
    want, got = torch.randn(16, 5), torch.randn(16, 5, requires_grad=True)
    mask = torch.rand(16, 5) < 0.3
    mask[0] = True
    for key in ("logits", "scores"):
        views = [Activations.of({key: x.masked_fill(mask, -torch.inf)}, {}) for x in (got, want)]
        (gradient,) = torch.autograd.grad(distance := distances(*views, [], {}, [])[0], got)
        assert 0 < distance < 10 and gradient.isfinite().all() and not gradient[mask].any()


def test_distillation_draws_the_outputs_beside_logits_too():
    model = two_tasks(PACKS["beside logits"])
    with pk.Pruner(model, None, X[:2], distill=True) as pruner:
        model.b[2].bias.data += 1
        model(X)
        pruner.distillation_loss(X).backward()
    assert (model.b[2].bias.grad > 0).all()


@pytest.mark.parametrize(
    "output",
    [lambda x: x, lambda x: (20 * x + torch.arange(12) * 9).softmax(1), lambda x: (x - torch.arange(12)).relu()],
)
def test_columns_in_one_unit_share_a_scale(output):
    assert not find_columns(outputs_of(output(x)) for x in X.split(128))


def test_the_scale_of_a_column_is_its_deviation_over_all_passes():
    x = X[:64] * torch.logspace(-3, 3, 12) + 5
    assert_same(find_columns(map(outputs_of, x.double().split(1)))[0].deviations, x.double().std(0, correction=0), 1e-9)


def test_a_batch_with_no_detections_is_passed_over():
    def detect(m, x):
        return m.out(m.hidden(x).tanh())[x[:, 0] > 0]

    dense = Wired(detect, hidden=nn.Linear(12, 32), out=nn.Linear(32, 4))
    model = copy.deepcopy(dense)
    pk.prune_once(model, X[:8], [*X.split(128), -X[:128].abs()], keep=pk.Params(0.7), rounds=1, refine=0)
    assert model.hidden.out_features < 32 and (model(X) - dense(X)).square().mean() < 0.05 * dense(X).var()


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out, self.position = nn.Linear(12, 32), nn.Linear(32, 4), 2
        self.register_buffer("mean", torch.zeros(12))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.01)
        self.position += 1
        return self.out(self.hidden(x - self.mean).tanh()) / self.position


@pytest.mark.filterwarnings("ignore:The batches hold too few")
@pytest.mark.parametrize("rows", [2, len(X)])
def test_a_stateful_model_keeps_its_state(rows):
    dense = Streaming()
    model = copy.deepcopy(dense)
    pk.prune_once(model, X[:2], (X[:rows] + 1).split(128), keep=pk.Macs(0.7), rounds=2, refine=10)
    assert model.position == 2 and not model.mean.any() and not model._forward_hooks
    if rows > 2:
        want = dense(X + 1)
        assert (model(X + 1) - want).square().mean() < 0.05 * want.var()
