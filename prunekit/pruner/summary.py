"""The table that `Pruner.summary` gives: each group's width, cost, state and members, and why some cannot shrink."""

import textwrap
from collections import defaultdict
from html import escape

from ..errors import some
from ..planning.submodel import SubModel
from ..planning.targets.cost import RunningCost
from ..records import PruneEvent
from ..recovery.closeness import describe_closeness
from ..runtime import html_table, plain_name, table


class Summary(str):
    """A string that shows without quotes at a prompt, and as HTML tables in a notebook."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summarise(submodel: SubModel, last: PruneEvent | None) -> Summary:
    widths, skipped = submodel.widths(), last.skipped if last else {}
    macs = RunningCost(submodel.costs["macs"], widths)
    rows = [["group", "width", "of", "channels a unit", "MACs", "state", "members"]]
    reasons: dict[str, list[str]] = defaultdict(list)
    for number, group in enumerate(submodel.present.groups):
        locked = submodel.view(number).locked
        state = "ignored" if number not in submodel.limits else "exact" if group.exact else "inexact"
        if not widths[number]:
            state = "removed"
        elif locked or group.name in skipped:
            state = "locked" if locked else "skipped"
            reasons[f"{state}: {locked or skipped[group.name]}."].append(group.name)
        elif number in submodel.colours:
            state = "kept"
            reasons[f"kept: {submodel.held_by(number)}."].append(group.name)
        share = max(macs.saving(number, widths[number]), 0) / (macs.total or 1)
        layers = [*group.block.skips] if group.block else [axis.layer for axis in group.axes]
        if attention := submodel.graph.attentions.get(number):
            layers = [projection.layer for projection in attention.projections]
        members = some(dict.fromkeys(map(plain_name, layers)), 6)
        sizes = (widths[number], submodel.dense_widths[number], group.channels_per_unit)
        rows.append([group.name, *map(str, sizes), f"{share:.1%}", state, members])
    notes = [[some(names, 4), reason] for reason, names in reasons.items()]
    totals = [["", "MACs", "", "parameters", ""]]
    for label, at in (("now", widths), ("smallest reachable", submodel.least_widths())):
        costs = [(submodel.costs[measure].at(at), submodel.dense[measure] or 1) for measure in ("macs", "params")]
        totals.append([label, *(cell for cost, dense in costs for cell in (f"{cost:,}", f"{cost / dense:.1%}"))])

    lines = (textwrap.fill(" ".join(note), 120, subsequent_indent="    ", break_on_hyphens=False) for note in notes)
    verdict = describe_closeness(last.closeness) if last and last.closeness else ""
    parts = [table(rows, left=(0, 5, 6)), "", *lines, "", table(totals), "", textwrap.fill(verdict, 120)]
    summary = Summary("\n".join(parts).rstrip())
    why = html_table([["groups", "why"], *notes], left=(0, 1)) if notes else ""
    summary.html = html_table(rows, left=(0, 5, 6)) + why + html_table(totals)
    summary.html += verdict and f'<p class="tex2jax_ignore mathjax_ignore">{escape(verdict)}</p>'
    return summary
