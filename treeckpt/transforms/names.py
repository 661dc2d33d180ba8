"""The transforms that choose, merge and rename leaves, and leave their values alone."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from treeckpt.errors import MismatchError, SettingError, shown, warn
from treeckpt.layout.box import Shape
from treeckpt.transforms.leaves import Leaves, NotedLeaves, arrays_in, assemble, leaves_of, rerouted, with_replaced
from treeckpt.transforms.optimizers import (
    NewMember,
    NewMembers,
    absent_members,
    for_any_owner,
    member_entries,
    non_members,
    optimizers_of,
)
from treeckpt.tree.globs import Globs, globs_in, matching, require_matches
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import merged
from treeckpt.tree.optimizer_state import OptimizerState
from treeckpt.tree.paths import Entry, Route, path_of

Replacement = str | Callable[[re.Match[str]], str]


def select(tree: Any, *globs: Globs) -> Any:
    """Keep only the leaves at or below a path that some glob matches.

    Their paths do not change, except that the optimizer state of tied parameters moves to a name that is kept.

    >>> select({"model": {"fc.weight": 1, "fc.bias": 2}, "step": 3}, "*.weight", "step")
    {'model': {'fc.weight': 1}, 'step': 3}
    """
    if not globs:
        raise SettingError("select needs at least one glob.")
    leaves = leaves_of(tree)
    return _only(matching(leaves, globs), leaves)


def drop(tree: Any, *globs: Globs) -> Any:
    """Remove the leaves at or below a path that some glob matches: just those that `select` keeps.

    >>> drop({"model": {"fc.weight": 1, "fc.bias": 2}, "step": 3}, "*.bias", "step")
    {'model': {'fc.weight': 1}}
    """
    leaves = leaves_of(tree)
    gone = matching(leaves, globs) if globs_in(globs) else {}
    return _only({path: entry for path, entry in leaves.items() if path not in gone}, leaves)


def merge(*trees: Any) -> Any:
    """One tree with the leaves of all. A path that two of them have is an error: `drop` it from one first.

    >>> merge({"model": {"body": 1}}, {"model": {"head": 2}, "step": 3})
    {'model': {'body': 1, 'head': 2}, 'step': 3}
    """
    tables = [leaves_of(tree) for tree in trees]
    results = ((f"tree {number}", entry) for number, leaves in enumerate(tables, 1) for entry in leaves.values())
    return assemble(results, merged(leaves.notes for leaves in tables))


def _only(kept: Leaves, leaves: NotedLeaves) -> Any:
    replaced: dict[str, list[Entry]] = {}
    for optimizer, owners in optimizers_of(leaves).items():
        changed = for_any_owner(optimizer, owners, partial(_members_under_tied_names, optimizer, leaves, kept))
        replaced |= member_entries(optimizer, leaves, changed)
    return with_replaced(leaves, replaced | {path: [] for path in leaves if path not in kept})


def _members_under_tied_names(optimizer: OptimizerState, leaves: Leaves, kept: Leaves, owner: str) -> NewMembers:
    """An optimizer knows a tie by one name. If that goes, nothing else would tell whose the slots are."""
    paths = (owner + name for name, member in optimizer.members.items() if member.listings[0] in kept)
    gone = arrays_in(leaves, (path for path in paths if path in leaves and path not in kept))
    lost = {path.removeprefix(owner): array for path, array in gone.items()}
    if not lost:
        return {}
    ties = {array.identity(): name for name, array in lost.items()}
    by_origin = {origin: name for name, array in lost.items() for origin in _origins(array)}
    changed: NewMembers = {}
    parted: dict[str, str] = {}
    for other, array in non_members(optimizer, owner, kept).items():
        if array.identity() in ties:
            changed.setdefault(ties[array.identity()], [NewMember(other, {})])
        else:
            parted |= {by_origin[origin]: other for origin in _origins(array) & by_origin.keys()}
    for name in parted.keys() - changed.keys():
        warn(
            f"The optimizer at {optimizer} has state for {shown(name)}, which is left out, and none for "
            f"{shown(parted[name])}, which was tied to it until a transform changed one of them. The slots do not "
            "follow. Leave the name out before that transform, or drop the slots too."
        )
    return changed


def _origins(array: LazyArray) -> set[Hashable]:
    return set().union(*map(_origins, array.inputs)) if array.inputs else {array.identity()}


def rename(tree: Any, rules: Mapping[str, Replacement]) -> Any:
    """Apply `re.sub(regex, replacement, path)` to every path, one rule after another.

    A parameter's optimizer slots and its place in its group take its new name. An optimizer's settings and indices
    change only by a match that starts above them, such as `param_groups.0.lr`.

    >>> rename({"model": {"fc.weight": 1}}, {r"^model\\.": "net.", r"\\bfc\\b": "head"})
    {'net': {'head.weight': 1}}
    """
    if not isinstance(rules, Mapping):
        raise SettingError(f"rename takes a dict of regexes and their replacements, not {rules!r}.")
    leaves = leaves_of(tree)
    optimizers = optimizers_of(leaves)
    guarded = [one.groups_prefix for one in optimizers] + [one.state_prefix for one in optimizers if one.by_index]
    absent = [one.state_prefix + name for one, owners in optimizers.items() for name in absent_members(one, owners)]
    renamed = _Renamer(rules, [*leaves, *absent], guarded)

    def move(route: Route) -> Route:
        return rerouted(route, renamed(path_of(route)))

    members: dict[str, list[Entry]] = {}
    for optimizer, owners in optimizers.items():
        if not optimizer.by_index:
            changed = for_any_owner(optimizer, owners, partial(_renamed_members, optimizer, renamed))
            members |= member_entries(optimizer, leaves, changed, move)
        elif optimizer.slot_paths:
            _check_order(optimizer, leaves, guarded, renamed)
    moved = {path: [Entry(move(route), value)] for path, (route, value) in leaves.items() if path not in members}
    return with_replaced(leaves, moved | members)


class _Renamer:
    """Applies the rules, each of which must match what the rules before it leave of `paths`.

    No match may start below a `guarded` prefix, where a rule for layers would hit `betas.1` or `weight_decay`.
    """

    def __init__(self, rules: Mapping[str, Replacement], paths: Iterable[str], guarded: list[str]) -> None:
        self._guarded = guarded
        self._rules: list[tuple[re.Pattern[str], Replacement]] = []
        current = [(path, self._tail(path)) for path in paths]
        for pattern, replacement in rules.items():
            try:
                regex = re.compile(pattern)
                after = [(_substituted(regex, replacement, path, tail), tail) for path, tail in current]
            except (re.error, IndexError, TypeError) as error:
                raise SettingError(f"Cannot replace {pattern!r} by {replacement!r}: {error}.") from error
            require_matches({regex.pattern: regex.search}, [path for path, _ in current])
            matches = ((regex.search(path), tail) for path, tail in current)
            if not any(match and _is_above(match, tail) for match, tail in matches):
                raise MismatchError(
                    f"{pattern!r} matches only an optimizer's settings or indices. To rename those, start the regex "
                    "above them, at param_groups or state."
                )
            if lost := [old for (old, _), (new, _) in zip(current, after, strict=True) if old and not new]:
                raise MismatchError(f"{pattern!r} leaves nothing of the path {shown(lost[0])}.")
            self._rules.append((regex, replacement))
            current = after

    def __call__(self, path: str) -> str:
        tail = self._tail(path)
        for regex, replacement in self._rules:
            path = _substituted(regex, replacement, path, tail)
        return path

    def _tail(self, path: str) -> int:
        """How many of the last letters are guarded."""
        return next((len(path) - len(prefix) + 1 for prefix in self._guarded if path.startswith(prefix)), 0)


def _substituted(regex: re.Pattern[str], replacement: Replacement, path: str, tail: int) -> str:
    if not tail:
        return regex.sub(replacement, path)
    expand = replacement if callable(replacement) else lambda match: match.expand(replacement)
    return regex.sub(lambda match: expand(match) if _is_above(match, tail) else match[0], path)


def _is_above(match: re.Match[str], tail: int) -> bool:
    return not tail or match.start() < len(match.string) - tail


def _renamed_members(optimizer: OptimizerState, renamed: _Renamer, owner: str) -> NewMembers:
    """The members whose names change, if they are relative to `owner`."""
    paths = {name: renamed(owner + name) for name in optimizer.members if owner + name in optimizer.leaves}
    start = _new_owner(owner, paths)
    names = {name: path[len(start) :] for name, path in paths.items()}
    # A member whose parameter is not in the tree goes by what the rules make of the path to its slots.
    state = renamed(optimizer.state_prefix)
    for name in optimizer.members.keys() - paths.keys():
        path = renamed(optimizer.state_prefix + name)
        if path.startswith(state):
            names[name] = path[len(state) :]
    return {old: [NewMember(new, {})] for old, new in names.items() if new != old}


def _new_owner(owner: str, paths: dict[str, str]) -> str:
    """Where the module has gone. If that is not plain, the root serves: `restore` takes full paths as names too."""
    if all(path.startswith(owner) for path in paths.values()):
        return owner
    depth = owner.count(".")
    starts = {"".join(word + "." for word in path.split(".")[:depth]) for path in paths.values()}
    same_depth = all(path.count(".") == depth + name.count(".") for name, path in paths.items())
    return starts.pop() if same_depth and len(starts) == 1 else ""


def _check_order(optimizer: OptimizerState, leaves: Leaves, guarded: list[str], renamed: _Renamer) -> None:
    """Slots that are kept by index stay where they are, so the arrays must keep their order."""

    def complaint(first: str, second: str, verb: str) -> str:
        return (
            f"{shown(first)} and {shown(second)} {verb} their order, and the optimizer at {optimizer} keeps its slots "
            "by index, so they cannot follow. Drop the optimizer, or restore it into a live one first."
        )

    arrays = arrays_in(leaves, (path for path in leaves if not path.startswith(tuple(guarded))))
    places = {path: place for place, path in enumerate(arrays)}
    for first, second in itertools.pairwise(path for path in arrays if renamed(path) in places):
        if places[renamed(first)] > places[renamed(second)]:
            raise MismatchError(complaint(first, second, "change"))

    # `restore` checks the slots' shapes, so only arrays of one shape can trade places unseen.
    alike: dict[Shape, list[str]] = {}
    for path, array in arrays.items():
        alike.setdefault(array.shape, []).append(path)
    doubts = []
    for first, second in (pair for paths in alike.values() for pair in itertools.pairwise(paths)):
        old, new = _first_difference(first, second), _first_difference(renamed(first), renamed(second))
        if all(key.isdecimal() for key in (*old, *new)):
            if (int(old[0]) < int(old[1])) != (int(new[0]) < int(new[1])):
                raise MismatchError(complaint(first, second, "change"))
        elif old != new:
            doubts.append(complaint(first, second, "have new names that may change"))
    if doubts:
        warn(f"{doubts[0]} If the new model has its parameters in the old order, all is well.")


def _first_difference(first: str, second: str) -> tuple[str, str]:
    """The keys at which two paths part, which decide their order in a module."""
    pairs = itertools.zip_longest(first.split("."), second.split("."), fillvalue="")
    return next(((one, other) for one, other in pairs if one != other), ("", ""))
