"""`pk.write_report`, which builds a report from a live pruner and the user's own results, and hands it to `page`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import PruneError, brief, positive_integer
from ..pruner import Pruner
from ..pruner.inspection import REPORT_VERSION, Inspection
from .compare import Comparison
from .page import SECTIONS, page, write_page

MAX_KERNELS = 16  # two rows of tiles
_CAPTIONS = {
    "ranking": "This is how the last prune ranked the units, and which it removed.",
    "kernels": "These are filters that the first conv has kept, from the best to the worst.",
}


def write_report(
    pruner: Pruner,
    path: str | os.PathLike,
    results: Mapping[str, tuple[float, float]] | None = None,
    *,
    test_size: int | None = None,
    comparison: Comparison | None = None,
    extra_steps: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    title: str | None = None,
) -> Path:
    """Write one HTML file that compares the dense and the pruned model, with plots of the run.

    It needs `prunekit[plots]`, and changes neither the model nor the pruner.

    Args:
        pruner: A pruner that has pruned. It may be closed, as the one from `pk.prune_once` is.
        path: The file to write, whose name ends in `.html`. An earlier one is replaced.
        results: What you measured on your test set, as `{name: (dense, pruned)}`.
        test_size: How many examples that test set has. It is required with `results`.
        comparison: What `pk.compare` returned. Without it, the report gives the agreement that `pk.prune_once` found.
        extra_steps: How many more training steps the pruned model had than the dense one. By default these are the
            calls of `prune_every`, so pass it if you also trained without them.
        metrics: Curves to add to the history plot, as `{name: {step: value}}`.
        title: The heading. By default it names the model's class and the target.

    Returns:
        The path of the file.

    Raises:
        PruneError: If nothing has been pruned yet, an argument cannot be read, or the file cannot be written.

    Examples:
        >>> _ = pruner.remove("0", [1, 5])
        >>> pk.write_report(pruner, "report.html", {"accuracy": (0.94, 0.93)}, test_size=1000).name
        'report.html'
    """
    from .plots.runs import read_series  # only now is matplotlib needed

    if not isinstance(pruner, Pruner):
        raise PruneError(
            f"write_report takes a pk.Pruner first, not {type(pruner).__name__}. Pass the one of your loop, or the one "
            "that pk.prune_once returned."
        )
    if not pruner.history:
        raise PruneError("Nothing has been pruned yet. Write the report after a prune.")
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise PruneError(f"The report is an HTML file, so pass a path such as 'report.html', not {path!r}.")
    if results and test_size is None:
        raise PruneError("Results cannot be judged without the number of examples behind them. Pass test_size too.")
    if comparison is not None and not isinstance(comparison, Comparison):
        raise PruneError(f"comparison must be what pk.compare returned, not {type(comparison).__name__}.")
    inspection = Inspection(pruner)
    run, last, pictures = inspection.run(), pruner.history[-1], _pictures(inspection)
    training: dict[str, Any] = {"extra_steps": run["steps"], "counted": extra_steps is None}
    if extra_steps is not None:
        training["extra_steps"] = extra_steps and positive_integer("extra_steps", extra_steps)
    if run["refinement_steps"]:
        training["reconstruction"] = {"steps": run["refinement_steps"]}
    settings = inspection.settings()
    name = settings["model"] + (f", pruned to {settings['keep']}" if settings["keep"] else ", pruned")
    report = run | {
        "version": REPORT_VERSION,
        "title": name if title is None else str(title),
        "settings": settings,
        "pruned": {"macs": last.macs, "params": last.params, "latency_ms": last.latency_ms},
        "results": _pairs(results or {}),
        "data": {"held_out": None if test_size is None else positive_integer("test_size", test_size)},
        "training": training,
        "metrics": read_series(metrics or {}),
        "inspection": pictures | inspection.estimated_sensitivity(),
        "comparison": None if training["extra_steps"] else last.closeness,  # training has moved the model since
    }
    if comparison:
        _add_comparison(report, comparison)
    elif "latency_ms" in run["dense"]:
        report["timing"] = {
            "asked": pruner.engine.settings.keep.budget(run["dense"]["latency"]) / run["dense"]["latency"]
        }
    sections = {name: SECTIONS[name] for name in ("history", "widths", "removals")}
    sections |= {name: (SECTIONS[name][0], _CAPTIONS[name]) for name in pictures}
    write_page(path := Path(path).expanduser(), page(report, sections))
    return path


def _add_comparison(report: dict[str, Any], comparison: Comparison) -> None:
    report["comparison"] = vars(comparison)
    report["timing"] = {"doubt": comparison.timing_doubt, "on": "the first batch that was compared"}
    for name in ("dense", "pruned"):
        report[name] = {key: x for key, x in vars(getattr(comparison, name)).items() if x is not None}
    if "metric" in report["dense"]:
        report["results"] = {"metric": (comparison.dense.metric, comparison.pruned.metric)} | report["results"]
    if "accuracy" in report["dense"] or not report["data"]["held_out"]:
        report["data"] = {"held_out": comparison.rows, "are_rows": True}


def _pictures(inspection: Inspection) -> dict[str, Any]:
    """Return the ranking and the kernels where they exist. Removing by hand ranks nothing, and shards are not drawn."""
    found = {}
    with suppress(PruneError):
        found["ranking"] = inspection.ranking("last")
        found["kernels"] = inspection.kernels(list(inspection.convs())[:1], MAX_KERNELS)
    return {name: part for name, part in found.items() if part}


def _pairs(results: Any) -> dict[str, tuple[float, float]]:
    try:
        return {str(name): (float(dense), float(pruned)) for name, (dense, pruned) in results.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise PruneError(f"Cannot read results ({brief(error)}). Pass {{'accuracy': (dense, pruned)}}.") from error
