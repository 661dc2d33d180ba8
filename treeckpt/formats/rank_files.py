"""Compares the values that the rank files of one checkpoint repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from treeckpt.errors import shown
from treeckpt.formats.arrays import FileArray
from treeckpt.formats.files import mixed
from treeckpt.tree.equality import fingerprint
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.paths import ByRank, Entry, entries


class PerFile(dict[str, Any]):
    """One value from each rank's file, by the file's path and in the order of the ranks."""

    @property
    def first(self) -> Any:
        return next(iter(self.values()))

    def file(self, rank: int = 0) -> str:
        return list(self)[rank]

    def map(self, function: Callable[[Any], Any]) -> PerFile:
        return PerFile({file: function(value) for file, value in self.items()})

    def at(self, key: Any) -> PerFile:
        """What each value has under a key or at a position, or `None`."""
        return self.map(lambda node: node[key] if isinstance(node, list | tuple) else (node or {}).get(key))

    def agreed(self, what: str) -> Any:
        """The value that all files of one save must have."""
        for file, value in self.items():
            if not same(self.first, value):
                raise mixed(self.file(), file, shown(what))
        return self.first


def same(first: Any, second: Any) -> bool:
    """Whether two plain trees have the same values. Arrays are read only where their CRCs do not tell."""
    if first is second:
        return True
    if isinstance(first, LazyArray) and isinstance(second, LazyArray):
        return described(first) == described(second) and _same_values(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) is type(second) and bool(first == second or (first != first and second != second))


def _same_values(first: LazyArray, second: LazyArray) -> bool:
    if first.is_abstract() or second.is_abstract():
        return first.is_abstract() and second.is_abstract()
    if isinstance(first, FileArray) and isinstance(second, FileArray) and first.extent.crc and second.extent.crc:
        ours, theirs = ((one.extent.size, one.offset, one.strides, one.signs) for one in (first, second))
        # Different CRCs say nothing about a view that is only a part of what they cover.
        if ours == theirs and (first.extent.crc == second.extent.crc or first.nbytes == first.extent.size):
            return first.extent.crc == second.extent.crc
    return fingerprint(first) == fingerprint(second)


def columns(trees: Iterable[Any]) -> dict[str, tuple[Entry, ByRank]]:
    """For each path of any rank's tree, its first entry and the value on each rank that has one."""
    found: dict[str, tuple[Entry, ByRank]] = {}
    for rank, tree in enumerate(trees):
        for path, entry in entries(tree).items():
            found.setdefault(path, (entry, ByRank()))[1][rank] = entry.value
    return found


def collapsed(values: ByRank, world_size: int) -> Any:
    """The one value of all ranks, or each rank's if they differ."""
    first = next(iter(values.values()))
    return first if len(values) == world_size and all(same(first, value) for value in values.values()) else values
