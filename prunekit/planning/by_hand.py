"""Checks the units that the user passes to `Pruner.remove`. Locks and floors apply, but `round_to` does not."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import PruneError
from .limits import WidthRules


def checked_indices(rules: WidthRules, number: int, indices: Any) -> np.ndarray:
    """Return the indices in sorted order, or raise a PruneError if the group cannot lose them."""
    group, width = rules.graph.groups[number], rules.widths[number]
    if number not in rules.hard_limits:
        raise PruneError(f"Cannot remove from `{group.name}`: {rules.explain(number)}.")
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not listed or not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in listed):
        raise PruneError(f"indices must be one or more whole numbers, not {indices!r}.")
    if not all(0 <= index < width for index in listed) or len(set(listed)) < len(listed):
        raise PruneError(
            f"`{group.name}` has {width} units now, so pass distinct indices from 0 to {width - 1}, not {listed}."
        )
    left, floor = width - len(listed), rules.hard_limits[number].floor
    if number in rules.kept_blocks:  # the user may remove it as long as another block carries the input
        if set(rules.input_paths) <= {number, *rules.graph.inner[number]}:
            raise PruneError(f"Cannot remove `{group.name}`: {rules.explain(number)}.")
    elif left < floor:
        remedy = f": {group.least_because}" if floor == group.least > 1 else ", or lower min_channels"
        raise PruneError(f"`{group.name}` has {width} units and must keep {floor}. Remove fewer{remedy}.")
    if left % group.multiple:
        raise PruneError(
            f"`{group.name}` goes through a grouped matrix product, whose kernel needs a multiple of {group.multiple} "
            f"units, and {left} would be left. Remove another number of them."
        )
    return np.sort(listed)
