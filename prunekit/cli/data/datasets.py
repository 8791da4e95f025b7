"""Loads the public data sets that `--data` knows by name into memory, and downloads them if need be."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...errors import PruneError, brief
from ...runtime import require
from .splits import Data, Split

NAMES = ["digits", "fashion-mnist", "mnist", "cifar10", "cifar100"]

_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_GARMENTS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_DIGITS = list("0123456789")
_CIFAR10_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)]
# The binary edition, since the Python one is a pickle: archive, its MD5, training files, test file, label bytes.
_CIFAR = {
    "cifar10": ("cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530", _CIFAR10_FILES, "test_batch.bin", 1),
    "cifar100": ("cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8", ["train.bin"], "test.bin", 2),
}


def load(name: str, folder: Path | None) -> Data:
    if folder and name == "digits":
        raise PruneError("digits comes with scikit-learn, so leave out --data-dir, or name another set with --data.")
    if folder and not folder.is_dir():
        raise PruneError(f"--data-dir {folder} is not a folder. Pass the one that holds the files of {name}.")
    return _digits() if name == "digits" else _cifar(name, folder) if name in _CIFAR else _mnist(name, folder)


def _digits() -> Data:
    digits = require("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images * 255 / 16).round().byte()[:, None]
    splits = Split.whole(images, torch.tensor(digits.target)).hold_out(0.2)
    return Data(*splits, _DIGITS, mirrors=False, held_out_from="a fifth of the digits")


def _mnist(name: str, folder: Path | None) -> Data:
    fashion = name == "fashion-mnist"
    source = "FashionMNIST" if fashion else "MNIST"
    if folder is None and fashion and _DEBIAN_FASHION.is_dir():
        folder = _DEBIAN_FASHION
    root = folder or _download(name, partial(getattr(require("torchvision.datasets"), source), download=True))

    def read(part: str, kind: str, dims: int) -> Tensor:
        names = [f"{part}-{kind}{dot}idx{dims}-ubyte{end}" for end in (".gz", "") for dot in "-."]
        paths = (place / file for place in (root / source / "raw", root / name, root / "raw", root) for file in names)
        path = next((path for path in paths if path.is_file()), None)
        if path is None:
            raise PruneError(f"{root} lacks {names[0]}. Pass the folder with {name}'s four idx files as --data-dir.")
        return _read_idx(path, dims)

    splits = []
    for part in ("train", "t10k"):
        images, labels = read(part, "images", 3), read(part, "labels", 1)
        if len(images) != len(labels) or labels.max() > 9:
            raise PruneError(f"The {part} labels in {root} do not fit its {len(images)} images. Fetch the files again.")
        splits.append(Split.whole(images[:, None], labels))
    return Data(splits[0], splits[1], _GARMENTS if fashion else _DIGITS, mirrors=fashion)


def _read_idx(path: Path, dims: int) -> Tensor:
    """An idx file holds a magic number and the shape as big-endian 32-bit integers, and then one byte a value."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        shape = np.frombuffer(raw, ">u4", count=dims, offset=4)
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * dims).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise PruneError(f"{path} is not a whole idx file ({brief(error)}). Fetch it again.") from error


def _cifar(name: str, folder: Path | None) -> Data:
    archive, md5, training, test, label_bytes = _CIFAR[name]
    url = f"https://www.cs.toronto.edu/~kriz/{archive}"
    root = folder or _download(name, partial(require("torchvision.datasets.utils").download_url, url, md5=md5))
    wanted = [*training, test]
    files = {path.name: path.read_bytes() for file in wanted for path in [*root.glob(file), *root.glob(f"*/{file}")]}
    if len(files) < len(wanted) and (root / archive).is_file():
        try:
            with tarfile.open(root / archive) as tar:
                files = {Path(member.name).name: file.read() for member in tar if (file := tar.extractfile(member))}
        except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
            raise PruneError(f"{root / archive} is damaged ({brief(error)}). Fetch it again.") from error
    classes = [str(label) for label in range(10**label_bytes)]
    record_bytes = label_bytes + 3 * 32 * 32

    def read(names: list[str]) -> Split:
        for file in names:
            if not files.get(file) or len(files[file]) % record_bytes:
                raise PruneError(
                    f"{root} lacks a whole {file}. Put {url} there, packed or not. "
                    "The Python edition is a pickle, which prunekit does not load."
                )
        records = np.frombuffer(b"".join(files[file] for file in names), np.uint8).reshape(-1, record_bytes)
        images, labels = records[:, label_bytes:].reshape(-1, 3, 32, 32), records[:, label_bytes - 1]
        if labels.max() >= len(classes):
            raise PruneError(f"{names[0]} in {root} has labels that {name} does not. Fetch it again.")
        return Split.whole(torch.tensor(images), torch.tensor(labels))

    return Data(read(training), read([test]), classes, mirrors=True)


def _download(name: str, fetch: Callable[[Path], object]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prunekit"
    try:
        fetch(cache)
    except (OSError, RuntimeError) as error:
        raise PruneError(
            f"Cannot download {name} ({brief(error)}). Pass a folder with its files as --data-dir."
        ) from error
    return cache
