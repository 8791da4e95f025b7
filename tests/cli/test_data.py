"""Data sets and folders as people really have them."""

import gzip
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tracemalloc
import unicodedata
import zlib
from contextlib import closing
from operator import methodcaller

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import prunekit as pk
from prunekit.cli.data import datasets, folders
from prunekit.cli.data.batches import Batches
from prunekit.cli.data.workers import Workers


def load(*arguments, **options):
    """List a folder and read each of its images, as a run does."""
    data = folders.load(*arguments, **options)
    folders.read_all(data, Workers())
    return data


def picture(path, mode="RGB", size=(12, 9), colour=(200, 10, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path)


def contents(split):
    return split.batch(torch.arange(len(split)))


def test_a_messy_folder_with_no_validation_split(tmp_path):
    for name, colour in (("train", (255, 255, 255)), ("vélo [2]", (0, 0, 0))):
        kinds = {"a.JPG": "RGB", "b.png": "RGBA", "c.jpeg": "L", "deep/d.gif": "P", "e.jpg": "CMYK"}
        for number, (file, mode) in enumerate(kinds.items()):
            if name != "train" or "/" not in file:
                picture(tmp_path / name / file, mode, (5 + 9 * number, 20), colour)
        picture(tmp_path / name / ".ipynb_checkpoints" / "a-checkpoint.png")
        for clutter in (".DS_Store", "._a.JPG", "Thumbs.db"):
            (tmp_path / name / clutter).write_bytes(b"\0")
    Image.fromarray(np.full((4, 4), 65000, np.uint16)).save(tmp_path / "train" / "sixteen_bits.png")
    picture(tmp_path / ".ipynb_checkpoints" / "x.png")
    (tmp_path / ".DS_Store").write_bytes(b"\0")

    data = load(tmp_path, 8)
    assert (data.classes, len(data.train), len(data.held_out)) == (["train", "vélo [2]"], 8, 2)
    assert not set(data.train.indices.tolist()) & set(data.held_out.indices.tolist())
    for split in (data.train, data.held_out):
        images, labels = contents(split)
        assert images.shape[1:] == (3, 8, 8)
        assert (images.float().mean((1, 2, 3)) < 9).long().tolist() == labels.tolist()


def test_a_validation_folder_keeps_the_training_labels(tmp_path):
    for path in ("Train/a/1.png", "Train/b/1.png", "Train/c/1.png", "val/c/1.png"):
        picture(tmp_path / path)
    assert contents(load(tmp_path, 4).held_out)[1].tolist() == [2]
    picture(tmp_path / "val/d/1.png")
    with pytest.raises(pk.PruneError, match="lacks: d"):
        load(tmp_path, 4)


def tree(root, text):
    """Each word is a folder that holds two pictures. Braces stand for the classes cat and dog."""
    for word in text.split():
        for folder in {word.format(label) for label in ("cat", "dog")}:
            for name in ("1.png", "2.png"):
                picture(root / folder / name, colour=tuple(torch.randint(256, (3,)).tolist()))
    return root


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("layout", "splits", "held_out"),
    [
        ("training_set/{} test_set/{}", None, "test_set"),
        ("TrainData/{} ValData/{}", None, "ValData"),
        ("seg_train/seg_train/{} seg_test/seg_test/{}", None, "seg_test/seg_test"),
        ("photos/train/{} photos/test/{}", None, "photos/test"),
        ("lernen/{} pruefen/{}", "lernen,pruefen", "pruefen"),
        ("lernen/{} pruefen/{}", "lernen", None),
        ("photos/{}", None, None),
        ("{}/2020 {}/2021", "none", None),
        ("{}/images", None, None),
    ],
)
def test_splits_are_found(tmp_path, layout, splits, held_out):
    data = load(tree(tmp_path, layout), 4, splits)
    assert data.classes == ["cat", "dog"] and data.held_out_from.startswith("a fifth") == (held_out is None)
    assert held_out is None or data.held_out.images.root == tmp_path / held_out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layout", ["trains trains/steam trains/diesel cars", "bullet_train test_tube cat dog", "train valve"]
)
def test_classes_with_the_names_of_splits_stay_classes(tmp_path, layout):
    assert load(tree(tmp_path, layout), 4).classes == sorted({word.split("/")[0] for word in layout.split()})


