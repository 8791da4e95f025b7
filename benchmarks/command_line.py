"""`prunekit run` on folders of CIFAR-10 images: its defaults for a trained model, and its memory.

python benchmarks/command_line.py defaults CIFAR_FOLDER --images 1000 -- --model resnet20 --weights dense.pt
python benchmarks/command_line.py memory CIFAR_FOLDER
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

WAYS = {
    "default": "",
    "no-fine-tuning": "--finetune-epochs 0",
    "no-distillation": "--no-distill",
    "in-the-loop-distilled": "--prune-epochs 1",
    "in-the-loop": "--prune-epochs 1 --no-distill",
}
TINY = "--model vgg11 --width 0.02 --size 128 --epochs 1 --prune-epochs 0.02 --finetune-epochs 0.02 --keep 0.8"


def link(source, target, rows):
    """Some images of each class."""
    for folder in sorted(source.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[rows]:
            (target / folder.name / file.name).symlink_to(file.absolute())


def run(folder, arguments):
    """The report, and the peak of the memory of the run, with what its workers add to that."""
    command = [sys.executable, "-m", "prunekit", "run", "--data", folder / "data", "--out", folder / "out"]
    process, peak = psutil.Popen([*command, "--overwrite", *arguments], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            added = sum(worker.memory_full_info().uss for worker in process.children())
            peak = max(peak, process.memory_info().rss + added)
        time.sleep(0.25)
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads((folder / "out/report.json").read_text()), peak


def defaults(given, arguments):
    """Evaluated on training images that the run does not get, or with --test on the test set."""
    with tempfile.TemporaryDirectory() as scratch:
        link(given.cifar / "train", Path(scratch, "data/train"), slice(given.images // 10))
        held, rows = ("test", slice(None)) if given.test else ("train", slice(-400, None))
        link(given.cifar / held, Path(scratch, "data/val"), rows)
        for way in given.ways:
            report, _ = run(Path(scratch), ["--mirror", *WAYS[way].split(), *arguments])
            dense, pruned = report["dense"], report["pruned"]
            first = report["training"]["reconstruction"].get("accuracy")
            print(
                f"{way}: {dense['accuracy']:.2%} to {pruned['accuracy']:.2%} at {pruned['macs'] / dense['macs']:.1%} "
                f"of the MACs, in {report['seconds']:.0f} s" + (f"; {first:.2%} before fine-tuning" if first else ""),
                flush=True,
            )


def memory(given, arguments):
    for images in (5_000, 50_000):
        with tempfile.TemporaryDirectory() as scratch:
            for split, count in (("train", images), ("test", images // 5)):
                link(given.cifar / split, Path(scratch, "data", split), slice(count // 10))
            report, peak = run(Path(scratch), [*TINY.split(), *arguments])
            print(f"{images:,} + {images // 5:,} images: {peak / 2**20:.0f} MiB, {report['seconds']:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["defaults", "memory"])
    parser.add_argument("cifar", type=Path, help="CIFAR-10 as lossless class folders under train and test")
    parser.add_argument("--images", type=int, default=1000, help="how many to train on")
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=list(WAYS))
    parser.add_argument("--test", action="store_true", help="evaluate on the test set")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)  # the rest goes to `prunekit run`
    given = parser.parse_args(sys.argv[1:end])
    (defaults if given.what == "defaults" else memory)(given, sys.argv[end + 1 :])
