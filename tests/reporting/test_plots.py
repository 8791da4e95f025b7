"""What each plot draws is held to the pruner's own numbers, or to removing units by hand."""

import copy
import json
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from scipy.stats import spearmanr
from support import Residual, Wired, assert_same, backward, batch, chain, hook_count, images, sgd, train_step
from torch import nn

import prunekit as pk
from prunekit import plots
from prunekit.reporting.page import page

matplotlib.use("Agg")
REPORT = Path(__file__).parents[1] / "samples" / "report-v1.json"
OF_A_PRUNER = [name for name in plots.__all__ if name != "sweep"]
HOSTILE = "<b>$\\bad{$&"


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def loss(model):
    x, y = batch(0, 32)
    return F.cross_entropy(model(x), y)


def scored(model, **options):
    """After one prune, with scores for the next."""
    pruner = pk.Pruner(model, None, images(), **{"keep": pk.Macs(0.3), "rounds": 3, **options})
    for last in (False, True):
        with pruner.scoring():
            loss(model).backward()
        last or pruner.prune()
    return pruner


@pytest.fixture(scope="module")
def shared():
    """A model and its scored pruner, for the tests that change neither."""
    torch.manual_seed(0)
    model = Residual()
    return model, scored(model)


@pytest.fixture(scope="module")
def unscored():
    return pk.Pruner(Residual(), None, images())


LIVE_ARGUMENTS = {"feature_maps": {"example": images()}, "score_check": {"loss": loss}, "sensitivity": {"metric": loss}}


@pytest.mark.parametrize("name", OF_A_PRUNER)
def test_a_plot_draws_on_its_axes_and_changes_nothing(name, shared):
    model, pruner = shared
    before = copy.deepcopy(model.state_dict()), pruner.state_dict(), repr(model)
    _, ax = pyplot.subplots()
    assert getattr(plots, name)(pruner, ax=ax, **LIVE_ARGUMENTS.get(name, {})) is ax and ax.has_data()
    assert_same(model.state_dict(), before[0])
    assert (pruner.state_dict(), repr(model)) == before[1:] and model.training and not hook_count(model)


@pytest.mark.parametrize("name", OF_A_PRUNER)
def test_a_plot_works_from_a_stored_report(name):
    assert getattr(plots, name)(REPORT).has_data()


def marks(ax):
    """The positions along x of each kind of point, by the first words of its legend."""
    labels = [text.get_text().partition(" (")[0] for text in ax.get_legend().get_texts()]
    return {label: points.get_offsets()[:, 0] for label, points in zip(labels, ax.collections, strict=False)}


@pytest.mark.parametrize("options", [{}, {"repair": False}, {"score": "l2"}, {"keep": pk.Params(0.4)}])
def test_with_no_floor_and_no_rounding_the_line_parts_the_units_that_go(options):
    pruner = scored(chain(24, 16, 20), round_to=1, min_channels={"*": 1}, **options)
    ax = plots.ranking(pruner, prune="next")
    stay, go = marks(ax).values()
    assert go.max() == ax.lines[0].get_xdata()[0] <= stay.min()
    assert len(go) == sum(map(len, pruner.prune().removed.values()))


def test_floors_and_rounding_account_for_every_unit_on_the_wrong_side():
    def score(group):
        return torch.arange(1.0, group.width + 1) * {"0": 1e-6, "2": 1, "4": 1}[group.name]

    options = {"keep": pk.Macs(0.3), "rounds": 1, "score": score, "round_to": 8, "min_channels": {"0": 24}}
    pruner = pk.Pruner(chain(32, 64, 64), None, images(), **options)
    pruner.prune()
    ax = plots.ranking(pruner)
    (kept, removed, floor, rounded), line = marks(ax).values(), ax.lines[0].get_xdata()[0]
    assert len(floor) == 24 and sorted([*floor, *rounded]) == sorted([*kept[kept < line], *removed[removed > line]])
    assert marks(plots.ranking(copy.deepcopy(pruner))).keys() == marks(ax).keys()


def test_the_history_of_prune_once_puts_its_rounds_side_by_side():
    pruner = pk.prune_once(chain(16, 16), images(), [images(64)], keep=pk.Macs(0.3), repair=False, rounds=3)
    assert list(plots.history(pruner).lines[0].get_xdata()[:4]) == [0, 1, 2, 3]


