"""Rows of strings, as aligned text and as HTML."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]


def table(rows: Rows, left: Sequence[int] = (0,)) -> str:
    """Columns are set flush right, but for those in `left`."""
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = ([f"{cell:{'<' if n in left else '>'}{sizes[n]}}" for n, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)


def html_table(rows: Rows, left: Sequence[int] = (0,)) -> str:
    """The first row is the heading. The classes keep a notebook from reading `$` as mathematics."""

    def line(row: Sequence[str], tag: str) -> str:
        styles = (f'style="text-align:{"left" if n in left else "right"}"' for n in range(len(row)))
        return "<tr>" + "".join(f"<{tag} {next(styles)}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    head, body = line(rows[0], "th"), "".join(line(row, "td") for row in rows[1:])
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'
