"""What `prunekit run` does by default with a model or images that could mislead it."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from cli_support import AT_ONCE, MLP, SCALE, SHORT, digits, factory, fitted, interrupt, report, run
from PIL import Image
from safetensors.torch import load_file
from support import assert_same

import prunekit as pk
from prunekit.cli.logits import Logits

pytestmark = [pytest.mark.usefixtures("quick_reports"), pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")]
FOLDER = "--data data --batch-size 16 --lr 0.02 --rounds 2 --finetune-epochs 1"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def left_and_right(dtype=np.uint8, scale=1, count=50):
    """Each class is the mirror image of the other."""
    random = np.random.default_rng(0)
    for name, direction in (("left", 1), ("right", -1)):
        Path("data", name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 60, (8, 8))
            pixels[:, :3] += 150
            Image.fromarray((scale * pixels[:, ::direction]).astype(dtype)).save(f"data/{name}/{number}.png")


def saved_accuracy(model, name="model.safetensors"):
    x, y = digits()
    return (pk.load_state_dict(model, f"out/{name}").eval()(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize(("steps", "distills"), [(5, False), (100, True)])
def test_a_teacher_is_used_unless_the_labels_lead_further(steps, distills, monkeypatch):
    flag, build = factory()
    torch.save(fitted(build(10), steps).state_dict(), "w.pt")
    flags = f"{flag} {SCALE} {AT_ONCE} --weights w.pt --finetune-epochs 4"
    assert run(flags) == 0 and report()["settings"]["distill"] is distills and saved_accuracy(build(10)) > 0.8
    assert run(flags, "--out told", "--distill" if distills else "--no-distill") == 0
    assert_same(load_file("out/model.safetensors"), load_file("told/model.safetensors"), 0)
    for call in (10, 88 + 10):  # in the trial, and after it
        with monkeypatch.context() as patch:
            interrupt(patch, call)
            assert run(flags, f"--out stopped{call}") == 130
        assert run(flags, f"--out stopped{call} --resume") == 0
        assert_same(load_file("out/model.safetensors"), load_file(f"stopped{call}/model.safetensors"), 0)


def test_fine_tuning_that_wrecks_the_model_is_undone():
    flag, build = factory()
    torch.save(fitted(build(10), 100).state_dict(), "w.pt")
    with pytest.warns(pk.PruneWarning, match="keeps the weights from before it"):
        assert run(flag, SCALE, AT_ONCE, "--weights w.pt --no-distill --finetune-epochs 1 --finetune-lr 5") == 0
    assert saved_accuracy(build(10)) > 0.8 and report()["training"]["extra_steps"] == 0


def test_a_normalisation_that_the_weights_contradict_is_refused(capsys):
    flag, build = factory()
    torch.save(fitted(build(10), 200, digits()[0] * 0.38 + 0.3).state_dict(), "w.pt")
    assert run(flag, "--weights w.pt") == 1 and "With --mean 0.0 --std 1.0" in capsys.readouterr().err


@pytest.mark.parametrize("prelude", ["None", "torch.manual_seed(3)"])
def test_random_weights_are_trained_although_they_guess_well(prelude):
    left_and_right()
    lucky = f"""{MLP}
fresh = build
def build(num_classes):
    {prelude}
    model = fresh(num_classes)
    model[1].weight.data[0] = torch.tensor([1.0, 1, 1, 0, 0, -1, -1, -1]).repeat(8)
    model[3].weight.data[:, 0], model[3].bias.data[1] = torch.tensor([1.0, -1]), 3
    return model