@pytest.mark.parametrize("score", ["taylor", "l2"])
def test_right_after_a_prune_the_ranking_is_the_one_that_it_used(score):
    pruner = scored(Residual(), score=score)
    coming, event = [x.tolist() for x in marks(plots.ranking(pruner, prune="next")).values()], pruner.prune()
    ax = plots.ranking(pruner)
    assert [x.tolist() for x in marks(ax).values()] == coming
    removed = marks(ax)["removed in prune 2"]
    assert ax.get_legend().get_texts()[1].get_text() == f"removed in prune 2 ({len(removed)})"
    name = next(iter(event.removed))
    assert len(plots.layer_scores(pruner, name).collections[1].get_offsets()) == len(event.removed[name])
    assert len(plots.kernels(pruner, "stem.0").images) == event.widths["stem.0"]


def test_new_scores_replace_the_last_ranking_unless_it_is_asked_for(shared):
    _, pruner = shared
    labels = [plots.ranking(pruner, prune=x).get_legend().get_texts()[0].get_text() for x in (None, "next", "last")]
    assert labels == ["would stay", "would stay", "kept"]


def test_a_small_change_fills_the_history_plot():
    pruner = pk.Pruner(chain(64, 64), None, images(), score="l2")
    pruner.prune(), pruner.prune()
    ax = plots.history(pruner)
    drop = 1 - min(line.get_ydata()[-1] for line in ax.lines[:2])
    assert drop < 0.05 and drop > 0.6 * np.ptp(ax.get_ylim())


def test_the_report_of_a_loop(tmp_path, request):
    model = chain(12)
    dense, optimizer = pk.count(model, images()), sgd(model)
    with pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5)) as pruner:
        for step in range(11):
            train_step(model, optimizer, step)
            pruner.prune_every(2)
    results = {HOSTILE: (torch.tensor(0.75), 0.5)}
    path = pk.write_report(
        pruner, tmp_path / "run.html", results, test_size=1234, metrics={"loss": {1: 2}}, title=HOSTILE
    )
    html = path.read_text("utf-8")
    assert html.count("data:image/png") == 5 and "Not drawn" not in html and "<b>" not in html
    assert all(f">{x}<" in html for x in (f"{dense.macs:,}", f"{pk.count(model, images()).macs:,}", "-0.25"))
    assert "1,234 examples" in html and "trained for 11 more steps" in html and not pyplot.get_fignums()
    request.getfixturevalue("quick_reports")
    assert "trained for 500 more" in pk.write_report(pruner, path, extra_steps=500).read_text("utf-8")


