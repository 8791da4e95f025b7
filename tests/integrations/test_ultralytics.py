"""Pruning under Ultralytics' trainer, and what its own loader makes of the checkpoints."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
import onnxruntime
import pytest
import torch
from PIL import Image, ImageDraw
from support import assert_same

import prunekit as pk

SETTINGS = tempfile.TemporaryDirectory()
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": SETTINGS.name}
TRAINING = {"imgsz": 64, "batch": 4, "nbs": 4, "workers": 0, "amp": False, "plots": False, "device": "cpu"}
LAYERS = {
    "backbone": [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [16, 3, 4]], [-1, 1, "C2f", [32, True]]],
    "head": [[-1, 1, "Conv", [32, 3, 2]], [[2, 3], 1, "Detect", ["nc"]]],
}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Importing ultralytics changes torch.load, PIL and the environment, so it waits until these tests run."""
    global YOLO, attach
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())
        for owner, name in ((torch, "save"), (torch, "load"), (Image, "open")):
            patch.setattr(owner, name, getattr(owner, name))
        from ultralytics import YOLO
        from ultralytics.utils import USER_CONFIG_DIR

        from prunekit.integrations.ultralytics import attach

        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), USER_CONFIG_DIR / "Arial.ttf")
        threads, root = torch.get_num_threads(), tmp_path_factory.mktemp("yolo")
        write_data(root)
        yield root
        torch.set_num_threads(threads)


def write_data(root):
    for kind in ("images", "labels"):
        (root / kind).mkdir()
    for number in range(8):
        image, left = Image.new("RGB", (64, 64)), 8 + 4 * number
        ImageDraw.Draw(image).rectangle((left, 16, left + 20, 40), ("red", "blue")[number % 2])
        image.save(root / f"images/{number}.png")
        corners = [x / 64 for x in (left, 16, left + 20, 16, left + 20, 40, left, 40)]
        (root / f"labels/{number}.txt").write_text(" ".join(map(str, [number % 2, *corners])))
    for name, classes in (("data", ["red", "blue"]), ("more", ["red", "blue", "green"])):
        (root / f"{name}.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": classes}))
    segment = [LAYERS["head"][0], [[2, 3], 1, "Segment", ["nc", 8, 16]]]
    for name, head in (("small", LAYERS["head"]), ("small-seg", segment)):
        (root / f"{name}.yaml").write_text(json.dumps({"nc": 2, **LAYERS, "head": head}))


def train(yolo, root, folder, data="data", **settings):
    yolo.train(data=str(root / f"{data}.yaml"), project=folder, name="run", **TRAINING | settings)
    return folder / "run/weights"


def shapes(model):
    return {key: x.shape for key, x in model.named_parameters()}


def size(model):
    return sum(x.numel() for x in model.parameters())


def falling_fitness(trainer):
    """So that the first, dense epoch would be the best, and the run would stop early."""
    validate = trainer.validator

    class Validator:
        def __getattr__(self, name):
            return getattr(validate, name)

        def __call__(self, *args, **kwargs):
            return validate(*args, **kwargs) | {"fitness": 1 / (1 + trainer.epoch)}

    trainer.validator = Validator()


@pytest.fixture(scope="module")
def finished(root):
    """Two steps an epoch, and prunes in the second and the third. Each epoch's checkpoint is kept."""
    yolo = YOLO(root / "small.yaml")
    yolo.add_callback("on_train_start", falling_fitness)
    attach(yolo, every=3, keep=pk.Params(0.5), window=2)
    return yolo, train(yolo, root, root / "first", epochs=6, save_period=1, patience=2)


def test_best_is_the_best_that_meets_the_target(root, finished):
    yolo, weights = finished
    assert yolo.trainer.pruner.done and yolo.trainer.epoch == 4
    assert size(YOLO(weights / "best.pt").model) <= 0.5 * size(YOLO(root / "small.yaml").model)
    assert_same(YOLO(weights / "best.pt").model.state_dict(), YOLO(weights / "epoch2.pt").model.state_dict())


def test_the_average_goes_on_following_the_model(finished):
    trainer = finished[0].trainer
    model, average = trainer.model.model[0].conv.weight, trainer.ema.ema.model[0].conv.weight
    assert shapes(trainer.ema.ema) == shapes(trainer.model)
    before = average.clone()
    model.data += 1
    trainer.ema.update(trainer.model)
    assert (average - before).mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("options", [{"every": 3, "keep": pk.Params(0.5), "window": 2}, {}])
