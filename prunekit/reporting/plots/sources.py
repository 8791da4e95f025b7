"""Gets a plot's data in one form, whether its source is a live pruner or a stored report."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...errors import PruneError, brief, closest
from ...pruner import Pruner
from ...pruner.inspection import REPORT_VERSION, Inspection

Source = Pruner | str | os.PathLike | Mapping[str, Any]


def read(source: Source, part: str | None, live: Callable[[Inspection], Any]) -> Any:
    """Return a part of a report's "inspection", or the whole report for None. For a pruner, `live` computes it."""
    if isinstance(source, Pruner):
        return live(Inspection(source))
    report = _report(source)
    if part and part not in report.get("inspection", {}):
        raise PruneError(f"This report holds no {part}. Load its weights and plot from a live pruner.")
    return report["inspection"][part] if part else report


def live_only(source: Source, name: str, value: Any, example: str) -> None:
    """Check an argument that must be given with a pruner, and left out with a report."""
    if isinstance(source, Pruner) and value is None:
        raise PruneError(f"With a live pruner this plot needs `{name}`, such as {example}.")
    if not isinstance(source, Pruner) and value is not None:
        raise PruneError(f"A report holds what its run measured, and cannot use `{name}`. Leave it out.")


def require_groups(choices: Mapping[str, Any], kind: str) -> None:
    if not choices:
        raise PruneError(f"The model has no {kind}. pruner.summary() lists the groups and their locks.")


def one_group(name: str | None, choices: Mapping[str, Any], kind: str) -> str:
    """Check the name of the group that was asked for. For None, return the first."""
    require_groups(choices, kind)
    if name is not None and name not in choices:
        raise PruneError(f"{name!r} is not a {kind}. {closest(str(name), choices)}")
    return next(iter(choices)) if name is None else name


def _report(source: Any) -> Mapping[str, Any]:
    report = source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        path = path / "report.json" if path.is_dir() else path
        try:
            report = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise PruneError(f"Cannot read {path} ({brief(error)}). Pass the report.json of a run.") from error
    if not isinstance(report, Mapping) or not {"version", "dense", "groups", "history"} <= report.keys():
        raise PruneError("This is neither a pruner nor a report. Pass a pk.Pruner, or the report.json of a run.")
    if report["version"] != REPORT_VERSION:
        raise PruneError(
            f"The report has format version {report['version']!r}, and this prunekit reads {REPORT_VERSION}. "
            "Upgrade it."
        )
    return report
