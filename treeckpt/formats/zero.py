"""Reads DeepSpeed's ZeRO checkpoints, stages 1 to 3, with whole parameters and optimizer state by name."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from treeckpt.errors import CheckpointNotFoundError, listed, shown, warn
from treeckpt.formats import torch_file
from treeckpt.formats.arrays import FileArray, Piece, PiecewiseArray, checked_shape, naturals
from treeckpt.formats.files import Reading, damaged, mixed, parsing, unsupported
from treeckpt.formats.rank_files import PerFile, collapsed, columns, same
from treeckpt.layout.box import Shape, flat_boxes
from treeckpt.storage import StorageError
from treeckpt.tree.bits import from_bits
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import Notes, merged
from treeckpt.tree.paths import Entry, bare, build, by_bare_name

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "dp_world_size", "mp_world_size", "ds_version")
_MODEL = "mp_rank_00_model_states.pt"
_RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_00_(model|optim)_states\.pt")
_OTHER_LAYOUTS = {
    "expert parallelism": r".*(expp_rank_|_expert_)\d+.*_states\.pt",
    "pipeline parallelism": r"layer_\d+-.*model_states\.pt",
    "tensor parallelism": r".*mp_rank_0*[1-9]\d*_.*_states\.pt",
    "NVMe offloading": r"offloaded_tensors",
    "the universal layout": r"zero",
}
# What to look for where a folder cannot be listed. The first of these files says which others there must be.
_FIRST_FILES = (
    _MODEL,
    "zero_pp_rank_0_mp_rank_00_model_states.pt",
    "zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "expp_rank_0_mp_rank_00_optim_states.pt",
    "layer_0_expert_0_mp_rank_00_model_states.pt",
    "mp_rank_01_model_states.pt",
)
_ADVICE = "Load it with DeepSpeed, and save whole tensors."
# The rest of a configuration can hold paths and names that differ between the ranks of one run.
_TRAINING = ("train_batch_size", "train_micro_batch_size_per_gpu", "optimizer", "scheduler", "bf16", "fp16")
_METADATA = (*_COUNTERS, "ds_config")
_LAYOUT = {
    *("module", "optimizer", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes"),
    *("frozen_param_fragments", "sparse_tensor_module_names", "csr_tensor_module_names"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}
_OPTIONAL = ("lr_scheduler", "data_sampler", "random_ltd")


class _ZeroSave(NamedTuple):
    """The trees of the files below one tag. Only stage 3 has a model file for each rank, and only ZeRO optimizers."""

    world_size: int
    stage_3: bool
    models: PerFile
    optimizers: PerFile


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    folder = path
    if not has_states(reading, path):
        tag = _latest(reading, path)
        folder = f"{path}/{tag}"
        if not (tag and has_states(reading, folder)):
            return None
    save = _load(reading, folder)
    first = save.models.first
    metadata = {key: first[key] for key in _METADATA if key in first}
    model, optimizer = first["module"], first.get("optimizer")
    if states := save.optimizers.at("optimizer_state_dict"):
        groups, masters = _groups_of(save)
        model, optimizer = _model(reading, save, masters), _optimizer(folder, save, groups)
        stage = states.first.get("zero_stage", 1)  # BF16_Optimizer, which is stage 1, does not record it.
        metadata["zero_stage"] = stage["__args__"][0] if isinstance(stage, dict) else stage
        metadata["loss_scaler"] = {k: v for k, v in states.first.get("loss_scaler", {}).items() if k != "__class__"}
    tree = {"model": model} | ({"optimizer": optimizer} if optimizer else {}) | _client_state(save.models)
    return Checkpoint(path, "deepspeed", tree, metadata, save.world_size, _notes=_renamed(merged(reading.notes)))


def _renamed(notes: Notes) -> Notes:
    """The notes of DeepSpeed's files, under the paths that their state dicts have in the tree."""
    renamed = {"module": "model", "model": "client_state.model"}
    parts = ((path.partition("."), note) for path, note in notes.items())
    return {renamed.get(first, first) + dot + rest: note for (first, dot, rest), note in parts}


