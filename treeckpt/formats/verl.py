"""Reads verl's FSDP checkpoints, and other folders in which each rank saved its DTensors with `torch.save`.

This file finds the ranks' files. `sharded_files.py` merges them.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from treeckpt.errors import CheckpointNotFoundError, listed, shown
from treeckpt.formats import megatron, tutel_files
from treeckpt.formats.files import Reading, damaged, mixed, parsing
from treeckpt.formats.pickled_shards import MAX_RANKS
from treeckpt.formats.safetensors_file import read_json
from treeckpt.formats.sharded_files import RankFiles, merged_checkpoint, mesh_ranks
from treeckpt.formats.sound_trees import require_sound_tree
from treeckpt.tree.checkpoint import Checkpoint

_CONFIG = "fsdp_config.json"
_KEYS = {"model": "model", "optim": "optimizer", "extra_state": "extra_state"}
"""The key in the tree for each kind of file."""
_RANK_FILE = re.compile(rf"({'|'.join(_KEYS)})_world_size_([1-9][0-9]*)_rank_(0|[1-9][0-9]*)\.pt")
_ROLES = ("actor", "critic")
_TORCH_NAME = re.compile(r"[^.].*\.(pt|pth|bin|ckpt|tar|pkl)(\.[a-z_-]*[0-9]+)?", re.DOTALL)
_STATED_SIZE = re.compile(r"(?:[0-9][-_]of|world_?size)[-_]?([0-9]+)")
_RANK_WORDS = re.compile(r"[-_.]*(?:world_?size[-_]?[0-9]+[-_.]*)?(?:rank|shard)?[-_.]*$")


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    if "{rank}" in path and not reading.kind(path):
        found = tutel_files.read(reading, path, False) if forced else None  # It resolves the patterns of rank files.
        return found if found and found.format == "verl" else None
    if reading.kind(path) == "file":
        is_rank_file = forced and _RANK_FILE.fullmatch(posixpath.basename(path))
        return _verl_checkpoint(reading, posixpath.dirname(path)) if is_rank_file else None
    if folder := _role_folder(reading, path):
        return _verl_checkpoint(reading, folder)
    if forced and not reading.storage.can_list:
        raise CheckpointNotFoundError(
            f"{shown(path)} has no {_CONFIG}, and HTTP cannot list its rank files. Give a pattern that has their "
            "number, such as model_{rank}-of-8.pt."
        )
    return _other_checkpoint(reading, path)


def left_out(reading: Reading, path: str, opened_as: str) -> str | None:
    """What lies beside one rank's file, or beside merged weights that were put in the folder."""
    is_file = reading.kind(path) == "file"
    names = [posixpath.basename(path)] if is_file else reading.names_in(path)
    if any(map(_RANK_FILE.fullmatch, names)):
        return "the rank files of a verl checkpoint"
    if opened_as in ("safetensors", "torch") and not is_file:
        named = (series for series in _series_in(names) if "rank" in series.before)
        if any(_largest_mesh(reading, path, series) for series in named):
            return "each rank's file of DTensors"
    return None


def _role_folder(reading: Reading, path: str) -> str | None:
    """The folder with verl's rank files. A run's folder leads to its latest step, and that to its only model."""
    if _is_verl(reading, path):
        return path
    iteration = megatron.latest_iteration(reading, path)
    step = f"{path}/global_step_{iteration}" if iteration else path
    folders = [folder for folder in (step, *(f"{step}/{role}" for role in _ROLES)) if _is_verl(reading, folder)]
    if len(folders) > 1:
        raise CheckpointNotFoundError(f"{shown(path)} holds several checkpoints. Name one: {listed(folders)}.")
    return folders[0] if folders else None


def _is_verl(reading: Reading, folder: str) -> bool:
    """Older releases write no configuration, and other tools write one of the same name."""
    if reading.storage.can_list:
        return any(map(_RANK_FILE.fullmatch, reading.names_in(folder)))
    return reading.kind(f"{folder}/{_CONFIG}") == "file"


def _verl_checkpoint(reading: Reading, folder: str) -> Checkpoint:
    config = _config(reading, folder)
    stated = config.get("world_size")
    ends = {0, 1, stated - 1} if stated else ()
    guesses = [_file_name(kind, stated, rank) for kind in _KEYS for rank in ends if stated and rank < stated]
    names = [name for name in map(_RANK_FILE.fullmatch, reading.names_in(folder, guesses)) if name]
    size = _world_size(folder, names, stated)
    kinds = [kind for kind in _KEYS if any(name[1] == kind and int(name[2]) == size for name in names)]
    if not kinds:
        raise damaged(f"{folder}/{_file_name('model', size, 0)}", f"is missing, but {_CONFIG} has that world size.")

    def of_kind(kind: str) -> RankFiles:
        def file_of(rank: int) -> str:
            return f"{folder}/{_file_name(kind, size, rank)}"

        if kind == "optim":
            is_flat = config.get("FSDP_version") == 1 or not (config or mesh_ranks(reading, file_of(0)))
            return RankFiles(file_of, size, agreed=("param_groups",), has_flat_moments=is_flat)
        if kind == "extra_state":
            return RankFiles(file_of, size, agreed=("lr_scheduler",), per_rank=("rng",))
        return RankFiles(file_of, size, has_one_layout=True)

    return merged_checkpoint(reading, folder, {_KEYS[kind]: of_kind(kind) for kind in kinds}, config)


def _file_name(kind: str, size: int, rank: int) -> str:
    return f"{kind}_world_size_{size}_rank_{rank}.pt"