def test_a_run_resumes_between_its_prunes(finished, tmp_path, options):
    first, weights = finished
    yolo = YOLO(weights / "epoch1.pt")
    attach(yolo, **options)
    yolo.train(resume=True, save_dir=str(tmp_path))
    history, before = yolo.trainer.pruner.history, first.trainer.pruner.history
    assert history[0] == before[0] and [event.step for event in history] == [3, 6]
    assert 0.9 * before[1].params <= size(YOLO(tmp_path / "weights/best.pt").model) <= 1.1 * before[1].params


@pytest.mark.parametrize(("data", "attaches"), [("data", False), ("more", True)])
def test_a_pruned_checkpoint_trains_further_at_its_widths(root, finished, tmp_path, data, attaches):
    start = YOLO(best := finished[1] / "best.pt").model
    yolo = YOLO(root / "small.yaml").load(best) if attaches else YOLO(best)
    if attaches:
        attach(yolo)
    result = YOLO(train(yolo, root, tmp_path, data, epochs=1, optimizer="SGD", lr0=1e-6, warmup_epochs=0) / "best.pt")
    changed = {key for key, shape in shapes(start).items() if shapes(result.model)[key] != shape}
    assert changed == {f"model.4.cv3.{n}.2.{x}" for n in (0, 1) for x in ("weight", "bias") if data == "more"}
    assert_same(result.model.model[2].cv1.conv.weight, start.model[2].cv1.conv.weight, 1e-3)
    assert len(result.predict(root / "images/0.png", conf=0)[0].boxes) > 0


def test_without_prunekit_it_predicts_and_refuses_to_train_dense(root, finished):
    code = f"""import sys
sys.modules["prunekit"] = None
from ultralytics import YOLO
YOLO(sys.argv[1]).predict("images/0.png")
YOLO(sys.argv[1]).train(data="data.yaml", epochs=1, project={str(root)!r}, **{TRAINING})"""
    command = [sys.executable, "-c", code, finished[1] / "best.pt"]
    result = subprocess.run(command, cwd=root, env=os.environ, capture_output=True, text=True)
    assert "KeyError: 'This model is pruned. Call prunekit.integrations.ultralytics.attach" in result.stderr


def test_a_segmentation_model_exports_what_it_computes(root, tmp_path):
    yolo = YOLO(root / "small-seg.yaml")
    attach(yolo, every=1, keep=pk.Macs(0.4), allocation="uniform")
    best, x = YOLO(train(yolo, root, tmp_path, epochs=1) / "best.pt"), torch.rand(1, 3, 64, 64)
    assert best.model.model[2].c < 16 and best.model.model[3].conv.out_channels < 32  # the head reads these
    expected = best.model(x)[0]
    session = onnxruntime.InferenceSession(best.export(format="onnx", imgsz=64, simplify=False))
    assert_same([torch.tensor(each) for each in session.run(None, {"images": x.numpy()})], list(expected), 1e-3)
    assert "metrics/mAP50(M)" in best.val(data=str(root / "data.yaml"), project=tmp_path, plots=False).results_dict


def test_a_resumed_run_still_has_the_dense_weights_to_refine_from(root, tmp_path):
    attach(first := YOLO(root / "small.yaml"), every=3, keep=pk.Params(0.5), window=2, rounds=2, refine=2)
    attach(yolo := YOLO(train(first, root, tmp_path, epochs=4, save_period=1) / "epoch1.pt"))
    yolo.train(resume=True, save_dir=str(tmp_path / "resumed"))
    assert [each.trainer.pruner.engine.refinement_steps for each in (first, yolo)] == [2, 2]


def test_blocks_go_too(root, tmp_path):
    yolo = YOLO(root / "small.yaml")
    attach(yolo, every=1, keep=pk.Params(0.985), rounds=1, blocks=True, min_channels=0.99)
    best = YOLO(train(yolo, root, tmp_path, epochs=2) / "best.pt")
    assert best.model.model[2].m[0].cv1.conv.weight.numel() == 0
    assert len(best.predict(root / "images/0.png", conf=0)[0].boxes) > 0
    assert Path(best.export(format="onnx", imgsz=64, simplify=False)).exists()


