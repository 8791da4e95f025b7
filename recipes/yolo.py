"""Prune a trained YOLO on your own data set, and compare it with the dense one.

    python recipes/yolo.py best.pt data.yaml --keep 0.5 epochs=30 imgsz=640

Words of the form name=value go to Ultralytics' `train`. Needs prunekit[ultralytics], which is under the AGPL.
"""

import argparse
import math
from pathlib import Path

import torch
import yaml
from ultralytics import YOLO
from ultralytics.data.utils import IMG_FORMATS, check_det_dataset

import prunekit as pk
from prunekit.integrations.ultralytics import attach

PRUNING_SHARE = 0.15  # of the run; the rest trains the model at its final size


def report(label, yolo, data, size, **options):
    macs, parameters = pk.count(yolo.model.eval(), torch.zeros(1, yolo.model.yaml.get("channels", 3), size, size))
    metrics = yolo.val(data=data, imgsz=size, verbose=False, **options)
    scores = ", ".join(
        f"{key.removeprefix('metrics/')} {x:.3f}" for key, x in metrics.results_dict.items() if "95" in key
    )
    return f"{label}: {parameters:,} parameters, {macs:,} MACs, {scores}, {metrics.speed['inference']:.1f} ms an image"


def count_images(sources):
    sources = map(Path, sources if isinstance(sources, list) else [sources])
    names = (
        x for path in sources for x in (path.rglob("*") if path.is_dir() else path.read_text("utf-8").splitlines())
    )
    return sum(str(name).rpartition(".")[2].lower() in IMG_FORMATS for name in names)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", help="a detection, segmentation or pose checkpoint that was trained on this data")
    parser.add_argument("data", help="the data set's YAML file")
    parser.add_argument("settings", nargs="*", metavar="name=value")
    parser.add_argument("--keep", type=float, default=0.5, help="the share of the MACs")
    parser.add_argument("--every", type=int, help="optimizer steps between two prunes")
    parser.add_argument("--rounds", type=int, default=4, help="how many prunes reach that share")
    parser.add_argument("--split", default="val", help="the split to report on")
    given = parser.parse_intermixed_args(arguments)
    if wrong := [word for word in given.settings if "=" not in word]:
        parser.error(f"{wrong[0]!r} is not of the form name=value")

    if not (splits := check_det_dataset(given.data)).get(given.split):
        parser.error(f"{given.data} has no split named {given.split}")

    yolo = YOLO(given.weights)
    settings = {"epochs": 30, "imgsz": yolo.overrides.get("imgsz", 640), "warmup_epochs": 0}
    settings |= {name: yaml.safe_load(value) for name, _, value in (word.partition("=") for word in given.settings)}
    steps = settings["epochs"] * count_images(splits["train"]) / max(settings.get("nbs", 64), settings.get("batch", 16))
    attach(
        yolo,
        given.every or math.ceil(PRUNING_SHARE * steps / max(given.rounds, 1)),
        keep=pk.Macs(given.keep),
        rounds=given.rounds,
    )

    shared = {name: settings[name] for name in ("device", "batch", "plots", "project") if name in settings}
    dense = report("dense", YOLO(given.weights), given.data, settings["imgsz"], split=given.split, **shared)
    yolo.train(data=given.data, **settings)
    if not yolo.trainer.pruner.done:
        raise SystemExit("The run ended before its last prune. Train for more epochs, or pass a smaller --every.")
    pruned = report("pruned", YOLO(yolo.trainer.best), given.data, settings["imgsz"], split=given.split, **shared)
    print(dense, pruned, f"The pruned model is {yolo.trainer.best}.", sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (pk.PruneError, FileNotFoundError) as error:
        raise SystemExit(error) from error
