"""prune_once against least squares, against a plain cut, and on the inputs that users really have."""

import copy
import threading
import warnings
from contextlib import nullcontext
from functools import partial, wraps

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, chain, conv, hook_count, images, network, sgd, train_step
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit as pk
from prunekit.graph.tracing.tape import Replay, Tape
from prunekit.recovery import augmentation, layerwise_fit, reconstruction
from prunekit.recovery.distances import Activations
from prunekit.scoring.samples import Sample
from prunekit.surgery.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore:The batches give too few rows")
NO_CUT = Plan({}, [], {})


def error(model, dense, x):
    with torch.no_grad():
        return ((model.eval()(x) - dense.eval()(x)).norm() / dense(x).norm()).item()


def samples(*batches):
    return [Sample(((x,), {}), []) for x in batches]


def plain_cut(dense, pruner, example):
    model = copy.deepcopy(dense)
    by_hand = pk.Pruner(model, None, example, repair=False)
    for before, after in zip(by_hand.groups, pruner.groups, strict=True):
        if gone := sorted(set(before.original_indices) - set(after.original_indices)):
            by_hand.remove(before.name, gone)
    return model


@torch.no_grad()
def test_a_replay_gives_the_models_result_and_holds_little():
    def wiring(m, x):
        y = m.net(x).relu_()
        y[:, 0] += 1
        return torch.cat(y.chunk(2, 1)[::-1], 1).T * y.size(0)

    model, x = Wired(wiring, net=Residual()).eval(), images()
    with Tape() as tape:
        result = model(x)
    tape.keep(result)
    model.net.head.weight.mul_(2)
    replay = Replay(tape).run_to(len(tape.operations))
    assert_same(list(replay.values.values()), [model(x)])


LAYERS = {
    "3x3": lambda: [conv(6, 4)],
    "strided, dilated and grouped": lambda: [conv(6, 4, stride=2, dilation=2, groups=2)],
    "same padding, even kernel": lambda: [nn.Conv2d(6, 4, 2, padding="same")],
    "reflected padding": lambda: [conv(6, 4, padding_mode="reflect")],
    "depthwise": lambda: [conv(6, 6, groups=6)],
    "no bias, before a norm": lambda: [conv(6, 4, bias=False, padding=0), nn.BatchNorm2d(4)],
    "1-D": lambda: [nn.Flatten(2), nn.Conv1d(6, 4, 3)],
    "linear": lambda: [nn.Linear(6, 4)],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_makes_up_for_a_change_before_it(name):
    """Its inputs are doubled and, where no padding would show that, shifted. Least squares can undo both."""
    dense = nn.Sequential(Wired(lambda m, x: x * m.gain + m.shift, gain=torch.ones(()), shift=torch.zeros(())))
    dense = dense.extend(LAYERS[name]()).double().eval()
    changed = copy.deepcopy(dense)
    changed[0].gain *= 2
    changed[0].shift += name in ("no bias, before a norm", "linear", "reflected padding")
    data = samples(*images(256, 6).double().split(32))
    layerwise_fit.fit_in_order(changed, dense, NO_CUT, data[1:], data[:1])
    assert error(changed, dense, images(8, 6).double()) < 2e-3


def test_a_branch_corrects_the_drift_of_its_shortcut():
    def wiring(m, x):
        return m.norm(m.branch(x)) + x * m.gain

    dense = Wired(wiring, branch=conv(3, 3, bias=False), norm=nn.BatchNorm2d(3), gain=torch.ones(())).eval()
    nn.init.uniform_(dense.norm.weight, 0.5, 2)
    changed, data = copy.deepcopy(dense), samples(*images(128).split(16))
    changed.gain /= 2
    layerwise_fit.fit_in_order(changed, dense, NO_CUT, data[1:], data[:1])
    assert error(changed, dense, images()) < 2e-3


def test_the_fit_equals_least_squares():
    dense = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()
    model, x = copy.deepcopy(dense), torch.randn(4096, 6).double()
    pk.prune_once(model, x[:2], [x], keep=pk.Channels(0.5), rounds=1, refine=0)
    with torch.no_grad():
        features = F.pad(model[:2](x), (0, 1), value=1)
        best = features @ torch.tensor(np.linalg.lstsq(features.numpy(), dense(x).numpy(), rcond=None)[0])
        assert error(model, dense, x) < 1.02 * (best - dense(x)).norm() / dense(x).norm()


def test_units_go_in_the_order_of_the_error_that_least_squares_leaves():
    model, x = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 4)).double(), torch.randn(20_000, 5).double()
    with torch.no_grad():
        model[0].weight.mul_(4)
        # An orthogonal map of the rows changes no residual, and leaves only 25 of them.
        hidden, ones, result = np.hsplit(np.linalg.qr(np.c_[model[:2](x), np.ones(len(x)), model(x)], "r"), [20, 21])

    def left(kept):
        return np.linalg.lstsq(np.c_[hidden[:, kept], ones], result, rcond=None)[1].sum()

    kept = list(range(20))
    for _ in range(10):
        kept.remove(min(kept, key=lambda unit: left([other for other in kept if other != unit])))
    pruner = pk.prune_once(model, x[:2], [x], keep=pk.Channels(0.5), rounds=1, refine=0)
    assert left(pruner.groups[0].original_indices) < 1.02 * left(kept)