@pytest.mark.parametrize(
    ("layout", "splits", "words"),
    [
        ("lernen/{} pruefen/{}", None, "Cannot tell.*--class-level 1.*--splits TRAIN,TEST"),
        ("{}/train {}/test", None, "Cannot tell"),
        ("train test", None, "Cannot tell"),
        ("{} later/{}", None, "Cannot tell"),
        ("train/{} test/unknown", None, "pass --splits train alone"),
        ("train/{} car", None, "Cannot tell"),
        ("training_set/{} pruefung/{}", None, "Cannot tell"),
        ("{} test_set", None, "Cannot tell"),
        ("batch1/{} batch2/cat batch2/fish", None, "--class-level 2"),
        ("batch1/cat batch2/dog", None, "--class-level 2"),
        ("train/batch1/{} train/batch2/{} test/batch3/{}", None, "--class-level 2"),
        ("train_a/{} train_b/{} test/{}", None, "Cannot tell"),
        ("lernen/{} pruefen/{}", "lernen,prufen", "Did you mean 'pruefen'"),
        ("lernen/{} pruefen/{}", "lernen,./lernen", "one other"),
    ],
)
def test_splits_that_cannot_be_told_are_refused(tmp_path, layout, splits, words):
    with pytest.raises(pk.PruneError, match=words):
        load(tree(tmp_path, layout), 4, splits)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("training_set/{} test_set", "leaving out test_set"),
        ("train/{} val/cat", "no images of dog"),
        ("{} .", "in no class"),
    ],
)
def test_what_a_split_leaves_out_is_said(tmp_path, layout, words):
    with pytest.warns(pk.PruneWarning, match=words):
        assert load(tree(tmp_path, layout), 4).classes == ["cat", "dog"]


def test_a_copied_test_set_is_named_beside_the_accuracy(tmp_path):
    shutil.copytree(tree(tmp_path, "train/{}") / "train", tmp_path / "test")
    with pytest.warns(pk.PruneWarning, match="repeats training images"):
        assert "repeats training images" in load(tmp_path, 4).plain()["held_out_from"]


@pytest.mark.parametrize(
    ("level", "classes", "labels"),
    [(1, ["batch1", "batch2"], [0] * 4 + [1] * 4), (2, ["cat", "dog", "fish"], [0] * 4 + [1] * 2 + [2] * 2)],
)
def test_the_level_of_the_classes_is_a_flag(tmp_path, level, classes, labels):
    data = load(tree(tmp_path, "batch1/{} batch2/cat batch2/fish"), 4, level=level)
    assert (data.classes, data.train.labels.tolist()) == (classes, labels)
    assert [path.parts[level - 4] for path in data.train.images.paths(range(8))] == [classes[label] for label in labels]


@pytest.mark.filterwarnings("error")
def test_linked_folders_are_read_once_and_a_broken_link_is_named(tmp_path):
    root, more = tree(tmp_path / "data", "{}"), tree(tmp_path / "elsewhere", "cats fish")
    for link, target in {"cat/more": more / "cats", "cat/again": more / "cats", "fish": more / "fish"}.items():
        (root / link).symlink_to(target)
    (root / "dog/loop").symlink_to(root)
    data = load(root, 4)
    assert (data.classes, data.train.labels.bincount().tolist()) == (["cat", "dog", "fish"], [4, 2, 2])
    shutil.rmtree(more / "fish")
    with pytest.raises(pk.PruneError, match=r"fish links to .* missing"):
        load(root, 4)


