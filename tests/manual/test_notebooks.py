"""Each notebook runs from top to bottom, and draws."""

from pathlib import Path

import nbformat
import pytest
from huggingface_hub import hf_hub_download
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, monkeypatch):
    if path.stem == "pretrained":
        try:
            hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        except OSError as error:
            pytest.skip(f"the model hub cannot be reached: {error}")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    stored = figures(notebook)
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": path.parent}}).execute()
    assert figures(notebook) == stored > 0 and path.stat().st_size < 300_000