def refuse_lost_tag(reading: Reading, path: str) -> None:
    """Say what is wrong with a folder that has `latest` without its tag, or tags without `latest`."""
    tag = _latest(reading, path)
    if tag and not reading.kind(f"{path}/{tag}"):
        raise damaged(f"{path}/{tag}", "is missing, but DeepSpeed's file `latest` names it. Open another tag's folder.")
    tags = []
    for name in reading.names_in(path)[: 1000 if reading.storage.is_local else 10]:
        with contextlib.suppress(StorageError):  # Someone else's folder, say. This is only for a hint.
            if not tag and has_states(reading, f"{path}/{name}"):
                tags.append(name)
    if tags:
        raise CheckpointNotFoundError(f"{shown(path)} has no file `latest`. Open one of its tags: {listed(tags)}.")


def has_states(reading: Reading, folder: str) -> bool:
    names = reading.names_in(folder, _FIRST_FILES)
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names)


def _latest(reading: Reading, path: str) -> str | None:
    size = reading.status(f"{path}/latest").size
    return os.fsdecode(reading.file(f"{path}/latest").read(0, size)).strip() if 0 < size < 1024 else None


def _load(reading: Reading, folder: str) -> _ZeroSave:
    names = reading.names_in(folder, _FIRST_FILES)
    for layout, pattern in _OTHER_LAYOUTS.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise unsupported(folder, f"a DeepSpeed checkpoint with {layout} ({shown(found[0])})", _ADVICE)

    @cache
    def tree_of(name: str) -> Any:
        tree = torch_file.load(reading, reading.file(f"{folder}/{name}"))
        if not isinstance(tree, dict) or ("module" if "_model_" in name else "optimizer_state_dict") not in tree:
            raise damaged(f"{folder}/{name}", "does not hold what DeepSpeed saves under that name.")
        return tree

    # The first file that is there says which others must be. An optimizer file says it best.
    ranked = sorted(filter(None, map(_RANK_FILE.fullmatch, names)), key=lambda m: (m[3] != "optim", int(m[2])))
    first, has_masters = ranked[0][0] if ranked else _MODEL, bool(ranked) and ranked[0][3] == "optim"
    with parsing(f"{folder}/{first}", "a DeepSpeed file"):
        tree = tree_of(first)
        if has_masters:
            counts = tree["optimizer_state_dict"]["partition_count"]
            world_size = max(counts) if isinstance(counts, list) else counts
            stage_3, prefix = "fp32_flat_groups" in tree["optimizer_state_dict"], ranked[0][1] or ""
        else:
            world_size, stage_3 = tree["dp_world_size"], bool(ranked)
            prefix = "bf16_" if (tree.get("ds_config") or {}).get("bf16", {}).get("enabled") is True else ""
        if type(world_size) is not int or not 0 < world_size <= 100_000:
            raise ValueError(f"it claims {world_size} ranks")

    ranks = [f"zero_pp_rank_{rank}_mp_rank_00_" for rank in range(world_size)]
    models = [f"{rank}model_states.pt" for rank in ranks] if stage_3 else [_MODEL]
    optimizers = [f"{prefix}{rank}optim_states.pt" for rank in ranks] if ranked or tree.get("param_shapes") else []
    if stray := {name for name in names if name == _MODEL or _RANK_FILE.fullmatch(name)} - {*models, *optimizers}:
        raise mixed(f"{folder}/{first}", f"{folder}/{min(stray)}", "ranks, stage or precision")
    if optimizers and not has_masters:
        hint = "" if stage_3 else f" {_MODEL} opens by itself, with a copy in the training dtype at `module`."
        raise damaged(f"{folder}/{optimizers[0]}", f"is missing, as are all files with the master weights.{hint}")
    reading.each(tree_of, models + optimizers)
    trees = (PerFile({f"{folder}/{name}": tree_of(name) for name in part}) for part in (models, optimizers))
    return _checked(folder, _ZeroSave(world_size, stage_3, *trees))


