"""Renders a report as one HTML page with its figures embedded, for `pk.write_report` and the command line."""

import io
from base64 import b64encode
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from ..errors import PruneError
from ..runtime import html_table
from ..runtime.files import write_atomically
from .findings import conditions, sensitivity_table, speed_advice, tables

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1, td:last-child { overflow-wrap: anywhere } h2 { margin: 2.2rem 0 0.2rem }
img { max-width: 100% } p { color: #555; margin-top: 0 } table + p, table + table { margin-top: 1rem }
table { border-collapse: collapse } td, th { padding: 0.2rem 0.8rem; border-bottom: 1px solid #ddd }
"""
# The heading and caption of each section, under the name of the function that draws its plot.
SECTIONS = {
    "history": ("The run", "This shows the model's size, and any curves from training, since pruning began."),
    "widths": ("Widths", "Each bar is a group of channels that must shrink together."),
    "removals": ("What left when", "Each unit is coloured by the prune that removed it."),
    "ranking": ("The ranking", "This is how the dense model's units rank, and which a first prune would take."),
    "kernels": ("Kernels", "These are filters of the dense model's first conv, from the best to the worst."),
    "feature_maps": ("Feature maps", "These are the outputs of the same filters on one image."),
    "score_check": ("Are the scores right?", "Each point compares a unit's score with the effect of removing it."),
    "sensitivity": ("Sensitivity", "This is the dense model's loss when one group alone is pruned."),
}


def page(report: Mapping[str, Any], sections: Mapping[str, tuple[str, str]] = SECTIONS) -> str:
    settings = report["settings"]
    title = escape(report.get("title") or f"{settings['model']} on {settings['data']}, pruned to {settings['keep']}")
    locks = [[group["name"], group["locked"]] for group in report["groups"] if group["locked"]]
    chosen = [[name, str(value)] for name, value in settings.items() if value not in (None, [])]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>',
        *map(html_table, tables(report)),
        f"<p>{escape(' '.join(conditions(report)))}</p><p>{escape(speed_advice(report) or '')}</p>",
        *_samples(report),
        *(_figures(report, sections) if sections else ()),
        *_sensitivity(report),
        "<h2>Locked groups</h2>",
        html_table([["group", "why"], *locks], left=(0, 1)),
        "<h2>Settings</h2>",
        html_table([["setting", "value"], *chosen], left=(0, 1)),
        "</html>\n",
    ]
    return "\n".join(parts)


def write_page(path: Path, html: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(html, "utf-8", "backslashreplace"))


def _samples(report: Mapping[str, Any]) -> Iterator[str]:
    if "sample" in report["dense"]:
        rows = [["prompt", report["settings"]["prompt"]], *([x, report[x]["sample"]] for x in ("dense", "pruned"))]
        yield f"<h2>A sample</h2>{html_table(rows, left=(0, 1))}"


def _sensitivity(report: Mapping[str, Any]) -> Iterator[str]:
    if found := report.get("inspection", {}).get("sensitivity"):
        caption = f"This is the {found.get('metric', 'metric')} when one group alone loses its lowest-ranked units."
        caption += f" With none removed it is {found['base']:.4g}." if found["base"] else ""
        yield f"<h2>Sensitivity by group</h2><p>{escape(caption)}</p>{html_table(sensitivity_table(found))}"


def _figures(report: Mapping[str, Any], sections: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    from .plots import checks, rankings, runs, style  # only now is matplotlib needed

    plots = vars(checks) | vars(rankings) | vars(runs)
    for name, (heading, caption) in sections.items():
        try:
            with style.off_screen():
                ax = plots[name](report)
            ax.figure.savefig(png := io.BytesIO(), format="png", dpi=110)
            figure = f'<img alt="{escape(caption)}" src="data:image/png;base64,{b64encode(png.getvalue()).decode()}">'
        except PruneError as error:  # as for the kernels of a model that has no conv
            figure = f"<p>Not drawn. {escape(str(error))}</p>"
        yield f"<h2>{heading}</h2><p>{caption}</p>{figure}"
