"""Sizes, numbers and users' values as short, printable text."""

from __future__ import annotations

import reprlib
from typing import Any

from treeckpt.errors import shown
from treeckpt.tree.leaf import LazyArray, described

LEVELS = " ▁▂▃▄▅▆▇█"
"""Bars from no height to a full line's."""


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else f"<int of {x.bit_length()} bits>"


_BRIEF = _ShortRepr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxdict = 8
_BRIEF.maxlevel = 3


def printable(text: str, most: int | None = None) -> str:
    """Text with its control characters escaped, and its middle cut out if it is longer than `most`."""
    text = shown(text) if text else ""
    return text if most is None or len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def value_text(leaf: Any) -> str:
    """An array's dtype and shape, or the start of any other value."""
    return described(leaf) if isinstance(leaf, LazyArray) else printable(_BRIEF.repr(leaf), 200)


def size_text(nbytes: int) -> str:
    """
    >>> size_text(999), size_text(1500), size_text(999_999), size_text(7_250_000_000)
    ('999 B', '1.5 kB', '1 MB', '7.25 GB')
    """
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def count_text(count: int) -> str:
    """
    >>> count_text(12), count_text(124_439_808)
    ('12', '124M')
    """
    return _scaled(count, ("", "K", "M", "B", "T"))


def number_text(figure: float | complex | None) -> str:
    return "" if figure is None else str(figure) if isinstance(figure, int) else f"{figure:.4g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _scaled(count: float, units: tuple[str, ...]) -> str:
    power = 0
    while count >= 999.5 and power < len(units) - 1:
        count, power = count / 1000, power + 1
    return f"{count:.3g}{units[power]}"
