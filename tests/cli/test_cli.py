"""`prunekit run` and `prunekit inspect`."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import published_resnet
import pytest
import torch
import torchvision
from cli_support import interrupt, quick_script
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from support import assert_same, torchrun

import prunekit as pk
from prunekit.cli import checkpoints, models, networks, output
from prunekit.cli.data import datasets
from prunekit.cli.main import main
from prunekit.planning.keep import parse_keep

ROOT = Path(__file__).parents[2]
PHASES = "--epochs 2 --prune-epochs 1 --finetune-epochs 1 --rounds 4 --device cpu"
SMALL = f"--model resnet20 --width 0.25 {PHASES}"
CONVNET = f"--model cli_support:convnet --lr 0.03 {PHASES}"
TINY = "--model vgg11 --width 0.01 --epochs 0.2 --prune-epochs 0.4 --finetune-epochs 0.1 --rounds 2 --keep 80%"

pytestmark = pytest.mark.usefixtures("quick_reports")


def run(out, settings=SMALL, *more):
    return main(["run", *settings.split(), "--out", str(out), *map(str, more)])


def run_recipe(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module(name, run_name="__main__")


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert run(folder, SMALL, "--onnx") == 0
    return folder


@pytest.fixture
def inside_tests(monkeypatch):
    """Another process finds the factory of CONVNET in the current folder."""
    monkeypatch.chdir(ROOT / "tests")


def test_the_report_describes_the_weights(finished):
    report = report_in(finished)
    assert report["version"] == 1 and len(report["history"]) == 4
    assert sorted(path.name for path in finished.iterdir()) == [
        "dense.pt",
        "model.onnx",
        "model.safetensors",
        "report.html",
        "report.json",
        "settings.toml",
    ]
    held_out = datasets.load("digits", None).held_out
    pixels, labels = held_out.batch(torch.arange(len(held_out)))
    assert labels.tolist() == load_digits().target[held_out.indices].tolist()
    x = (pixels / 255 - report["input"]["mean"][0]) / report["input"]["std"][0]
    for name, file in (("dense", "dense.pt"), ("pruned", "model.safetensors")):
        model = pk.load_state_dict(networks.build("resnet20", 1, 10, 0.25), finished / file).eval()
        assert (report[name]["macs"], report[name]["params"]) == pk.count(model, x)
        assert report[name]["accuracy"] == pytest.approx(
            (model(x).argmax(1) == labels).float().mean().item(), abs=0.003
        )
        assert report[name]["accuracy"] > 0.6 and report[name]["latency_ms"] > 0
    assert report["pruned"]["macs"] <= report["dense"]["macs"] / 2
    logits = onnxruntime.InferenceSession(finished / "model.onnx").run(None, {"images": x.numpy()})[0]
    assert_same(torch.tensor(logits), model(x), 1e-3)


def test_a_run_is_not_overwritten_unasked(finished, capsys):
    before = {path: path.read_bytes() for path in finished.iterdir()}
    assert run(finished) == 1
    assert run(finished, SMALL, "--resume", "--seed", 1) == 1
    assert run(finished, SMALL, "--resume") == 0
    with output.locked(finished):
        assert run(finished, SMALL, "--overwrite") == 1
    printed = capsys.readouterr()
    assert "already finished" in printed.out
    assert all(words in printed.err for words in ("--overwrite", "--seed was 0, not 1", "Another run"))
    assert {path: path.read_bytes() for path in finished.iterdir()} == before


def test_overwriting_removes_only_what_a_run_wrote(finished, tmp_path, capsys):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    torch.save({"version": 1, "model": {}}, tmp_path / "checkpoint.pt")
    mine = {name: (tmp_path / name).read_bytes() for name in ("checkpoint.pt",)}
    assert run(tmp_path, TINY, "--overwrite") == 0 and not (tmp_path / "model.onnx").exists()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    for name in ("model.onnx", "model.safetensors", "dense.pt", "report.html", "report.json"):
        mine[name] = b'{"my": "own"}'
        (tmp_path / name).write_bytes(mine[name])
        assert run(tmp_path, TINY, "--overwrite", "--onnx") == 1
        assert f"{name} was not written by" in capsys.readouterr().err
        assert all((tmp_path / each).read_bytes() == content for each, content in mine.items())
        (tmp_path / name).unlink()
        del mine[name]


def test_a_dense_model_that_guesses_is_said(tmp_path):
    with pytest.warns(pk.PruneWarning, match="no better than guessing"):
        assert run(tmp_path, TINY) == 0


def test_a_folder_of_release_1_can_be_overwritten(tmp_path):
    shutil.copy(ROOT / "tests/samples/report-v1.json", tmp_path / "report.json")
    torch.save({"weight": torch.ones(1)}, tmp_path / "dense.pt")
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    assert run(tmp_path, TINY, "--overwrite") == 0 and len(load_file(tmp_path / "model.safetensors")) > 1


def test_a_clone_that_is_not_installed_runs_and_limits_the_kernel_caches_before_torch_loads():
    code = """
