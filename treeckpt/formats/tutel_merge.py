"""Finds Tutel's layers in the trees of its ranks, and merges those into one tree with whole experts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from treeckpt.errors import UnsupportedLeafError, listed, shown
from treeckpt.formats.arrays import Piece, PiecewiseArray
from treeckpt.formats.exports.optimizers import state_dict_routes
from treeckpt.formats.files import damaged, mixed, unsupported
from treeckpt.formats.rank_files import PerFile, collapsed, columns
from treeckpt.formats.tutel_layout import (
    COUNT,
    EXPERT_TENSORS,
    FC1_WEIGHT,
    FC2_BIAS,
    FC2_WEIGHT,
    local_box,
    local_shape,
)
from treeckpt.layout.box import Shape
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.memory import TensorArray
from treeckpt.tree.optimizer_state import OptimizerState
from treeckpt.tree.paths import ByRank, Entry, bare, build, join, path_of

# In each, the first group is the prefix of the layer.
EXPERT = re.compile(rf"(|.*\.)experts\.({'|'.join(EXPERT_TENSORS)})", re.DOTALL)
COUNTED = re.compile(rf"(|.*\.)(gates\.\d+\.wg\.weight|gates\.\d+\.sim_matrix|{COUNT})", re.DOTALL)
"""The leaves that show how many experts a layer has."""
# Outside the experts, leaves of these names are the same on all ranks of one save.
_SHARED = {"weight", "bias", "lr", "epoch", "step", "global_step", "global_steps", "iteration", "last_epoch"}
_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
_MOST_SLICES = 100_000


class TutelLayer(NamedTuple):
    tensors: dict[str, Any]
    """By their keys below `experts`."""
    counts: set[int]
    """The numbers of experts that its count and its gates state."""


def layers(items: dict[str, Entry]) -> dict[str, TutelLayer]:
    """The layers by the prefix of their paths."""
    found: dict[str, TutelLayer] = {}
    for path, (_, value) in items.items():
        match = EXPERT.fullmatch(path) or COUNTED.fullmatch(path)
        # An optimizer's groups may list the same names, with no array under them.
        if match and (isinstance(value, LazyArray) or match[2] == COUNT):
            counts = found.setdefault(match[1], TutelLayer({}, set())).counts
            if match[2] == COUNT:
                counts.add(int(value.read() if isinstance(value, LazyArray) else value))
            elif match.re is COUNTED:
                counts.add(value.shape[0 if path.endswith("weight") else -1])
    for prefix, (tensors, _) in found.items():
        above = f"{prefix}experts."
        tensors |= {path.removeprefix(above): value for path, (_, value) in items.items() if path.startswith(above)}
        if others := [above + key for key in tensors if key not in EXPERT_TENSORS]:
            raise UnsupportedLeafError(
                f"Only Tutel's `ffn` experts can be merged or divided, and not llama_ffn or custom ones: "
                f"{listed(others)}. Each rank's file opens by itself."
            )
    return found


def recounted(items: dict[str, Entry], counts: Mapping[str, int | None]) -> Iterator[Entry]:
    """The entries with each layer's count just before its experts, or with none where that is `None`."""
    left = dict(counts)
    for path, (route, value) in items.items():
        match = EXPERT.fullmatch(path)
        count = left.pop(match[1], None) if match else None
        if count:
            # It goes in the dict that has `experts`, or the dotted key with it.
            depth = next(n for n in reversed(range(len(route))) if EXPERT.fullmatch(path_of(route[n:])))
            key = path_of(route[depth:]).rpartition("experts.")[0] + COUNT
            yield Entry((*route[:depth], (dict, key)), TensorArray.of(torch.tensor(count, device="cpu")))
        if not (path.endswith(COUNT) and path.removesuffix(COUNT) in counts):
            yield Entry(route, value)