def test_a_huge_activation_that_the_loss_ignores_does_not_make_its_group_look_free():
    def widths(size):
        torch.manual_seed(0)
        model = Wired(
            lambda m, x: m.a(x[:, :30])[:, :8] + m.b(x[:, 30:]),
            a=nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 9)),
            b=nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 8)),
        )
        model.a[2].weight.data[8, 0] = size
        x = torch.randn(2048, 60)
        pk.prune_once(model, x[:2], [x], lambda m, x: m(x).square().mean(), keep=pk.Params(0.5), refine=0)
        return model.a[0].out_features, model.b[0].out_features

    assert widths(100.0) == pytest.approx(widths(0.0), abs=4)


def test_each_stage_improves_on_the_last():
    dense, data, fresh = chain(12, 12), images(256).split(128), images(256)
    errors = []
    for options in ({"repair": False}, {"refine": 0}, {"refine": 40}):
        model = copy.deepcopy(dense)
        pruner = pk.prune_once(model, images(), data, keep=pk.Macs(0.3), rounds=2, **options)
        errors.append(error(model, dense, fresh))
        assert pruner.done and hook_count(model) == 0 and all(p.grad is None for p in model.parameters())
    assert errors == sorted(set(errors), reverse=True)


def test_the_work_is_linear_in_depth(monkeypatch):
    def convolutions(depth):
        dense, calls = chain(*[4] * depth), []
        real = torch.conv2d
        with monkeypatch.context() as patch:
            patch.setattr(F, "conv2d", wraps(real)(lambda *args: calls.append(0) or real(*args)))
            layerwise_fit.fit_in_order(copy.deepcopy(dense), dense, NO_CUT, samples(images()), samples(images()))
        return len(calls)

    assert convolutions(16) == 4 * convolutions(4) > 0


def test_more_samples_join_as_the_activations_shrink(monkeypatch):
    dense = nn.Sequential(conv(3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 2))
    data, counts, regress = samples(*images(64, size=16).split(4)), [], layerwise_fit.regress
    monkeypatch.setattr(layerwise_fit, "MAX_BYTES", 200_000)
    monkeypatch.setattr(layerwise_fit, "regress", lambda x, *rest: counts.append(len(x.norms)) or regress(x, *rest))
    changed = copy.deepcopy(dense)
    changed.insert(0, Wired(lambda m, x: 2 * x)), dense.insert(0, nn.Identity())
    layerwise_fit.fit_in_order(changed, dense, NO_CUT, data[1:], data[:1])
    assert counts[0] < 15 * 4 * 256 / 3 and counts[-1] == 15 * 4


@pytest.mark.parametrize(("count", "seed"), [(1, 0), (2, 1), (6, 2), (40, 0), (40, 1), (40, 2)])
def test_it_is_no_worse_than_a_plain_cut_with_few_examples(count, seed):
    torch.manual_seed(seed)
    dense = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
    model, x = copy.deepcopy(dense), torch.randn(count, 256)
    with pytest.warns(pk.PruneWarning, match="too few"):
        pruner = pk.prune_once(model, x, [x], keep=pk.Macs(0.7), refine=10)
    fresh = torch.randn(1024, 256)
    assert error(model, dense, fresh) < 1.05 * error(plain_cut(dense, pruner, x), dense, fresh)


