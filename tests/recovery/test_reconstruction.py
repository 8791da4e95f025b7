"""prune_once against least squares, against a plain cut, and on the inputs that users really have."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, chain, conv, hook_count, images, network
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit as pk
from prunekit.recovery import augmentation, calibration, layerwise_fit, memory_check, model_refinement, reconstruction
from prunekit.recovery.distances import Activations
from prunekit.recovery.imitation import DenseCopy
from prunekit.runtime.ranks import Ranks
from prunekit.scoring.samples import Sample

pytestmark = pytest.mark.filterwarnings("ignore:The batches give too few rows")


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
    dense = chain(12, 12).bfloat16().eval()
    models, data = [copy.deepcopy(dense) for _ in range(2)], images(256).bfloat16().split(128)
    for model, steps in zip(models, (0, 40), strict=True):
        pk.prune_once(model, data[0], data, keep=pk.Macs(0.5), rounds=1, refine=steps)
    assert {parameter.dtype for parameter in models[1].parameters()} == {torch.bfloat16}
    assert error(models[1].float(), dense.float(), data[0].float()) < error(models[0].float(), dense, data[0].float())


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
    aligning = reconstruction.Reconstruction(model, DenseCopy(model, None), graph, Ranks())
    aligning.use(samples(*x.split(8)))
    changed = aligning.align_norms()
    assert_same(model(x), want, 1e-9)
    assert changed == (["1", "4"] if norm is nn.BatchNorm2d else [])
    assert torch.allclose(model.train()(x), want) == bool(changed)


def test_a_layer_of_any_width_is_fitted():
    dense, x = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 9000)), torch.randn(3000, 4)
    pruner = pk.prune_once(model := copy.deepcopy(dense), x[:2], x.split(500), keep=pk.Channels(0.1), refine=0)
    assert error(model, dense, x) < 0.1 * error(plain_cut(dense, pruner, x[:2]), dense, x)


def test_one_large_sample_is_enough():
    dense = Wired(lambda m, x: m.b(m.a(x - x.mean(0)).relu()), a=nn.Linear(4, 32), b=nn.Linear(32, 3))
    x, fresh, errors = torch.randn(1000, 4), torch.randn(1000, 4), []
    for batches in ([x], [x, x.flip(0)]):
        pk.prune_once(model := copy.deepcopy(dense), x, batches, keep=pk.Macs(0.4), refine=0)
        errors.append(error(model, dense, fresh))
    assert errors[0] < 1.2 * errors[1]


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.filterwarnings("error::prunekit.PruneWarning", "ignore::FutureWarning")
def test_a_layer_under_weight_norm_is_fitted_like_a_plain_one(wrap):
    dense, x = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3)), torch.randn(1024, 4)
    plain, wrapped = copy.deepcopy(dense), copy.deepcopy(dense)
    wrap(wrapped[2])
    for model in (plain, wrapped):
        pk.prune_once(model, x[:2], x.split(128), keep=pk.Macs(0.3), refine=0, score="l2")
    assert error(wrapped, dense, x) < 1.5 * error(plain, dense, x)


def test_scoring_takes_one_backward_pass_over_some_batches_and_no_weight_gets_a_gradient():
    def loss(model, x):
        result = model(x)
        passes.append(any(parameter.requires_grad for parameter in model.parameters()))
        return result.square().sum()

    model, passes, x = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)), [], torch.randn(4096, 4)
    pk.prune_once(model, x[:2], iter(x.split(64)), loss, keep=pk.Macs(0.5), refine=0)
    assert passes == [False] * (calibration.ENOUGH_EXAMPLES // 64)


def test_a_long_run_of_batches_is_thinned_out_without_favour(monkeypatch):
    monkeypatch.setattr(calibration, "MAX_BYTES", 100 * 8)
    kept = calibration.read_batches(torch.tensor([number]) for number in range(1000))
    numbers = torch.cat(kept)
    assert 40 < len(numbers) <= 100 and numbers.diff().min() > 0
    assert min(numbers.remainder(2).bincount().min(), (numbers // 500).bincount().min()) > len(numbers) / 3


def test_two_kinds_of_batch_that_take_turns_are_both_scored_and_fitted():
    parts = {name: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4)) for name in "ab"}
    dense, x = (
        Wired(lambda m, x: m.a(x[:, :4]) * (x[:, 4:] > 0) + m.b(x[:, :4]) * (x[:, 4:] < 0), **parts),
        torch.randn(2048, 5),
    )
    x[:, 4] = torch.tensor([1.0, -1.0]).repeat_interleave(32).repeat(32)
    model = copy.deepcopy(dense)
    pk.prune_once(model, x[:2], x.split(32), keep=pk.Params(0.5), refine=0)
    assert max(model.a[0].out_features, model.b[0].out_features) < 32 and error(model, dense, x) < 0.1


def test_work_that_cannot_fit_is_refused_at_the_start_with_its_size(monkeypatch):
    model, x = nn.Sequential(nn.Linear(1, 20_000), nn.ReLU(), nn.Linear(20_000, 1)), torch.randn(8, 1)
    monkeypatch.setattr(memory_check, "free_bytes", lambda device: 2 << 30)
    with pytest.raises(pk.PruneError, match=r"`2`, with its 20,000 inputs, needs 6.0 GiB, and cpu has 2.0 GiB"):
        pk.prune_once(model, x, [x], lambda model, x: pytest.fail("scoring began"), keep=pk.Macs(0.5))
    assert model[0].out_features == 20_000


def test_blocks_are_refined_where_the_whole_model_does_not_fit(monkeypatch):
    monkeypatch.setattr(model_refinement, "MAX_STATE_BYTES", 0)
    blocks = [Wired(lambda m, x: x + m.b(m.a(x).relu()), a=nn.Linear(8, 32), b=nn.Linear(32, 8)) for _ in range(3)]
    dense, x, errors = nn.Sequential(*blocks), torch.randn(4096, 8), []
    for refine in (0, None):
        pruner = pk.prune_once(model := copy.deepcopy(dense), x[:2], [x], keep=pk.Macs(0.4), refine=refine)
        errors.append(error(model, dense, torch.randn(4096, 8)))
    assert errors[1] < 0.9 * errors[0] and pruner.engine.refinement_steps == 0


def test_a_follower_moves_with_the_model():
    model, x = network().eval(), images(128)
    follower = copy.deepcopy(model)
    pk.prune_once(model, x[:2], [x], keep=pk.Macs(0.5), refine=3, followers=[follower])
    assert_same(follower.state_dict(), model.state_dict(), 1e-4)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_residual_block_may_end_in_a_transposed_conv(groups):
    layers = {"stem": conv(3, 12), "down": conv(12, 32), "up": nn.ConvTranspose2d(32, 12, 3, 1, 1, groups=groups)}
    dense = Wired(lambda m, x: m.head((x := m.stem(x)) + m.up(m.down(x).relu())), **layers, head=conv(12, 2))
    model, x = copy.deepcopy(dense), images(128)
    pruner = pk.prune_once(model, x[:2], [x], keep=pk.Macs(0.3), refine=3)
    assert model.up.out_channels < 12 and error(model, dense, x) < 0.7 * error(plain_cut(dense, pruner, x), dense, x)


def test_batches_may_share_one_buffer_or_be_made_in_inference_mode():
    def run(batches):
        torch.manual_seed(0)
        pk.prune_once(
            model := chain(8, 8), x[:2], batches, lambda m, x: (m(x) * x.mean()).sum(), keep=pk.Macs(0.5), refine=0
        )
        return model.state_dict()

    x, buffer = images(64), images(16)
    with torch.inference_mode():
        copies = x.clone().split(16)
    assert_same(run(buffer.copy_(part) for part in x.split(16)), run(x.split(16)))
    assert_same(run(copies), run(x.split(16)))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_graph_may_come_as_a_compressed_sparse_matrix():
    dense = Wired(lambda m, x: m.b(torch.sparse.mm(x[1], m.a(x[0])).relu()), a=nn.Linear(4, 32), b=nn.Linear(32, 5))
    model, graph = copy.deepcopy(dense), [torch.randn(600, 4), (torch.rand(600, 600) < 0.01).float().to_sparse_csr()]
    pk.prune_once(model, (graph,), [(graph,)], keep=pk.Params(0.6))
    assert model.a.out_features < 32 and error(model, dense, graph) < 0.1


def test_a_wide_output_layer_is_fitted_through_its_inputs_and_equals_least_squares(monkeypatch):
    dense = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 200)).double()
    model, x, targets = copy.deepcopy(dense), torch.randn(4096, 6).double(), []
    solve = layerwise_fit.solve
    monkeypatch.setattr(layerwise_fit, "solve", lambda sums, *a: targets.append(sums.cross.shape[2]) or solve(sums, *a))
    pk.prune_once(model, x[:2], [x], keep=pk.Channels(0.5), refine=0)
    with torch.no_grad():
        features = F.pad(model[:2](x), (0, 1), value=1)
        best = features @ torch.tensor(np.linalg.lstsq(features.numpy(), dense(x).numpy(), rcond=None)[0])
        assert error(model, dense, x) < 1.02 * (best - dense(x)).norm() / dense(x).norm() and set(targets) == {12}


@pytest.mark.parametrize("sizes", [[1, 191], [2, 190], [191, 1]])
def test_a_tiny_batch_is_not_all_that_is_held_out(sizes):
    x = images(192)
    pruner = pk.prune_once(chain(16, 16), x[:2], x.split(sizes), keep=pk.Macs(0.5), refine=0)
    assert pruner.history[-1].closeness["rows"] == 192 // 8
