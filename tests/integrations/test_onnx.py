"""Exports, also of a model that is too large for one protobuf."""

import gc
import tempfile

import onnx
import onnxruntime
import pytest
import torch
from support import assert_same
from torch import nn

import prunekit as pk
from prunekit.graph.example import Example
from prunekit.integrations.onnx import export
from prunekit.planning.targets.onnx_stopwatch import OnnxStopwatch

X = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3)).eval()


@pytest.fixture
def every_model_is_large(monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)


def assert_exported(model, folder, names):
    export(model, X, folder / "model.onnx", "mine")
    assert sorted(file.name for file in folder.iterdir()) == names
    assert onnx.load(folder / "model.onnx").doc_string == "mine"
    x = torch.cat([X, -X, X + 1])
    logits = onnxruntime.InferenceSession(folder / "model.onnx").run(["logits"], {"images": x.numpy()})[0]
    assert_same(torch.from_numpy(logits), model(x).detach(), 1e-5)


def test_a_small_model_is_one_file(tmp_path):
    assert_exported(network(), tmp_path, ["model.onnx"])


def test_a_large_model_has_its_weights_beside_it(tmp_path, every_model_is_large):
    assert_exported(network(), tmp_path, ["model.onnx", "model.onnx.data"])


class Unfaithful(nn.Module):
    def forward(self, x):
        return x + torch.tensor([-torch.inf] + [float(type(x) is not torch.Tensor)] * 31)  # traced or not


def test_a_wrong_export_is_refused_though_a_logit_is_masked(tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(pk.PruneError, match="computes other logits"):
        export(Unfaithful(), X, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_large_model_is_timed_and_its_files_go_with_the_stopwatch(tmp_path, monkeypatch, every_model_is_large):
    graph = pk.Pruner(model := network(), None, X).engine.submodel.graph
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stopwatch = OnnxStopwatch(model, Example(X), graph)
    assert stopwatch.by_layer(graph.traced_widths).keys() == {"0", "2"}
    assert len(list(tmp_path.glob("prunekit-*/model.onnx.data"))) == 1
    del stopwatch
    gc.collect()
    assert not list(tmp_path.glob("prunekit-*"))
