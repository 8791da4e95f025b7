"""`prunekit run --overwrite` and `--resume` lose no input and no earlier result."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from cli_support import AT_ONCE, MLP, SCALE, SHORT, factory, fitted, interrupt, report, run

from prunekit.cli import output

pytestmark = [pytest.mark.usefixtures("quick_reports"), pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")]
AGAIN = f"{AT_ONCE} --finetune-epochs 0 --keep 0.7"


def files(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The flags for a model whose finished run is in `out`."""
    monkeypatch.chdir(tmp_path)
    flags = f"{factory()[0]} {SCALE}"
    assert run(flags, SHORT) == 0
    return flags


def test_the_starting_weights_are_not_replaced_under_any_name(model, capsys):
    before = files()
    Path("link.safetensors").symlink_to("out/model.safetensors")
    for weights in ("out/model.safetensors", "out/../out", "link.safetensors", "out/dense.pt --epochs 1"):
        assert run(model, AGAIN, "--overwrite --weights", weights) == 1
        assert "which it starts from" in capsys.readouterr().err and files() == before


@pytest.mark.parametrize(("name", "more"), [("model.safetensors", ""), ("dense.pt", "--epochs 1")])
def test_weights_that_a_factory_loads_are_not_replaced(model, name, more, capsys):
    before = files()
    loading = f"{MLP}\nimport prunekit\nfresh, build = build, lambda: prunekit.load_state_dict(fresh(10), 'out/{name}')"
    assert run(factory(loading)[0], SCALE, AGAIN, "--overwrite", more) == 1
    assert f"would replace {Path('out', name)}" in capsys.readouterr().err and files() == before


def test_the_dense_model_is_pruned_again_in_its_own_folder(model):
    before = files()
    assert run(model, AGAIN, "--overwrite --weights out/dense.pt") == 0
    assert files()["dense.pt"] == before["dense.pt"] and report()["pruned"]["macs"] > 0.6 * report()["dense"]["macs"]


def test_a_run_that_diverges_or_cannot_write_leaves_the_earlier_one(model, monkeypatch):
    before = files()
    assert run(model, SHORT, "--overwrite --lr 1e12") == 1 and files() == before

    def full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(output, "write_page", full)
        assert run(model, SHORT, "--overwrite --seed 1") == 1
    assert files().items() >= before.items()
    assert run(model, SHORT, "--resume --seed 1") == 0
    assert report()["settings"]["seed"] == 1 and sorted(os.listdir("out")) == sorted(before)


def test_the_checkpoint_of_an_unfinished_run_outlives_a_failed_overwrite(model, monkeypatch):
    expected = files()["model.safetensors"]
    shutil.rmtree("out")
    interrupt(monkeypatch, 5)
    assert run(model, SHORT) == 130
    before = files()
    assert run(model, SHORT, "--overwrite --lr 1e12") == 1 and files() == before
    assert run(model, SHORT, "--resume") == 0 and files()["model.safetensors"] == expected


def test_a_report_never_lies_beside_another_runs_weights(model, monkeypatch):
    old, replace = files(), Path.replace
    shutil.copytree("out", "old")
    assert run(model, SHORT, "--seed 1 --out new") == 0
    for stop in range(4):
        shutil.copytree("old", "out", dirs_exist_ok=True)

        def interrupted(source, target, stop=stop, moves=itertools.count()):  # noqa: B008
            if (source.parent.name, target.parent.name) == (output.STAGING, "out") and next(moves) == stop:
                raise KeyboardInterrupt
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", interrupted)
            assert run(model, SHORT, "--overwrite --seed 1") == 130
        assert "report.json" not in files() or files().items() >= old.items()
        assert run(model, SHORT, "--resume --seed 1") == 0 and sorted(os.listdir("out")) == sorted(old)
        assert files()["model.safetensors"] == files("new")["model.safetensors"]


@pytest.mark.parametrize("source", ["--weights w.pt", "--weights w.pt --epochs 0.1", ""])
def test_a_finished_run_is_not_resumed_with_other_weights(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flag, build = factory()
    torch.save(fitted(build(10), 20).state_dict(), "w.pt")
    if not source:
        flag, _ = factory(
            f"{MLP}\nimport prunekit\nnew, build = build, lambda: prunekit.load_state_dict(new(10), 'w.pt')"
        )
    assert run(flag, SCALE, AGAIN, source) == 0 and run(flag, SCALE, AGAIN, source, "--resume") == 0
    torch.save(fitted(build(10), 20).state_dict(), "w.pt")
    assert run(flag, SCALE, AGAIN, source, "--resume") == 1 and "gives other weights" in capsys.readouterr().err
