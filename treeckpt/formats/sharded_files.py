"""Merges the files in which each rank saved its own DTensors with `torch.save` into one tree of whole tensors."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import listed, shown, warn
from treeckpt.formats import torch_file
from treeckpt.formats.files import Reading, damaged, mixed, passing_over_refusals, unsupported
from treeckpt.formats.pickled_shards import PartialTensorError, RankShard, ShardJoiner, as_shard
from treeckpt.formats.pickled_tensors import ONE_SHARD
from treeckpt.formats.rank_files import same
from treeckpt.formats.sound_trees import require_sound_tree
from treeckpt.tree.checkpoint import Checkpoint, leaves_by_path
from treeckpt.tree.leaf import LazyArray, RankValues, described
from treeckpt.tree.notes import Notes, merged, notes_at
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import LABEL, ByRank, join

# Values at these paths are the same on all ranks of one save, and differ between two saves.
_PROGRESS = re.compile(r"step|global_step|epoch|iteration|(.*\.)?(last_epoch|param_groups\.\d+\.lr)", re.DOTALL)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class RankFiles(NamedTuple):
    """One file from each rank.

    Attributes:
        file_of: The path of a rank's file.
        agreed: The paths of values that must be the same in every file, beside counts of steps.
        per_rank: The paths of values that are each rank's own, even where they are equal.
        has_flat_moments: Whether an optimizer in them is known to have stepped each rank's flat parameters.
        has_one_layout: Whether every file must have the same keys, which those of a pipeline's stages do not.
    """

    file_of: Callable[[int], str]
    size: int
    agreed: tuple[str, ...] = ()
    per_rank: tuple[str, ...] = ()
    has_flat_moments: bool = False
    has_one_layout: bool = False


def shows_shards(tree: Any) -> bool:
    """Whether the tree of one file, as `torch_file.load` gives it by default, has a part of a sharded tensor."""
    return any(path.endswith(LABEL) and ONE_SHARD in str(leaf) for path, leaf in leaves_by_path(tree).items())


def mesh_ranks(reading: Reading, path: str) -> int:
    """The most ranks that a tensor in a file is sharded over. It is 0 for any other file, and for a damaged one."""
    aside = reading.aside()
    with passing_over_refusals(reading.storage):
        try:
            tree = torch_file.load(aside, aside.file(path), special=as_shard)
        except PartialTensorError:
            return 1
        return max((shard.ranks for shard in _shards_in(tree)), default=0)
    return 0


def merged_checkpoint(
    reading: Reading, folder: str, sets: dict[str, RankFiles], metadata: dict[str, Any]
) -> Checkpoint:
    """The tree with each set of files under its key. A set with the key `""` is the whole tree."""
    # Before any file is parsed, so that one error names all that are missing.
    reading.each(reading.file, (files.file_of(rank) for files in sets.values() for rank in range(files.size)))
    parts = {key: _merge(reading, files) for key, files in sets.items()}
    tree = parts[""][0] if "" in parts else {key: part for key, (part, _) in parts.items()}
    require_sound_tree(folder, tree)
    notes = merged([notes_at(key, own) for key, (_, own) in parts.items()])
    return Checkpoint(folder, "verl", tree, metadata, max(files.size for files in sets.values()), _notes=notes)


def _merge(reading: Reading, files: RankFiles) -> tuple[Any, Notes]:
    """The tree of one rank's file with whole tensors, and the `_metadata` of its state dicts."""

    def load(rank: int) -> Any:
        file = reading.file(files.file_of(rank))
        try:
            return torch_file.load(reading, file, special=as_shard)
        except PartialTensorError as error:
            advice = "Load it with torch, and save its full_tensor()."
            raise unsupported(file.path, f"a file with a DTensor that is placed as {error}", advice) from None

    earlier = len(reading.notes)
    trees = reading.each(load, range(files.size))
    _require_own_names(files, trees)
    merger = _TreeMerger(files)
    tree = merger.merged(None, dict(enumerate(trees)), beside_shards=False)
    merger.warn()
    return tree, merged(reading.notes[earlier:])


def _shards_in(node: Any) -> Iterator[RankShard]:
    if isinstance(node, RankShard):
        yield node
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _shards_in(child)


def _has_shards(node: Any) -> bool:
    return any(True for _ in _shards_in(node))


def _require_own_names(files: RankFiles, trees: list[Any]) -> None:
    """Refuse a file that another of these ranks wrote. A group that is only a part of its job has other numbers."""
    writers = [next((shard.rank for shard in _shards_in(tree)), None) for tree in trees]
    if all(writer is None or writer < files.size for writer in writers):
        for rank, writer in enumerate(writers):
            if writer not in (None, rank):
                raise damaged(files.file_of(rank), f"was written by rank {writer}, and has the name of rank {rank}.")


