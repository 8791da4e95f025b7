"""What release 2 stored still opens whole. These tests stay for good.

released_2.py wrote samples/release-2 with the prunekit of commit 0fa76c2.
"""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from released import resolve
from released_2 import FITTED, LLAMA, OPTIONS, EveryLayer, Freed, X, residual, train
from small_transformers import TOKENS, assert_same_logits, auto, build
from support import assert_same, sgd
from test_ultralytics import root as root

import prunekit as pk
from prunekit.layers.head_sizes import freed_class

SAMPLES = Path(__file__).parents[1] / "samples" / "release-2"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


def classes_in(name):
    return torch.serialization.get_unsafe_globals_in_checkpoint(SAMPLES / name)


def unpickle(name):
    """With weights_only, and each class looked up where the release kept it."""
    found = {path: resolve(":".join(path.rsplit(".", 1))) for path in classes_in(name)}
    # The restricted unpickler fills only the built-in containers.
    found |= {"collections.defaultdict": lambda *_: {}, "prunekit.records.History": list}
    found |= {"the class that `_new` makes": freed_class(Freed)}
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"]}
    with torch.serialization.safe_globals([*dtypes, *((value, path) for path, value in found.items())]):
        return torch.load(SAMPLES / name, weights_only=True)


def written_by_this(library):
    """A pickle holds the library's own objects, which need not work in its other versions."""
    then = EXPECTED["versions"][library]
    return pytest.mark.skipif(version(library).split(".")[:2] != then.split(".")[:2], reason=f"needs {library} {then}")


def assert_gives(result, name):
    assert_same(result, torch.tensor(EXPECTED[name]), 1e-4)


def assert_holds(now, then, path="state"):
    """Every value of the saved state. A later release may add keys, and raise a version."""
    if isinstance(then, dict):
        for key in then.keys() - {"version", "tracer"}:
            assert_holds(now[key], then[key], f"{path}.{key}")
    elif isinstance(then, list | tuple):
        assert len(now) == len(then), path
        for number, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{path}.{number}")
    else:
        assert torch.equal(now, then) if torch.is_tensor(then) else now == then, path


@pytest.mark.parametrize("name", sorted(file.name for file in SAMPLES.glob("*.p[it]*")))
def test_each_of_prunekits_names_in_a_file_is_still_there(name):
    paths = [path for path in classes_in(name) if path.startswith("prunekit.")]
    assert all(callable(resolve(":".join(path.rsplit(".", 1)))) for path in paths)
    assert bool(paths) == name.endswith(".pickle")


def assert_goes_on(model, optimizer, pruner):
    saved = torch.load(SAMPLES / "mid-schedule.pt", weights_only=True)["pruner"]
    assert_gives(model.eval()(X), "mid-schedule")
    assert_holds(pruner.state_dict()["distillation"]["teacher"], saved["distillation"]["teacher"])
    assert_holds(pruner.state_dict()["groups"], saved["groups"])
    with pruner:
        train(model.train(), optimizer, pruner, range(7, 12))
    assert pruner.done and [event.step for event in pruner.history] == [0, 4, 8, 12]
    assert pk.count(model, X).macs <= 0.3 * pk.count(residual(), X).macs


