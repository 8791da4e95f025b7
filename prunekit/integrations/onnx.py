"""Export a classifier to ONNX, and check the file in ONNX Runtime."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import PruneError, brief
from ..runtime.exporting import onnx_program
from ..utils import require, tensors_in


def export(model: nn.Module, example: Tensor, path: Path, description: str = "") -> None:
    """One self-contained file that takes `images` in batches of any size and gives `logits`."""
    options = {"input_names": ["images"], "output_names": ["logits"], "dynamic_shapes": ({0: "batch"},)}
    try:
        proto = onnx_program(model, (example,), **options).model_proto
        proto.doc_string = description
        exported = proto.SerializeToString()
        session = require("onnxruntime", "onnx").InferenceSession(exported, providers=["CPUExecutionProvider"])
        got = session.run(None, {"images": example.cpu().numpy()})[0]
    except Exception as error:
        raise PruneError(f"The ONNX export failed: {brief(error)}. Finish with --resume and no --onnx.") from error
    with torch.no_grad():
        want = next(tensors_in(model(example))).cpu().numpy()
    if not np.allclose(got, want, atol=1e-2 * np.abs(want).max()):  # accelerators may multiply in TF32
        raise PruneError("ONNX Runtime computes other logits than torch. Finish with --resume and no --onnx.")
    path.write_bytes(exported)
