"""Wherever pk.save_pretrained is killed, the folder holds the old model or the new one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from small_transformers import assert_same_logits, build, cut, files_of

import prunekit as pk
from prunekit.runtime.replacing import replacing_files

pytestmark = pytest.mark.filterwarnings("ignore")


def moments(folder, save, monkeypatch):
    """A copy of the folder before each change to its entries, which is what a kill at that moment leaves."""
    copies, is_copying = [], []

    def after_a_copy(change):
        def changed(*args, **kwargs):
            if not is_copying:
                is_copying.append(True)
                copies.append(shutil.copytree(folder, folder.with_name(f"moment{len(copies)}"), symlinks=True))
                is_copying.clear()
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "link", "symlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save()
    return copies


def visible(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.exists()}


@pytest.mark.parametrize(("old_shards", "new_shards"), [("30KB", "30KB"), ("1GB", "30KB"), ("30KB", "1GB")])
def test_a_save_over_the_dense_model(tmp_path, monkeypatch, old_shards, new_shards):
    dense, folder = build(num_hidden_layers=1), tmp_path / "model"
    dense.save_pretrained(folder, max_shard_size=old_shards)
    (folder / "tokenizer.json").write_text("mine")
    pruned = build(num_hidden_layers=1, intermediate_size=48)
    if old_shards == new_shards:
        pruned = cut(build(num_hidden_layers=1), 0.9)
    pruned.generation_config.max_new_tokens = 3
    old = files_of(folder)
    copies = moments(folder, lambda: pk.save_pretrained(pruned, folder, max_shard_size=new_shards), monkeypatch)
    new = files_of(folder)
    assert new["tokenizer.json"] == b"mine" and new != old and all(visible(copy) in (old, new) for copy in copies)

    switch = [visible(copy) for copy in copies].index(new)
    for copy, model in ((copies[switch - 1], dense), (copies[switch], pruned)):
        assert_same_logits(pk.from_pretrained(transformers.AutoModelForCausalLM, copy), model)
        if "prunekit.json" not in visible(copy):
            assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(copy), model)
        pk.save_pretrained(pruned, copy, max_shard_size=new_shards)
        assert files_of(copy) == new and not any(file.is_symlink() for file in copy.iterdir())


def write(folder, text, names="ab"):
    with replacing_files(folder, "abc".__contains__) as new:
        for name in names:
            (new / name).write_text(text)


def test_a_second_kill_or_an_error_loses_nothing_either(tmp_path, monkeypatch):
    write(folder := tmp_path / "files", "old")
    for copy in moments(folder, lambda: write(folder, "new", "bc"), monkeypatch):
        before = visible(copy)
        with pytest.raises(FileNotFoundError):
            write(copy, "third", ["a", "no/such/folder"])
        assert files_of(copy) == before


def test_a_file_system_without_links_never_shows_a_mix(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    write(folder := tmp_path / "files", "old")
    monkeypatch.setattr(os, "link", refuse)
    copies = moments(folder, lambda: write(folder, "new", "bc"), monkeypatch)
    assert all(len(set(visible(copy).values())) <= 1 for copy in copies)
    assert files_of(folder) == {"b": b"new", "c": b"new"}


def test_savers_take_turns_and_leave_the_target_of_a_link_alone(tmp_path):
    (tmp_path / "cached").write_text("old")
    (folder := tmp_path / "files").mkdir()
    (folder / "a").symlink_to("../cached")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, [folder] * 6, "123456"))
    assert len(set(files_of(folder).values())) == 1 and (tmp_path / "cached").read_text() == "old"
