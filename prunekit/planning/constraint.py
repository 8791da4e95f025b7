"""A constraint tells planning which widths may go together, and is told of each cut.

The base class is the usual case: every group shrinks by itself, within its floor and on its multiple. A subclass can
tie groups together, as `fit_config=True` does, and keep something outside the weights up to date.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..graph.graph import Graph
from ..surgery.journal import Journal
from ..surgery.plan import Plan
from .selection import Limits, Request, select

# Opens a journal. That also rebuilds the model's wrappers, so call it only where there is something to change.
Transaction = Callable[[], AbstractContextManager[Journal]]


class Constraint:
    dead_end: str | None = None  # the error for a round in which every group has scores, but none can shrink

    def analyse(self, graph: Graph, open_groups: Collection[int]) -> Graph:
        """Study the proven graph, once. The result may lock further groups."""
        return graph

    def require_usable(self, by_hand: bool = False) -> None:
        """Raise a PruneError if no round can be planned or, with `by_hand`, if the user may not choose units."""

    def least_widths(self, graph: Graph, widths: Sequence[int], limits: Mapping[int, Limits]) -> list[int]:
        """Give the narrowest widths that are allowed."""
        least = [limits[n].least(width) if n in limits else width for n, width in enumerate(widths)]
        for number, inner in graph.present_experts(widths).items():  # the scores may well choose the smallest
            present = sorted(inner, key=lambda groups: sum(least[n] for n in groups))
            for n in itertools.chain(*present[: widths[number] - least[number]]):
                least[n] = 0
        return least

    def tied_to(self, number: int) -> Collection[int]:
        """Give the groups that can shrink only if this one does."""
        return ()

    def select(self, request: Request) -> dict[int, np.ndarray]:
        """Choose the units to remove from each group."""
        return select(request)

    def after_cut(self, journal: Journal, plan: Plan, graph: Graph, widths: Sequence[int]) -> None:
        """React to a cut, which has left these widths. Raising an error undoes the cut."""

    def refresh(self, transaction: Transaction, graph: Graph, widths: Sequence[int]) -> None:
        """Catch up with a model that may have got these widths by loading, and not by a cut."""

    def finish(self, transaction: Transaction, graph: Graph, widths: Sequence[int]) -> None:
        """Make the changes that the graph cannot describe, now that no more cuts will follow."""

    def state(self, graph: Graph, widths: Sequence[int]) -> dict[str, Any]:
        """Give further entries for the pruner's state dict."""
        return {}

    def load_state(
        self, transaction: Transaction, graph: Graph, open_groups: Collection[int], state: Mapping[str, Any]
    ) -> None:
        """Resume from a pruner's state dict."""
