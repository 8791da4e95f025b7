"""Repair against numpy's least squares, and against models whose removed channels are exact copies."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, backward, chain, conv, images, sgd, train_step
from torch import nn

import prunekit as pk
from prunekit.scoring import input_layout as layouts


def observe(pruner, model, x):
    with pruner.scoring():
        model(x).square().mean().backward()


def remove_and_compare(model, x, group, indices, **options):
    """The relative change in the outputs on other inputs."""
    fresh = torch.randn_like(x)
    want = model.eval()(fresh)
    pruner = pk.Pruner(model, None, x[:2], **{"repair": True, **options})
    observe(pruner, model, x)
    pruner.remove(group, indices)
    return ((model(fresh) - want).norm() / want.norm()).item()


def flat_images(count):
    """Three numbers an image, so that channels are redundant."""
    return images(count, size=1).expand(-1, -1, 6, 6)


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    layer.running_mean.normal_()
    return layer


CONSUMERS = {
    "3x3": lambda: [conv(8, 4, padding=0)],
    "1x1": lambda: [conv(8, 4, 1)],
    "7x7, which is fitted by channel": lambda: [conv(8, 4, 7, padding=0)],
    "strided and dilated": lambda: [conv(8, 4, stride=2, dilation=2, padding=0)],
    "padded, so the constant varies": lambda: [conv(8, 4, padding=1)],
    "no bias, before a BatchNorm": lambda: [conv(8, 4, 1, bias=False), norm(4)],
    "no bias and no norm": lambda: [conv(8, 4, 1, bias=False)],
    "grouped": lambda: [conv(8, 4, groups=2, padding=0)],
    "transposed": lambda: [nn.ConvTranspose2d(8, 4, 2, 2)],
    "flattened": lambda: [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4)],
    "flattened, by channel": lambda: [nn.Flatten(), nn.Linear(8 * 64, 4)],
}
NO_CONSTANT = ("padded, so the constant varies", "no bias and no norm", "transposed")


@pytest.mark.parametrize("name", CONSUMERS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_mixture_of_kept_channels_is_restored(name, layout):
    model = nn.Sequential(conv(12, 8, 1), *CONSUMERS[name]()).double().to(memory_format=layout)
    with torch.no_grad():
        for start in (0, 4):
            for tensor in model[0].parameters():
                tensor[start + 1] = 2 * tensor[start] - tensor[start + 3]
            model[0].bias[start + 1] += 0.0 if name in NO_CONSTANT else 0.7
    indices = [1] if name == "grouped" else [1, 5]
    assert remove_and_compare(model, images(512, 12, 8).double(), "0", indices) < 1e-3


def test_it_equals_least_squares():
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()
    x, kept = torch.randn(20_000, 6).double(), [0, 2, 3, 5, 6, 7, 8, 10]
    with torch.no_grad():
        features = F.pad(model[:2](x)[:, kept], (0, 1), value=1)
        want = np.linalg.lstsq(features.numpy(), model(x).numpy(), rcond=None)[0]
    remove_and_compare(model, x, "0", [1, 4, 9, 11])
    assert_same(torch.cat([model[2].weight.T, model[2].bias[None]]).detach(), torch.tensor(want), 2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dead_constant_and_duplicate_channels(dtype):
    model = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 3))
    with torch.no_grad():
        model[0].weight[:4] = 0
        model[0].bias[:4] = torch.tensor([-1, -1, 3, 3])
        for tensor in model[0].parameters():
            tensor[5] = tensor[6] = tensor[4]
    error = remove_and_compare(model.to(dtype), torch.randn(1024, 6).to(dtype), "0", [0, 2, 5])
    assert error < (1e-4 if dtype == torch.float32 else 2e-2)
    assert model[2].weight.dtype == dtype and model[2].weight.abs().max() < 1


def test_a_seldom_active_channel_gets_no_large_weight():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(64, 16)
    with torch.no_grad():
        model[0].bias[8:] -= model[0](x)[:, 8:].max(0).values - 1e-4  # each just fires, on one example
    remove_and_compare(model, x, "0", [0, 1, 2])
    assert model[2].weight.abs().max() < 1


def test_too_few_rows_do_little_harm():
    def error(repair):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2048, 64, bias=False), nn.Linear(64, 32))  # nothing to learn
        return remove_and_compare(model, torch.randn(48, 2048), "0", range(16), repair=repair)

    assert error(True) < 1.15 * error(False)


def test_wide_layers_are_fitted_in_blocks(monkeypatch):
    monkeypatch.setattr(layouts, "FULL_BLOCK", 8)
    model = nn.Sequential(nn.Linear(5, 23), nn.Linear(23, 3)).double()
    pruner = pk.Pruner(model, None, torch.randn(2, 5).double(), repair=True)
    observe(pruner, model, torch.randn(64, 5).double())
    assert [sums.shape for sums in pruner.engine.calibrator.inputs._sums.values()] == [(3, 9, 9)]
    assert remove_and_compare(model, torch.randn(4096, 5).double(), "0", [0, 3, 9, 22]) < 1e-3


def test_tokens_and_concatenation():
    def forward(m, x):
        return m.head(torch.cat([x, m.a(x), m.b(x)], -1))

    model = Wired(forward, a=nn.Linear(4, 6), b=nn.Linear(4, 5), head=nn.Linear(15, 2)).double()
    assert remove_and_compare(model, torch.randn(64, 70, 4).double(), "a", [0, 1, 2]) < 1e-4


@pytest.mark.parametrize("repair", [None, True])
def test_only_one_of_two_twins_goes(repair):
    """Each twin alone is free to remove, and scores lowest; together they are not."""
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 6))
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(8)[[0, 0, 1, 2]])
        model[0].bias.zero_()
        model[1].weight.copy_(torch.eye(6)[:, [0, 0, 1, 2]] * torch.tensor([0.8, 0.8, 1.0, 2.0]))
    x, signs = torch.randn(4096, 8), torch.randn(4096, 6)

    def removed(repair):
        twin = copy.deepcopy(model)
        pruner = pk.Pruner(twin, None, x[:2], units=2, repair=repair)
        with pruner.scoring():
            (twin(x) * signs).mean().backward()
        assert pruner.plan().removed == pruner.prune().removed
        return pruner.history[0].removed["0"]

    assert removed(False) == [0, 1]
    assert removed(repair) in ([0, 2], [1, 2])


def test_light_repair_is_the_default_and_spares_frozen_layers():
    def run(frozen=False, **options):
        torch.manual_seed(0)
        model = chain(16, 16)
        model[2].requires_grad_(not frozen)
        x = flat_images(256)
        want, before = model(x), model[2].weight.clone()
        pruner = pk.Pruner(model, None, x[:2], keep=pk.Channels(0.5), rounds=1, allocation="uniform", **options)
        observe(pruner, model, x)
        pruner.prune()
        return (model(x) - want).norm(), torch.isin(model[2].weight, before).all()

    assert run()[0] < run(repair=False)[0] / 3
    assert run(frozen=True)[1] and not run()[1]


def test_followers_are_repaired_from_their_own_weights():
    model = Residual()
    follower = copy.deepcopy(model)
    with torch.no_grad():
        follower.head.weight *= 2
    pruner = pk.Pruner(model, None, images(), keep=pk.Macs(0.4), rounds=1, followers=[follower], allocation="uniform")
    with pruner.scoring():
        backward(model)
    pruner.prune()
    assert_same(follower.head.weight, 2 * model.head.weight, 1e-6)
    assert_same(follower.wide[0].weight, model.wide[0].weight)


def test_a_non_finite_batch_leaves_no_trace():
    def run(spoil):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(64, 4)
        pruner = pk.Pruner(model, None, x, repair=True)
        for data in (x, x * torch.nan) if spoil else (x,):
            observe(pruner, model, data)
        pruner.prune()
        return model.state_dict()

    assert_same(run(True), run(False))


def test_a_prune_under_autocast_is_the_same():
    def run(enabled):
        torch.manual_seed(0)
        model = Residual()
        pruner = pk.Pruner(model, sgd(model), images(), keep=pk.Macs(0.5), rounds=1, repair=True)
        with pruner.scoring():
            train_step(model, sgd(model))
        with torch.autocast("cpu", enabled=enabled):
            pruner.prune()
        return model.state_dict()

    assert_same(run(True), run(False))


def test_full_repair_says_what_it_cannot_do():
    model = chain(4, 4)
    pruner = pk.Pruner(model, None, images(), score="l2", repair=True)
    for action in (pruner.prune, lambda: pruner.remove("0", [0])):
        with pytest.raises(pk.PruneError, match=r"repair=True.*scoring\(\)"):
            action()
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.warns(pk.PruneWarning, match="only cut: 2"):
        pk.Pruner(model, None, images(), repair=True)
    with pytest.raises(pk.PruneError, match="repair must be"):
        pk.Pruner(model, None, images(), repair="yes")


def test_prune_once_keeps_the_function_and_the_modes():
    def run(**options):
        torch.manual_seed(0)
        model = Residual().requires_grad_(False)
        model.inner.eval()
        data = ((flat_images(64), torch.randint(5, (64,))) for _ in range(4))
        x = flat_images(64)
        want = copy.deepcopy(model).eval()(x)
        with torch.no_grad():
            pruner = pk.prune_once(
                model, images(), data, lambda m, b: F.cross_entropy(m(b[0]), b[1]), keep=pk.Macs(0.6), **options
            )
        assert pruner.done and model.stem.training and not model.inner.training
        assert all(p.grad is None and not p.requires_grad for p in model.parameters())
        assert model.stem[1].num_batches_tracked == 0
        return (model.eval()(x) - want).norm()

    assert run(refine=20) < run(repair=False) / 2


@pytest.mark.parametrize(
    ("batches", "loss", "message"),
    [([], lambda m, x: m(x).sum(), "at least one batch"), ([images()], lambda m, x: m(x), r"loss\(model, batch\)")],
)
def test_prune_once_refuses_bad_input(batches, loss, message):
    model = Residual()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match=message):
        pk.prune_once(model, images(), batches, loss, keep=pk.Macs(0.5))
    assert_same(model.state_dict(), before)
    assert model.training


def after_a_window(spoil, where, skip=False, **options):
    """The error of one prune whose window of 6 steps held one spoiled batch."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(7, 128, 8)
    optimizer, want = torch.optim.SGD(model.parameters(), 0.0), model(x[6])
    with pk.Pruner(model, optimizer, x[0], keep=pk.Channels(0.5), rounds=1, **options) as pruner:
        for step in range(6):
            model(spoil(x[step]) if step == where else x[step]).sin().mean().backward()
            if not (skip and step == where):
                optimizer.step()
            pruner.prune_every(6)
    return ((model(x[6]) - want).norm() / want.norm()).item()