@pytest.mark.parametrize("options", [{"keep": pk.Params(0.5)}, {"keep": pk.Params(0.985), "min_channels": 0.99}])
def test_an_epoch_that_pruned_and_met_a_nan_is_repeated_from_the_last_checkpoint(root, tmp_path, options):
    """The second case can only remove a block."""
    yolo, starts = YOLO(root / "small.yaml"), []

    def note(trainer):
        starts.append((trainer.epoch, size(trainer.model), trainer.model.model[2].m[0].cv1.conv.weight.requires_grad))

    def spoil(trainer):
        if len(starts) == 2 and trainer.pruner.done:
            trainer.model.criterion.layer = trainer.model.model[-1].cv2  # as the loss of pose holds one
            trainer.model.model[0].conv.weight.data.fill_(torch.nan)

    yolo.add_callback("on_train_epoch_start", note)
    yolo.add_callback("on_train_batch_end", spoil)
    attach(yolo, every=3, rounds=1, blocks="min_channels" in options, **options)
    best = YOLO(train(yolo, root, tmp_path, epochs=2) / "best.pt")
    trainer, dense = yolo.trainer, starts[0][1]
    assert starts == [(0, dense, True), (1, dense, True), (1, dense, True)]
    assert [event.step for event in trainer.pruner.history] == [3]
    assert trainer.model.criterion.layer is trainer.model.model[-1].cv2
    assert size(best.model) == size(trainer.model) == trainer.pruner.history[0].params < dense
    assert {x for group in trainer.optimizer.param_groups for x in group["params"]} == set(trainer.model.parameters())
    assert all(x.isfinite().all() for x in trainer.model.parameters())
    assert len(best.predict(root / "images/0.png", conf=0)[0].boxes) > 0


def test_a_smaller_batch_goes_on_with_the_pruner_and_an_earlier_best_is_kept(root, tmp_path):
    yolo, earlier = YOLO(root / "small.yaml"), tmp_path / "run/weights/best.pt"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("dense")

    def limit(model, inputs):
        if yolo.trainer.pruner.history and yolo.trainer.batch_size == 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    yolo.add_callback("on_train_start", lambda trainer: trainer.model.register_forward_pre_hook(limit))
    attach(yolo, every=1, keep=pk.Params(0.5))
    best = YOLO(train(yolo, root, tmp_path, epochs=1, exist_ok=True) / "best.pt")
    assert yolo.trainer.batch_size == 2 and 0.4 < size(best.model) / size(YOLO(root / "small.yaml").model) <= 0.5
    assert earlier.with_stem("best-before-pruning").read_text() == "dense"


def test_pruning_reaches_the_processes_of_the_launcher(root, tmp_path):
    """Ultralytics' own launcher, with two processes on the CPU in place of two GPUs."""
    from ultralytics.models.yolo.detect import DetectionTrainer

    class OnTwoProcesses(DetectionTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.world_size, self.ddp = 2, "LOCAL_RANK" not in os.environ

        def _setup_ddp(self):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            torch.distributed.init_process_group("gloo")
            torch.distributed.reduce = lambda *_, **__: None  # for the logged loss; gloo has no mean in torch 2.6
            wrap = torch.nn.parallel.DistributedDataParallel.__init__
            torch.nn.parallel.DistributedDataParallel.__init__ = lambda *given, device_ids, **x: wrap(*given, **x)

        def final_eval(self):
            torch.save([x.detach() for x in self.model.parameters()], tmp_path / f"rank{os.environ['RANK']}.pt")
            torch.distributed.barrier()
            os._exit(0)  # gloo's threads sometimes abort the interpreter's teardown

    yolo = YOLO(root / "small.yaml")
    attach(yolo, every=1, keep=pk.Params(0.5))
    best = YOLO(train(yolo, root, tmp_path, epochs=2, trainer=OnTwoProcesses) / "best.pt")
    assert 0.4 < size(best.model) / size(YOLO(root / "small.yaml").model) <= 0.5
    assert_same(*(torch.load(tmp_path / f"rank{rank}.pt", weights_only=True) for rank in range(2)))


def test_a_run_that_is_too_short_is_refused_before_it_trains(root, tmp_path):
    yolo = YOLO(root / "small.yaml")
    attach(yolo, every=50, keep=pk.Macs(0.5))
    with pytest.raises(pk.PruneError, match="at most 4 optimizer steps, and its prunes need 100"):
        train(yolo, root, tmp_path, epochs=2)
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": pk.Macs(0.5)}, "needs `every`"),
        ({"every": 0}, "every must be"),
        ({"every": 1, "keep": 0.5}, "does not say what to measure"),
        ({"every": 1, "round": 2}, "Did you mean 'rounds'"),
        ({"every": 1, "ignore": [torch.nn.ReLU()]}, "takes names"),
    ],
)
def test_bad_options_are_refused_at_once(root, options, message):
    with pytest.raises(pk.PruneError, match=message):
        attach(YOLO(root / "small.yaml"), **options)


def test_the_recipe(root, finished, tmp_path, capsys):
    import yolo as recipe

    settings = [f"{name}={value}" for name, value in (TRAINING | {"epochs": 2, "project": tmp_path}).items()]
    recipe.main([str(finished[1] / "epoch0.pt"), str(root / "data.yaml"), *settings])
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith(("dense:", "pruned:"))]
    dense, pruned = (int(words[3].replace(",", "")) for words in lines)
    assert pruned <= dense / 2