def test_the_report_of_prune_once_counts_its_refinement(tmp_path):
    pruner = pk.prune_once(chain(12), images(), [images(64)] * 2, keep=pk.Macs(0.5), rounds=1, refine=3)
    html = pk.write_report(pruner, tmp_path / "once.html").read_text("utf-8")
    assert "no more steps" in html and "for 3 steps" in html


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("model.pt", {}, "is an HTML file"),
        ("absent/a.html", {}, "Cannot write"),
        ("a.html", {"results": {"accuracy": (1, 1)}}, "Pass test_size"),
        ("a.html", {"results": {"accuracy": 1}, "test_size": 9}, r"\(dense, pruned\)"),
        ("a.html", {"extra_steps": -1}, "extra_steps must"),
        ("a.html", {"metrics": [1]}, "Cannot read metrics"),
    ],
)
def test_a_bad_report_writes_nothing(name, options, words, tmp_path, shared, quick_reports):
    with pytest.raises(pk.PruneError, match=words):
        pk.write_report(shared[1], tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_kernels_and_feature_maps_are_in_rank_order():
    model, x = nn.Sequential(nn.Conv2d(1, 5, 3), nn.Flatten(), nn.Linear(80, 2)), images(2, 1)
    pruner = pk.Pruner(model, None, x, score=lambda group: torch.tensor([3, 5, 1, 4, 2]))
    maps = model[0](x)[0].detach()
    for ax, want in [
        (plots.kernels(pruner), model[0].weight.detach()[:, 0]),
        (plots.feature_maps(pruner, "0", example=x), maps - maps.mean((1, 2), keepdim=True)),
    ]:
        drawn = np.stack([image.get_array().filled() for image in ax.images]) / 127
        want = want[[1, 3, 0, 4, 2]] / want.abs().quantile(0.99)
        assert drawn == pytest.approx(want.clamp(-1, 1).numpy(), abs=0.005)


def test_the_score_check_equals_zeroing_each_unit():
    model = chain(6, 7)
    pruner = pk.Pruner(model, None, images())
    with pruner.scoring():
        backward(model)
    changes = []
    for consumer in (2, 6):
        for unit in range(model[consumer].weight.shape[1]):
            zeroed = copy.deepcopy(model)
            zeroed[consumer].weight.data[:, unit] = 0
            changes.append(abs(loss(zeroed) - loss(model)).item())
    scores = torch.cat(list(pruner.scores().values()))
    ax = plots.score_check(pruner, loss)
    assert ax.collections[0].get_offsets()[:, 1].tolist() == pytest.approx(
        np.array(changes)[scores.argsort()], abs=1e-6
    )
    assert f"Spearman {spearmanr(scores, changes)[0]:.2f} over 13" in ax.get_title()


def test_sensitivity_equals_really_pruning_a_copy():
    model = chain(8, 8)
    pruner = pk.Pruner(model, None, images(), score="l2")
    drawn = plots.sensitivity(pruner, loss, shares=[0.5]).images[0].get_array()[:, 0]
    for value, (name, scores) in zip(drawn, pruner.scores().items(), strict=True):
        twin = copy.deepcopy(model)
        pk.Pruner(twin, None, images()).remove(name, scores.argsort()[:4])
        assert value == pytest.approx(loss(twin).item())


def test_widths_removals_and_history_follow_the_events():
    model = chain(12)
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images(), units=2) as pruner:
        for step in range(6):
            train_step(model, optimizer, step)
            pruner.prune_every(3)
    assert [bar.get_width() for bar in plots.widths(pruner).patches] == [12, 8, 5]
    left_in = plots.removals(pruner).images[0].get_array()[0].filled(0)
    assert [np.flatnonzero(left_in == n).tolist() for n in (1, 2)] == [event.removed["0"] for event in pruner.history]
    ax = plots.history(pruner, {"accuracy": {0: torch.tensor(0.5), 9: 0.75}})
    assert ax.lines[0].get_xydata() == pytest.approx(np.array([[0, 1], [3, 10 / 12], [6, 8 / 12], [9, 8 / 12]]))
    assert ax.figure.axes[1].lines[0].get_xydata().tolist() == [[0, 0.5], [9, 0.75]]
    frame = pruner.history.to_frame()
    assert frame["width/0"].to_dict() == {1: 10, 2: 8} and frame["step"].tolist() == [3, 6]


def test_names_stay_text():
    parts = {HOSTILE: nn.Conv2d(3, 12, 3), "head": nn.Linear(12, 5)}
    pruner = scored(Wired(lambda m, x: m.head(getattr(m, HOSTILE)(x).mean((2, 3))), **parts))
    for name in OF_A_PRUNER:
        arguments = {"metrics": {HOSTILE: {0: 1}}} if name == "history" else LIVE_ARGUMENTS.get(name, {})
        getattr(plots, name)(pruner, **arguments).figure.canvas.draw()  # as mathematics, the name would not parse
    report = json.loads(REPORT.read_text())
    report["settings"]["data"] = report["groups"][-1]["name"] = HOSTILE
    shown = [x._repr_html_() for x in (pruner, pruner.summary(), pruner.history[0])]
    assert all("&lt;b&gt;" in html and "<b>" not in html and "<table" in html for html in [*shown, page(report)])


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda pruner: plots.ranking(pruner), r"no scores.*scoring\(\)"),
        (lambda pruner: plots.ranking(pruner, prune="last"), "Prune first"),
        (lambda pruner: pk.write_report(pruner, "unwritten.html"), "Nothing has been pruned"),
        (lambda pruner: plots.history(pruner), "Nothing has been pruned"),
        (lambda pruner: plots.score_check(pruner), "needs `loss`"),
        (lambda pruner: plots.kernels(pruner, "stem"), "Did you mean 'stem.0'"),
        (lambda pruner: plots.sensitivity(pruner, loss, shares=[50]), "between 0 and 1"),
        (lambda _: plots.sensitivity(REPORT, loss), "cannot use `metric`"),
        (lambda _: plots.history(REPORT, [0.5]), "Cannot read metrics"),
        (lambda _: plots.widths("nowhere.json"), "Cannot read nowhere.json"),
        (lambda _: plots.widths(Residual()), "neither a pruner nor a report"),
        (lambda _: plots.widths(json.loads(REPORT.read_text()) | {"version": 2}), "version 2"),
    ],
)
def test_bad_input_is_named(draw, words, unscored):
    with pytest.raises(pk.PruneError, match=words):
        draw(unscored)
    assert not pyplot.get_fignums()
