"""Takes a tree apart for a transform, and puts the result together."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treeckpt.errors import MismatchError, SettingError, refuse, shown
from treeckpt.layout.box import Shape
from treeckpt.live.arrays import ARRAY_TYPES, lazy_leaves
from treeckpt.live.capture import capture
from treeckpt.options import Options
from treeckpt.ranks.exchange import rank_in
from treeckpt.storage import path_to_show
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.notes import Notes, notes_moved, with_notes
from treeckpt.tree.paths import LABEL, ByRank, Entry, OwnRank, Route, Step, build, entries, is_empty, path_of

Leaves = dict[str, Entry]


class NotedLeaves(dict[str, Entry]):
    """The entries of a tree by path, with the tree's notes."""

    def __init__(self, leaves: Leaves, notes: Notes) -> None:
        super().__init__(leaves)
        self.notes = notes


def leaves_of(tree: Any) -> NotedLeaves:
    """The entries of any tree. A tensor of parts, such as a sparse one, is one entry, so that it stays whole."""
    if isinstance(tree, str | os.PathLike):  # As a leaf it would come back as it is, and then be read untransformed.
        raise SettingError(f"A transform takes a tree, not a path. Pass treeckpt.open({path_to_show(tree)!r}).")
    captured = capture(tree, OwnRank(rank_in(Options())))
    found = entries(captured.plain_tree())
    labelled = {route[:-1] for route, _ in found.values() if route and route[-1][1] == LABEL}
    if not labelled:
        return NotedLeaves(found, captured.notes())
    parts: dict[Route, list[Entry]] = {}
    for route, value in found.values():
        top = next((route[:depth] for depth in range(len(route)) if route[:depth] in labelled), route)
        parts.setdefault(top, []).append(Entry(route[len(top) :], value))
    return NotedLeaves({path_of(top): Entry(top, build(below)) for top, below in parts.items()}, captured.notes())


def assemble(results: Iterable[tuple[str, Entry]], notes: Notes) -> Any:
    """The tree of these entries, each given with its origin, for the message about a collision."""
    found: dict[str, tuple[str, Entry]] = {}
    faults = []
    for origin, entry in results:
        path = path_of(entry.route)
        if path not in found or is_empty(found[path][1].value):
            found[path] = origin, entry
        elif not is_empty(entry.value):
            faults.append(f"{shown(path)}, from {shown(found[path][0])} and from {shown(origin)}")
    refuse("Two leaves would have one path", faults)
    return with_notes(build(entry for _, entry in found.values()), notes)


def with_replaced(leaves: NotedLeaves, replacements: Mapping[str, list[Entry]]) -> Any:
    """The tree in which some paths have given their place to any number of entries."""
    results = {path: replacements.get(path, [entry]) for path, entry in leaves.items()}
    moves = {path: [path_of(new.route) for new in made] for path, made in results.items()} if leaves.notes else {}
    return assemble(((path, new) for path, made in results.items() for new in made), notes_moved(leaves.notes, moves))


def array_of(entry: Entry) -> LazyArray | None:
    return lazy_leaves(entry.value, entry.route) if isinstance(entry.value, ARRAY_TYPES) else None


def arrays_in(leaves: Leaves, paths: Iterable[str]) -> dict[str, LazyArray]:
    """The arrays among the leaves at some paths."""
    found = {path: array_of(leaves[path]) for path in paths}
    return {path: array for path, array in found.items() if array is not None}


def arrays_of(sources: list[Entry]) -> list[LazyArray]:
    """The arrays of some entries that are to be treated alike, or none if they hold other values."""
    if any(is_dict_of_parts(value) for _, value in sources):
        raise MismatchError("a sparse or quantized tensor, or a tensor subclass, cannot be cut into boxes")
    arrays = [array for array in map(array_of, sources) if array is not None]
    if arrays and len(arrays) < len(sources):
        raise MismatchError(f"only some are arrays, such as {described(arrays[0])}")
    return arrays


def shape_of(entry: Entry) -> Shape | None:
    array = array_of(entry)
    return None if array is None else array.shape


def is_dict_of_parts(value: Any) -> bool:
    return isinstance(value, dict) and LABEL in value


def is_per_rank(route: Route) -> bool:
    return any(kind is ByRank for kind, _ in route)


@contextlib.contextmanager
def noting(faults: list[str], where: str) -> Iterator[None]:
    """Note a mismatch and go on, so that `refuse` can report all at once."""
    try:
        yield
    except MismatchError as error:
        faults.append(f"{where}: {error}")


def rerouted(route: Route, path: str) -> Route:
    """A route that spells `path` and keeps as much as it can of the nesting, containers and keys of `route`."""
    if path == path_of(route):
        return route
    words, steps = path.split("."), list(route) or [(dict, "")]
    head: list[Step] = []
    tail: list[Step] = []
    while len(steps) > 1 and words[:-1][: len(_words(steps[0]))] == _words(steps[0]):
        head.append(steps.pop(0))
        del words[: len(_words(head[-1]))]
    while len(steps) > 1 and words[-len(_words(steps[-1])) :] == _words(steps[-1]):
        tail.insert(0, steps.pop())
        del words[-len(_words(tail[0])) :]
    while words:
        step = steps.pop(0)
        count = len(_words(step)) if steps else len(words)
        head.append(_respelled(step, ".".join(words[:count])))
        del words[:count]
    return (*head, *tail)


def _words(step: Step) -> list[str]:
    return str(step[1]).split(".")


def _respelled(step: Step, word: str) -> Step:
    kind, key = step
    if word == str(key):
        return step
    if type(key) is int and word.isdecimal() and str(int(word)) == word:
        return kind, int(word)
    return dict if kind in (list, tuple) else kind, word
