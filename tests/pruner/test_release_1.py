"""Programs written against a release keep working, and what it stored still opens. These tests stay for good.

released.py wrote samples/release-1 from commit 1d4b293.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released
import torch
from matplotlib.figure import Figure
from released import OPTIONS, Attending, OwnAttention, PartlyLocked, resolve, train
from support import assert_same, backward, batch, images, locks, sgd

import prunekit as pk

SAMPLES = Path(__file__).parents[1] / "samples" / "release-1"
SIGNATURES, FLAGS, EXPECTED = (
    json.loads((SAMPLES / f"{name}.json").read_text()) for name in ("signatures", "flags", "expected")
)
X = batch(99)[0]


def unpickle(name):
    """With weights_only, and each class looked up where the release kept it."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(SAMPLES / name)
    found = {name: resolve(":".join(name.rsplit(".", 1))) for name in names}
    # The restricted unpickler fills only the built-in containers.
    found |= {"collections.defaultdict": lambda *_: {}, "prunekit.state.records.History": list}
    allowed = [np.dtypes.Int64DType, np.dtypes.BoolDType, *((value, name) for name, value in found.items())]
    with torch.serialization.safe_globals(allowed):
        return torch.load(SAMPLES / name, weights_only=True)


def own_classes_in(file):
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    return {resolve(":".join(name.rsplit(".", 1))) for name in names if name.startswith("prunekit.")}


def assert_computes(model, name):
    assert_same(model.eval()(X), torch.tensor(EXPECTED[name]), 1e-4)


@pytest.mark.parametrize("path", [path for path in SIGNATURES if "Callback.on_" not in path])  # trainers call those
def test_a_released_call_still_binds(path):
    value, then = resolve(path), SIGNATURES[path]
    if then is None:
        assert isinstance(value, property) or issubclass(value, Exception)
        return
    now = released.signature(value)
    positional = [parameter[:2] for parameter in then if "POSITIONAL" in parameter[1]]
    assert [parameter[:2] for parameter in now[: len(positional)]] == positional
    defaults = {name: default for name, _, default in now}
    if path == "prunekit:prune_once":
        defaults["rounds"] = next(default for name, _, default in then if name == "rounds")  # CHANGELOG.md has this one
    assert all(name in defaults and default in (None, defaults[name]) for name, _, default in then)
    added = [parameter for parameter in now if parameter[0] not in [name for name, *_ in then]]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


def test_released_flags_keep_their_meaning():
    now = released.flags()
    for flag, (count, default, choices) in FLAGS.items():
        assert now[flag][0] == count and set(choices) <= set(now[flag][2]), flag
        assert now[flag][1] == default or count == 0, flag  # what a switch stores is the parser's own affair


def test_a_pruned_state_dict_loads():
    assert_computes(pk.load_state_dict(PartlyLocked(), SAMPLES / "pruned.pt", example=X), "pruned")


def assert_finishes(pruner):
    assert pruner.done and "view(-1, 108)" in locks(pruner)["wide.0"]
    assert [event.step for event in pruner.history] == [event["step"] for event in EXPECTED["history"]]
    assert pruner.history[0].removed == EXPECTED["history"][0]["removed"]


def test_a_state_in_mid_schedule_with_a_locked_group_goes_on():
    saved = torch.load(SAMPLES / "mid-schedule.pt", weights_only=True)
    model = pk.load_state_dict(PartlyLocked(), saved["model"])
    optimizer = sgd(model)
    optimizer.load_state_dict(saved["optimizer"])
    pruner = pk.Pruner(model, optimizer, images(), **OPTIONS)
    pruner.load_state_dict(saved["pruner"])
    assert pruner.scores().keys() == {"stem.0", "inner.0"}
    train(model, optimizer, pruner, range(7, 12))
    assert_finishes(pruner)


@pytest.mark.parametrize("resize_first", [False, True])
def test_a_state_goes_on_where_its_locked_groups_are_now_open(resize_first):
    saved = torch.load(SAMPLES / "regrouped.pt", weights_only=True)
    model = pk.load_state_dict(OwnAttention(), saved["model"]) if resize_first else OwnAttention()
    pruner = pk.Pruner(model, None, torch.randn(2, 3, 4), score="l2")
    assert list(locks(pruner)) == ["out"] and {"q", "k", "v"} <= saved["pruner"]["groups"].keys()
    pk.load_state_dict(model, saved["model"])
    pruner.load_state_dict(saved["pruner"])
    while not pruner.done:
        pruner.prune()
    assert (len(pruner.history), model.embed.out_features, model.q.out_features) == (7, 1, 8)