def _checked(folder: str, save: _ZeroSave) -> _ZeroSave:
    first, files = save.models.first, PerFile(save.models | save.optimizers)
    if first.get("mp_world_size", 1) != 1 or first["module"] is None:
        raise unsupported(folder, "a DeepSpeed checkpoint with tensor or pipeline parallelism", _ADVICE)
    if first.get("ds_autoep_layers") or first.get("autoep_layers"):
        raise unsupported(folder, "a DeepSpeed checkpoint with expert parallelism (AutoEP)", _ADVICE)
    for key in (*_COUNTERS, "param_shapes", "frozen_param_shapes"):
        save.models.at(key).agreed(key)
    files.at("ds_version").agreed("ds_version")
    for key in _TRAINING:
        files.at("ds_config").at(key).agreed(f"ds_config.{key}")
    if save.optimizers:
        for key in ("partition_count", "zero_stage", "param_alignment_paddings"):
            save.optimizers.at("optimizer_state_dict").at(key).agreed(key)
    return save


def _client_state(models: PerFile) -> dict[str, Any]:
    ours = {*_LAYOUT, *_METADATA}
    states = (
        {key: value for key, value in tree.items() if key not in ours and not (key in _OPTIONAL and value is None)}
        for tree in models.values()
    )
    found = columns(states).values()
    client = dict(build(Entry(entry.route, collapsed(values, len(models))) for entry, values in found))
    if "model" in client:
        client["client_state"] = {"model": client.pop("model")}
    return client


def _model(reading: Reading, save: _ZeroSave, masters: dict[str, PiecewiseArray]) -> dict[str, Any]:
    first, listing = save.models.first, save.models.file()
    module, whole = first["module"], dict(masters)
    if save.stage_3:
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            fragments = save.models.at("frozen_param_fragments").at(name)
            whole |= _FlatGroup(listing, {name: shape}, save.world_size, None).parameters(fragments)
    spellings = by_bare_name(module)

    def spelled(name: str) -> str:
        """Activation checkpointing has a segment in a parameter's name that the state dict does not have."""
        return name if name in module else spellings.get(bare(name), name)

    whole = {spelled(name): value for name, value in whole.items()}
    if not save.stage_3:
        reading.checks += [
            partial(_require_rounding, save, whole[name], module[name]) for name in whole if name in module
        ]
    aliases = {spelled(alias): spelled(name) for alias, name in dict(first.get("shared_params") or {}).items()}
    # That list lacks a layer that one parent holds twice, and older releases have none. The storages show both.
    owners = {_place(module[name]): name for name in whole if name in module}
    aliases |= {name: owners[_place(value)] for name, value in module.items() if _place(value) in owners}
    by_root = {aliases.get(name, name): value for name, value in whole.items()} | whole
    whole = {alias: by_root[name] for alias, name in aliases.items() if name in by_root} | whole
    buffers = set(map(spelled, first["buffer_names"])) if save.stage_3 else module
    hollow = {
        name
        for name, value in module.items()
        if name not in whole and name not in buffers and isinstance(value, LazyArray) and value.shape == (0,)
    }
    # `exclude_frozen_parameters` removes only the first name of a tie.
    if lost := sorted(name for name in hollow if aliases.get(name, name) in module):
        raise damaged(listing, f"has only an empty placeholder for {listed(lost)}, and no file has the values.")
    return {name: value for name, value in (module | whole).items() if name not in hollow}


def _place(value: Any) -> Hashable:
    """What the names of a tie have in common, also where they hold only an empty placeholder."""
    return (value.extent, value.offset, value.shape, value.strides) if isinstance(value, FileArray) else id(value)


