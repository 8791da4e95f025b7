"""Runs torch's ONNX exporter with its logs silenced, for the ONNX integration and for timing in ONNX Runtime."""

import logging
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn


def onnx_program(model: nn.Module, arguments: tuple, **options: Any) -> Any:
    """Put the model in eval mode, and export it."""
    with ExitStack() as stack, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)
        return torch.onnx.export(model.eval(), arguments, dynamo=True, verbose=False, **options)
