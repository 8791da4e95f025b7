"""Data sets and folders as people really have them."""

import gzip
import struct
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import prunekit as pk
from prunekit.cli import datasets, folders


def picture(path, mode="RGB", size=(12, 9), colour=(200, 10, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path)


def contents(split):
    return split.batch(torch.arange(len(split)))


@pytest.mark.parametrize("cached", [True, False])
def test_a_messy_folder_with_no_validation_split(tmp_path, monkeypatch, cached):
    monkeypatch.setattr(folders, "CACHED_BYTES", cached * 2**30)
    for name, colour in (("train", (255, 255, 255)), ("vélo [2]", (0, 0, 0))):
        kinds = {"a.JPG": "RGB", "b.png": "RGBA", "c.jpeg": "L", "deep/d.gif": "P", "e.jpg": "CMYK"}
        for number, (file, mode) in enumerate(kinds.items()):
            picture(
                tmp_path / name / file, mode, (5 + 9 * number, 20), colour
            ) if name != "train" or "/" not in file else None
        picture(tmp_path / name / ".ipynb_checkpoints" / "a-checkpoint.png")
        for clutter in (".DS_Store", "._a.JPG", "Thumbs.db"):
            (tmp_path / name / clutter).write_bytes(b"\0")
    Image.fromarray(np.full((4, 4), 200, np.uint16)).save(tmp_path / "vélo [2]" / "sixteen_bits.png")
    picture(tmp_path / ".ipynb_checkpoints" / "x.png")
    (tmp_path / ".DS_Store").write_bytes(b"\0")

    data = folders.load(tmp_path, 8)
    assert (data.classes, len(data.train), len(data.held_out)) == (["train", "vélo [2]"], 8, 2)
    assert not set(data.train.indices.tolist()) & set(data.held_out.indices.tolist())
    for split in (data.train, data.held_out):
        images, labels = contents(split)
        assert images.shape[1:] == (3, 8, 8)
        assert (images.float().mean((1, 2, 3)) < 9).long().tolist() == labels.tolist()


def test_a_validation_folder_keeps_the_training_labels(tmp_path):
    for path in ("Train/a/1.png", "Train/b/1.png", "Train/c/1.png", "val/c/1.png"):
        picture(tmp_path / path)
    assert contents(folders.load(tmp_path, 4).held_out)[1].tolist() == [2]
    picture(tmp_path / "val/d/1.png")
    with pytest.raises(pk.PruneError, match="lacks: d"):
        folders.load(tmp_path, 4)


@pytest.mark.parametrize("kept", [0, 10, -40])
def test_a_corrupt_image_is_named(tmp_path, kept):
    for path in ("a/1.png", "a/2.png", "b/1.png", "b/broken.png"):
        picture(tmp_path / path, size=(64, 64))
    (tmp_path / "b/broken.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:kept])
    with pytest.raises(pk.PruneError, match=r"broken\.png"):
        folders.load(tmp_path, 8)


def test_what_is_left_out_is_said(tmp_path):
    picture(tmp_path / "a/1.png")
    (tmp_path / "a/notes.txt").write_text("hello")
    with pytest.warns(pk.PruneWarning, match=r"notes\.txt"), pytest.raises(pk.PruneError, match="two class folders"):
        folders.load(tmp_path, 8)


@pytest.mark.parametrize(("folder", "packed"), [("", True), ("FashionMNIST/raw", False)])
def test_idx_files(tmp_path, folder, packed):
    pixels = np.arange(3 * 2 * 2, dtype=np.uint8)
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    files = {
        "images-idx3": struct.pack(">4I", 2051, 3, 2, 2) + pixels.tobytes(),
        "labels-idx1": struct.pack(">2I3B", 2049, 3, 9, 0, 4),
    }
    for part in ("train", "t10k"):
        for kind, raw in files.items():
            path = tmp_path / folder / f"{part}-{kind}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(raw) if packed else raw)
    images, labels = contents(datasets.load("fashion-mnist", tmp_path).held_out)
    assert (images.flatten().tolist(), labels.tolist()) == (pixels.tolist(), [9, 0, 4])
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(pk.PruneError, match=path.name):
        datasets.load("fashion-mnist", tmp_path)
    path.unlink()
    with pytest.raises(pk.PruneError, match="lacks t10k-labels"):
        datasets.load("fashion-mnist", tmp_path)


@pytest.mark.parametrize(("name", "label"), [("cifar10", [7]), ("cifar100", [3, 87])])
def test_cifar_is_downloaded_and_read_without_pickle(tmp_path, monkeypatch, name, label):
    archive, _, training, test, _ = datasets._CIFAR[name]

    def download(url, cache, md5):
        (tmp_path / "record").write_bytes(bytes(label + [1] * 1024 + [2] * 1024 + [3] * 1024))
        cache.mkdir()
        with tarfile.open(cache / url.rpartition("/")[2], "w:gz") as tar:
            for file in (*training, test):
                tar.add(tmp_path / "record", f"batches/{file}")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    data = datasets.load(name, None)
    images, labels = contents(data.held_out)
    assert (len(data.train), labels.tolist(), images[0, :, 5, 5].tolist()) == (len(training), label[-1:], [1, 2, 3])
    with pytest.raises(pk.PruneError, match=rf"{archive}.*pickle"):
        datasets.load(name, tmp_path)


def test_an_image_or_a_nesting_past_the_limit_is_refused(tmp_path):
    for name in ("a/1.png", "b/1.png"):
        picture(tmp_path / name)
    Image.new("1", (9000, 9000)).save(tmp_path / "a/huge.png")
    with pytest.raises(pk.PruneError, match=r"huge\.png.*9000 x 9000 pixels"):
        folders.load(tmp_path, 8)
    picture(tmp_path.joinpath("a", *"x" * 33, "1.png"))
    with pytest.raises(pk.PruneError, match="more than 32 folders below"):
        folders.load(tmp_path, 8)