def _require_rounding(save: _ZeroSave, master: PiecewiseArray, rounded: LazyArray) -> None:
    """Stages 1 and 2 save each weight twice, which shows files of two runs that agree in all else."""
    limits = torch.finfo(rounded.dtype)
    if rounded.shape != master.shape:
        return
    for box, rank in master.origins:
        for block in master.blocks(box):
            ours, theirs = (from_bits(array.bits(block), array.dtype_name).float() for array in (master, rounded))
            if not torch.allclose(ours, theirs, rtol=limits.eps, atol=limits.tiny, equal_nan=True):
                raise mixed(save.models.file(), save.optimizers.file(rank), "their copies of the weights")


def _optimizer(folder: str, save: _ZeroSave, groups: list[_FlatGroup]) -> dict[str, Any] | None:
    key = "optimizer_state_dict" if save.stage_3 else "base_optimizer_state"
    inner = save.optimizers.at("optimizer_state_dict").at(key)
    inner.map(type).agreed("the form of the optimizer's state")
    if inner.first is None:
        return None
    if isinstance(inner.first, list):  # An elastic checkpoint has no hyperparameters.
        unset = [{"params": [number]} for number in range(len(groups))]
        inner = inner.map(lambda slots: {"state": dict(enumerate(slots)), "param_groups": unset})
    settings = inner.at("param_groups").agreed("the optimizer's hyperparameters")
    inner.map(lambda one: {number: set(slots) for number, slots in one["state"].items()}).agreed("their slots")
    state: dict[str, dict[str, Any]] = {}
    for number, group in enumerate(groups):
        for slot in inner.first["state"].get(number, ()):
            found = _slot(group, slot, inner.at("state").at(number).at(slot))
            if found is None:
                warn(
                    f"{shown(folder)} is read without its optimizer, whose slot {slot!r} does not have one value for "
                    "each weight, and so cannot be divided between the parameters."
                )
                return None
            for name, value in found.items():
                state.setdefault(name, {})[slot] = value
    members = [{name: True for number in group["params"] for name in groups[number].shapes} for group in settings]
    return {"state": state, "param_groups": [g | {"params": m} for g, m in zip(settings, members, strict=True)]}


def _slot(group: _FlatGroup, slot: str, values: PerFile) -> dict[str, Any] | None:
    """Each parameter's part of a flat slot, or a copy of a shared one: a restore takes one object for a tie."""
    is_flat = isinstance(values.first, LazyArray) and bool(values.first.shape)
    if slot == "step" or (not is_flat and all(same(values.first, value) for value in values.values())):
        shared = values.agreed(f"the optimizer's {slot}")
        return {name: copy.copy(shared) for name in group.shapes}
    return group.parameters(values) if is_flat and group.misfit(values) is None else None


def _groups_of(save: _ZeroSave) -> tuple[list[_FlatGroup], dict[str, PiecewiseArray]]:
    """The flat groups of a save, and its master weights."""
    states, listing = save.optimizers.at("optimizer_state_dict"), save.models.file()
    weights = states.at("fp32_flat_groups" if save.stage_3 else "single_partition_of_fp32_groups")
    all_shapes, all_gaps = save.models.first["param_shapes"], states.first.get("param_alignment_paddings")
    PerFile({listing: all_shapes} | weights).map(len).agreed("the number of parameter groups")
    groups, masters = [], dict[str, PiecewiseArray]()
    for number, shapes in enumerate(all_shapes):
        length = None if save.stage_3 else max(map(len, weights.at(number).values()))
        group = _FlatGroup(listing, shapes, save.world_size, length, all_gaps[number] if all_gaps else ())
        groups.append(group)
        masters |= group.parameters(weights.at(number))
        group.require_recorded(states.at("param_slice_mappings").at(number))
    return groups, masters