def _config(reading: Reading, folder: str) -> dict[str, Any]:
    if not reading.kind(f"{folder}/{_CONFIG}"):
        return {}
    file = reading.file(f"{folder}/{_CONFIG}")
    with parsing(file.path, "verl's record of its FSDP settings"):
        config = dict(read_json(file, 0, file.size))
        if type(config["world_size"]) is not int or not 0 < config["world_size"] <= MAX_RANKS:
            raise ValueError(f"its world_size is {config['world_size']!r}")
    require_sound_tree(file.path, config)
    return config


def _world_size(folder: str, names: list[re.Match[str]], stated: int | None) -> int:
    """The size of the save to read. A whole save of another size may lie beside it, and a stray file may not."""
    sizes = Counter(int(name[2]) for name in names)
    size = stated or max(sizes, key=sizes.__getitem__, default=1)
    counts = Counter((name[1], int(name[2])) for name in names)
    for name in names:
        if int(name[3]) >= int(name[2]):
            raise damaged(f"{folder}/{name[0]}", f"is not one of {name[2]} ranks.")
        if int(name[2]) != size and counts[name[1], int(name[2])] != int(name[2]):
            ours = _CONFIG if stated else next(one[0] for one in names if int(one[2]) == size)
            raise mixed(f"{folder}/{ours}", f"{folder}/{name[0]}", "their world size")
    if not stated and len(sizes) > 1:
        advice = f'Write a {_CONFIG} such as {{"world_size": {size}}}, to say which one you mean.'
        raise CheckpointNotFoundError(f"{shown(folder)} holds saves of the world sizes {sorted(sizes)}. {advice}")
    return size


@dataclass
class _FileSeries:
    """Files whose names differ only in one number, which lies between `before` and `after`."""

    before: str
    after: str
    numbers: list[str]

    @property
    def says_rank(self) -> bool:
        return bool(re.search(r"(rank|shard)[-_.]?$", self.before) or re.match(r"[-_]of[-_]?[0-9]", self.after))

    @property
    def stem(self) -> str:
        """What the files hold, such as `model` for `model_rank_0.pt`."""
        after = re.sub(r"^[-_]of[-_]?[0-9]+", "", self.after).partition(".")[0]
        return (_RANK_WORDS.sub("", self.before, count=1) + after).strip("-_") or self.name(0)

    def name(self, number: int) -> str:
        return f"{self.before}{number:0{min(map(len, self.numbers))}d}{self.after}"


def _series_in(names: Sequence[str]) -> Iterator[_FileSeries]:
    """The series that may be rank files. A name with several numbers is in the series that is likeliest for it."""
    found: dict[tuple[str, str], _FileSeries] = {}
    for name in filter(_TORCH_NAME.fullmatch, names):
        for number in re.finditer(r"[0-9]+", name):
            around = name[: number.start()], name[number.end() :]
            found.setdefault(around, _FileSeries(*around, [])).numbers.append(number[0])
    likely = (series for series in found.values() if series.says_rank or min(map(int, series.numbers)) <= 1)
    taken: set[str] = set()
    for series in sorted(likely, key=lambda one: (one.says_rank, len(one.numbers), len(one.before)), reverse=True):
        own = {f"{series.before}{number}{series.after}" for number in series.numbers}
        if own.isdisjoint(taken):
            taken |= own
            yield series


def _other_checkpoint(reading: Reading, folder: str) -> Checkpoint | None:
    """A folder of numbered files that hold DTensors. Several series of them each get a key."""
    found = sorted(_series_in(reading.names_in(folder)), key=lambda series: series.stem)
    meshes = [_largest_mesh(reading, folder, series) for series in found]
    counts = {len(series.numbers) for series, ranks in zip(found, meshes, strict=True) if ranks}
    if not counts:
        return None
    sets = {}
    for series, ranks in zip(found, meshes, strict=True):
        if ranks or series.says_rank or len(series.numbers) in counts - {1}:  # Such as each rank's generators.
            key = series.name(0) if series.stem in sets else series.stem
            sets[key] = _rank_files(folder, series, max(meshes), 0 if ranks else min(counts))
    return merged_checkpoint(reading, folder, {"": next(iter(sets.values()))} if len(sets) == 1 else sets, {})


def _largest_mesh(reading: Reading, folder: str, series: _FileSeries) -> int:
    """The second file is asked too, so that damage to the first is reported as that."""
    paths = (f"{folder}/{series.before}{number}{series.after}" for number in series.numbers[:2])
    return next(filter(None, map(partial(mesh_ranks, reading), paths)), 0)


def _rank_files(folder: str, series: _FileSeries, mesh: int, fewest: int) -> RankFiles:
    numbers = sorted(map(int, series.numbers))
    stated = _STATED_SIZE.search(series.before + series.numbers[0] + series.after)
    # Ranks count from 0. Other numbers count from 1 if that leaves no file missing.
    may_be_whole = len(numbers) >= (int(stated[1]) if stated else mesh)
    first = 1 if numbers[0] == 1 and may_be_whole and "rank" not in series.before else 0
    size = int(stated[1]) if stated else max(numbers[-1] + 1 - first, fewest)
    if numbers[-1] >= first + size or size > MAX_RANKS:
        raise damaged(f"{folder}/{series.name(numbers[-1])}", f"is not one of {min(size, len(numbers))} ranks.")
    return RankFiles(lambda rank: f"{folder}/{series.name(first + rank)}", size)
