"""Notes, during scoring, how much the loss feels an error in each layer's outputs.

To second order, an error e in one row of outputs costs (g . e)^2, where g is the gradient there. Two things are kept:
each row's |g|^2, which weighs that row in the sums, and a sketch S with S^T S close to the sum of g g^T, which weighs
the outputs. The sketch adds each gradient to one of its rows with a random sign, which costs next to nothing.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import widened

SKETCH_ROWS = 256  # an error that is measured through the sketch is within about 9% of the true one


class Sensitivity:
    def __init__(self, model: nn.Module, layers: Collection[str]) -> None:
        self._modules = {name: model.get_submodule(name) for name in layers}
        self.sketches: dict[str, Tensor] = {}  # by layer, [SKETCH_ROWS, outputs]
        self._totals: dict[str, tuple[int, Tensor]] = {}  # by layer: the number of rows, and their sum of |g|^2
        self._batch: dict[str, list[tuple[Tensor, Tensor]]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run one batch forward and backward inside, and then call `keep` if it was finite."""
        self._batch = {}
        with ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(module.register_forward_hook(partial(self._hook_output, name)))
            yield

    def keep(self) -> dict[str, Tensor]:
        """Add the batch to the sketches, and return its rows' |g|^2 by layer. `normalise` must follow in the end."""
        importance = {}
        for name, calls in self._batch.items():
            for sketch, squares in calls:
                rows, total = self._totals.get(name, (0, 0))
                self.sketches[name] = self.sketches.get(name, 0) + sketch
                self._totals[name] = rows + squares.numel(), total + squares.sum()
            if len(calls) == 1:
                importance[name] = calls[0][1].cpu()
        self._batch = {}
        return importance

    def normalise(self, importance: dict[str, Tensor]) -> None:
        """Scale a batch's |g|^2 in place, so that the mean over all batches is 1."""
        for name, squares in importance.items():
            rows, total = self._totals[name]
            squares.mul_(rows / total.cpu()).nan_to_num_(1, 1)

    def _hook_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.grad_fn and output.numel():
            # A node's hook runs after those of the tensor, which may change the gradient.
            channel_dim = -1 - len(getattr(module, "kernel_size", ()))
            output.grad_fn.register_prehook(partial(self._note, name, channel_dim, output.output_nr))

    def _note(self, name: str, channel_dim: int, position: int, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[position]) is None:
            return
        gradient = widened(gradient.detach()).movedim(channel_dim, -1)
        rows, seen = gradient.reshape(-1, gradient.shape[-1]), self._totals.get(name, (0, 0))[0]
        signs = torch.randint(2, (len(rows), 1), generator=torch.Generator().manual_seed(seen), device="cpu") * 2 - 1
        padded = F.pad(rows * signs.to(rows), (0, 0, 0, -len(rows) % SKETCH_ROWS))
        sketch = padded.view(-1, SKETCH_ROWS, rows.shape[1]).sum(0).roll(seen, 0)
        self._batch.setdefault(name, []).append((sketch, torch.linalg.vector_norm(gradient, dim=-1).square()))


def compacted(sketch: Tensor) -> Tensor:
    """Return a sketch that measures the same errors, and has no more rows than outputs."""
    is_tall = sketch.shape[-2] > sketch.shape[-1]
    return torch.linalg.qr(sketch.cpu(), "r")[1].to(sketch.device) if is_tall else sketch