def test_the_warning_says_how_many_examples_would_do():
    model, x = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 4)), torch.randn(4096, 8)
    with pytest.warns(pk.PruneWarning, match=r"refit `2` well.*32 examples") as caught:
        pk.prune_once(copy.deepcopy(model), x[:2], [x[:32]], keep=pk.Channels(0.5), refine=0)
    enough = int(str(caught[0].message).partition("about ")[2].split()[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pk.prune_once(model, x[:2], [x[:enough]], keep=pk.Channels(0.5), refine=0)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(50, 6), nn.Linear(6, 24), nn.Linear(24, 6)

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        return x + self.down(self.up(x).relu())


@pytest.mark.parametrize("own_loss", [False, True])
def test_what_padding_holds_makes_no_difference(own_loss):
    def loss(model, batch):
        return (model(**batch).sin() * batch["attention_mask"][..., None]).sum()

    def run(padding):
        torch.manual_seed(0)
        model, tokens = Pooled().double(), torch.randint(2, 50, (64, 12))
        mask = torch.arange(12) < torch.randint(2, 7, (64, 1))
        batch = {"input_ids": tokens.where(mask, padding), "attention_mask": mask.long()}
        options = {"keep": pk.Channels(0.5), "rounds": 2, "refine": 5, "ignore": ["embed"]}
        pk.prune_once(model, batch, [batch], loss if own_loss else None, **options)
        return model.state_dict()

    assert_same(run(0), run(1), 1e-6)


def test_one_outlier_row_does_little_harm():
    dense, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(1024, 8)
    errors = []
    for data in (x, x.index_fill(0, torch.tensor([5]), -99999.0), x.index_fill(0, torch.tensor([1020]), -99999.0)):
        model = copy.deepcopy(dense)
        pk.prune_once(model, x[:2], data.split(256), keep=pk.Channels(0.5), rounds=2, refine=20)
        errors.append(error(model, dense, x))
    assert max(errors) < 1.2 * errors[0]


def test_batches_of_any_kind_give_the_same_model():
    def run(batches):
        torch.manual_seed(0)
        model = chain(8, 8)
        pk.prune_once(model, x[:2], batches, keep=pk.Macs(0.5), rounds=2, refine=3)
        return model.state_dict()

    x = images(64)
    want = run(x.split(16))
    assert_same(run(DataLoader(TensorDataset(x), 16)), want)
    assert_same(run(DataLoader(TensorDataset(x, torch.zeros(64)), 16)), want)
    assert_same(run(iter(x.split(16))), want)


def test_examples_count_alike_whatever_their_loss():
    def removed(weights):
        torch.manual_seed(0)
        model, x = chain(8, 8).double(), images(64).double()
        pruner = pk.prune_once(model, x, [x], lambda m, x: (m(x).sin() * weights).sum(), keep=pk.Macs(0.5), refine=0)
        return [event.scores for event in pruner.history]

    assert_same(removed(torch.logspace(-6, 0, 64)[:, None]), removed(1.0), 1e-6)


def test_a_loss_may_run_the_parts_instead_of_the_model():
    dense, data = Residual().eval(), images(128).split(16)
    model = copy.deepcopy(dense)

    def loss(model, x):
        return Residual.forward(model, x).square().sum()

    pruner, fresh = pk.prune_once(model, images(), data, loss, keep=pk.Macs(0.5), rounds=1, refine=5), images(64)
    assert error(model, dense, fresh) < error(plain_cut(dense, pruner, images()), dense, fresh)


def test_half_precision_weights_are_refined():
    dense = Residual().bfloat16().eval()
    models, data = [copy.deepcopy(dense) for _ in range(2)], images(128).bfloat16().split(64)
    for model, steps in zip(models, (0, 40), strict=True):
        pk.prune_once(model, data[0], data, keep=pk.Macs(0.5), rounds=1, refine=steps)
    assert error(models[1], dense, data[0]) < error(models[0], dense, data[0])


def spoil(failure, parameters, *_):
    parameters[-1].mul_(torch.nan)
    raise failure


@pytest.mark.parametrize(("failure", "words"), [(RuntimeError, "refinement failed"), (MemoryError, "out of memory")])
def test_a_stage_that_fails_is_raised_and_leaves_the_dense_model(monkeypatch, failure, words):
    model = Residual()
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(reconstruction, "refine", partial(spoil, failure))
    with pytest.raises(pk.PruneError, match=f"{words}.*repair=False"):
        pk.prune_once(model, images(), [images(128)], keep=pk.Macs(0.5), rounds=2)
    assert_same(model.state_dict(), before)


def test_a_model_that_cannot_be_copied_is_refused_unless_it_is_only_cut():
    model = Residual()
    model.lock = threading.Lock()
    with pytest.raises(pk.PruneError, match=r"dense copy.*repair=False"):
        pk.prune_once(model, images(), images(64).split(32), keep=pk.Macs(0.5))
    assert pk.count(model, images()) == pk.count(Residual(), images())
    assert pk.prune_once(model, images(), images(64).split(32), keep=pk.Macs(0.5), rounds=1, repair=False).done


def test_a_fit_that_fails_in_a_loop_takes_the_cut_back(monkeypatch):
    model = network()
    optimizer = sgd(model)
    pruner = pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.2), rounds=1, blocks=True, min_channels=6)
    with pruner.scoring():
        for step in range(4):
            train_step(model, optimizer, step)
    assert any("(block)" in name for name in pruner.plan().removed)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], pruner.groups])
    monkeypatch.setattr(reconstruction, "fit_in_order", lambda model, *_: spoil(MemoryError, [*model.parameters()]))
    with pytest.raises(torch.OutOfMemoryError):
        pruner.prune()
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before[:2])
    assert pruner.groups == before[2] and not pruner.history