@pytest.mark.parametrize("where", [0, 3])
def test_a_wild_batch_or_row_leaves_repair_better_than_a_plain_cut(where):
    clean = {repair: after_a_window(lambda x: x, where, repair=repair) for repair in (None, True)}
    for spoil in (lambda x: 1e4 * x + 1e4, lambda x: x.index_fill(0, torch.tensor([0]), -99999.0)):
        plain = after_a_window(spoil, where, repair=False)
        for repair in clean:
            assert after_a_window(spoil, where, repair=repair) < min(1.5 * clean[repair], plain)


def test_a_step_that_the_loop_skipped_leaves_no_trace():
    errors = [after_a_window(spoil, 3, skip=True) for spoil in (lambda x: x + 2, lambda x: -x)]
    assert errors[0] == errors[1] != after_a_window(lambda x: x + 2, 3)


def test_padding_is_left_out_of_the_fit():
    def run(padding):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 2)), torch.randn(64, 10, 4)
        real = (torch.arange(10) < torch.randint(2, 6, (64, 1)))[..., None]
        pruner = pk.Pruner(model, None, x, units=4)
        with pruner.scoring():
            (model(x.where(real, padding)).sin() * real).sum().backward()
        pruner.prune()
        return model.state_dict()

    assert_same(run(0.0), run(3.0), 1e-6)


def test_a_fit_that_fails_on_the_last_step_is_not_used():
    def repaired(last_sign):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 2, bias=False))
        nn.init.eye_(model[0].weight)
        plain = model[1].weight[:, :2].clone()
        pruner = pk.Pruner(model, None, torch.ones(2, 3), repair=True)
        for sign in (1, 1, 1, last_sign):
            x = torch.randn(8, 2)
            observe(pruner, model, torch.cat([x, sign * x[:, :1]], 1))
        pruner.remove("0", [2])
        return not torch.equal(model[1].weight, plain)

    assert repaired(1) and not repaired(-1)