def slot_members(items: dict[str, Entry]) -> tuple[dict[str, tuple[OptimizerState, str]], set[Shape]]:
    """The optimizer and the member's label of each slot that has a shape, by the slot's path.

    A slot with only an index is known by its shape, so this also gives those of the parameters that are no experts.
    """
    shapes = {path: value.shape for path, (_, value) in items.items() if isinstance(value, LazyArray)}
    optimizers = [optimizer for optimizer in state_dict_routes(items) if optimizer.members]
    slots = {
        path: (optimizer, optimizer.members[name].label)
        for optimizer in optimizers
        for path, name in optimizer.member_at.items()
        if shapes.get(path)
    }
    inside = tuple(join(optimizer.path, "") for optimizer in optimizers)
    return slots, {shapes[path] for path in shapes if not path.startswith(inside) and not EXPERT.fullmatch(path)}


class _ExpertTensor(NamedTuple):
    """One of a layer's expert tensors."""

    key: str
    whole: Shape


class MergedExpertArray(PiecewiseArray):
    expert: str
    """The key of the expert tensor that it is laid out as. An export needs that for a slot with only an index."""


def merge(trees: list[Any], name_of: Callable[[int], str]) -> Any:
    """`name_of` gives the file of any rank, also of one that is not there."""
    return _RankMerger(trees, name_of).tree()