class _TreeMerger:
    def __init__(self, files: RankFiles) -> None:
        self._files, self._joiner = files, ShardJoiner(files.file_of, files.size)
        self._slot_prefixes: tuple[str, ...] = ()
        """What the paths in the state of each optimizer begin with."""
        self._job_ranks = 0
        self._flat: list[str] = []
        self._buffers: list[str] = []

    def merged(self, path: str | None, nodes: dict[int, Any], *, beside_shards: bool) -> Any:
        """One value for what some ranks have at a path. A stage of a pipeline has paths that the others lack."""
        values, name = list(nodes.values()), path or ""
        if all(isinstance(value, RankShard) for value in values):
            self._job_ranks = max(self._job_ranks, values[0].job_ranks)
            return self._joiner.whole(name, nodes)
        has_shards = any(map(_has_shards, values))
        if not has_shards:
            if name in self._files.per_rank:
                return ByRank(nodes)
            is_step = name.startswith(self._slot_prefixes) and name.endswith(".step")
            if is_step or name in self._files.agreed or _PROGRESS.fullmatch(name):
                self._require(nodes, same, shown(name))
        if all(isinstance(value, dict) for value in values) and (has_shards or not any(map(saved_label, values))):
            return self._dict(path, nodes)
        if all(isinstance(value, list | tuple) and len(value) == len(values[0]) for value in values) and (
            has_shards or any(isinstance(item, dict) for item in values[0])
        ):
            columns = (dict(zip(nodes, column, strict=True)) for column in zip(*values, strict=True))
            items = (self.merged(join(path, at), column, beside_shards=False) for at, column in enumerate(columns))
            return type(values[0])(items)
        if has_shards:
            self._require(nodes, _same_kind, f"what they have at {shown(name)}")
        return self._plain(name, nodes, beside_shards)

    def _dict(self, path: str | None, nodes: dict[int, Any]) -> dict[Any, Any]:
        if self._files.has_one_layout:
            self._require(nodes, lambda one, other: one.keys() == other.keys(), "the names of their tensors")
        children: dict[Any, dict[int, Any]] = {}
        for rank, node in nodes.items():
            for key, child in node.items():
                children.setdefault(key, {})[rank] = child
        if children.keys() >= {"state", "param_groups"}:
            self._slot_prefixes += (join(path, "state."),)
        has_shards = any(isinstance(child, RankShard) for node in nodes.values() for child in node.values())
        return {key: self.merged(join(path, key), own, beside_shards=has_shards) for key, own in children.items()}

    def _plain(self, path: str, nodes: dict[int, Any], beside_shards: bool) -> Any:
        """What is no sharded tensor is one value if the ranks agree on it, and each rank's own if they do not."""
        first = next(iter(nodes.values()))
        is_array = all(isinstance(value, LazyArray) for value in nodes.values())
        is_moment = is_array and first.ndim > 0 and path.startswith(self._slot_prefixes)
        if not (is_moment and self._files.has_flat_moments) and all(same(first, value) for value in nodes.values()):
            return first
        if is_moment:
            self._flat.append(path)
        elif is_array and (beside_shards or path.endswith(_STATISTICS)):
            self._require(nodes, lambda one, other: described(one) == described(other), f"the shape of {shown(path)}")
            self._buffers.append(path)
            buffer = copy.copy(first)
            buffer.by_rank = RankValues(self._files.size, {rank: partial(nodes.get, rank) for rank in nodes})
            return buffer
        return ByRank(nodes)

    def _require(self, nodes: dict[int, Any], are_alike: Callable[[Any, Any], bool], what: str) -> None:
        first_rank, first = next(iter(nodes.items()))
        for rank, value in nodes.items():
            if not are_alike(first, value):
                raise mixed(self._files.file_of(first_rank), self._files.file_of(rank), what)

    def warn(self) -> None:
        files = f"{shown(self._files.file_of(0))} and the other ranks' files"
        if self._job_ranks > self._files.size:
            warn(
                f"{files} are from only {self._files.size} of {self._job_ranks} ranks. Every tensor that they have is "
                f"whole, but {shown(self._files.file_of(self._files.size))} is missing, and so is all that only the "
                "other ranks had."
            )
        if self._flat:
            warn(
                f"{files} hold an optimizer's moments in flat buffers without names, as FSDP1 has them. They cannot be "
                f"matched with the weights, and are shown as stored, for each rank: {listed(self._flat, 3)}."
            )
        if unusual := [path for path in self._buffers if not path.endswith(_STATISTICS)]:
            warn(
                f"{files} differ in tensors that are not sharded: {listed(unusual)}. These are taken for buffers, so "
                "the same number of ranks get their own and any other gets the first rank's. If they should be equal, "
                "the files are not from one save."
            )


def _same_kind(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second)
    return any(isinstance(first, kind) and isinstance(second, kind) for kind in (dict, RankShard))
