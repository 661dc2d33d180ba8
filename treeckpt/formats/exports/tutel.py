"""Tutel's rank files, for any world size. Each has its rank's experts, and all that is not an expert."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from treeckpt.errors import MismatchError, SettingError, UnsupportedLeafError, at_path, listed, shown
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, SlabReader
from treeckpt.formats.exports.optimizers import optimizers_listing
from treeckpt.formats.exports.torch_zip import TorchArchive, loadable
from treeckpt.formats.tutel_layout import FC1_WEIGHT, FC2_BIAS, FC2_WEIGHT, local_box, local_shape
from treeckpt.formats.tutel_merge import EXPERT, MergedExpertArray, TutelLayer, layers, recounted, slot_members
from treeckpt.layout.box import Box, Shape
from treeckpt.tree.bits import Bits
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.notes import Notes
from treeckpt.tree.paths import Entry, build, entries

_FILE = "{rank}-of-{size}.ckpt"


def target(path: Path) -> ExportTarget:
    if "{rank}" in str(path.parent):
        raise SettingError(f"{path} has {{rank}} in the name of a folder. It belongs in the file's name.")
    is_folder = "{rank}" not in path.name
    parts = re.split(r"\{rank\}|\{size\}", _FILE if is_folder else path.name)
    return ExportTarget(path, is_folder, r"\d+".join(map(re.escape, parts)))


def files(
    tree: Any, target: ExportTarget, notes: Notes, source: Checkpoint | None, world_size: int, legacy: bool
) -> ExportFiles:
    tree = loadable(optimizers_listing("indices and names", tree))
    items = entries(tree)
    found = layers(items)
    if not found:
        raise MismatchError(f"There is no Tutel layer to export: no path ends in experts.{FC1_WEIGHT}.")
    counts = {prefix: _count(prefix, layer) for prefix, layer in found.items()}
    kinds = {f"{prefix}experts.{key}": key for prefix, layer in found.items() for key in layer.tensors}
    is_merged = source is not None and source.format == "tutel" and (source.world_size or 1) > 1
    kinds |= _slots(items, kinds, is_merged)

    def archive(rank: int) -> TorchArchive:
        shares = {
            path: Entry(items[path].route, _RankExpertArray(path, items[path].value, kind, rank, world_size, legacy))
            for path, kind in kinds.items()
        }
        return TorchArchive(build(recounted(items | shares, dict.fromkeys(counts) if legacy else counts)), notes)

    def write(rank: int, file: BinaryIO, reader: SlabReader) -> None:
        archive(rank).write(file, reader)

    pattern = (_FILE if target.is_folder else target.path.name).replace("{size}", str(world_size))
    writers = {pattern.replace("{rank}", str(rank)): partial(write, rank) for rank in range(world_size)}
    return ExportFiles(writers, archive(0).nbytes * world_size)


class _RankExpertArray(LazyArray):
    """One rank's tensor, from the whole one. Its padding is zeros."""

    def __init__(self, path: str, whole: LazyArray, kind: str, rank: int, world_size: int, legacy: bool) -> None:
        shape = _whole_shape(kind, whole)
        with at_path(path):
            self.shape = local_shape(kind, shape, world_size, legacy=legacy)
        self.dtype_name, self.inputs = whole.dtype_name, (whole,)
        self._box = local_box(kind, shape, rank, world_size)

    def fill(self, box: Box, out: Bits) -> None:
        whole, rank = self.inputs[0], len(self._box.start)
        if self.ndim > rank:
            box, out = Box(box.start[::2], box.stop[::2]), out[:, 0]
        wanted = box.shift(self._box.start)
        part = wanted.intersect(self._box)
        if part != wanted:
            out[...] = 0
        if part is not None:
            out = out[part.within(wanted).slices]
            if whole.ndim > rank:
                part, out = Box((part.start[0], 0, part.start[1]), (part.stop[0], 1, part.stop[1])), out[:, None]
            whole.fill(part, out)

    def identity(self) -> Hashable:
        return self.inputs[0].identity(), self._box


def _whole_shape(kind: str, array: LazyArray) -> Shape:
    """The shape in current Tutel. A legacy bias has a middle dimension of 1."""
    return array.shape[::2] if kind.endswith("bias") and array.ndim == 3 and array.shape[1] == 1 else array.shape


def _count(prefix: str, layer: TutelLayer) -> int:
    """The number of a layer's experts, once they are shown to be whole."""
    shapes = {key: _whole_shape(key, array) for key, array in layer.tensors.items()}
    first, second = shapes.get(FC1_WEIGHT, ()), shapes.get(FC2_WEIGHT, ())
    fits = len(first) == len(second) == 3 and first[:2] == second[:2]
    fits = fits and all(s == (second[::2] if k == FC2_BIAS else first[:2]) for k, s in shapes.items() if "bias" in k)
    if not fits or layer.counts - {first[0]}:
        have = listed(f"{key} {described(array)}" for key, array in layer.tensors.items()) or "no tensors"
        raise MismatchError(
            f"{shown(prefix + 'experts')} does not hold whole experts: it has {have}"
            + (f", in a layer of {max(layer.counts)} experts." if layer.counts else ".")
            + " If this is one rank's file, export from the folder or pattern of all of them."
        )
    return first[0]


def _slots(items: dict[str, Entry], kinds: dict[str, str], is_merged: bool) -> dict[str, str]:
    """The paths of the optimizer slots that are divided as an expert tensor is, and that tensor's key."""
    by_shape: dict[Shape, set[str]] = defaultdict(set)
    for path, kind in kinds.items():
        by_shape[items[path].value.shape].add(kind)
    slots, other_shapes = slot_members(items)
    found: dict[str, str] = {}
    for path, (_, name) in slots.items():
        array = items[path].value
        fitting = by_shape[array.shape]
        if named := EXPERT.fullmatch(name):
            if named[2] not in fitting:
                raise _undivided(path, "is not shaped like its expert tensor")
            found[path] = named[2]
        elif name.isdigit() and fitting:
            if array.shape not in other_shapes:
                found[path] = min(fitting)  # Expert tensors of one shape divide alike.
            elif not is_merged:
                raise _undivided(path, "has no name, and a shape that fits both an expert tensor and another")
            elif isinstance(array, MergedExpertArray):
                found[path] = array.expert
    return found


def _undivided(path: str, reason: str) -> UnsupportedLeafError:
    return UnsupportedLeafError(
        f"{shown(path)} {reason}, so it cannot be divided between ranks. Leave the optimizer out, with at= or "
        "treeckpt.transforms.drop. One without names can also be exported straight from its rank files, or "
        "restored into a live one first."
    )
