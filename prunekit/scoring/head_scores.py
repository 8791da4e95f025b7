"""Taylor scores for the directions of rotated heads, on the scale of the default criterion.

A direction's score is the mean, over examples, of the squared first-order change in the scored scalar when it goes from
all the heads of its attention. That change has a part from Q.K and a part from V.O. The mean of a head's result does
not count where the output projection has a bias, since the refit moves it there.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..graph.parts import ConsumerInput
from ..runtime.autograd import backward_pass_id
from ..runtime.ranks import Ranks
from .head_taps import tap


class HeadScores:
    """`means` has an entry for each group to score: what a bias restores at each input of the output projection."""

    def __init__(self, model: nn.Module, graph: Graph, means: Mapping[int, Tensor]) -> None:
        self._model, self._graph, self._means = model, graph, means
        self._sums: dict[int, Tensor] = {}
        self._pending: dict[tuple[int, int], Tensor] = {}  # by group and number of rows: the changes in one pass
        self._pass = -1

    @contextmanager
    def watching(self, mask: np.ndarray) -> Iterator[None]:
        """Score the backward passes inside this block, in place of any earlier ones. `mask` has the present units."""
        graph, widths = self._graph, self._graph.widths(mask)
        readings = {consumer.layer.name: x for consumer in graph.consumers for x in consumer.readings}
        self._sums, self._pending = {}, {}
        with ExitStack() as stack:
            for number, means in self._means.items():
                if widths[number] < graph.groups[number].width:  # it went with a block, or was narrowed already
                    continue
                attention = graph.attention_at(number, mask)
                output, reading = attention.output, readings.get(attention.output.layer)
                present = np.flatnonzero(graph.entries(*output.places[0], mask))[output.channels]
                self._sums[number] = means.new_zeros(attention.size)
                centre = means[torch.as_tensor(present, device=means.device)]
                stack.enter_context(tap(self._model, attention.query, False, partial(self._add, number, reading, None)))
                stack.enter_context(tap(self._model, output, True, partial(self._add, number, reading, centre)))
            yield
        self._end_pass()

    def means(self, examples: float, ranks: Ranks) -> dict[int, np.ndarray]:
        """Give the scores by group number. Every rank calls this, with the number of examples on all ranks together."""
        # As in the other scores, a gradient counts as its share of the average over the ranks.
        totals = {number: ranks.sum(sums.clone()) / ranks.count**2 for number, sums in self._sums.items()}
        scores = {number: total.cpu().double().numpy() / max(examples, 1) for number, total in totals.items()}
        return {number: own[self._graph.attentions[number].free] for number, own in scores.items() if own.any()}

    def _add(
        self, number: int, reading: ConsumerInput | None, centre: Tensor | None, x: Tensor, gradient: Tensor
    ) -> None:
        if self._pass != backward_pass_id():
            self._end_pass()
            self._pass = backward_pass_id()
        changes = ((x if centre is None else x - centre.to(x)) * gradient).sum((-3, -2))
        if reading and reading.example_dim is not None and changes.dim() == reading.dims:
            changes = changes.movedim(reading.example_dim, 0)
        else:  # the examples cannot be told apart, so the sum runs over the batch
            changes = changes[None]
        changes = changes[:, None].flatten(1, -2).sum(1).to(self._sums[number])
        self._pending[number, len(changes)] = self._pending.get((number, len(changes)), 0) + changes

    def _end_pass(self) -> None:
        for (number, _), changes in self._pending.items():
            squares = changes.square().sum(0)
            self._sums[number] += torch.where(squares.isfinite().all(), squares, 0)
        self._pending = {}