def is_cut_from(small, large):
    return all(torch.isin(a, b).all() for a, b in zip(*(m.state_dict().values() for m in (small, large)), strict=True))


@pytest.mark.parametrize("how", ["frozen", "module", "name", "class"])
def test_frozen_and_ignored_layers_keep_their_values(how):
    model = Residual().eval()
    model.wide[1].running_mean.normal_()
    dense, ignore = copy.deepcopy(model), {"module": [model.wide], "name": ["wide"], "class": [nn.BatchNorm2d]}
    if how == "class":
        model.inner[1] = dense.inner[1] = model.stem[1] = dense.stem[1] = nn.Identity()
    model.wide.requires_grad_(how != "frozen")
    with nullcontext() if how == "class" else pytest.warns(pk.PruneWarning, match="not refitted: `wide.0`"):
        pk.prune_once(model, images(), [images(128)], keep=pk.Macs(0.3), rounds=2, refine=5, ignore=ignore.get(how, ()))
    assert model.wide[0].in_channels < 8 and is_cut_from(model.wide[1], dense.wide[1])
    assert is_cut_from(model.wide[0], dense.wide[0]) == (how != "class")
    assert not is_cut_from(model.back, dense.back)


def test_a_model_that_is_frozen_throughout_is_refitted_like_any_other():
    model, data = Residual().eval(), [images(64)]
    frozen = copy.deepcopy(model).requires_grad_(False)
    for each in (model, frozen):
        pk.prune_once(each, images(), data, keep=pk.Macs(0.5), rounds=2, refine=3)
    assert_same(frozen.state_dict(), model.state_dict())
    assert not any(parameter.requires_grad for parameter in frozen.parameters())


