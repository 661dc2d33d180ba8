"""The pieces of HTML that all views are made of. Users' text enters through `escaped`, `wrapping` and `div`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from html import escape
from importlib import resources

from treeckpt.inspection.formatting import printable
from treeckpt.inspection.tables import ResultTable, TableRow

_MOST_LETTERS, _MOST_TABLE_ROWS = 400, 500
_LONGEST_UNBROKEN = 24


def escaped(text: str) -> str:
    """Text for an element or an attribute, in which nothing is markup or a control character."""
    return escape(printable(text, _MOST_LETTERS))


def wrapping(text: str, longest: int = _LONGEST_UNBROKEN) -> str:
    """Escaped text, in which a path of more than `longest` letters may wrap after each dot or slash.

    A browser takes a path for one word, and would otherwise cut it wherever the line ends.

    >>> wrapping("model.layers.0.self_attn.weight")
    'model.<wbr>layers.<wbr>0.<wbr>self_attn.<wbr>weight'
    """
    words = printable(text, _MOST_LETTERS).split(" ")
    return " ".join("<wbr>".join(escape(part, quote=False) for part in _parts(word, longest)) for word in words)


def _parts(word: str, longest: int) -> list[str]:
    """A long word cut after its dots and slashes. A part that is still long is cut after its underscores."""
    if len(word) <= longest:
        return [word]
    parts = []
    for part in re.split(r"(?<=[./])(?=[^.])", word):
        parts += re.split(r"(?<=_)(?=[^_])", part) if len(part) > longest else [part]
    return parts


def div(text: str, classes: str = "") -> str:
    opening = f'<div class="{classes}">' if classes else "<div>"
    return f"{opening}{wrapping(text)}</div>"


def facts(named: Mapping[str, str]) -> str:
    items = (f"<div><span>{escaped(name)}</span><b>{wrapping(fact)}</b></div>" for name, fact in named.items())
    return f'<div class="tc-facts">{"".join(items)}</div>'


def table(rows: Iterable[Iterable[str]]) -> str:
    """Notebooks restyle `<table>` in ways that differ between them, so this is made of `<div>`."""
    body = "".join(f"<div>{''.join(cells)}</div>" for cells in rows)
    return f'<div class="tc-scroll"><div class="tc-table tc-mono">{body}</div></div>'


def headline(result: ResultTable) -> str:
    return div(result.headline, f"tc-title tc-{result.tone}")


def result_rows(result: ResultTable) -> str:
    """A result's table. An optimizer's state starts closed, unless it is all there is or alone has something bad."""
    drawn = _aligned(result, result.rows)
    if section := result.optimizer:
        is_only_bad = section.tone == "bad" and all(row.tone != "bad" for row in result.rows)
        drawn += part(section.title, _aligned(result, section.rows), opened=is_only_bad or not result.rows)
    return drawn


def notes(result: ResultTable) -> str:
    return f'<div class="tc-part">{"".join(map(div, result.notes))}</div>' if result.notes else ""


def _aligned(result: ResultTable, rows: Sequence[TableRow]) -> str:
    def cell(column: int, text: str, tone: str) -> str:
        form = "tc-figure" if column in result.figures else "tc-short" if len(text) <= 32 else "tc-long"
        # A browser breaks a line at `<wbr>` even where wrapping is off.
        inner = wrapping(text) if form == "tc-long" else escaped(text)
        return f'<div class="{form} tc-{tone}">{inner}</div>' if tone else f'<div class="{form}">{inner}</div>'

    if not rows:
        return ""
    header = [TableRow(result.columns, "dim")] if any(result.columns) else []
    drawn = table(
        [cell(at, text, tone if at == 0 or tone == "dim" else "") for at, text in enumerate(cells)]
        for cells, tone in [*header, *rows[:_MOST_TABLE_ROWS]]
    )
    more = len(rows) - _MOST_TABLE_ROWS
    return drawn + div(f"and {more:,} more", "tc-dim") if more > 0 else drawn


def gallery(drawn: Iterable[str], classes: str = "tc-gallery") -> str:
    return f'<div class="{classes}">{"".join(f"<div>{picture}</div>" for picture in drawn)}</div>'


def part(title: str, body: str, opened: bool) -> str:
    """A section that a click on its title opens and closes."""
    opening = '<details class="tc-part" open>' if opened else '<details class="tc-part">'
    return f'{opening}<summary><span class="tc-name">{escaped(title)}</span></summary>{body}</details>'


def framed(parts: Iterable[str]) -> str:
    """A whole view, with its style sheet."""
    # Notebooks would otherwise typeset whatever stands between two dollar signs in a key.
    return f'<div class="treeckpt tex2jax_ignore mathjax_ignore"><style>{_style()}</style>{"".join(parts)}</div>'


@cache
def _style() -> str:
    return re.sub(r"/\*.*?\*/|\n", "", resources.files(__package__).joinpath("style.css").read_text("utf-8"))