class _RankMerger:
    def __init__(self, trees: list[Any], name_of: Callable[[int], str]) -> None:
        self._name_of, self._size = name_of, len(trees)
        self._files = [name_of(rank) for rank in range(self._size)]
        self._columns = columns(trees)
        self._firsts = {path: entry for path, (entry, _) in self._columns.items()}
        self._experts: dict[str, _ExpertTensor] = {}

    def tree(self) -> Any:
        counts = {prefix: self._add_layer(prefix, layer) for prefix, layer in layers(self._firsts).items()}
        self._add_slots()
        merged = {path: Entry(route, self._value(path)) for path, (route, _) in self._firsts.items()}
        return build(recounted(merged, counts))

    def _value(self, path: str) -> Any:
        last, values = path.rpartition(".")[2], self._columns[path][1]
        if path in self._experts:
            return self._whole(path, self._experts[path])
        if last in _STATISTICS:
            return self._on_all(path).first
        if COUNTED.fullmatch(path) or (last in _SHARED and len(values) == self._size):
            return self._on_all(path).agreed(path)
        return collapsed(values, self._size)

    def _on_all(self, path: str) -> PerFile:
        values = self._columns[path][1]
        if lacking := [file for rank, file in enumerate(self._files) if rank not in values]:
            raise mixed(self._files[min(values)], lacking[0], f"whether they have {shown(path)}")
        return PerFile(zip(self._files, values.values(), strict=True))

    def _alike(self, path: str) -> PerFile:
        self._on_all(path).map(described).agreed(f"the shape or dtype of {path}")
        return self._on_all(path)

    def _add_layer(self, prefix: str, layer: TutelLayer) -> int:
        """Note the whole shapes of a layer's tensors, and return the number of its experts."""
        local = layer.tensors
        if absent := [key for key in (FC1_WEIGHT, FC2_WEIGHT) if key not in local]:
            raise damaged(self._files[0], f"has a Tutel layer without {shown(f'{prefix}experts.{absent[0]}')}.")
        for key in local:
            path = f"{prefix}experts.{key}"
            first, *others = self._alike(path).values()
            # Only a frozen bias, which is zero, is the same on all ranks when Swin saves it once.
            if others and first is others[0] and key != FC2_BIAS:
                raise damaged(self._files[0], f"lacks {shown(path)}: it was frozen, so only rank 0's part was saved.")
        experts, slices = self._division(f"layer {shown(prefix.removesuffix('.'))}", layer)
        hidden, output = local[FC1_WEIGHT].shape[1] * slices, local[FC2_WEIGHT].shape[2]
        for key, array in local.items():
            tail = (array.shape[2],) if key in (FC1_WEIGHT, FC2_WEIGHT) else ()
            whole = (experts, output if key == FC2_BIAS else hidden, *tail)
            self._experts[f"{prefix}experts.{key}"] = _ExpertTensor(key, whole)
        return experts

    def _division(self, where: str, layer: TutelLayer) -> tuple[int, int]:
        """How many experts there are, and in how many slices each, given that the files must hold them all."""
        local, stated = layer
        held, output = local[FC1_WEIGHT].shape[0], local[FC2_WEIGHT].shape[2]
        width = local[FC2_BIAS].shape[-1] if FC2_BIAS in local else None
        most = 1 if held > 1 else max(self._size, min(output, _MOST_SLICES))
        options = [slices for slices in range(1, most + 1) if width in (None, -(-output // slices))]
        fits = [(held * self._size // slices, slices) for slices in options if self._size % slices == 0]
        fits = [fit for fit in fits if stated <= {fit[0]}]
        if len(fits) == 1:
            return fits[0]
        if len(stated) != 1 or not options:
            raise damaged(self._files[0], f"does not show how many experts {where} has.")
        sizes = [max(stated) * slices // held for slices in options]
        needed = next((size for size in sizes if size > self._size), sizes[-1])
        about = f"{where} has {max(stated)} experts, laid out for {needed} ranks"
        if needed <= self._size:
            raise damaged(
                self._name_of(needed),
                f"is one file too many: {about}. It is from another run, or the experts were repeated on several "
                "groups of ranks. Keep the files of the first group only.",
            )
        if self._name_of(0) == self._name_of(1):
            raise damaged(
                self._files[0],
                f"holds only one rank's experts: {about}. It is not a merged checkpoint, and the other ranks' "
                "experts cannot be recovered from it. Swin-MoE writes such a file with SAVE_MASTER.",
            )
        raise damaged(self._name_of(self._size), f"is missing: {about}, and there are files for {self._size}.")

    def _add_slots(self) -> None:
        """Find the optimizer's slots of expert tensors. One that has only an index is known by its shape."""
        by_shape: dict[Shape, dict[str, _ExpertTensor]] = defaultdict(dict)
        for path, expert in self._experts.items():
            by_shape[self._firsts[path].value.shape][f".{bare(path)}"] = expert
        slots, other_shapes = slot_members(self._firsts)
        unnamed: dict[tuple[str | None, Shape], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, (optimizer, name) in slots.items():
            shape = self._firsts[path].value.shape
            if shape in by_shape and name.isdigit():
                unnamed[optimizer.path, shape][int(name)].append(path)
            # The model and the optimizer may have different prefixes.
            elif owners := [one for key, one in by_shape.get(shape, {}).items() if key.endswith(f".{bare(name)}")]:
                self._experts[path] = owners[0]
        for (_, shape), by_index in unnamed.items():
            # Where other parameters have this shape too, theirs are the slots that all ranks share.
            ours = [paths for _, paths in sorted(by_index.items()) if shape not in other_shapes or self._differs(paths)]
            owners = list(by_shape[shape].values())
            if len({owner.whole for owner in owners}) == 1:
                owners = owners[:1] * len(ours)
            if ours and len(owners) != len(ours):
                kind = f"a Tutel checkpoint in which {shown(ours[0][0])} could belong to several expert tensors"
                raise unsupported(self._files[0], kind, "Save the rank files again without the optimizer.")
            self._experts |= {path: owner for paths, owner in zip(ours, owners, strict=False) for path in paths}

    def _differs(self, paths: list[str]) -> bool:
        return any(isinstance(collapsed(self._columns[path][1], self._size), ByRank) for path in paths)

    def _whole(self, path: str, expert: _ExpertTensor) -> MergedExpertArray:
        pieces, values = [], self._alike(path)
        for rank, (file, local) in enumerate(values.items()):
            box = local_box(expert.key, expert.whole, rank, self._size)
            dims = [0, 2] if local.ndim == 3 > len(expert.whole) and local.shape[1] == 1 else range(local.ndim)
            shape, strides = (tuple(sizes[dim] for dim in dims) for sizes in (local.shape, local.strides))
            if shape != local_shape(expert.key, expert.whole, self._size):
                raise damaged(file, f"has a {described(local)} at {shown(path)}, which fits no layer.")
            if box.size:
                pieces.append(Piece(box, local.view(box.shape, strides), rank))
        merged = MergedExpertArray(expert.whole, values.first.dtype_name, pieces.__iter__)
        merged.expert = expert.key
        return merged
