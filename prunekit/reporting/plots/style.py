"""The look that the plots share: axes, labels, and the colour-blind-safe palette of Okabe and Ito."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...errors import PruneError

BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, GREY = "#CC79A7", "#56B4E9", "#BBBBBB"
WIDTH, HEIGHT = 7.5, 3.8  # of a figure, in inches
MAX_ROOMY_ROWS = 30  # a plot with more rows gets lower rows and smaller text

_off_screen = ContextVar("off_screen", default=False)


def height_for(rows: int) -> float:
    return 1.4 + rows * (0.24 if rows <= MAX_ROOMY_ROWS else 0.12)


def font_size_for(rows: int) -> int:
    return 8 if rows <= MAX_ROOMY_ROWS else 6


@contextmanager
def off_screen() -> Iterator[None]:
    """Make new figures without pyplot inside this block, so that they open no window and need no closing."""
    token = _off_screen.set(True)
    try:
        yield
    finally:
        _off_screen.reset(token)


def axes(ax: Axes | None, height: float = HEIGHT) -> Axes:
    if ax is None:
        new_figure: Any = Figure if _off_screen.get() else pyplot.figure
        ax = new_figure(figsize=(WIDTH, height), layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise PruneError(f"ax must be one matplotlib Axes, not {type(ax).__name__}. Pass one, or leave it out.")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Label the rows from the top down. Where the axes are too short for every name, some are left out."""
    points = ax.get_window_extent().height * 72 / ax.figure.dpi / max(len(names), 1)
    every = math.ceil(6.3 / points)
    labels = [name if len(name) <= 44 else f"…{name[-43:]}" for name in names[::every]]
    ax.set_yticks(range(0, len(names), every), labels, fontsize=min(9, max(points * every - 1, 6)), parse_math=False)
    ax.set(ylim=(max(len(names), 1) - 0.5, -0.5), ylabel="group")


def legend_above(ax: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    handles, labels = zip(*entries, strict=True)
    columns = len(labels) if len(labels) <= 3 else 2
    legend = ax.legend(
        handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize=9
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def scale_for(values: Any) -> dict[str, Any]:
    """Return the arguments of `set_xscale`: logarithmic where the values span decades, with room for zeros."""
    values = np.asarray(values, dtype=float)
    positive = values[values > 0]
    if not len(positive) or (values < 0).any() or positive.max() < 30 * positive.min():
        return {"value": "linear"}
    floor = max(positive.min(), np.median(positive) / 300, positive.max() * 1e-9)  # dead units lie far below
    if values.min() >= floor:
        return {"value": "log"}
    return {"value": "symlog", "linthresh": 10.0 ** math.floor(math.log10(floor)), "linscale": 0.5}
