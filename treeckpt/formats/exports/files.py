"""What an export consists of: where it goes, its files, and the arrays' bytes in the order that those need."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from treeckpt.errors import CheckpointExistsError, listed
from treeckpt.layout.box import Box
from treeckpt.layout.chunks import fit
from treeckpt.options import Options
from treeckpt.storage.object_store import ObjectStorage
from treeckpt.store.manifest import MANIFEST
from treeckpt.tree.bits import Bits, empty_bits
from treeckpt.tree.leaf import LazyArray, fill_tasks
from treeckpt.workers import run_tasks

Item = TypeVar("Item")
Slabs = Iterator[tuple[Box, Bits]]


class SlabReader:
    """Reads arrays for a writer, in bounded memory. `done` counts the bytes that have been handed out."""

    def __init__(self, options: Options, check: Callable[[], None]) -> None:
        self._options, self._check = options, check
        # The writer still holds part of one window while the next is read.
        self._window = max(options.max_inflight_bytes // 2, 1)
        self.done = 0

    def read(self, arrays: Sequence[LazyArray]) -> Iterator[Slabs]:
        """For each array, slabs whose bytes follow one another in row-major order. Use them up in turn."""
        boxes = [list(Box.whole(a.shape).tiles(fit(a.shape, a.itemsize, self._window))) for a in arrays]
        slabs = self._slabs([(array, box) for array, some in zip(arrays, boxes, strict=True) for box in some])
        return (itertools.islice(slabs, len(some)) for some in boxes)

    def _slabs(self, wanted: list[tuple[LazyArray, Box]]) -> Slabs:
        for batch in batches(wanted, [box.size * array.itemsize for array, box in wanted], self._window):
            slabs = [(array, box, empty_bits(box.shape, array.dtype_name)) for array, box in batch]
            run_tasks((task for slab in slabs for task in fill_tasks(*slab)), self._options, self._check)
            for _, box, bits in slabs:
                self.done += bits.nbytes
                yield box, bits
            del slabs  # The next window would otherwise be allocated beside this one.


def batches(items: Iterable[Item], sizes: Iterable[int], limit: int) -> list[list[Item]]:
    """The items in order, in batches whose sizes add up to at most `limit`. A larger item is a batch of its own."""
    found: list[list[Item]] = [[]]
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if found[-1] and total + size > limit:
            found.append([])
            total = 0
        found[-1].append(item)
        total += size
    return found


def raw(bits: Bits) -> memoryview:
    """A slab's bytes, in the same memory."""
    return bits.reshape(-1).view(np.uint8).data


FileWriter = Callable[[BinaryIO, SlabReader], None]
IndexWriter = Callable[[dict[str, str]], bytes]


@dataclass(frozen=True)
class ExportTarget:
    """The place of an export.

    Attributes:
        path: A folder, a file, or a pattern for files.
        is_folder: Whether `path` is the folder itself, and not a name within it.
        weights: A regular expression for the files in the folder that an export replaces.
        entries: Those among them from which a reader starts.
        beside_checkpoint: Whether the folder may hold a native checkpoint too, as that of a `TreeTrainer` does.
        bucket: The top of an object store, if `path` is a name within that and not a local path.
    """

    path: Path
    is_folder: bool
    weights: str
    entries: tuple[str, ...] = ()
    beside_checkpoint: bool = False
    bucket: ObjectStorage | None = None

    @staticmethod
    def file(path: Path) -> ExportTarget:
        return ExportTarget(path, False, re.escape(path.name))

    @property
    def folder(self) -> Path:
        return self.path if self.is_folder else self.path.parent

    @property
    def name(self) -> str:
        """The full path or URL."""
        return self.bucket.name(str(self.path).strip("/")) if self.bucket else str(self.path)

    def replaced_among(self, names: Iterable[str]) -> list[str]:
        """Those of the folder's names that are of an earlier export, entries first."""
        return sorted((n for n in sorted(names) if re.fullmatch(self.weights, n)), key=lambda n: n not in self.entries)

    def present(self) -> list[str]:
        """The files of an earlier export in a local folder."""
        return self.replaced_among(os.listdir(self.folder) if self.folder.is_dir() else [])

    def require_room(self, overwrite: bool) -> None:
        path = self.path
        if self.is_folder and path.exists() and not path.is_dir():
            raise CheckpointExistsError(f"{path} is a file, and this export is a folder. Choose another path.")
        if not self.is_folder and path.exists() and not path.is_file():
            raise CheckpointExistsError(f"{path} is no regular file, and this export is one. Choose another path.")
        if self.is_folder and not self.beside_checkpoint and (path / MANIFEST).exists():
            raise CheckpointExistsError(f"{path} holds a treeckpt checkpoint, which would hide the export.")
        if not overwrite and self.present():
            found = listed(self.present(), 3)
            raise CheckpointExistsError(f"{self.folder} holds {found}. Pass overwrite=True to replace it.")


@dataclass(frozen=True)
class ExportFiles:
    """What an export consists of.

    Attributes:
        nbytes: The bytes of arrays that the writers read.
        index: The name of a file that lists the others, and its content, given what each of them is called.
        companions: Small files that describe the weights, such as a config. They are in place before the weights are.
    """

    writers: Mapping[str, FileWriter]
    nbytes: int
    index: tuple[str, IndexWriter] | None = None
    companions: Mapping[str, bytes] = field(default_factory=dict)