@pytest.mark.parametrize("options", [{}, {"repair": False}, {"blocks": True}])
@pytest.mark.parametrize("stop", ["a later round", "Ctrl-C"])
def test_a_call_that_fails_late_leaves_the_dense_model(monkeypatch, stop, options):
    def loss(model, x):
        if pk.count(model, x).macs < 0.6 * macs and (stop != "Ctrl-C" or options.get("repair") is False):
            raise KeyboardInterrupt if stop == "Ctrl-C" else ValueError
        return model(x).square().mean()

    model, x = Residual(), images()
    model(x).sum().backward()
    before, macs = copy.deepcopy(model), pk.count(model, x).macs
    gradients = [p.grad.clone() for p in model.parameters()]
    monkeypatch.setattr(reconstruction, "refine", partial(spoil, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt if stop == "Ctrl-C" else pk.PruneError):
        pk.prune_once(model, x, images(64).split(32), loss, keep=pk.Macs(0.1), **options)
    assert_same(model.state_dict(), before.state_dict(), 0)
    assert_same([p.grad for p in model.parameters()], gradients, 0)
    assert repr(model) == repr(before) and all(p.requires_grad for p in model.parameters())
    assert_same(model(x), before(x), 0)


@pytest.mark.parametrize("loss", [None, lambda m, x: m(x).square().mean() + (torch.inf if len(x) == 31 else 0)])
def test_a_batch_with_nan_or_an_infinite_loss_is_named_and_left_out(loss):
    dense, data = Residual(), list(images(128).split(32))
    clean, model, bad = copy.deepcopy(dense), copy.deepcopy(dense), images(31) + 2
    bad[0, 0, 0, 0] = 0 if loss else torch.nan
    options = {"keep": pk.Macs(0.5), "score": "l2", "rounds": 2, "refine": 0}
    pk.prune_once(clean, images(), data, loss, **options)
    with pytest.warns(pk.PruneWarning, match="1 of 5 batches give NaN"):
        pk.prune_once(model, images(), [bad, *data], loss, **options)
    assert_same(model.state_dict(), clean.state_dict(), 1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"refine": -1}, "refine must be"),
        ({"refine": True}, "refine must be"),
        ({"refine": 5, "repair": False}, "refine needs"),
        ({"distill": True}, "distill"),
        ({"batches": [images(channels=5)]}, "each batch is an input"),
        ({"batches": images()}, r"x\.split"),
    ],
)
def test_bad_input_changes_nothing(options, words):
    model = Residual()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match=words):
        pk.prune_once(model, images(), **{"batches": [images()], "keep": pk.Macs(0.5), **options})
    assert_same(model.state_dict(), before)


def test_images_are_augmented_only_in_ways_that_the_model_ignores():
    x = torch.randn(32, 3, 1, 1) + 0.1 * images(32, size=16)
    by_position = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 5))
    with torch.no_grad():
        by_position[1].weight -= by_position[1].weight.view(5, 3, -1).mean(2).repeat_interleave(256, 1)
    (sample,) = samples(x.contiguous(memory_format=torch.channels_last))
    changes = augmentation.harmless_augmentations(chain(8), sample)
    assert len(changes) == 3 and not augmentation.harmless_augmentations(by_position, sample)
    assert not augmentation.harmless_augmentations(chain(8), *samples(images(32)))
    (new,), _ = augmentation.augmented(sample, changes[:2], torch.Generator().manual_seed(0)).arguments
    assert new.is_contiguous(memory_format=torch.channels_last) and not torch.equal(new, x)
    assert all(torch.isin(a, b).all() for a, b in zip(new, x, strict=True))


def test_running_text_is_recombined_from_stretches_of_itself():
    rows = torch.arange(6 * 14).view(6, 14)
    texts = [Sample(((x,), {"labels": x + 1}), []) for x in rows.split(4)]
    per_token, per_row = (Activations.of({"logits": torch.zeros(*shape, 9)}, {}) for shape in ((4, 14), (4,)))
    assert augmentation.is_running_text(texts[0], per_token) and not augmentation.is_running_text(texts[0], per_row)
    assert not augmentation.is_running_text(Sample(texts[0].arguments, [rows[:4] > 2]), per_token)
    (x,), keywords = augmentation.recombined(texts, torch.Generator().manual_seed(0)).arguments
    assert x.shape == (4, 14) and keywords["labels"].equal(x + 1)
    assert all(piece.diff().eq(1).all() for piece in x.split(4, 1)) and not x.diff().eq(1).all()


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight + 1, self.bias, self.training)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, Shifted, partial(nn.BatchNorm2d, affine=False)])
def test_aligning_the_norms_changes_train_mode_alone(norm):
    model = nn.Sequential(conv(3, 4), norm(4), nn.ReLU(), conv(4, 4), norm(4)).double().eval()
    x = 2 * images(64).double() + 1
    want, graph = model(x), pk.Pruner(model, None, x).engine.submodel.graph
    changed = reconstruction.Reconstruction(model, graph, samples(*x.split(8))).align_norms()
    assert_same(model(x), want, 1e-9)
    assert changed == (["1", "4"] if norm is nn.BatchNorm2d else [])
    assert torch.allclose(model.train()(x), want) == bool(changed)
