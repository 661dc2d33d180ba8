"""What the view of a tree or a checkpoint says of the whole: its totals, and which rank has what."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from treeckpt.folding import numbered
from treeckpt.inspection.formatting import count_text, counted, printable, size_text, value_text
from treeckpt.inspection.outline import Unsaveable, ties
from treeckpt.inspection.placement import RankedBoxes, sharding_text, written
from treeckpt.tree.checkpoint import Checkpoint, leaves_by_path
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.optimizer_state import optimizers_in
from treeckpt.tree.paths import Deferred, is_under
from treeckpt.tree.viewed import Viewed

_MOST_RANKS_LOADED, _MOST_TIES_NAMED = 64, 4
_NOT_WEIGHTS = re.compile(r"(^|\.)(optim(izers?(_\w+)?)?|rng(_states?)?)\.|\.exp_avg(_sq)?$")


class TreeSummary(Viewed):
    """Totals over the leaves of any tree. Tied arrays count once.

    Attributes:
        modules: The paths that come from modules.
        objects: The path and the class of each live object.
        mesh_layouts: The paths of the DTensors that are sharded alike, under the boxes that the ranks hold.
    """

    def __init__(
        self,
        leaves: Mapping[str, Any],
        modules: Sequence[str] = (),
        objects: Sequence[tuple[str, str]] = (),
        mesh_layouts: Mapping[RankedBoxes, list[str]] | None = None,
    ) -> None:
        self.leaves, self.modules, self.objects, self.mesh_layouts = leaves, modules, objects, mesh_layouts or {}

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
        if self.modules:
            paths = [path for path in arrays if any(is_under(path, module or None) for module in self.modules)]
        else:
            states = tuple(optimizer.state_prefix for optimizer in optimizers_in(self.leaves, empty=True))
            paths = [path for path in arrays if not path.startswith(states) and not _NOT_WEIGHTS.search(path)]
        return sum({arrays[path].identity(): math.prod(arrays[path].shape) for path in paths}.values())

    @cached_property
    def by_layout(self) -> dict[RankedBoxes, list[str]]:
        """The paths of the arrays that were written alike."""
        known: dict[int, list[str]] = {}
        groups: dict[RankedBoxes, list[str]] = {}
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

    @property
    def title(self) -> str:
        return next((f"Tree of {name}" for path, name in self.objects if not path), "Tree")

    def facts(self) -> dict[str, str]:
        devices: Counter[str] = Counter()
        for array in self.arrays.values():
            if array.device is not None:
                devices[str(array.device)] += sum(box.size for box in array.local_boxes()) * array.itemsize
        is_sharded = any(array.held is not None for array in self.arrays.values())
        refused = sum(isinstance(leaf, Unsaveable) for leaf in self.leaves.values())
        facts = {
            "size": size_text(self.nbytes),
            "parameters": count_text(self.parameters),
            "leaves": f"{len(self.leaves):,}",
            "dtypes": _sizes(self.dtypes),
            "on this rank" if is_sharded else "devices": _sizes(dict(devices.most_common())),
            "cannot be saved": counted(refused, "leaf", "leaves") if refused else "",
        }
        return {name: fact for name, fact in facts.items() if fact}

    def notes(self, most: int | None = None) -> tuple[str, list[tuple[str, str]]]:
        """A heading, and the first `most` names and values that stand under it."""
        inner = [(printable(path, 80), printable(name, 80)) for path, name in self.objects if path]
        return "objects", _with_the_rest_counted(inner[:most], len(inner))


class CheckpointSummary(TreeSummary):
    """The totals of a checkpoint, with what it says of itself."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Loading per-rank values opens every rank's index, so those of a wide job are left `Deferred`.
        is_wide = (checkpoint.world_size or 1) > _MOST_RANKS_LOADED
        super().__init__(leaves_by_path(checkpoint._stored) if is_wide else checkpoint._leaves, checkpoint._modules)
        self.checkpoint = checkpoint

    @property
    def title(self) -> str:
        return f"Checkpoint {printable(self.checkpoint.path)}"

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
            "dtypes": _sizes(self.dtypes),
            "holds only": checkpoint._part or "",
            "also holds": printable(str(checkpoint._left_out or ""), 300),
        }
        return {name: fact for name, fact in facts.items() if fact}

    def notes(self, most: int | None = None) -> tuple[str, list[tuple[str, str]]]:
        metadata = self.checkpoint.metadata
        if not isinstance(metadata, Mapping):
            return "metadata", [] if metadata is None else [("", value_text(metadata))]
        items = [(printable(str(key), 80), value_text(value)) for key, value in list(metadata.items())[:most]]
        return "metadata", _with_the_rest_counted(items, len(metadata))

    def totals(self) -> dict[str, Any]:
        """The figures as plain data, for JSON."""
        checkpoint = self.checkpoint
        return {
            "path": checkpoint.path,
            "format": checkpoint.format,
            "nbytes": self.nbytes,
            "parameters": self.parameters,
            "leaves": len(self.leaves),
            "dtypes": self.dtypes,
            "world_size": checkpoint.world_size,
            "time": checkpoint.time.isoformat() if checkpoint.time else None,
            "metadata": checkpoint.metadata,
        } | ({} if checkpoint._part is None else {"part": checkpoint._part})


def _sizes(nbytes_by_name: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in nbytes_by_name.items())


def _with_the_rest_counted(items: list[tuple[str, str]], count: int) -> list[tuple[str, str]]:
    return [*items, ("", f"and {count - len(items):,} more")] if count > len(items) else items


def array_title(paths: Sequence[str], dtype_and_shape: str) -> str:
    """The title of an array's view. A tied array is one object under several paths, so it has them all."""
    names = " = ".join(printable(path) for path in paths[:_MOST_TIES_NAMED])
    return f"{names}  {dtype_and_shape}" if names else dtype_and_shape


def leaf_facts(array: LazyArray) -> dict[str, str]:
    ranks = {rank for _, rank in written(array)}
    facts = {
        "size": size_text(array.nbytes),
        "elements": f"{math.prod(array.shape):,}",
        "written by": numbered("rank", ranks) if ranks else "",
        "differs between": counted(len(array.by_rank.load), "rank") if array.by_rank else "",
        "device": str(array.device or ""),
        "sharding": sharding_text(array),
        "zarr array": printable(array.zarr_path or ""),
    }
    return {name: fact for name, fact in facts.items() if fact}
