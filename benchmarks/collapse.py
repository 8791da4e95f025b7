"""What a floor under each group does to accuracy, on validation data: a YOLO, and a published CIFAR-10 ResNet-20."""

import argparse
import os
import statistics
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import cifar
import published_resnets
import scattered_digits
import torch

import prunekit as pk
from prunekit.planning import floors as collapse

os.environ["YOLO_OFFLINE"] = "true"
TRAINING = {
    "imgsz": scattered_digits.SIZE,
    "batch": 16,
    "nbs": 16,
    "fliplr": 0,
    "mosaic": 0,
    "scale": 0.2,
    "amp": False,
}
TRAINING |= {"optimizer": "AdamW", "lr0": 0.002, "plots": False, "device": "cpu", "cache": "ram", "verbose": False}


def yolo(given, keep, seed):
    """mAP50-95 after two epochs, or six from random weights, with a prune at steps 10 and 20."""
    from ultralytics import YOLO

    from prunekit.integrations.ultralytics import attach

    folder = Path(given.folder).absolute()
    if not (dense := folder / "dense/weights/best.pt").exists():
        data = str(scattered_digits.write(folder / "data"))
        YOLO("yolo11n.yaml").train(data=data, epochs=20, warmup_epochs=1, project=folder, name="dense", **TRAINING)
    attach(
        model := YOLO("yolo11n.yaml" if given.model == "yolo-untrained" else dense),
        every=10,
        keep=keep,
        score=given.score,
    )
    with tempfile.TemporaryDirectory() as runs:
        data = str(folder / "data/data.yaml")
        return (
            100
            * model.train(
                data=data,
                epochs=2 if given.model == "yolo" else 6,
                warmup_epochs=0,
                seed=seed,
                project=runs,
                **TRAINING,
            ).box.map
        )


def resnet(given, keep, seed):
    """Accuracy on 4,000 training images that pruning does not see."""
    train = given.images = given.images or cifar.load(given.data).train
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    unseen, seen = (replace(train, indices=train.indices[part]) for part in (order[:4000], order[4000:]))
    model = cifar.published(given.folder, 20)
    if given.model == "resnet-once":
        batches = [x for x, _ in cifar.batches(seen, seed, 16, augment=False)]
        pk.prune_once(model, batches[0][:2], batches, keep=keep, refine=0, score=given.score)
    else:
        published_resnets.train(model, seen, seed, keep, "prunekit", steps=150, score=given.score)
    return cifar.accuracy(model, unseen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["yolo", "yolo-untrained", "resnet-once", "resnet-trained"])
    parser.add_argument("folder", help="where the dense YOLO is kept, or the folder with resnet20-*.th")
    parser.add_argument("--data", help="CIFAR-10 as lossless class folders (by default it is downloaded)")
    parser.add_argument("--keep", nargs="+", default=["macs=0.1", "params=0.05"])
    parser.add_argument("--floors", nargs="+", type=int, default=[0, 8], help="in channels")
    parser.add_argument("--score", default="taylor")
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args(namespace=argparse.Namespace(images=None))
    warnings.simplefilter("ignore")
    for measure, share in (keep.split("=") for keep in given.keep):
        keep = {"macs": pk.Macs, "params": pk.Params}[measure](float(share))
        for floor in given.floors:
            collapse.FLOORS = (floor, floor / 2, floor / 4)
            found = [(yolo if "yolo" in given.model else resnet)(given, keep, seed) for seed in range(given.seeds)]
            each = ", ".join(f"{value:.1f}" for value in found)
            print(
                f"{given.model}, {given.score}, keep={keep}, floor {floor:g}: {statistics.mean(found):.1f} ({each})",
                flush=True,
            )