"""
    assert run(factory(lucky)[0], FOLDER) == 0
    assert report()["training"]["dense_steps"] == 6 * 5 and report()["pruned"]["accuracy"] > 0.9


def test_flags_say_whether_a_model_is_trained():
    flag, build = factory()
    torch.save(fitted(build(10), 20).state_dict(), "w.pt")
    assert run(flag, AT_ONCE, "--trained --finetune-epochs 0") == 0 and report()["settings"]["epochs"] == 0
    assert run(flag, AT_ONCE, "--no-trained --weights w.pt --finetune-epochs 0 --overwrite") == 0
    assert report()["settings"]["epochs"] == 24


def test_slow_batch_norm_is_saved_with_the_statistics_of_its_weights():
    flag, build = factory(
        "build = lambda num_classes: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), "
        "nn.BatchNorm1d(32, momentum=0.001), nn.ReLU(), nn.Linear(32, num_classes))"
    )
    assert run(flag, SCALE, SHORT) == 0
    for name in ("dense.pt", "model.safetensors"):
        model = pk.load_state_dict(build(10), f"out/{name}")
        variance, mean = torch.var_mean(model[:2](digits()[0]), 0)
        assert ((model[2].running_mean - mean) / variance.sqrt()).abs().max() < 0.1
        assert (model[2].running_var / variance - 1).abs().max() < 0.15


def test_a_folder_is_mirrored_only_on_request():
    left_and_right()
    flag, _ = factory()
    assert run(flag, FOLDER) == 0 and report()["pruned"]["accuracy"] == 1
    assert run(flag, FOLDER, "--mirror --overwrite") == 0
    assert report()["metrics"]["training loss"][-1][1] > 0.4  # labels that are coin tosses give log(2)


def test_twelve_bit_images_are_learned_or_their_scale_is_asked_for(capsys):
    left_and_right(np.uint16, 16)
    flag, _ = factory()
    assert run(flag, FOLDER) == 0 and report()["pruned"]["accuracy"] == 1
    assert report()["input"]["mean"][0] == pytest.approx(16 * (29.5 + 150 * 3 / 8) / 65535, rel=0.02)
    assert run(flag, FOLDER, SCALE, "--overwrite") == 1 and "--white" in capsys.readouterr().err
    assert run(flag, FOLDER, SCALE, "--overwrite --white 4095") == 0 and report()["pruned"]["accuracy"] == 1


def test_one_dark_frame_is_no_error():
    left_and_right(np.uint16, 257, count=10)
    Image.fromarray(np.full((8, 8), 9, np.uint16)).save("data/left/dark.png")
    assert run(factory()[0], FOLDER, SCALE) == 0
    assert report()["data"]["train"] + report()["data"]["held_out"] == 21


def returning(outputs, features=16):
    return factory(f"""
class build(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU())
        self.fc, self.embed = nn.Linear(64, num_classes), nn.Linear(64, {features})
    def forward(self, x):
        logits, features = self.fc(self.body(x)), self.embed(self.body(x))
        return {outputs}
""")


@pytest.mark.parametrize(
    ("outputs", "features", "flags", "is_trained"),
    [
        ("logits, features", 16, "", False),
        ("features, logits", 16, "", False),
        ("dict(embedding=features, logits=logits)", 10, "", False),
        ("features, logits", 10, "--logits 1", False),
        ("features, logits", 10, "--logits 1,0", True),
        ("dict(logits=logits, aux_logits=features)", 10, "", True),
    ],
)
def test_only_classifiers_learn_the_labels(outputs, features, flags, is_trained):
    flag, build = returning(outputs, features)
    assert run(flag, SCALE, SHORT, flags, "--weight-decay 0") == 0 and report()["dense"]["accuracy"] > 0.8
    torch.manual_seed(0)
    first, last = build(10).embed.weight, torch.load("out/dense.pt", weights_only=True)["embed.weight"]
    assert torch.equal(first, last) != is_trained


def test_outputs_that_could_each_be_the_logits_are_refused(capsys):
    flag, _ = returning("features, logits", 10)
    assert run(flag) == 1 and "--logits 0" in capsys.readouterr().err
    assert run(flag, "--logits 1,2") == 1 and "--logits must name outputs" in capsys.readouterr().err


def test_the_export_gives_the_logits_their_name():
    flag, build = returning("features, logits")
    assert run(flag, SCALE, SHORT, "--onnx") == 0
    x = digits()[0][:5]
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(["logits"], {"images": x.numpy()})
    assert_same(torch.tensor(logits), pk.load_state_dict(build(10), "out/model.safetensors")(x)[1], 1e-4)


def test_probabilities_get_no_second_softmax():
    scores, labels, logits = torch.randn(6, 4), torch.randint(4, (6,)), Logits(4)
    logits.check(scores.softmax(1))
    assert_same(logits.training_loss(scores.softmax(1), labels), torch.nn.functional.cross_entropy(scores, labels))
