"""An opened checkpoint of any format, and the report on its soundness."""

from __future__ import annotations

import datetime
import difflib
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import optree

from treeckpt.errors import MismatchError, listed, shown
from treeckpt.options import Options
from treeckpt.tree.globs import Globs, matching
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import Notes, notes_below, with_notes
from treeckpt.tree.paths import NAMESPACE, Entry, build, entries, is_under, loaded_tree, subtree
from treeckpt.tree.stats import TreeStats, tree_stats
from treeckpt.tree.viewed import Viewed


class _MissingPathError(MismatchError, KeyError):
    __str__ = Exception.__str__  # A `KeyError` would put its message in quotes.


class LeftOut(NamedTuple):
    """What a folder holds beyond the tree that it was opened as, and the format that gives all of it."""

    what: str
    format: str

    def __str__(self) -> str:
        return f'{self.what}. Open it with format="{self.format}" for all of it.'


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Viewed, Mapping[str, Any]):
    """A checkpoint as a tree whose arrays are read on demand. Only `treeckpt.open` makes one.

    It is a mapping from canonical paths to leaves, and a node for `treeckpt.pytree`. Indexing, `get` and `in` also take
    the path of a subtree. It compares and hashes by identity, and `treeckpt.diff` compares the values.

    Attributes:
        path: Where it is.
        format: `"treeckpt"`, or the name of another tool's format.
        metadata: What was passed to `save` as `metadata`.
        world_size: How many ranks wrote it, if that is known.
        time: When it was committed, if that is known.
        tree: The whole tree, of plain containers, scalars and lazy arrays.

    >>> import tempfile, torch, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save({"model": {"w": torch.ones(2)}, "step": 3}, path, metadata={"loss": 0.5})
    ...     checkpoint = treeckpt.open(path)
    ...     checkpoint["model.w"].read()
    tensor([1., 1.])
    >>> checkpoint.format, checkpoint.metadata, checkpoint.world_size, "model" in checkpoint
    ('treeckpt', {'loss': 0.5}, 1, True)
    >>> checkpoint.tree
    {'model': {'w': <lazy float32[2]>}, 'step': 3}
    >>> dict(checkpoint)
    {'model.w': <lazy float32[2]>, 'step': 3}
    """

    path: str
    format: str
    _stored: Any
    """The plain tree, in which per-rank values may still be `Deferred`."""
    metadata: Any = field(default_factory=dict)
    world_size: int | None = None
    time: datetime.datetime | None = None
    _modules: tuple[str, ...] = ()
    """The paths that were saved from modules, whose names are known to hold no wrapper's."""
    _notes: Notes = field(default_factory=dict)
    """What is known about its parts besides their values."""
    _left_out: LeftOut | None = None
    _part: str | None = None
    """Which part it is, if it is one node's folder of a checkpoint with local copies."""

    # A mapping compares its values, which would read every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @cached_property
    def tree(self) -> Any:
        """The whole tree, of plain containers, scalars and lazy arrays."""
        return with_notes(self._plain, self._notes)

    def keys(self) -> KeysView[str]:
        """The canonical paths of the leaves, by which `dict(checkpoint)` gives them all."""
        return self._leaves.keys()

    def values(self) -> ValuesView[Any]:
        """The leaves. No array is read."""
        return self._leaves.values()

    def items(self) -> ItemsView[str, Any]:
        """Each leaf with its canonical path. No array is read."""
        return self._leaves.items()

    def get(self, key: str | int, default: Any = None) -> Any:
        """The leaf or subtree at a path, or `default` if there is none."""
        if key not in self:
            return default
        return self[key]

    def stats(self, *globs: Globs, options: Options | None = None) -> TreeStats:
        """Read the arrays that the globs match, or all of them, once and in bounded memory, for their statistics.

        >>> import tempfile, torch, treeckpt
        >>> with tempfile.TemporaryDirectory() as path:
        ...     treeckpt.save({"a": torch.tensor([3.0, 4.0]), "b": torch.tensor([1.0, torch.nan])}, path)
        ...     stats = treeckpt.open(path).stats()
        >>> stats["a"].norm, stats.nonfinite
        (5.0, ['b'])
        """
        return tree_stats(matching(self._leaves, globs), options or Options())

    def __getitem__(self, key: str | int) -> Any:
        path = str(key)
        if path in self._entries:
            return self._entries[path].value
        if below := subtree(self._entries, path):
            return with_notes(build(below.values()), notes_below(self._notes, path))
        near = difflib.get_close_matches(path, self._ipython_key_completions_())
        tops = dict.fromkeys(path.partition(".")[0] for path in self)
        raise _MissingPathError(
            f"{self.path} has nothing at {shown(path)}. It has {listed(near or tops) or 'no leaves'}."
            + (f" Its folder also holds {self._left_out}" if self._left_out else "")
        )

    def __contains__(self, key: object) -> bool:
        return str(key) in self._entries or any(is_under(path, str(key)) for path in self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def _ipython_key_completions_(self) -> list[str]:
        ends = ((path, end) for path in self._entries for end, letter in enumerate(path + ".") if letter == ".")
        return list(dict.fromkeys(path[:end] for path, end in ends))

    @cached_property
    def _plain(self) -> Any:
        return _with_paths_set(loaded_tree(self._stored))

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return entries(self._plain)

    @cached_property
    def _leaves(self) -> dict[str, Any]:
        return leaves_by_path(self.tree)


@dataclass(frozen=True, repr=False)
class Report(Viewed):
    """What `treeckpt.verify` found. It is true if it is `ok`.

    Attributes:
        problems: A sentence for each piece of damage, which names a file and, where there is one, a leaf.

    >>> import pathlib, tempfile, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save({"step": 3}, path)
    ...     _ = pathlib.Path(path, "treeckpt.json").write_text("{")
    ...     report = treeckpt.verify(path)
    >>> report.ok, "treeckpt.json" in report.problems[0]
    (False, True)
    """

    _path: str
    problems: tuple[str, ...]
    _part: str | None = None
    """Which part was checked, if it is one node's folder of a checkpoint with local copies."""

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def _with_paths_set(tree: Any) -> Any:
    """Tell each array its paths, unless it has them from the checkpoint that this tree is a part of."""
    keys, values, _ = optree.tree_flatten_with_path(tree, none_is_leaf=True, namespace=NAMESPACE)
    pairs = zip(keys, values, strict=True)
    new = [(key, leaf) for key, leaf in pairs if isinstance(leaf, LazyArray) and not leaf.paths]
    for key, array in new:
        array.paths += (".".join(map(str, key)),)
    return tree


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """The leaves of a plain tree. This is several times faster than `entries`, since it makes no routes."""
    keys, values, _ = optree.tree_flatten_with_path(tree, none_is_leaf=True, namespace=NAMESPACE)
    leaves = {".".join(map(str, path)): value for path, value in zip(keys, values, strict=True)}
    if len(leaves) < len(values):
        entries(tree)  # This raises the error for two leaves with one path.
    return leaves