@pytest.mark.parametrize("resize_first", [False, True])
def test_a_state_with_a_teacher_and_a_removed_block_goes_on(resize_first):
    saved = torch.load(SAMPLES / "mid-schedule.pt", weights_only=True)
    model = pk.load_state_dict(residual(), saved["model"]) if resize_first else residual()
    pruner = pk.Pruner(model, optimizer := sgd(model), X, **OPTIONS)
    pk.load_state_dict(model, saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    pruner.load_state_dict(saved["pruner"])
    assert saved["pruner"]["gathered"]["passes"] and saved["pruner"]["distillation"]["teacher"]
    if resize_first:  # this pruner never saw the removed block, so it lists none of its sizes
        del saved["pruner"]["distillation"]["sizes"]
    assert_holds(pruner.state_dict(), saved["pruner"])
    assert_goes_on(model, optimizer, pruner)


def test_a_pickled_model_that_holds_its_pruner_goes_on():
    model = unpickle("model-with-pruner.pickle")
    assert_goes_on(model, model.pruner.engine.optimizers[0], model.pruner)


def test_pickled_pruners_with_measured_targets_measure_and_prune():
    pruners = unpickle("measuring-pruners.pickle")
    events = [pruner.remove("0", [0]) for pruner in pruners]
    assert all(event.latency_ms > 0 for event in events[:2])
    assert [event.params for event in events] == [7 * 28 + 8 * 5] * 3


def test_a_state_of_a_fitted_config_goes_on_to_an_ordinary_model(tmp_path):
    saved = torch.load(SAMPLES / "fit-config.pt", weights_only=True)
    model = pk.load_state_dict(build(**LLAMA), saved["model"])
    pruner = pk.Pruner(model, None, TOKENS, **FITTED)
    pruner.load_state_dict(saved["pruner"])
    assert_gives(model(TOKENS).logits[0, -1], "fit-config")
    assert_holds(vars(model.config), saved["pruner"].pop("config"))
    assert_holds(pruner.state_dict(), saved["pruner"])
    pruner.prune()
    model.save_pretrained(tmp_path)
    assert pruner.done
    assert_same_logits(auto("llama").from_pretrained(tmp_path), model, 1e-4)


@written_by_this("transformers")
def test_a_pickled_pruner_under_fit_config_goes_on_to_an_ordinary_model(tmp_path):
    model, pruner = unpickle("fit-config.pickle")
    pruner.prune()
    model.save_pretrained(tmp_path)
    assert pruner.done and len(pruner.history) == 2
    assert_same_logits(auto("bert").from_pretrained(tmp_path), model, 1e-4)


def test_pickled_targets_and_records_open():
    *targets, history, groups, summary, count, peak = unpickle("records.pickle")
    assert targets == [pk.Params(count=9), pk.Channels(0.5)] and peak.bytes >= 16
    assert history[0].macs == count.macs and groups[0].name in summary._repr_html_()


def test_a_pickle_of_every_kind_of_layer_runs_and_shrinks_further():
    names = {path.removeprefix("prunekit.layers.") for path in classes_in("layers.pickle") if "prunekit" in path}
    windows = {f"swin.PrunableWindowAttention{suffix}" for suffix in ("", "V2", "3d")}
    others = {"attention.PrunableAttention", "freed._new", "own_sizes.OwnSizes", "removed.Skip", "removed.described"}
    assert names == windows | others
    assert_gives((model := unpickle("layers.pickle"))(X), "layers")
    pk.Pruner(model, None, X).remove("stem.0", [0])
    assert_same(pk.load_state_dict(EveryLayer(), model.state_dict()).eval()(X), model(X), 1e-5)


def test_the_keys_of_sizes_and_removed_blocks_give_the_same_model():
    saved = safetensors.torch.load_file(SAMPLES / "layers.safetensors")
    assert {"freed._size_v1_heads", "configured._size_v1_config__at__heads"} <= saved.keys()
    assert any("._size_v1_freed_" in key for key in saved) and any("._removed_v1" in key for key in saved)
    model = pk.load_state_dict(EveryLayer(), SAMPLES / "layers.safetensors").eval()
    assert_gives(model(X), "layers")
    assert_same(dict(model.state_dict()), saved)


@pytest.mark.parametrize("name", ["any-widths", "adapters"])
def test_a_folder_loads_and_can_be_saved_again(name, tmp_path):
    pk.save_pretrained(pk.from_pretrained(auto("llama"), SAMPLES / name), tmp_path)
    for folder in (SAMPLES / name, tmp_path):
        assert_gives(pk.from_pretrained(auto("llama"), folder)(TOKENS).logits[0, -1], name)
    then, now = (json.loads((folder / "prunekit.json").read_text()) for folder in (SAMPLES / name, tmp_path))
    assert then["version"] == 1 and (now["shapes"], now["dense_shapes"]) == (then["shapes"], then["dense_shapes"])


@written_by_this("peft")
def test_a_pickled_model_with_adapters_still_saves_its_base(tmp_path):
    assert_gives((model := unpickle("adapters.pickle"))(X), "own-adapters")
    model.save_pretrained(tmp_path)
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@written_by_this("ultralytics")
@pytest.mark.filterwarnings("ignore")
def test_a_yolo_checkpoint_predicts_and_resumes_between_its_prunes(root, tmp_path, monkeypatch):
    from ultralytics import YOLO

    from prunekit.integrations.ultralytics import attach

    torch.save(saved := unpickle("yolo.pt"), tmp_path / "last.pt")  # Ultralytics itself loads any pickle
    state = json.loads(saved["ema"].prunekit_state)
    assert_gives(saved["ema"].float().eval()(torch.ones(1, 3, 16, 16))[0], "yolo")
    monkeypatch.chdir(root)
    attach(yolo := YOLO(tmp_path / "last.pt"))
    yolo.train(resume=True, save_dir=str(tmp_path))
    pruner = yolo.trainer.pruner
    assert pruner.done and [event.step for event in pruner.history] == [2, 4]
    assert pruner.history[0].removed == state["progress"]["history"][0]["removed"]