class _PartitionSlice(NamedTuple):
    """Elements `start:stop` of a flattened parameter, which lie at `offset` in a rank's partition."""

    rank: int
    offset: int
    start: int
    stop: int


class _FlatGroup:
    """Where the parameters of one flat group lie in the ranks' partitions.

    Stages 1 and 2 lay the parameters end to end and cut that in pieces of `length`. Stage 3, for which
    `length` is `None`, cuts each parameter, and a rank lays its chunks end to end.
    """

    def __init__(
        self, listing: str, shapes: Any, world_size: int, length: int | None, gaps: Sequence[int] = ()
    ) -> None:
        """`listing` is the file that gave the shapes."""
        self.shapes = {name: checked_shape(shape) for name, shape in shapes.items()}
        self._listing, self._world_size, self._length = listing, world_size, length
        self._starts, self._total = {}, 0
        for (name, shape), gap in zip(self.shapes.items(), naturals(gaps) or [0] * len(shapes), strict=True):
            self._starts[name] = self._total
            self._total += gap + (self._chunk(shape) if length is None else math.prod(shape))

    def runs(self, name: str) -> Iterator[_PartitionSlice]:
        first, size = self._starts[name], math.prod(self.shapes[name])
        if not size:
            return
        if self._length is None:
            chunk = self._chunk(self.shapes[name])
            for rank, start in enumerate(range(0, size, chunk)):
                yield _PartitionSlice(rank, first, start, min(start + chunk, size))
        else:
            for rank in range(first // self._length, -(-(first + size) // self._length)):
                start = rank * self._length - first
                yield _PartitionSlice(rank, max(-start, 0), max(start, 0), min(start + self._length, size))

    def misfit(self, partitions: PerFile) -> str | None:
        """The first file whose value is no partition of this group."""
        length = self._total if self._length is None else self._length
        # Stages 1 and 2 pad a group to a multiple of twice the ranks, and may leave that out when they save.
        if self._length is not None and not 0 <= length * self._world_size - self._total < 2 * self._world_size:
            return max(partitions, key=lambda file: partitions[file].shape)
        for rank, (file, flat) in enumerate(partitions.items()):
            least = length if self._length is None else min(max(self._total - rank * length, 0), length)
            if not (isinstance(flat, FileArray) and flat.ndim == 1 and flat.dtype_name == partitions.first.dtype_name):
                return file
            if not least <= len(flat) <= length + (length % 2 if self._length is not None else 0):
                return file
        return None

    def parameters(self, partitions: PerFile) -> dict[str, PiecewiseArray]:
        if file := self.misfit(partitions):
            reason = f"has a partition that does not fit the parameters in {shown(self._listing)}"
            raise damaged(file, f"{reason} on {self._world_size} ranks. Are they from different saves?")
        dtype, flats = partitions.first.dtype_name, list(partitions.values())
        return {
            name: PiecewiseArray(shape, dtype, partial(self._pieces, name, flats))
            for name, shape in self.shapes.items()
        }

    def require_recorded(self, slices: PerFile) -> None:
        """Stages 1 and 2 record what each rank holds, which shows a renamed file or another order of parameters."""
        if not any(slices.values()):
            return
        places = {(name, at.rank): (at.offset, at.stop - at.start) for name in self.shapes for at in self.runs(name)}
        for rank, (file, recorded) in enumerate(slices.items()):
            for name, place in (recorded or {}).items():
                if place["numel"] and places.get((name, rank)) != (place["start"], place["numel"]):
                    raise mixed(self._listing, file, f"where {shown(name)} lies")

    def _pieces(self, name: str, partitions: Sequence[FileArray]) -> Iterable[Piece]:
        for rank, offset, start, stop in self.runs(name):
            for box in flat_boxes(self.shapes[name], start, stop):
                yield Piece(box, partitions[rank].run(offset, box.shape), rank)
                offset += box.size

    def _chunk(self, shape: Shape) -> int:
        return -(-math.prod(shape) // self._world_size)
