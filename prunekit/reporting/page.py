"""A report as tables, and as one HTML page that needs no other file."""

import io
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from typing import Any

from ..costs.latency import disappointment
from ..errors import PruneError
from ..utils import Rows, html_table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1, td { overflow-wrap: anywhere } h2 { margin: 2.2rem 0 0.2rem }
img { max-width: 100% } p { color: #555; margin-top: 0 }
table { border-collapse: collapse } td, th { padding: 0.2rem 0.8rem; border-bottom: 1px solid #ddd }
"""
# The plot, its heading and its caption.
_SECTIONS = [
    ("history", "The run", "Size and loss over the steps since pruning began."),
    ("widths", "Widths", "Each group of coupled channels, before and after."),
    ("removals", "What left when", "Each unit, coloured by the prune that removed it."),
    ("ranking", "The ranking", "The trained dense model's scores, and what a first prune takes."),
    ("kernels", "Kernels", "The dense model's first conv, from the best filter to the worst."),
    ("feature_maps", "Feature maps", "The same filters on one image."),
    ("score_check", "Are the scores right?", "Against really removing single units of the dense model."),
    ("sensitivity", "Sensitivity", "The dense model's loss when one group alone is pruned."),
]


def comparison(report: dict[str, Any]) -> Rows:
    dense, pruned = report["dense"], report["pruned"]
    change = f"{100 * (pruned['accuracy'] - dense['accuracy']):+.2f} points"
    rows = [["", "dense", "pruned", "change"]]
    rows.append(["accuracy", f"{dense['accuracy']:.2%}", f"{pruned['accuracy']:.2%}", change])
    latency = f"latency, ms a batch of {report['settings']['batch_size']}"
    for label, key, form in (("MACs", "macs", ","), ("parameters", "params", ","), (latency, "latency_ms", ".2f")):
        rows.append([label, f"{dense[key]:{form}}", f"{pruned[key]:{form}}", f"x{pruned[key] / dense[key]:.2f}"])
    return rows


def speed_advice(report: dict[str, Any]) -> str | None:
    time, macs = (report["pruned"][key] / report["dense"][key] for key in ("latency_ms", "macs"))
    return disappointment(time, macs, report["settings"].get("blocks", False))


def page(report: dict[str, Any]) -> str:
    settings = report["settings"]
    title = escape(f"{settings['model']} on {settings['data']}, pruned to {settings['keep']}")
    locks = [[group["name"], group["locked"]] for group in report["groups"] if group["locked"]]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>',
        html_table(comparison(report)),
        f"<p>{escape(speed_advice(report) or '')}</p>",
        *_figures(report),
        "<h2>Locked groups</h2>",
        html_table([["group", "why"], *locks], left=(0, 1)),
        "<h2>Settings</h2>",
        html_table(
            [["setting", "value"], *([name, str(value)] for name, value in settings.items() if value is not None)],
            left=(0, 1),
        ),
        "</html>\n",
    ]
    return "\n".join(parts)


def _figures(report: dict[str, Any]) -> Iterator[str]:
    from .plots import checks, rankings, runs, style  # only now is matplotlib needed

    for name, heading, caption in _SECTIONS:
        try:
            with style.off_screen():
                plot = (vars(checks) | vars(rankings) | vars(runs))[name](report)
            plot.figure.savefig(png := io.BytesIO(), format="png", dpi=110)
            figure = f'<img alt="{escape(caption)}" src="data:image/png;base64,{b64encode(png.getvalue()).decode()}">'
        except PruneError as error:  # such as kernels, of a model that has no conv
            figure = f"<p>Not drawn. {escape(str(error))}</p>"
        yield f"<h2>{heading}</h2><p>{caption}</p>{figure}"
