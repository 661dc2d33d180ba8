"""What a checkpoint's view says: its totals, which rank wrote what, and its leaves with repeated layers folded."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from treeckpt.errors import shown
from treeckpt.inspection.formatting import count_text, counted, printable, size_text, spans, value_text
from treeckpt.layout.box import Box
from treeckpt.tree.checkpoint import Checkpoint, leaves_by_path
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.optimizer_state import optimizers_in
from treeckpt.tree.paths import Deferred, is_under

WrittenBoxes = tuple[tuple[Box, int], ...]
_MOST_RANKS_LOADED = 64
_NOT_WEIGHTS = re.compile(r"(^|\.)(optim(izers?(_\w+)?)?|rng(_states?)?)\.|\.exp_avg(_sq)?$")
_FEWEST_FOLDED = 3
_NUMBERED = re.compile(r"(\D*)(0|[1-9]\d{0,17})(\D*)", re.ASCII)


@dataclass(frozen=True)
class Summary:
    """Totals over a checkpoint. Tied arrays count once."""

    checkpoint: Checkpoint

    @cached_property
    def leaves(self) -> dict[str, Any]:
        """Loading per-rank values opens every rank's index, so those of a wide job are left `Deferred`."""
        checkpoint = self.checkpoint
        is_wide = (checkpoint.world_size or 1) > _MOST_RANKS_LOADED
        return leaves_by_path(checkpoint._stored) if is_wide else checkpoint._leaves

    @cached_property
    def arrays(self) -> dict[str, LazyArray]:
        tied = ties(self.leaves)
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, LazyArray) and path not in tied}

    @cached_property
    def dtypes(self) -> dict[str, int]:
        """The bytes of each dtype, largest first."""
        sizes: Counter[str] = Counter()
        for array in self.arrays.values():
            sizes[array.dtype_name] += array.nbytes
        return dict(sizes.most_common())

    @property
    def nbytes(self) -> int:
        return sum(self.dtypes.values())

    @cached_property
    def parameters(self) -> int:
        """The elements saved from modules, buffers too. Where no module is known, all but optimizers' and RNGs'."""
        arrays = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, LazyArray)}
        if modules := self.checkpoint._modules:
            paths = [path for path in arrays if any(is_under(path, module or None) for module in modules)]
        else:
            states = tuple(optimizer.state_prefix for optimizer in optimizers_in(self.leaves, empty=True))
            paths = [path for path in arrays if not path.startswith(states) and not _NOT_WEIGHTS.search(path)]
        return sum({arrays[path].identity(): math.prod(arrays[path].shape) for path in paths}.values())

    @cached_property
    def by_layout(self) -> dict[WrittenBoxes, list[str]]:
        """The paths of the arrays that were written alike."""
        known: dict[int, list[str]] = {}
        groups: dict[WrittenBoxes, list[str]] = {}
        for path, array in self.arrays.items():
            # Native arrays share a few layouts, each of which may have thousands of boxes.
            key = id(getattr(array, "layout", array))
            if key not in known:
                known[key] = groups.setdefault(written(array), [])
            known[key].append(path)
        return {boxes: paths for boxes, paths in groups.items() if boxes}

    @cached_property
    def by_rank(self) -> dict[int, int]:
        """The bytes that each rank wrote."""
        sizes: Counter[int] = Counter()
        for boxes, paths in self.by_layout.items():
            itemsizes = sum(self.arrays[path].itemsize for path in paths)
            for box, rank in boxes:
                sizes[rank] += box.size * itemsizes
        return dict(sorted(sizes.items()))

    def facts(self) -> dict[str, str]:
        checkpoint, time = self.checkpoint, self.checkpoint.time
        deferred = any(isinstance(leaf, Deferred) for leaf in self.leaves.values())
        facts = {
            "format": printable(checkpoint.format),
            "size": size_text(self.nbytes) + (" without per-rank values" if deferred else ""),
            "parameters": count_text(self.parameters),
            "leaves": f"{len(self.leaves):,}",
            "world size": str(checkpoint.world_size or ""),
            "saved": "" if time is None else time.strftime("%Y-%m-%d %H:%M:%S %Z").strip(),
            "dtypes": ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in self.dtypes.items()),
            "also holds": printable(str(checkpoint._left_out or ""), 300),
        }
        return {name: fact for name, fact in facts.items() if fact}

    def metadata(self, most: int | None = None) -> list[tuple[str, str]]:
        """The first `most` keys of the metadata, with their values."""
        metadata = self.checkpoint.metadata
        if not isinstance(metadata, Mapping):
            return [] if metadata is None else [("", value_text(metadata))]
        items = [(printable(str(key), 80), value_text(value)) for key, value in list(metadata.items())[:most]]
        left = len(metadata) - len(items)
        return [*items, ("", f"and {left:,} more")] if left else items


def written(array: LazyArray) -> WrittenBoxes:
    """The boxes of an array with the rank that wrote each, if that is known. One rank's chunks are joined."""
    layout = getattr(array, "layout", None)
    pairs = zip(layout.boxes, layout.writers, strict=True) if layout else getattr(array, "origins", None) or ()
    joined: list[tuple[Box, int]] = []
    for box, rank in sorted(pairs, key=lambda pair: (pair[1], pair[0])):
        while joined and joined[-1][1] == rank:
            last = joined[-1][0]
            hull = Box(tuple(map(min, last.start, box.start)), tuple(map(max, last.stop, box.stop)))
            if hull.size != last.size + box.size:
                break
            box = hull
            joined.pop()
        joined.append((box, rank))
    return tuple(pair for pair in joined if pair[0].size)


def leaf_facts(array: LazyArray) -> dict[str, str]:
    ranks = {rank for _, rank in written(array)}
    facts = {
        "size": size_text(array.nbytes),
        "elements": f"{math.prod(array.shape):,}",
        "written by": f"{'ranks' if len(ranks) > 1 else 'rank'} {printable(spans(ranks), 80)}" if ranks else "",
        "differs between": counted(len(array.by_rank.load), "rank") if array.by_rank else "",
        "device": str(array.device or ""),
        "zarr array": printable(array.zarr_path or ""),
    }
    return {name: fact for name, fact in facts.items() if fact}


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
    identities = {path: leaf.identity() for path, leaf in leaves.items() if isinstance(leaf, LazyArray)}
    return {path: first[key] for path, key in identities.items() if first.setdefault(key, path) != path}


def detail(leaf: Any, tie: str | None = None) -> str:
    """What a listing says of a leaf."""
    if isinstance(leaf, Deferred):
        return "a per-rank value, not loaded"
    notes = [value_text(leaf)]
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
        if inner or inner.path is None or name != str(index) or isinstance(leaves[inner.path], LazyArray | Deferred):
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