import atexit, importlib.metadata, os, runpy, sys
importlib.metadata.version = lambda name: importlib.metadata.distribution("not installed")
runpy.run_module("prunekit")
assert "torch" not in sys.modules
atexit.register(lambda: print(os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]))
runpy.run_module("prunekit", run_name="__main__")
"""
    printed = subprocess.run([sys.executable, "-c", code, "--version"], cwd=ROOT, capture_output=True, text=True)
    assert printed.stdout.split() == [pk.__version__, "256", "256"], printed.stderr


def test_weights_start_a_run(finished, tmp_path):
    settings = "--model resnet20 --width 0.25 --prune-epochs 0.2 --finetune-epochs 0 --rounds 2 --device cpu"
    assert run(tmp_path, settings, "--weights", finished / "model.safetensors") == 0
    dense, earlier = report_in(tmp_path)["dense"], report_in(finished)["pruned"]
    assert (dense["accuracy"], dense["macs"]) == (earlier["accuracy"], earlier["macs"])


def test_distilling_changes_the_student_alone(tmp_path):
    assert run(tmp_path / "distilled", CONVNET, "--distill") == 0 and run(tmp_path / "plain", CONVNET) == 0
    report, plain = report_in(tmp_path / "distilled"), report_in(tmp_path / "plain")
    assert report["dense"]["accuracy"] == plain["dense"]["accuracy"] and report["pruned"]["accuracy"] > 0.6
    assert report["history"][0]["scores"] != plain["history"][0]["scores"]


@pytest.mark.usefixtures("inside_tests")
def test_killed_runs_resume_bit_identically(tmp_path, monkeypatch):
    """The run is interrupted in dense training, and then killed within a scoring window, while it writes."""
    code = """
import os, psutil, torch
from prunekit.cli import checkpoints, main
def save(state, path, save=torch.save):
    save(state, path)
    if state["step"] == 53:
        os.truncate(path, 1000)
        psutil.Process().kill()
