"""Finds the rank files of Tutel and Swin-MoE, neither of which records its rank or the world size inside."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from treeckpt.errors import CheckpointNotFoundError, listed, shown, warn
from treeckpt.formats import sharded_files, torch_file, weights
from treeckpt.formats.files import Reading, damaged, mixed
from treeckpt.formats.tutel_merge import EXPERT, merge
from treeckpt.storage import StorageError
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.notes import merged
from treeckpt.tree.paths import entries

_TUTEL = re.compile(r"(.*?)(?<!\d)(?:0|[1-9]\d*)-of-([1-9]\d*)(\.ckpt|\.pth?)")
_SWIN = re.compile(r"(.+)\.(rank\d+|master|global)")
_GUESSED_AT_ONCE = 16
_MOST_GUESSED_RANKS = 4096


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    # Over HTTP, a path that is no file may be a folder, a pattern or Swin's name.
    is_folder = reading.storage.can_list and reading.kind(path) == "folder"
    name = _only_set(reading, path, forced) if is_folder else path
    if name is None:
        return None
    if reading.kind(name) == "file":
        if forced or name.endswith(".global"):
            return _merged(reading, path, lambda _: name, 1, forced)
        if (whole := _set_of(reading, name)) and (name.endswith(".master") or _has_experts(reading, name)):
            warn(
                f"{shown(name)} is one file of a checkpoint, and lacks the experts that the others hold. Open "
                f"{shown(whole)} for all of it, or open this file alone with the format 'torch'."
            )
        return None
    if "{rank}" in name and (found := _matches(reading, name)):
        sizes = sorted({int(fields["size"]) for fields in found if "size" in fields})
        if len(sizes) > 1:
            raise CheckpointNotFoundError(f"{shown(name)} matches saves of the sizes {sizes}. Put one for {{size}}.")
        pattern = name.replace("{size}", str(sizes[0])) if sizes else name
        stated = re.search(r"\{rank\}-of-(\d+)", pattern)
        count = 1 + max(int(fields["rank"]) for fields in found)
        size = int(stated[1]) if stated else max(sizes, default=count)
        if count > size:
            raise damaged(pattern.replace("{rank}", str(count - 1)), f"is not one of {size} ranks.")
        return _merged(reading, path, lambda rank: pattern.replace("{rank}", str(rank)), size, forced)
    ranks = [int(fields["rank"]) for fields in _matches(reading, name + ".rank{rank}")]
    master = name + ".master"
    if ranks or reading.kind(master):
        return _merged(reading, path, lambda rank: f"{name}.rank{rank}", 1 + max(ranks, default=0), forced, master)
    return _merged(reading, path, lambda _: name + ".global", 1, forced) if reading.kind(name + ".global") else None


def _only_set(reading: Reading, folder: str, forced: bool) -> str | None:
    """The pattern, or Swin's name, of the one set of rank files in a folder."""
    names = reading.names_in(folder)
    sets = {f"{m[1]}{{rank}}-of-{m[2]}{m[3]}": m[0] for m in map(_TUTEL.fullmatch, reversed(names)) if m}
    # Beside a model's weights, such names can also be those of each rank's data loader or generators.
    is_plain = not forced and weights.usual_in(reading, folder)
    found = {pattern for pattern, first in sets.items() if not is_plain or _has_experts(reading, f"{folder}/{first}")}
    found |= {m[1] for m in map(_SWIN.fullmatch, names) if m and m[1].endswith(".pth")}
    if len(found) > 1:
        raise CheckpointNotFoundError(f"{shown(folder)} holds several checkpoints. Name one: {listed(sorted(found))}.")
    return f"{folder}/{found.pop()}" if found else None


def _set_of(reading: Reading, path: str) -> str | None:
    """The pattern, or Swin's name, of the several rank files that this is one of."""
    if (match := _TUTEL.fullmatch(path)) and match[2] != "1":
        return f"{match[1]}{{rank}}-of-{match[2]}{match[3]}"
    if (match := _SWIN.fullmatch(path)) and any(reading.kind(match[1] + end) for end in (".rank1", ".master")):
        return match[1]
    return None


