"""Formats rows of strings as a table, in text for a terminal or in HTML for a notebook or a report."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]


def table(rows: Rows, left: Sequence[int] = (0,)) -> str:
    """Align the columns to the right, except those whose numbers are in `left`."""
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = ([f"{cell:{'<' if n in left else '>'}{sizes[n]}}" for n, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)


def html_table(rows: Rows, left: Sequence[int] = (0,)) -> str:
    """Like `table`, with the first row as heading. The CSS classes keep a notebook from reading `$` as mathematics."""

    def line(row: Sequence[str], tag: str) -> str:
        cells = [("left" if n in left else "right", escape(cell)) for n, cell in enumerate(row)]
        return "<tr>" + "".join(f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in cells) + "</tr>"

    head, body = line(rows[0], "th"), "".join(line(row, "td") for row in rows[1:])
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'
