"""--config, --keep quality and the flags of a GPU run, through whole runs on the digits."""

from pathlib import Path

import pytest
import torch
from cli_support import AT_ONCE, SCALE, SHORT, factory, fitted, interrupt, report, run

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("quick_reports")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_the_written_settings_repeat_a_run_and_flags_override_them():
    assert run(factory()[0], SHORT, SCALE, "--keep macs=0.6,params=50% --no-mirror --distill") == 0
    assert run("--config out/settings.toml --out again") == 0 and weights("again") == weights("out")
    Path("windows.toml").write_bytes(Path("out/settings.toml").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("--no-distill --config windows.toml --out other --keep 0.7") == 0
    assert report("other")["settings"] == report()["settings"] | {"distill": False, "keep": "Macs(0.7)"}
    assert (
        report()["comparison"]["rows"] == report()["data"]["held_out"] and 0 < report()["comparison"]["agreement"] < 1
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"kep = 0.5", "Did you mean 'keep'"),
        (b"[run]\nkeep = 0.5", "outside any [table]"),
        (b"keep = macs=0.5", "not valid TOML"),
        (b"blocks = 'false'", "true or false"),
        (b"rounds = true", "cannot be True"),
        (b"rounds = 0", "In a.toml, argument --rounds"),
        (b"batch-size = 8\nbatch_size = 16", "twice"),
        ("rounds = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(content, words, capsys):
    Path("a.toml").write_bytes(content)
    assert run("--config a.toml") == 1 and words in capsys.readouterr().err and not Path("out").exists()


def test_a_quality_holds_on_the_validation_images_and_resumes(monkeypatch):
    flag, build = factory()
    torch.save(fitted(build(10), 150).state_dict(), "dense.pt")
    words = (
        flag,
        SCALE,
        AT_ONCE,
        "--weights dense.pt --keep quality=3% --minimise params --finetune-epochs 0.2 --distill",
    )
    assert run(*words) == 0
    dense, pruned = report()["history"][-1]["closeness"]["metric"]
    assert pruned >= dense - 0.03 and report()["pruned"]["params"] < 0.9 * report()["dense"]["params"]
    with monkeypatch.context() as patch:
        interrupt(patch, 2)
        assert run(*words, "--out stopped") == 130
    assert run(*words, "--out stopped --resume") == 0 and weights("stopped") == weights("out")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_loop_under_autocast_with_refinement_resumes(monkeypatch, precision):
    words = factory()[0], SCALE, "--epochs 1 --prune-epochs 0.5 --finetune-epochs 0.2 --refine 3 --precision", precision
    assert run(*words) == 0 and report()["pruned"]["accuracy"] > 0.6
    with monkeypatch.context() as patch:
        interrupt(patch, 29)
        assert run(*words, "--out stopped") == 130
    assert run(*words, "--out stopped --resume") == 0 and weights("stopped") == weights("out")
