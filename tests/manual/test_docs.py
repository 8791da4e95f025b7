"""The Python blocks of each page run, in order, as one script."""

import re
import shutil
import sys
from pathlib import Path

import matplotlib
import pytest
import torch

import prunekit as pk

ROOT = Path(__file__).parents[2]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, run_script):
    if "torch.compile(" in page.read_text("utf-8") and torch.__version__ < "2.10":
        pytest.skip("scoring compiled code is refused there")
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)))
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    (tmp_path / "Ultralytics").mkdir()  # with a font there, it downloads none
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), tmp_path / "Ultralytics/Arial.ttf")
    run_script(tmp_path / "page.py", **environment)


def test_troubleshooting_quotes_real_messages():
    source = " ".join(path.read_text("utf-8") for path in ROOT.glob("prunekit/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # a message may run over several lines
    table = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    quotes = [quote for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for quote in re.findall("`(.*?)`", cell)]
    assert quotes and [quote for quote in quotes if quote not in source] == []


def test_the_links_of_the_readme_lead_somewhere():
    """`make docs` checks those of the manual."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / "README.md").read_text("utf-8")):
        target = ROOT / (file or "README.md")
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_public_name():
    assert {f"prunekit.{name}" for name in pk.__all__} <= set((ROOT / "docs/api.md").read_text("utf-8").split())