@pytest.mark.parametrize("resize_first", [False, True])
def test_a_state_goes_on_where_an_unused_parameter_was_left_behind(resize_first):
    saved = torch.load(SAMPLES / "stale.pt", weights_only=True)
    for _ in range(2):
        model = pk.load_state_dict(released.Masking(), saved["model"]) if resize_first else released.Masking()
        pruner = pk.Pruner(model, None, torch.randn(2, 4), score="l2")
        pk.load_state_dict(model, saved["model"])
        pruner.load_state_dict(saved["pruner"])
        assert pruner.prune().params == pk.count(model, torch.randn(2, 4)).params
        saved = {"model": model.state_dict(), "pruner": pruner.state_dict()}
    assert (model.embed.out_features, len(model.token)) == (5, 8)


def test_a_state_loads_where_a_parameter_that_was_cut_now_locks_its_group():
    class Unnamed(released.Masking):
        def forward(self, x):
            return self.out(self.embed(x))

    x = torch.randn(2, 4)
    saved = pk.Pruner(pruned := released.Masking(), None, x, score="l2")
    saved.prune()
    pruner = pk.Pruner(model := Unnamed(), None, x, score="l2")
    pk.load_state_dict(model, pruned.state_dict())
    pruner.load_state_dict(saved.state_dict())
    assert pruner.history == saved.history and pruner.state_dict()["params"] == pk.count(model, x).params


def test_a_run_resumes_from_its_checkpoint(tmp_path):
    shutil.copy(SAMPLES / "checkpoint.pt", tmp_path)
    assert resolve("prunekit.__main__:main")([*released.RUN.split(), "--out", str(tmp_path), "--resume"]) == 0
    now, then = (json.loads((folder / "report.json").read_text()) for folder in (tmp_path, SAMPLES))
    assert now["history"][0].items() >= then["history"][0].items()
    assert now["settings"].items() >= then["settings"].items()
    assert now["pruned"]["macs"] <= 0.8 * then["dense"]["macs"]


@pytest.mark.parametrize("name", [name for name in pk.plots.__all__ if name != "sweep"])
def test_a_report_plots(name):
    ax = Figure().add_subplot()
    assert getattr(pk.plots, name)(SAMPLES / "report.json", ax=ax).has_data()


def test_a_pickled_adapted_model_runs_and_shrinks_further():
    model = unpickle("adapted.pickle")
    assert isinstance(model, Attending)
    assert_computes(model, "adapted")
    pk.Pruner(model, None, X).remove("embed", [0])
    assert model(X).shape == (4, 36, 2)


def test_a_pickled_model_that_holds_its_pruner_goes_on():
    model = unpickle("model-with-pruner.pickle")
    with model.pruner as pruner:
        for step in range(7, 12):
            backward(model, step)
            pruner.prune_every(4)
    assert_finishes(pruner)
    assert pruner.history[-1].macs == pk.count(model, X).macs


def test_a_pickled_latency_pruner_measures_and_can_be_saved_again(tmp_path):
    pruner = unpickle("latency-pruner.pickle")
    assert pruner.remove("stem.0", [0]).latency_ms > 0
    torch.save(pruner, tmp_path / "again.pickle")
    assert own_classes_in(tmp_path / "again.pickle") <= {pk.Pruner, pk.Latency}
    assert unpickle(tmp_path / "again.pickle").remove("stem.0", [0]).latency_ms > 0


def test_pickled_targets_and_records_open():
    *targets, history, groups, summary, count, axis, census, teacher = unpickle("records.pickle")
    assert targets == [pk.Macs(0.5), pk.Params(count=9), pk.Channels(0.5), pk.Latency(0.5), pk.TrainingMemory(0.5)]
    assert isinstance(history[0], pk.PruneEvent) and history[0].macs == count.macs
    assert isinstance(groups[0], pk.Group) and groups[0].name in summary._repr_html_()
    assert axis == pk.Axis(2, [pk.At(0, 1)]) and census.bytes() == 4 and teacher(X).shape == (4, 5)
    assert hasattr(resolve("prunekit.state.records:History"), "to_frame")


@pytest.mark.parametrize("module", ["recipe.cli", "nested", "oneshot", "graph.sandbox"])
def test_a_private_module_that_no_pickle_names_is_gone(module):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"prunekit.{module}")
