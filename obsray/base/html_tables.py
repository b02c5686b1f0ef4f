"""Tables for a notebook to show. Every value is escaped."""

import html
from collections.abc import Iterable, Sequence

from obsray.base import terminal

NOT_MATHEMATICS = "tex2jax_ignore mathjax_ignore"
"""Classes that keep a notebook from typesetting what stands between two dollar signs."""


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    lines = [_row("th", columns)] if columns else []
    lines += (_row("td", row) for row in rows)
    after = f"<p>{html.escape(note)}</p>" if note else ""
    return f'<div class="{NOT_MATHEMATICS}"><table>{"".join(lines)}</table>{after}</div>'


def _row(tag: str, values: Iterable[object]) -> str:
    texts = ("" if value is None else html.escape(terminal.safe(str(value), lines=True)) for value in values)
    return f"<tr>{''.join(f'<{tag} style=text-align:left>{text}</{tag}>' for text in texts)}</tr>"
