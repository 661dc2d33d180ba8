"""What a tree knows about its parts besides their values, such as the version of each module.

A note is a small dict of plain data, and notes are keyed by canonical path, with `""` for the root. Notes are not
leaves, so they have no paths of their own and never make a mismatch. Torch keeps the same kind of table in the
`_metadata` attribute of a state dict, which is read as notes too. A plain tree has its notes attached to its dicts.

>>> tree = with_notes({"model": {"norm.weight": 1.0}}, {"model.norm": {"version": 2}})
>>> own_notes(tree["model"])
{'norm': {'version': 2}}
>>> notes_in(tree)
{'model.norm': {'version': 2}}
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from treeckpt.tree.attached import attach, attached_to, release_unused
from treeckpt.tree.paths import ByRank, is_under
from treeckpt.tree.scalars import is_key, is_scalar

Note = dict[str, Any]
Notes = dict[str, Note]

OWN = "treeckpt."
"""The start of each field that treeckpt adds. All other fields are those of a module's `_metadata`."""
CHECKSUM = OWN + "checksum"
"""At the path of a non-persistent buffer, the checksum that it had."""
WRAPPER_HOOKS = OWN + "wrapper_hooks"
"""At the path of a module, whether the state-dict hooks of its wrappers ran when it was saved."""
MESHES = OWN + "meshes"
"""At the root, the device meshes of the tree that was saved."""
DRIFTED = OWN + "drifted"
"""At the path of a DTensor whose replicas differed, the layout on which each rank gets its own back."""
NEEDS_VERSION_2 = OWN + "needs_version_2"
"""At the root of a tree that is being saved, that it has a value which release 0.1 would misread. It is not stored."""
_INHERITED = (WRAPPER_HOOKS, MESHES)
"""The fields that also hold for everything below their path."""


def own_notes(container: Any, path: str | None = None) -> Notes:
    """The notes of one container that lies at a path. What is not plain data is left out."""
    table = getattr(container, "_metadata", attached_to(container)) if isinstance(container, dict) else None
    if not isinstance(table, Mapping):
        return {}
    notes = {}
    for name, note in table.items():
        if isinstance(name, str) and isinstance(note, Mapping):
            notes[name] = {field: value for field, value in note.items() if isinstance(field, str) and _is_plain(value)}
    return notes_at(path, notes)


def notes_in(tree: Any, path: str | None = None) -> Notes:
    """The notes that the containers of a plain tree carry, at any depth."""
    if isinstance(tree, ByRank) or not isinstance(tree, dict | list | tuple):
        return {}
    found = [own_notes(tree, path)]
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(child, dict | list | tuple):
            found.append(notes_in(child, str(key) if path is None else f"{path}.{key}"))
    return merged(found)


def with_notes(tree: Any, notes: Notes) -> Any:
    """A plain tree that carries the notes. Each goes to the innermost dict at or above its path."""
    release_unused()
    return _with_notes(tree, notes)


def _with_notes(tree: Any, notes: Notes) -> Any:
    if not notes or isinstance(tree, ByRank) or not isinstance(tree, dict | list | tuple):
        return tree
    children = dict(tree) if isinstance(tree, dict) else dict(enumerate(tree))
    inner = {str(key): key for key, child in children.items() if _can_carry_notes(child)}
    own: Notes = {}
    below: dict[Any, Notes] = {}
    for path, note in notes.items():
        start = path
        while start and start not in inner:
            start = start.rpartition(".")[0]
        if start:
            below.setdefault(inner[start], {})[path[len(start) + 1 :]] = note
        else:
            own[path] = dict(note)
    for key, part in below.items():
        children[key] = _with_notes(children[key], part)
    if not isinstance(tree, dict):
        return type(tree)(children.values())
    if own:
        attach(children, own)
    return children


def notes_at(path: str | None, notes: Notes) -> Notes:
    """The notes of a subtree, under the paths that they have once it lies at `path`."""
    if not path:
        return notes
    return {f"{path}.{name}" if name else path: note for name, note in notes.items()}


def notes_below(notes: Notes, path: str | None) -> Notes:
    """The notes at and below a path, counted from there."""
    if not path:
        return notes
    below = {name[len(path) + 1 :]: note for name, note in notes.items() if is_under(name, path)}
    above = [note for name, note in notes.items() if is_under(path, name or None)]
    if inherited := {field: note[field] for note in above for field in _INHERITED if field in note}:
        below[""] = inherited | below.get("", {})
    return below


def notes_moved(notes: Notes, moves: Mapping[str, list[str]]) -> Notes:
    """The notes of a tree after a transform. `moves` gives the new paths of every old leaf, if it has any.

    A note goes where the leaves below it go. One without leaves, such as that of a non-persistent buffer, goes with
    the nearest path above it that has some.

    >>> notes_moved({"fc": {"version": 2}, "gone": {"version": 1}}, {"fc.weight": ["head.weight"], "gone.bias": []})
    {'head': {'version': 2}}
    """
    if not notes:
        return {}
    targets: dict[str, set[str]] = {}
    for old, results in moves.items():
        words = old.split(".")
        for depth in range(len(words) + 1):
            start, rest = ".".join(words[:depth]), words[depth:]
            found = targets.setdefault(start, set())
            for new in results:
                parts = new.split(".")
                if not rest or parts[-len(rest) :] == rest:
                    found.add(".".join(parts[: len(parts) - len(rest)]))
                elif is_under(new, start or None):
                    found.add(start)
                elif len(rest) == 1:
                    found.add(".".join(parts[:-1]))
    tables = []
    for path, note in notes.items():
        start = path
        while start and start not in targets:
            start = start.rpartition(".")[0]
        found, rest_of_path = targets.get(start, set()), path[len(start) :].removeprefix(".")
        for target in [start] if start in found else sorted(found):
            tables.append(notes_at(target, {rest_of_path: note}))
    return merged(tables)


def merged(tables: Iterable[Notes]) -> Notes:
    """Several tables as one. A field on which they disagree has no one right value, and is left out."""
    result: Notes = {}
    disputed = set()
    for table in tables:
        for path, note in table.items():
            if path not in result:
                result[path] = dict(note)
                continue
            for field, value in note.items():
                if result[path].setdefault(field, value) != value:
                    disputed.add((path, field))
    for path, field in disputed:
        del result[path][field]
    return result


def field_by_path(notes: Notes, field: str) -> dict[str, Any]:
    """One field of each note that has it."""
    return {path: note[field] for path, note in notes.items() if field in note}


def module_metadata(notes: Notes) -> Notes:
    """The notes without treeckpt's own fields, as torch expects them in the `_metadata` of a state dict."""
    tables = ((path, {k: v for k, v in note.items() if not k.startswith(OWN)}) for path, note in notes.items())
    return {path: note for path, note in tables if note}


def _can_carry_notes(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_can_carry_notes, value))
    return isinstance(value, dict) and not isinstance(value, ByRank)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(is_key(key) and _is_plain(item) for key, item in value.items())
    return is_scalar(value)
