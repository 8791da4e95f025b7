"""Runs torch's ONNX exporter and ONNX Runtime's quantiser with their logs silenced, for exports and for timing."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .extras import require


def onnx_program(model: nn.Module, arguments: tuple, **options: Any) -> Any:
    """Put the model in eval mode, and export it."""
    with ExitStack() as stack, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)
        return torch.onnx.export(model.eval(), arguments, dynamo=True, verbose=False, **options)


def quantise(path: Path, inputs: Iterable[Mapping[str, Any]]) -> Path:
    """Write a static int8 model beside an export, with a scale for each output channel, and return its path."""
    quantization = require("onnxruntime.quantization", "onnx")
    ready, result = path.with_suffix(".ready.onnx"), path.with_suffix(".int8.onnx")
    is_large = path.with_name(f"{path.name}.data").exists()
    reader = SimpleNamespace(get_next=partial(next, iter(inputs), None))
    with ExitStack() as stack:
        root, quiet = logging.getLogger(), logging.NullHandler()
        root.addHandler(quiet)  # or the quantiser's first message would configure the user's logging
        stack.callback(root.removeHandler, quiet)
        quantization.quant_pre_process(
            path, ready, skip_symbolic_shape=True, skip_optimization=is_large, save_as_external_data=is_large
        )
        options = {"per_channel": True, "use_external_data_format": is_large}
        quantization.quantize_static(ready, result, reader, activation_type=quantization.QuantType.QUInt8, **options)
    return result
