"""A tree's leaves as nested rows, with repeated layers folded."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from treeckpt.errors import shown
from treeckpt.folding import spans
from treeckpt.inspection.formatting import printable, value_text
from treeckpt.inspection.placement import sharding_text
from treeckpt.tree.leaf import ArraySpec, LazyArray
from treeckpt.tree.paths import Deferred

_FEWEST_FOLDED = 3
_NUMBERED = re.compile(r"(\D*)(0|[1-9]\d{0,17})(\D*)", re.ASCII)


@dataclass(frozen=True)
class Unsaveable:
    """Stands in a view for a value that a save would refuse."""

    reason: str


_NOT_SCALARS = (LazyArray, Deferred, Unsaveable)


@dataclass(eq=False)
class OutlineRow:
    """A leaf, or a branch with `children`. Its totals cover all `repeats`, and its children show the first."""

    name: str
    detail: str = ""
    nbytes: int = 0
    leaves: int = 1
    repeats: int = 1
    children: list[OutlineRow] = field(default_factory=list)
    form: Hashable = None
    """Equal for rows that would be drawn alike."""
    hidden: int = 0
    """How many children were left out."""


class _PathNode(dict[str, "_PathNode"]):
    path: str | None = None
    """That of the leaf which ends here. A flat dict can hold both `a` and `a.b`."""


def ties(leaves: Mapping[str, Any]) -> dict[str, str]:
    """For each array that is the same as an earlier one, the path of the first."""
    first: dict[Hashable, str] = {}
    identities = {path: _tie_of(leaf) for path, leaf in leaves.items() if isinstance(leaf, LazyArray)}
    return {path: first[key] for path, key in identities.items() if first.setdefault(key, path) != path}


def _tie_of(array: LazyArray) -> Hashable:
    """The specs that `abstract` makes of a tie are separate objects, which share a mark."""
    return array.tie if isinstance(array, ArraySpec) and array.tie is not None else array.identity()


def detail(leaf: Any, tie: str | None = None) -> str:
    """What a listing says of a leaf."""
    if isinstance(leaf, Deferred):
        return "a per-rank value, not loaded"
    if isinstance(leaf, Unsaveable):
        return printable(leaf.reason, 300)
    notes = [value_text(leaf)]
    if isinstance(leaf, LazyArray) and leaf.sharding is not None:
        notes.append(sharding_text(leaf))
    if tie is not None:
        notes.append(f"tied to {printable(shown(tie), 200)}")
    if isinstance(leaf, LazyArray) and leaf.by_rank:
        notes.append(f"differs between {len(leaf.by_rank.load)} ranks")
    return ", ".join(notes)


def outline(leaves: Mapping[str, Any], *, most: float = math.inf, depth: float = math.inf) -> OutlineRow:
    """The root row, with at most `most` rows and `depth` levels below it. A tied array has its size once.

    Paths are cut at every dot, so that a flat state dict looks like the module that it came from.
    """
    top, tied = _PathNode(), ties(leaves)
    for path in leaves:
        branch = top
        for name in path.split(".", 40):
            if name not in branch:
                branch[name] = _PathNode()
            branch = branch[name]
        branch.path = path

    def rows(name: str, branch: _PathNode) -> list[OutlineRow]:
        found = []
        if branch.path is not None:
            leaf = leaves[branch.path]
            text = detail(leaf, tied.get(branch.path))
            nbytes = leaf.nbytes if isinstance(leaf, LazyArray) and branch.path not in tied else 0
            found.append(OutlineRow(name, text, nbytes, form=text))
        if items := _scalar_list(branch, leaves):
            text = value_text(items) + (f", {len(items):,} values" if len(items) > 6 else "")
            found.append(OutlineRow(name, text, leaves=len(items), form=text))
        elif branch:
            found.append(_parent(name, [row for key, inner in branch.items() for row in rows(key, inner)]))
        return found

    root = _parent("", [row for key, inner in top.items() for row in rows(key, inner)])
    _prune(root, most, depth)
    return root


def _scalar_list(branch: _PathNode, leaves: Mapping[str, Any]) -> list[Any] | None:
    """The values below a branch, if they are a list that holds no array, such as `betas`."""
    items = []
    for index, (name, inner) in enumerate(branch.items()):
        if inner or inner.path is None or name != str(index) or isinstance(leaves[inner.path], _NOT_SCALARS):
            return None
        items.append(leaves[inner.path])
    return items


def _parent(name: str, children: list[OutlineRow]) -> OutlineRow:
    children = _folded(children)
    nbytes, leaves = sum(child.nbytes for child in children), sum(child.leaves for child in children)
    form = frozenset((row.name, row.form) for row in children)
    return OutlineRow(name, "", nbytes, leaves, children=children, form=form)


def _folded(rows: list[OutlineRow]) -> list[OutlineRow]:
    """Fold the rows that are alike but for a number in their names, also where two kinds of layer alternate."""
    groups: dict[Hashable, list[tuple[OutlineRow, re.Match[str]]]] = {}
    for row in rows:
        if match := _NUMBERED.fullmatch(row.name):
            groups.setdefault((match[1], match[3], row.form), []).append((row, match))
    gone: set[OutlineRow] = set()
    for (first, match), *others in groups.values():
        if len(others) + 1 >= _FEWEST_FOLDED:
            gone.update(row for row, _ in others)
            first.name = f"{match[1]}{{{spans([int(match[2]), *(int(m[2]) for _, m in others)])}}}{match[3]}"
            first.repeats = len(others) + 1
            first.nbytes *= first.repeats
            first.leaves *= first.repeats
    return [row for row in rows if row not in gone]


def _prune(root: OutlineRow, most: float, depth: float) -> None:
    """Join each chain of only children into one row, then share the rows out level by level."""
    queue = deque([(root, 0)])
    while queue:
        row, level = queue.popleft()
        while level and row.repeats == 1 and len(row.children) == 1:
            only = row.children[0]
            row.name, row.detail = f"{row.name}.{only.name}", only.detail
            row.repeats, row.children = only.repeats, only.children
        # One long branch must leave rows for its neighbours.
        room = min(len(row.children), most, max(8, most / 2)) if level < depth else 0
        row.hidden, row.children = len(row.children) - int(room), row.children[: int(room)]
        most -= len(row.children)
        queue.extend((child, level + 1) for child in row.children)
