"""pk.compare, against figures that are worked out by hand."""

import copy
import dataclasses
import json

import pytest
import torch
from small_transformers import TOKENS, build, cut
from support import Wired, assert_same, chain, images, network
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("prunekit.reporting.compare.TIMING_SECONDS", 0)


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_the_figures_and_the_classes_that_lost_most():
    dense, pruned = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    dense.weight.data, pruned.weight.data = torch.eye(4), torch.diag(torch.tensor([1, 0.9, 0, 1]))
    x = torch.randn(403, 4)
    y, given = x.argmax(1), pruned(x).argmax(1)
    loader, names = DataLoader(TensorDataset(x, y), 50), ["a", "b", "<c>", "d"]
    found = pk.compare(dense, pruned, loader, lambda model: model.weight.sum(), classes=names)
    assert found.agreement == found.pruned.accuracy == pytest.approx((given == y).float().mean().item())
    assert found.errors["output"] == pytest.approx(((pruned(x) - x).norm() / (x - x.mean(0)).norm()).item())
    assert dataclasses.astuple(found.dense)[:5] == (4, 1, 16, 16, 64) and found.pruned.latency_ms > 0
    lost = torch.bincount(y[given != y], minlength=4)
    assert [each.name for each in found.classes] == [names[n] for n in lost.argsort(descending=True) if lost[n]]
    assert found.classes[0][1:] == pytest.approx(((y == 2).sum().item(), 1, (given[y == 2] == 2).float().mean().item()))
    assert "<c>" in str(found) and "&lt;c&gt;" in found._repr_html_() and json.dumps(dataclasses.asdict(found))


def test_both_models_are_left_as_they_were():
    dense, pruned, batches = network(), network(), [images() for _ in range(3)]
    before = copy.deepcopy([dense.state_dict(), pruned.state_dict(), torch.get_rng_state()])
    pk.compare(dense, pruned, iter(batches), lambda model: torch.rand(()))
    assert_same([dense.state_dict(), pruned.state_dict(), torch.get_rng_state()], before)
    assert dense.training and all(x.requires_grad for x in pruned.parameters())


def test_a_batch_that_could_hold_labels_or_inputs_is_refused():
    model, x, y = Masked(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    with pytest.raises(pk.PruneError, match=r"not clear which are inputs.*\(\(x,\), y\)"):
        pk.compare(model, model, [(x, y)])
    forms = [((x,), y), ({"x": x}, y), ((x, torch.ones(4)), y), ((x,), torch.eye(3)[y])]
    found = [pk.compare(model, model, [batch]).dense.accuracy for batch in forms]
    found.append(pk.compare(model, model, [(x, y)], forward=lambda model, batch: model(batch[0])).dense.accuracy)
    assert found == [(model(x).argmax(1) == y).float().mean()] * 5


def test_each_output_has_its_error_and_one_of_another_shape_has_none():
    def outputs(factor, count):
        return Wired(lambda m, x: {"depth": m.a(x) * factor, "boxes": [x[:count]], "loss": x.sum()}, a=layer)

    layer = nn.Linear(4, 1)
    found = pk.compare(outputs(1, 2), outputs(torch.nan, 3), [torch.randn(8, 4)])
    assert found.agreement is None and found.errors == {"depth": 1e6, "boxes.0": None}


def test_a_dominant_class_does_not_hide_a_collapse():
    def detector(factor):
        return Wired(lambda m, x: {"logits": x * factor + torch.tensor([3.0, 0, 0]), "boxes": m.a(x)}, a=layer)

    layer, x = nn.Linear(3, 4), torch.randn(200, 3)
    found, share = pk.compare(detector(1), detector(0), [x]), (detector(1)(x)["logits"].argmax(1) == 0).float().mean()
    assert found.agreement == found.majority == pytest.approx(share.item()) and share > 0.9
    assert "one constant class" in str(found) and "lost most of" in str(found)


@pytest.mark.parametrize("length", [3, 7])
@pytest.mark.parametrize(("is_conv", "dim"), [(True, 1), (True, 2), (False, 1), (False, 2)])
def test_the_classes_of_a_sequence_are_found_in_either_layout(is_conv, dim, length):
    def tagger():
        def wiring(m, x):
            return m.a(x.mT).movedim(1, dim) if is_conv else m.a(x).movedim(2, dim)

        return Wired(wiring, a=nn.Conv1d(4, 3, 1) if is_conv else nn.Linear(4, 3))

    dense, other, x = tagger(), tagger(), torch.randn(16, length, 4)
    labels = dense(x).argmax(dim)
    found, want = pk.compare(dense, other, [((x,), labels)]), (other(x).argmax(dim) == labels).float().mean().item()
    assert found.agreement == found.pruned.accuracy == pytest.approx(want)


def test_a_segmentation_counts_pixels_that_have_a_label():
    model, x = nn.Conv2d(3, 4, 1), images()
    labels = model(x).argmax(1)
    labels[:, 0] = 255
    found = pk.compare(model, model, [(x, labels)])
    assert (found.rows, found.dense.accuracy, found.classes) == (144, 1, [])


def test_a_language_model_is_compared_without_its_padding():
    dense, mask = build(), torch.arange(9).expand(4, 9) < 5
    pruned = cut(copy.deepcopy(dense))
    found = pk.compare(dense, pruned, [{"input_ids": TOKENS, "attention_mask": mask.long(), "labels": TOKENS}])
    first, second = (model(TOKENS[:, :5]).logits.argmax(-1) for model in (dense, pruned))
    assert found.agreement == pytest.approx((first == second).float().mean().item()) and found.dense.accuracy is None


@pytest.mark.parametrize(
    ("batches", "words"), [([], "at least one"), (images(), "a list of them"), ([images(2, 5)], "fails on")]
)
def test_bad_batches_are_named(batches, words):
    with pytest.raises(pk.PruneError, match=words):
        pk.compare(chain(4), chain(4), batches)


def test_the_report_holds_the_comparison_and_each_groups_sensitivity(tmp_path, quick_reports):
    dense, batches = chain(16, 16), [(images(64), torch.randint(5, (64,)))]
    pruner = pk.prune_once(model := copy.deepcopy(dense), images(), batches, keep=pk.Macs(0.3), repair=False)
    found = pk.compare(dense, model, batches)
    html = pk.write_report(pruner, tmp_path / "report.html", comparison=found).read_text("utf-8")
    assert all(f">{x:.2%}<" in html for x in (found.agreement, found.pruned.accuracy)) and "without 50%" in html
    assert "ms for the first batch" in html and "Accuracy is on 64 predictions" in html


class Tagger(nn.Sequential):
    def forward(self, x, attention_mask):
        return super().forward(x)


def test_padding_and_labels_are_found_by_name_and_by_position():
    dense, other = (Tagger(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)) for _ in range(2))
    x, mask, labels = torch.randn(64, 9, 4), torch.arange(9).expand(64, 9) < 5, torch.randint(3, (64, 9))
    first, second = (model(x, mask).argmax(-1)[mask] for model in (dense, other))
    for batch in ({"x": x, "attention_mask": mask, "labels": labels}, ((x, mask), labels)):
        found = pk.compare(dense, other, [batch])
        assert found.agreement == pytest.approx((first == second).float().mean().item())
        assert found.dense.accuracy == pytest.approx((first == labels[mask]).float().mean().item())
    pruner = pk.prune_once(dense, (x[:2], mask[:2]), [(x, mask)], keep=pk.Macs(0.5), refine=0)
    assert pruner.history[-1].closeness["rows"] == 8 * 5
