"""The user's example input, and how the model is run on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import map_tensors

Forward = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Example:
    value: Any
    forward: Forward | None = None
    size: int = 1  # how many examples the value holds
    batch_dim: int = 0

    def run(self, model: nn.Module, training: bool, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
        """Call this inside a sandbox: it sets modes."""
        model.train(training)
        # Batch statistics may need two examples, and synchronised ones need every rank.
        resting = nn.modules.batchnorm._BatchNorm if self.size == 1 else nn.SyncBatchNorm
        for module in model.modules():
            if isinstance(module, resting):
                module.training = False
        return self.call(model, map_tensors(prepare, self.copied()))

    def copied(self) -> Any:
        """The model may write to its input."""
        return map_tensors(lambda tensor: tensor.detach().clone(), self.value)

    def beside(self, model: nn.Module) -> "Example":
        """For a model that may have moved to another device."""
        device = next(model.parameters()).device
        return replace(self, value=map_tensors(lambda tensor: tensor.to(device), self.value))

    def call(self, model: nn.Module, value: Any) -> Any:
        if self.forward:
            return self.forward(model, value)
        if isinstance(value, Mapping):
            return model(**value)
        return model(*value) if type(value) is tuple else model(value)

    def resized(self, size: int) -> "Example":
        """A guess at the same input with another batch size. The model may refuse it."""

        def resize(tensor: Tensor) -> Tensor:
            dim = min(self.batch_dim, tensor.dim() - 1)
            if dim < 0 or tensor.shape[dim] != self.size:
                return tensor
            return tensor.detach().index_select(dim, torch.arange(size, device=tensor.device) % self.size)

        return replace(self, value=map_tensors(resize, self.value), size=size)
