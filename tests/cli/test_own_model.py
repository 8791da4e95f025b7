"""`prunekit run` with a user's own class, checkpoint and folder of images."""

import json
import shutil
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from cli_support import SHORT, interrupt, quick_script
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from support import assert_same, torchrun

import prunekit as pk
from prunekit.cli.main import main

SOURCE = """
import torch
from torch import nn

def net(num_classes):
    convs = nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 16, 3), nn.ReLU()
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, num_classes))

def trained():
    model = nn.DataParallel(net(4))
    model.load_state_dict(torch.load("best.pth", weights_only=True)["state_dict"])
    return model.module

def by_timm(num_classes):
    import timm
    return timm.create_model("test_resnet", num_classes=num_classes, pretrained_cfg_overlay={"input_size": (3, 24, 24)})
"""
NAMES = ["a zero", "b one", "c two", "d three"]
OWN = "run --model code/own_net.py:net --weights best.pth --data photos --mean 0.3 --std 0.4 --out out --device cpu"
LOADING = OWN.replace(":net --weights best.pth", ":trained")
QUICK = " --refine 8 --rounds 2 --finetune-epochs 1 --batch-size 16"

pytestmark = [pytest.mark.usefixtures("quick_reports"), pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A grey model that was trained under DataParallel, and its digits as PNG files."""
    root, (pixels, labels) = tmp_path_factory.mktemp("own"), load_digits(n_class=4, return_X_y=True)
    pixels, labels = torch.tensor(pixels[:240] * 15).byte().view(-1, 8, 8), torch.tensor(labels[:240])
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        folder = root / "photos" / ("training_set" if number < 160 else "test_set") / NAMES[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.numpy()).save(folder / f"{number}.png")
    (root / "code").mkdir()
    (root / "code/own_net.py").write_text(SOURCE)
    exec(SOURCE, names := {})
    torch.manual_seed(0)
    model, x = names["net"](4), (pixels[:, None] / 255 - 0.3) / 0.4
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:160]), labels[:160]).backward()
        optimizer.step()
    weights = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"epoch": 60, "state_dict": weights, "optimizer": optimizer.state_dict()}, root / "best.pth")
    return root, model.eval(), x[160:], labels[160:]


@pytest.fixture(autouse=True)
def inside(made, tmp_path, monkeypatch):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "own_net", raising=False)


def report_of(command):
    assert main(command.split()) == 0
    with open("out/report.json") as file:
        return json.load(file)


@pytest.mark.parametrize("command", [OWN, LOADING])
def test_a_trained_model_is_pruned_at_once_and_distilled(made, command, capsys):
    _, dense, x, y = made
    report = report_of(command + QUICK)
    assert_same(torch.load("out/dense.pt", weights_only=True), dense.state_dict())
    small = pk.load_state_dict(sys.modules["own_net"].net(4), "out/model.safetensors").eval()
    for name, model in (("dense", dense), ("pruned", small)):
        assert report[name]["accuracy"] == (model(x).argmax(1) == y).sum().item() / 80 > 0.9
    assert report["input"]["shape"] == [1, 8, 8] and report["pruned"]["macs"] <= report["dense"]["macs"] / 2
    assert report["settings"]["distill"] and report["training"]["reconstruction"]["steps"] == 8
    assert (report["training"]["dense_steps"], report["training"]["extra_steps"]) == (0, 10)
    assert "on 80 held-out images (photos/test_set)" in capsys.readouterr().out


def test_an_untrained_factory_is_trained_first_and_a_type_can_be_ignored():
    report = report_of(OWN.replace("--weights best.pth", "--ignore nn.Linear --lr 0.02 --rounds 2 --finetune-epochs 0"))
    assert report["training"]["dense_steps"] == 12 and not report["settings"]["distill"]
    assert report["history"][-1]["widths"]["6"] == 32


def test_a_factory_of_timm_has_its_own_normalisation_and_size():
    report = report_of(f"run --model code/own_net.py:by_timm --data photos --out out {SHORT} --keep 0.9")
    assert report["input"] == {"shape": [3, 24, 24], "mean": [0.5] * 3, "std": [0.5] * 3}


def swap(first, second):
    for split in ("photos/training_set", "photos/test_set"):
        for old, new in ((first, "aside"), (second, first), ("aside", second)):
            shutil.move(f"{split}/{old}", f"{split}/{new}")


def test_data_that_do_not_suit_the_model_are_named(capsys):
    warnings.simplefilter("error", pk.PruneWarning)
    with pytest.raises(pk.PruneWarning, match=r"little better than guessing.*--mean"):
        main([*OWN.split(), "--mean", "1", "--std", "1000"])
    assert main([*LOADING.split(), "--mean", "1", "--std", "1000"]) == 1
    assert "pass --trained or --no-trained" in capsys.readouterr().err
    swap("a zero", "b one")
    assert main(OWN.split()) == 1 and "takes 'a zero' for 'b one'" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [0, 6])
def test_a_run_resumes_on_the_same_data_alone(stop, monkeypatch, capsys):
    report_of(OWN + QUICK)
    uninterrupted = load_file("out/model.safetensors")
    shutil.copy("best.pth", "out/checkpoint.pt")
    with monkeypatch.context() as patch:
        interrupt(patch, stop)
        assert main((OWN + QUICK + " --overwrite").split()) == 130
    resume = (OWN + QUICK + " --resume").split()
    torch.save(sys.modules["own_net"].net(4).state_dict(), "best.pth")
    assert main(resume) == 1 and "best.pth has changed" in capsys.readouterr().err
    shutil.copy("out/checkpoint.pt", "best.pth")
    for _ in ("unfinished", "finished"):
        swap("a zero", "b one")
        assert main(resume) == 1 and "had other data: some images" in capsys.readouterr().err
        swap("a zero", "b one")
        for old, new, status in (("a zero", "a nought", 1), ("a nought", "a zero", 0)):
            for split in ("training_set", "test_set"):
                shutil.move(f"photos/{split}/{old}", f"photos/{split}/{new}")
            assert main(resume) == status
        assert "classes that differ are a nought, a zero" in capsys.readouterr().err
    assert_same(load_file("out/model.safetensors"), uninterrupted, 0)
    assert torch.load("out/checkpoint.pt", weights_only=True)["epoch"] == 60


def test_under_torchrun():
    assert torchrun(quick_script("."), *(OWN + QUICK).split()).count("Pruning at once") == 1
    with open("out/report.json") as file:
        assert json.load(file)["pruned"]["accuracy"] > 0.8