def test_both_spellings_of_an_accent_are_one_class(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    data = load(tree(tmp_path, f"train/{composed} train/tea test/{decomposed} test/tea"), 4)
    assert (data.classes, data.held_out.labels.tolist()) == ([composed, "tea"], [0, 0, 1, 1])


def test_a_photo_that_cannot_be_read_is_not_left_out(tmp_path):
    (tree(tmp_path, "{}") / "cat/3.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(pk.PruneError, match=r"3\.HEIC.*Convert"):
        load(tmp_path, 4)


@pytest.fixture(params=sorted({"fork", "forkserver"} & {*multiprocessing.get_all_start_methods()}) or ["spawn"])
def start_method(request):
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method(usual, force=True)


def test_workers_end_with_a_killed_run(tmp_path, start_method):
    code = """
import multiprocessing, sys, torch, pathlib
from prunekit.cli.data import folders, workers
multiprocessing.set_start_method(sys.argv[2])
stream = folders.load(pathlib.Path(sys.argv[1]), 256).train.stream([torch.arange(2)] * 99, workers.Workers(2))
print(next(stream)[1], flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code, tree(tmp_path, "{}"), start_method], **pipes) as run:
        run.stdout.readline()
        assert len(run.children(recursive=True)) >= 2
        run.kill()
        assert run.communicate(timeout=60)[0] == b""  # the workers hold the pipe open


def deep_colour_png(path, value):
    """Pillow cannot write 16 bits a colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header, row = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"\0" + struct.pack(">3H", value, value, value)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("name", "pixel", "white"),
    [
        ("dark.png", np.uint16(9), None),
        ("twelve.png", np.uint16(3001), 4095),
        ("fourteen.tif", np.uint16(16001), 16383),
        ("unit.tif", np.float32(0.9), 1),
        ("large.tif", np.int32(10**6 - 7), 10**6),
        ("colour.png", 3001, 4095),
        ("colour.png", 3001, None),
    ],
)
def test_an_image_of_many_bits_keeps_its_precision(tmp_path, name, pixel, white):
    path = tree(tmp_path, "{}") / "dog" / name
    deep_colour_png(path, pixel) if type(pixel) is int else Image.fromarray(np.full((4, 4), pixel)).save(path)
    read = load(tmp_path, 4, white=white).train.images[torch.tensor([4])]
    torch.testing.assert_close(read, torch.full((1, 3, 4, 4), 255 * float(pixel) / (white or 65535)))


@pytest.mark.parametrize("pixel", [np.int32(10**6), np.int32(-1000), np.float32("nan")])
def test_an_image_that_would_be_clipped_is_refused(tmp_path, pixel):
    Image.fromarray(np.full((4, 4), pixel)).save(tree(tmp_path, "{}") / "dog/odd.tif")
    with pytest.raises(pk.PruneError, match=r"odd\.tif has values from.*--white"):
        load(tmp_path, 4)


def test_sixteen_full_bits_equal_eight(tmp_path):
    picture(tree(tmp_path, "{}") / "dog/3.png", colour=(128,) * 3)
    deep_colour_png(tmp_path / "dog/4.png", 128 * 257)
    Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)).save(tmp_path / "dog/5.png")
    read = load(tmp_path, 4).train.images[torch.arange(4, 7)]
    torch.testing.assert_close(read, torch.full((3, 3, 4, 4), 128.0))


def test_default_workers_give_the_same_batches_and_the_same_error(tmp_path, start_method):
    for number in range(12):
        picture(tmp_path / str(number % 2) / f"{number}.png", colour=(20 * number, 0, 0))
    data, state = load(tmp_path, 16), torch.get_rng_state()
    with closing(Workers(None)) as workers:
        assert os.getpid() not in workers.map(methodcaller("__call__"), [os.getpid] * 3)
        alone, shared = (Batches(data, 4, torch.device("cpu"), 0, each, 16) for each in (Workers(), workers))
        expected = list(alone.training_batches(range(6)))[3:]
        next(shared.training_batches(range(6)))  # batches that were read ahead must not reach the next stream
        torch.testing.assert_close(list(shared.training_batches(range(3, 6))), expected, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), state)
        (tmp_path / "1/3.png").write_bytes(b"")
        with pytest.raises(pk.PruneError, match=r"^Cannot read the image .*3\.png"):
            folders.read_all(data, workers)


def test_a_folder_holds_no_pixels(tmp_path):
    for number in range(400):
        picture(tmp_path / str(number % 2) / f"{number}.png")
    load(tmp_path, 64)  # for the imports
    before = pk.memory.census()
    tracemalloc.start()
    data = load(tmp_path, 64)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    held += (pk.memory.census() - before).bytes()
    assert len(data.train) == 320 and held < 400 * 3 * 64 * 64 / 10


@pytest.mark.parametrize("kept", [0, 10, -40])
def test_a_corrupt_image_is_named(tmp_path, kept):
    for path in ("a/1.png", "a/2.png", "b/1.png", "b/broken.png"):
        picture(tmp_path / path, size=(64, 64))
    (tmp_path / "b/broken.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:kept])
    with pytest.raises(pk.PruneError, match=r"broken\.png"):
        load(tmp_path, 8)


def test_what_is_left_out_is_said(tmp_path):
    picture(tmp_path / "a/1.png")
    (tmp_path / "a/notes.txt").write_text("hello")
    with pytest.warns(pk.PruneWarning, match=r"notes\.txt"), pytest.raises(pk.PruneError, match="two class folders"):
        load(tmp_path, 8)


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
        load(tmp_path, 8)
    picture(tmp_path.joinpath("a", *"x" * 33, "1.png"))
    with pytest.raises(pk.PruneError, match="more than 32 folders below"):
        load(tmp_path, 8)