def _has_experts(reading: Reading, path: str) -> bool:
    aside = reading.aside()
    return any("experts." in name for name in entries(torch_file.load(aside, aside.file(path))))


def _matches(reading: Reading, pattern: str) -> list[dict[str, str]]:
    """The values of `{rank}` and `{size}` in each file that fits a pattern."""
    if not reading.storage.can_list:
        return _guessed_matches(reading, pattern)
    top = re.split(r"/[^/]*\{(?:rank|size)\}", pattern)[0]  # The folder above the first name with a field.
    paths = [top]
    for part in pattern.removeprefix(f"{top}/").split("/"):
        fitting = re.compile(re.sub(r"\\\{(rank|size)\\\}", "[0-9]+", re.escape(part))).fullmatch
        folders, paths = paths, []
        for folder in folders:
            try:
                paths += [f"{folder}/{name}" for name in filter(fitting, reading.names_in(folder or "/"))]
            except StorageError:
                if not reading.storage.is_local:  # A local folder that cannot be listed has no matches.
                    raise
    exact = re.escape(pattern)
    for field in ("rank", "size"):
        mark = re.escape(f"{{{field}}}")
        exact = exact.replace(mark, rf"(?P<{field}>0|[1-9]\d*)", 1).replace(mark, f"(?P={field})")
    return [match.groupdict() for match in map(re.compile(exact).fullmatch, paths) if match]


def _guessed_matches(reading: Reading, pattern: str) -> list[dict[str, str]]:
    """Without a listing, ranks are tried from 0 on, until a whole run of them has no file. So a gap still shows."""
    if "{size}" in pattern:
        raise CheckpointNotFoundError(
            f"HTTP cannot list the files that fit {shown(pattern)}. Put a number for {{size}}."
        )

    def has_file(rank: int) -> bool:
        return reading.kind(pattern.replace("{rank}", str(rank))) == "file"

    found: list[dict[str, str]] = []
    ranks = range(2)
    while present := list(itertools.compress(ranks, reading.each(has_file, ranks))):
        if ranks.start > _MOST_GUESSED_RANKS:
            raise damaged(pattern, f"fits over {_MOST_GUESSED_RANKS} files. Does the server send one for any name?")
        found += [{"rank": str(rank)} for rank in present]
        ranks = range(ranks.stop, ranks.stop + _GUESSED_AT_ONCE)
    return found


def _merged(
    reading: Reading, path: str, name_of: Callable[[int], str], size: int, forced: bool, master: str = ""
) -> Checkpoint:
    has_master = master and reading.kind(master)
    names: Iterable[str] = map(name_of, range(size))
    if has_master:
        names = itertools.chain(names, [master])
    trees = reading.each(lambda name: torch_file.load(reading, reading.file(name)), names)
    if not (forced or has_master) and any(map(_has_dtensor_shards, (trees[0], trees[-1]))):
        return sharded_files.merged_checkpoint(reading, path, {"": sharded_files.RankFiles(name_of, size)}, {})
    if has_master:
        common = trees.pop()
        trees = [_with_master(common, tree, master, name_of(rank)) for rank, tree in enumerate(trees)]
    elif master and trees[0].keys() == {"model"} and all(".experts." in name for name in trees[0]["model"]):
        raise damaged(master, "is missing, and the rank files beside it hold nothing but experts.")
    tree = merge(trees, name_of)
    world_size = None if name_of(0).endswith(".global") else size
    return Checkpoint(path, "tutel", tree, world_size=world_size, _notes=merged(reading.notes))


def _has_dtensor_shards(tree: Any) -> bool:
    """Whether a file with a name like Tutel's has shards of DTensors in place of Tutel's experts."""
    return sharded_files.shows_shards(tree) and not any(map(EXPERT.fullmatch, entries(tree)))


def _with_master(common: Any, own: Any, master: str, name: str) -> Any:
    """A rank's whole state, from Swin's final layout."""
    if own.keys() != {"model"} or own["model"].keys() & common["model"].keys():
        raise mixed(master, name, "their layout")
    return common | {"model": common["model"] | own["model"]}
