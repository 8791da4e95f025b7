"""Export a classifier to ONNX for the command line's `--onnx`. The file is kept only if it gives torch's logits."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import PruneError, brief
from ..runtime import require, tensors_in
from ..runtime.exporting import onnx_program


def export(model: nn.Module, example: Tensor, path: Path, description: str = "") -> None:
    """Write a file that takes `images` in batches of any size and gives `logits`.

    A protobuf holds at most 2 GB, so the weights of a large model go beside it, under its name and `.data`.
    """
    batch = torch.cat([example, example[:1]])  # not the example's size: the exporter may fix the size in silence
    with TemporaryDirectory(prefix=".onnx-", dir=path.parent) as folder:
        got = _exported_logits(model, example, batch, Path(folder, path.name), description)
        with torch.no_grad():
            want = next(tensors_in(model(batch))).cpu().numpy()
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)  # a masked logit must not excuse the others
        if not np.allclose(got, want, atol=1e-2 * scale):  # accelerators may multiply in TF32
            raise PruneError("ONNX Runtime computes other logits than torch. Finish with --resume and no --onnx.")
        for file in sorted(Path(folder).iterdir(), reverse=True):  # the weights first
            file.replace(path.with_name(file.name))


def _exported_logits(model: nn.Module, example: Tensor, batch: Tensor, path: Path, description: str) -> np.ndarray:
    names = {"input_names": ["images"], "output_names": ["logits"]}
    try:
        program = onnx_program(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},), **names)
        program.model.doc_string = description
        program.save(path)
        session = require("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"images": batch.cpu().numpy()})[0]
    except Exception as error:
        raise PruneError(f"The ONNX export failed: {brief(error)}. Finish with --resume and no --onnx.") from error
