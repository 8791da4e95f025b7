"""torch's ONNX exporter, without its chatter."""

import logging
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn


def onnx_program(model: nn.Module, arguments: tuple, **options: Any) -> Any:
    """Of the model in eval mode."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", FutureWarning)
        return torch.onnx.export(model.eval(), arguments, dynamo=True, verbose=False, **options)
