"""The parts of a `SavePlan` in a form that compresses well. Every rank fetches the plan from the Store.

A plan lists a box for each rank and a path for each leaf, and both are very regular. So numbers are sent as the steps
between them, which repeat, and paths as a few patterns and the numbers in them.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from treeckpt.layout.box import Box, Shape
from treeckpt.layout.chunks import Layout

_NUMBER = re.compile(r"([0-9]+)")


def steps_between(numbers: Iterable[int]) -> list[int]:
    """`itertools.accumulate` gives the numbers back.

    >>> steps_between([8, 16, 24])
    [8, 8, 8]
    """
    return [after - before for before, after in itertools.pairwise([0, *numbers])]


class LayoutMessage(NamedTuple):
    """`columns` has the steps between the blocks' writers, then between their starts and stops in each dimension."""

    shape: Shape
    chunk: Shape | None
    columns: list[list[int]]

    @staticmethod
    def of(layout: Layout) -> LayoutMessage:
        rows = [(writer, *box.start, *box.stop) for writer, box in zip(layout.writers, layout.boxes, strict=True)]
        return LayoutMessage(layout.shape, layout.chunk, [steps_between(column) for column in zip(*rows, strict=True)])

    def layout(self) -> Layout:
        rows, middle = list(zip(*map(itertools.accumulate, self.columns), strict=True)), 1 + len(self.shape)
        boxes = tuple(Box(row[1:middle], row[middle:]) for row in rows)
        return Layout(self.shape, self.chunk, boxes, tuple(row[0] for row in rows))


class PathsMessage(NamedTuple):
    """For each path, the position of its pattern, which is the text around its numbers. Then all those numbers."""

    patterns: list[tuple[str, ...]]
    positions: list[int]
    numbers: str

    @staticmethod
    def of(paths: Iterable[str]) -> PathsMessage:
        patterns: dict[tuple[str, ...], int] = {}
        positions, numbers = [], []
        for path in paths:
            parts = _NUMBER.split(path)
            positions.append(patterns.setdefault(tuple(parts[::2]), len(patterns)))
            numbers += parts[1::2]
        return PathsMessage(list(patterns), positions, " ".join(numbers))

    def paths(self) -> list[str]:
        numbers = iter(self.numbers.split())
        patterns = (self.patterns[position] for position in self.positions)
        return [first + "".join([next(numbers) + text for text in rest]) for first, *rest in patterns]


class KeysMessage(NamedTuple):
    """A mapping from per-rank keys to ranks. `keys` holds steps too if they are all whole numbers."""

    keys: Sequence[Any]
    are_steps: bool
    ranks: list[int]

    @staticmethod
    def of(table: dict[Any, int]) -> KeysMessage:
        are_steps = all(type(key) is int for key in table)
        return KeysMessage(steps_between(table) if are_steps else list(table), are_steps, steps_between(table.values()))

    def table(self) -> dict[Any, int]:
        keys = itertools.accumulate(self.keys) if self.are_steps else self.keys
        return dict(zip(keys, itertools.accumulate(self.ranks), strict=True))
