"""Folds lines that differ only in the indices of their paths into one, such as `layers.{0-39}.weight`."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

_MOST_LETTERS = 80
_LEAST_REPEATS = 4
"""Fewer lines are clearer as they are, and a search finds their paths."""
_PATH = re.compile(r"(?<![\w.])(?=(?:\d+\.)*[^\W\d])\w+(?:\.\w+)+")
"""A path within a sentence. It has a dot and a key that starts with a letter, so `0.5` and `float32` are none."""
_INDEX = re.compile(r"(?<!\d)(?:0|[1-9][0-9]{0,8})(?=\.|$)")
"""A number at the end of a key, as in `layers.3` and `block_3`."""
_Row = tuple[tuple[int, ...], ...]
"""Some values for each index of a line. It stands for all their combinations."""


class FoldedLine(NamedTuple):
    """A path and a sentence, which stand for `repeats` lines."""

    path: str
    text: str
    repeats: int


class _LineForm(NamedTuple):
    """What is left of a line without its indices.

    Attributes:
        path: The text before, between and after the indices of its path.
        text: The same for its sentence.
        owners: For each index, which of the line's paths it is in.
    """

    path: tuple[str, ...]
    text: tuple[str, ...]
    owners: tuple[int, ...]


def folded(lines: Iterable[tuple[str, str]]) -> list[FoldedLine]:
    """Fold lines that each have a path, a sentence or both. Braces stand only for lines that really are there.

    >>> lines = [(f"layers.{n}.weight", f"is tied to copies.{n}.weight") for n in (0, 1, 2, 5)]
    >>> folded(lines)
    [FoldedLine(path='layers.{0-2,5}.weight', text='is tied to copies.{0-2,5}.weight', repeats=4)]
    """
    groups: dict[_LineForm, dict[tuple[int, ...], int]] = {}
    result: dict[int, FoldedLine] = {}
    for position, (path, text) in enumerate(lines):
        form, indices = _taken_apart(path, text)
        if not indices or groups.setdefault(form, {}).setdefault(indices, position) == position:
            result[position] = FoldedLine(path, text, 1)
    for form, positions in groups.items():
        if len(positions) >= _LEAST_REPEATS:
            for position in positions.values():
                del result[position]
            result |= _folded_group(form, positions)
    return [result[position] for position in sorted(result)]


def _taken_apart(path: str, text: str) -> tuple[_LineForm, tuple[int, ...]]:
    indices = [int(index) for index in _INDEX.findall(path)]
    owners, pieces, start = [0] * len(indices), [], 0
    for owner, word in enumerate(_PATH.finditer(text), 1):
        for index in _INDEX.finditer(text, *word.span()):
            pieces.append(text[start : index.start()])
            indices.append(int(index[0]))
            owners.append(owner)
            start = index.end()
    return _LineForm(tuple(_INDEX.split(path)), (*pieces, text[start:]), tuple(owners)), tuple(indices)


def _folded_group(form: _LineForm, positions: dict[tuple[int, ...], int]) -> dict[int, FoldedLine]:
    """The lines for one form, each under the position of the first line that it stands for."""
    # An index that always equals one in an earlier path of the line, as a hint's does, is folded together with it.
    columns = list(zip(*positions, strict=True))
    leaders = []
    for place, column in enumerate(columns):
        earlier = (other for other in range(place) if form.owners[other] < form.owners[place])
        leaders.append(next((other for other in earlier if columns[other] == column), place))
    places = sorted(set(leaders))

    rows: dict[_Row, list[int]]
    rows = {tuple((indices[place],) for place in places): [position] for indices, position in positions.items()}
    for at in reversed(range(len(places))):
        alike: dict[_Row, list[_Row]] = {}
        for row in rows:
            alike.setdefault(row[:at] + row[at + 1 :], []).append(row)
        joined = {}
        for others, members in alike.items():
            values = tuple(sorted(value for row in members for value in row[at]))
            joined[(*others[:at], values, *others[at:])] = [position for row in members for position in rows[row]]
        rows = joined

    lines = {}
    for row, covered in rows.items():
        texts = [_index_text(row[places.index(leader)]) for leader in leaders]
        in_path = len(form.path) - 1
        path, text = _filled(form.path, texts[:in_path]), _filled(form.text, texts[in_path:])
        lines[min(covered)] = FoldedLine(path, text, len(covered))
    return lines


def _index_text(values: tuple[int, ...]) -> str:
    return str(values[0]) if len(values) == 1 else f"{{{spans(values)}}}"


def _filled(pieces: tuple[str, ...], indices: list[str]) -> str:
    return "".join(piece + index for piece, index in zip(pieces, [*indices, ""], strict=True))


def spans(indices: Iterable[int]) -> str:
    """Whole numbers in order, with each evenly spaced run shortened.

    >>> spans([0, 1, 2, 3, 7, 9]), spans(range(1, 12, 2))
    ('0-3,7,9', '1,3,...,11')
    """
    values, parts, first = sorted(indices), [], 0
    while first < len(values):
        last = min(first + 1, len(values) - 1)
        step = values[last] - values[first]
        while last + 1 < len(values) and values[last + 1] - values[last] == step:
            last += 1
        if step == 1:
            parts.append(f"{values[first]}-{values[last]}")
        elif last - first > 3:
            parts.append(f"{values[first]},{values[first + 1]},...,{values[last]}")
        else:
            parts.append(str(values[first]))
            last = first
        first = last + 1
    return ",".join(parts)


def numbered(noun: str, numbers: Collection[int]) -> str:
    """A noun with some numbers, for a message. A long list is cut short.

    >>> numbered("rank", [7, 0, 1, 2]), numbered("node", [3])
    ('ranks 0-2,7', 'node 3')
    """
    text = spans(numbers)
    if len(text) > _MOST_LETTERS:
        text = text[:_MOST_LETTERS].rpartition(",")[0] + " and more"
    return f"{noun}{'' if len(numbers) == 1 else 's'} {text}"