torch.save, checkpoints.MAX_SHARE_OF_TIME = save, 1e9
main.main()
"""
    whole, out = tmp_path / "whole", tmp_path / "out"
    assert run(whole, CONVNET) == 0
    with monkeypatch.context() as patch:
        interrupt(patch, 20)
        assert run(out, CONVNET) == 130
    subprocess.run([sys.executable, "-c", code, "run", *CONVNET.split(), "--out", out, "--resume"])
    assert torch.load(out / "checkpoint.pt", weights_only=True)["step"] == 52 and not (out / "report.json").exists()
    assert run(out, CONVNET, "--resume") == 0
    assert_same(*(load_file(folder / "model.safetensors") for folder in (out, whole)), 0)
    assert_same(*(torch.load(folder / "dense.pt", weights_only=True) for folder in (out, whole)), 0)


def test_stored_formats_of_version_1_still_open(tmp_path, capsys):
    """The checkpoint was saved after the first prune of the TINY run, and the report at its end."""
    shutil.copy(ROOT / "tests/samples/checkpoint-v1.pt", tmp_path / "checkpoint.pt")
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    torch.save(saved | {"version": checkpoints.VERSION + 1}, tmp_path / "checkpoint.pt")
    assert run(tmp_path, TINY, "--resume") == 1 and "format version" in capsys.readouterr().err
    torch.save(saved, tmp_path / "checkpoint.pt")
    assert run(tmp_path, TINY, "--resume") == 0
    assert report_in(tmp_path)["history"][0].items() >= saved["pruner"]["progress"]["history"][0].items()
    shutil.copy(ROOT / "tests/samples/report-v1.json", tmp_path / "report.json")
    assert run(tmp_path, TINY, "--resume") == 0 and "already finished" in capsys.readouterr().out


@pytest.mark.usefixtures("inside_tests")
def test_under_torchrun(tmp_path):
    assert torchrun(quick_script(tmp_path), "run", *CONVNET.split(), "--out", tmp_path).count("accuracy") == 1
    report = report_in(tmp_path)
    assert report["pruned"]["accuracy"] > 0.6 and report["pruned"]["macs"] <= report["dense"]["macs"] / 2


@pytest.mark.parametrize("model", ["shufflenet_v2_x0_5", "timm/test_vit"])
def test_published_models_on_a_folder(model, tmp_path):
    for number in range(8):
        (tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        torchvision.utils.save_image(torch.rand(3, 20, 30), tmp_path / "data" / str(number % 2) / f"{number}.png")
    size = ["--size", 32] if "vit" not in model else []
    settings = f"--model {model} --epochs 1 --finetune-epochs 1 --rounds 2 --optimizer adamw --keep params=0.7"
    assert run(tmp_path / "out", settings, "--data", tmp_path / "data", *size) == 0
    report = report_in(tmp_path / "out")
    assert report["pruned"]["params"] <= 0.7 * report["dense"]["params"]


def test_pretrained_weights_are_kept_under_a_new_classifier(monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    model = models.build("squeezenet1_1", 1, 3, pretrained=True).model
    assert_same(model.features[0].weight, published["features.0.weight"])
    assert model.classifier[1].out_channels == 3


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("macs=0.5", pk.Macs(0.5)),
        ("MACs=50%", pk.Macs(0.5)),
        (" Params = .25", pk.Params(0.25)),
        ("params=2M", pk.Params(count=2e6)),
        ("channels=5e2", pk.Channels(count=500)),
        ("25%", pk.Macs(0.25)),
    ],
)
def test_keep(text, target):
    assert parse_keep(text) == [target]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--keep 50", "macs=50%"),
        ("--keep macs=50", "ambiguous"),
        ("--keep macs=0,5", "macs=0.5"),
        ("--keep macs=150%", "up to 100%"),
        ("--keep flops=0.5", "macs=0.5"),
        ("--keep macs=0.00001", "least that can be reached"),
        ("--model resnet2", "Did you mean"),
        ("--model resnet18", "--width"),
        ("--pretrained", "--weights FILE"),
        ("--data digit", "Did you mean 'digits'"),
        ("--data mnist --data-dir absent", "not a folder"),
        ("--weights absent.pt", "absent.pt"),
        ("--device abacus", "--device cpu"),
        ("--epochs nan", "not a number"),
        ("--calibration 64", "--prune-epochs 0"),
        ("--keep quality=1%", "--prune-epochs"),
        ("--keep quality=5", "quality=1%"),
        ("--minimise params", "--keep quality"),
        ("--ignore layer9*", "matches no group"),
        ("--splits a,b", "is a named set"),
        ("--ignore Conv", "which is not a group"),
        ("--distill --no-distill", "not allowed with"),
        ("--min-channels 0.9", "least that can be reached"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(arguments, words, tmp_path, capsys):
    try:
        status = run(tmp_path / "out", f"{SMALL} {arguments}")
    except SystemExit as stop:
        status = stop.code
    assert status and words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_out_that_cannot_be_a_folder_is_named_before_training(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    assert run(tmp_path / "file", CONVNET) == 1 and (tmp_path / "file").read_text() == "mine"
    printed = capsys.readouterr().err
    assert str(tmp_path / "file") in printed and "training" not in printed.replace(str(tmp_path), "")


def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert run(tmp_path) == 1 and "prunekit[recipes]" in capsys.readouterr().err


def test_inspect_a_name_and_a_factory(tmp_path, monkeypatch, capsys):
    assert main(["inspect", "resnet20", "--input-shape", "1x28x28"]) == 0
    assert "layer3.2.conv1" in capsys.readouterr().out
    (tmp_path / "lenet_example.py").write_text(
        "from torch import nn\n"
        "class LeNet(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.conv, self.fc = nn.Conv2d(1, 16, 4), nn.Linear(400, 10)\n"
        "    def forward(self, x):\n"
        "        return self.fc(self.conv(x).view(-1, 400))\n"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", "lenet_example:LeNet", "--input-shape", "(1,", "1,", "8,", "8)"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "view(-1, 400))` (lenet_example.py:7)" in printed and "smallest reachable" in printed
    for arguments, words in [
        (["lenet_example:LeNet"], "needs --input-shape"),
        (["lenet_example:Absent", "--shape", "1"], "Cannot build"),
        (["lenet_example:LeNet", "--shape", "3,8,8"], "does not run on shape"),
    ]:
        assert main(["inspect", *arguments]) == 1 and words in capsys.readouterr().err


def test_the_page_stands_alone(finished):
    page = (finished / "report.html").read_text("utf-8")
    assert page.count('src="data:image/png;base64,') == 8 and "Not drawn" not in page and "http:" not in page
    assert f"{report_in(finished)['pruned']['macs']:,}" in page
    assert "on 359 held-out images" in page and "46 more steps (2 epochs) than the dense one, which had 44" in page


def test_the_cifar_settings_run(tmp_path, monkeypatch):
    shorter = "--data digits --width 0.25 --epochs 0.2 --prune-epochs 0.2 --finetune-epochs 0.1 --rounds 2".split()
    run_recipe("resnet56_cifar10", monkeypatch, *shorter, "--model", "resnet20", "--out", tmp_path)
    report = report_in(tmp_path)
    assert report["dense"]["macs"] / report["pruned"]["macs"] >= 2.51


def test_a_published_checkpoint_with_its_own_class_and_normalisation(tmp_path, monkeypatch):
    weights = {f"module.{key}": value for key, value in published_resnet.build(8).state_dict().items()}
    torch.save({"state_dict": weights, "best_prec1": 90.0}, tmp_path / "published.th")
    (tmp_path / "mine.py").write_text("from published_resnet import build\ndef small():\n    return build(8)\n")
    shorter = "--model mine:small --data digits --size 8 --prune-epochs 0.2 --finetune-epochs 0.1 --out out".split()
    monkeypatch.chdir(tmp_path)
    run_recipe("resnet56_cifar10", monkeypatch, "--published", "published.th", *shorter, "--rounds", 2)
    report, dense = report_in(tmp_path / "out"), torch.load(tmp_path / "out" / "dense.pt", weights_only=True)
    assert report["input"] == {"shape": [3, 8, 8], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    assert_same(list(dense.values()), list(weights.values()))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("--mean 127 --std 64", "Divide both by 255"),
        ("--mean 0.5", "both --mean and --std"),
        ("--mean 0.5,0.5 --std 0.5,0.5", "three numbers each"),
        ("--model absent/published_resnet.py:build", "No such file"),
        ("--weights-key ema", "pass that as --weights"),
        ("--model published_resnet:build --width 2", "Leave out --pretrained and --width"),
        ("--model torchvision.models:resnet18 --mean 0,0,0 --std 1,1,1", "one logit for each class"),
    ],
)
def test_settings_for_an_own_model_are_checked(settings, words, tmp_path, capsys):
    assert run(tmp_path, settings) == 1 and words in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "width"), [("vgg", 0.125), ("resnet", 0.5)])
def test_recipes_take_further_options(recipe, width, tmp_path, monkeypatch):
    shorter = f"--data digits --width {width} --epochs 2 --prune-epochs 0.2 --finetune-epochs 2 --rounds 2".split()
    run_recipe(recipe, monkeypatch, *shorter, "--out", tmp_path)
    report = report_in(tmp_path)
    assert report["settings"]["model"].startswith(recipe) and report["pruned"]["accuracy"] > 0.8
