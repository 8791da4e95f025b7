"""Finds the logits in what a model returns, which may also hold features or auxiliary classifiers.

Every loss and accuracy of a run goes through `Logits`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import PruneError, some
from ..runtime import named_tensors

AUXILIARY_WEIGHT = 0.3  # an auxiliary classifier's share in the loss, as GoogLeNet was trained


@dataclass
class Logits:
    classes: int
    names: Sequence[str] = ()  # from --logits: the classifier's output, then any auxiliary ones
    are_probabilities: bool = False

    def __call__(self, output: Any) -> Tensor:
        return self.find(output)[0]

    def find(self, output: Any) -> list[Tensor]:
        """Return the classifier's output, then those of any auxiliary ones, which torchvision names aux_logits."""
        if isinstance(output, Tensor) and output.shape[1:] == (self.classes,):
            return [output]
        parts = dict(named_tensors(output))
        fitting = {name: part for name, part in parts.items() if part.shape[1:] == (self.classes,)}
        names = self.names
        if not names and "logits" in fitting:
            names = ["logits", *(name for name in fitting if name.startswith("aux_logits"))]
        if names and names[0] in fitting:  # a model may leave out its auxiliary classifiers in eval mode
            return [fitting[name] for name in names if name in fitting]
        if not names and len(fitting) == 1:
            return list(fitting.values())
        shapes = some((f"{name} of shape {tuple(part.shape)}".lstrip() for name, part in parts.items()), 8)
        if fitting:
            raise PruneError(
                f"Cannot tell which output holds the logits: {shapes}. Name it, as in --logits {min(fitting)}."
            )
        raise PruneError(
            f"The model's outputs are {shapes}, and the data has {self.classes} classes. "
            "Check the folders, or build it with one logit for each class."
        )

    def training_loss(self, output: Any, labels: Tensor) -> Tensor:
        first, *auxiliary = self.find(output)
        # DDP waits for a gradient of every parameter, also of a head that only gives features.
        zero = sum(part.flatten()[:0].sum() for _, part in named_tensors(output) if part.requires_grad)
        others = sum(F.cross_entropy(logits, labels) for logits in auxiliary)
        return self._cross_entropy(first, labels) + AUXILIARY_WEIGHT * others + zero

    def scoring_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the loss that units are ranked by, which leaves out auxiliary classifiers."""
        return self._cross_entropy(self(model(batch[0])), batch[1])

    @torch.no_grad()
    def predict(self, model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the predicted classes and the labels. The model is left in eval mode."""
        model.eval()
        predictions, labels = torch.cat([torch.stack([self(model(x)).argmax(1), y]) for x, y in batches], 1).cpu()
        return predictions, labels

    def _cross_entropy(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.are_probabilities:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return F.cross_entropy(scores, labels)

    def check(self, output: Any) -> None:
        """Check --logits against an output in train mode, and note a final softmax, which the loss must not repeat."""
        found = self.find(output)
        if len(found) < len(self.names):
            choices = some(name for name, _ in named_tensors(output) if name) or "the only one"
            raise PruneError(f"--logits must name outputs with one logit for each class. The outputs are {choices}.")
        self.are_probabilities = bool(found[0].min() >= 0 and (found[0].sum(1) - 1).abs().max() < 1e-4)


class LogitsFirst(nn.Module):
    """Puts the logits first among a model's outputs, since the ONNX export names the first one `logits`."""

    def __init__(self, model: nn.Module, logits: Logits) -> None:
        super().__init__()
        self.model, self.logits = model, logits

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        output = self.model(images)
        first = self.logits(output)
        return first, *(part for _, part in named_tensors(output) if part is not first)
