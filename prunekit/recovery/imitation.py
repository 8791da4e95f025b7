"""Runs the pruned model and a copy of the dense one on a sample, and measures how far apart they are.

The copy lies in host memory or in a temporary file, and each of its weights visits the device only while it is used.
It also undoes the call after an error.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..runtime import stored_tensors
from ..runtime.offloading import Fetcher, Offloaded, copy_with, held_tensors
from ..scoring.samples import Sample
from ..surgery.apply import set_values
from ..surgery.plan import Plan
from .distances import Activations, distances
from .features import find_features, kept_after
from .outputs import find_columns, outputs_of


class DenseCopy:
    """`regrow` makes the copy dense, if the model is no longer."""

    def __init__(
        self, model: nn.Module, device: torch.device | None, regrow: Callable[[nn.Module], None] | None = None
    ) -> None:
        copies = Offloaded({tensor: tensor for tensor in held_tensors(model)})
        self.model = copy_with(model, copies)
        self.fetch = Fetcher({copy: device or tensor.device for tensor, copy in copies.items()}, copies)
        if regrow:  # which gives the tensors new memory
            devices = {copy: self.fetch.device_of(copy) for copy in held_tensors(self.model) if copy.numel()}
            regrow(self.model)
            usual = device or next(model.parameters()).device
            self.fetch = Fetcher({copy: devices.get(copy, usual) for copy in held_tensors(self.model)})

    def restore(self, model: nn.Module) -> None:
        """Give the model, which has its dense shapes again, its dense values."""
        set_values(model, stored_tensors(self.model))


class Imitation:
    """Make it while the model is dense, and call `follow` after each cut."""

    def __init__(
        self, model: nn.Module, dense: DenseCopy, graph: Graph, samples: Sequence[Sample], fetch: Fetcher
    ) -> None:
        self.model, self.dense, self.fetch = model, dense, fetch
        with fetch:
            self.columns = find_columns(outputs_of(sample.run(model)) for sample in samples)
            self.features = find_features(model, graph, samples[0].run)
        self.kept: dict[str, list[int]] = {}  # the dense channels that each feature still has

    def follow(self, plan: Plan, fetch: Fetcher) -> None:
        """`plan` leads from the dense model to the present one."""
        self.kept, self.fetch = kept_after(plan, self.features, {}), fetch

    @torch.no_grad()
    def target(self, sample: Sample) -> Activations:
        with self.dense.fetch:
            return Activations.capture(self.dense.model, self.features, sample.run)

    def activations(self, sample: Sample) -> Activations:
        with self.fetch:
            return Activations.capture(self.model, self.features, sample.run)

    def distances(
        self, sample: Sample, target: Activations, kept: Mapping[str, Sequence[int]] | None = None
    ) -> tuple[Tensor | float, Tensor | float]:
        """Return the pruned model's distance from the target at the outputs, and that at the features."""
        kept = self.kept if kept is None else kept
        return distances(self.activations(sample), target, self.features, kept, sample.masks, self.columns)

    def count_rows(self, target: Activations) -> int:
        """Count the examples or positions in the largest output or feature."""
        rows = [x.numel() // x.shape[f.dim] for f in self.features if (x := target.features.get(f.module)) is not None]
        return max(rows + [x.shape[:-1].numel() for x, _ in target.outputs], default=0)
