"""Opens a native checkpoint as a tree of lazy arrays."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from treeckpt.errors import CheckpointChangedError, CheckpointError, CorruptCheckpointError, shown
from treeckpt.layout.box import Box, cover_fault
from treeckpt.layout.chunks import Layout
from treeckpt.storage import Storage, StorageError
from treeckpt.store.blocks import BlockReader
from treeckpt.store.cache import ChunkCache
from treeckpt.store.manifest import (
    MANIFEST,
    MAX_BYTES,
    ArrayRecord,
    BlockRecord,
    Manifest,
    RankIndex,
    decode_tree,
    index_key,
    pack_folder,
    parsing,
)
from treeckpt.store.parts import AbsentArray, only_a_part, part_in
from treeckpt.store.replicas import Replica
from treeckpt.store.zarr import Pack, ZarrArray
from treeckpt.tree.bits import Bits, digest, empty_bits
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray, RankValues
from treeckpt.tree.paths import ByRank, Deferred

logger = logging.getLogger("treeckpt")
T = TypeVar("T")


class Reader:
    """One committed manifest, and the indexes of it that have been needed so far."""

    def __init__(self, storage: Storage, data: bytes, *, direct: bool = True) -> None:
        self.storage = storage
        self.manifest = Manifest.parse(data, storage.name(MANIFEST))
        self.part = part_in(storage, self.manifest)
        self._data, self._direct = data, direct
        self.blocks = BlockReader(storage, raw=direct and self.manifest.compression is None)
        self.arrays: dict[tuple[int | None, int], StoredArray] = {}
        """Each array met so far, by the rank that owns it (if one does) and its number."""
        self.loaders: list[Callable[[], Any]] = []
        """A function for each per-rank value, which loads it."""
        self._indexes: dict[int, RankIndex] = {}
        self._packs: dict[int, Pack] = {}
        self._loading = ChunkCache(0)
        self._covered: set[Layout] = set()

    def checkpoint(self) -> Checkpoint:
        manifest = self.manifest
        with parsing(self.storage.name(MANIFEST)):
            return Checkpoint(
                path=self.storage.path,
                format="treeckpt",
                _stored=decode_tree(manifest.tree, self._resolve),
                metadata=decode_tree(manifest.metadata, self._resolve),
                world_size=len(manifest.indexes),
                time=manifest.time,
                _modules=tuple(manifest.modules),
                _notes=manifest.notes,
                _part=None if self.part is None else str(self.part),
            )

    def holds(self, rank: int) -> bool:
        """Whether the folder is meant to have a rank's files."""
        return self.part is None or rank in self.part.ranks

    @cached_property
    def spare(self) -> Reader | None:
        """A reader of further copies of the files, for those that turn out to be damaged."""
        storage = self.storage.next_copy()
        return None if storage is None else Reader(storage, self._data, direct=self._direct)

    def index(self, rank: int) -> RankIndex:
        if rank not in self._indexes:
            self._indexes[rank] = self._loading.get(rank, 0, self._read_index, rank)
        return self._indexes[rank]

    def pack(self, rank: int) -> Pack:
        if rank not in self._packs:
            folder = pack_folder(self.manifest.attempt, rank)
            self._packs[rank] = Pack(self.storage, folder, self.index(rank).pack, self.manifest.compression)
        return self._packs[rank]

    def check_cover(self, layout: Layout) -> None:
        """A gap between the blocks would otherwise come back as whatever the buffer held."""
        if layout not in self._covered:
            if fault := cover_fault(layout.shape, layout.boxes):
                name = self.storage.name(MANIFEST)
                raise CorruptCheckpointError(f"{name} is damaged: {fault[1]} blocks hold index {fault[0]}.")
            self._covered.add(layout)

    def explain(self, path: str, error: CheckpointError) -> CheckpointError:
        """The error for a failed read of a leaf. Files also vanish when a newer save replaces them."""
        with contextlib.suppress(StorageError):
            if self.manifest.attempt.encode() not in (self.storage.read(MANIFEST) or b""):
                return CheckpointChangedError(
                    f"{self.storage.path} was replaced or deleted after it was opened, so {shown(path)} "
                    "cannot be read. Open it again."
                )
        return type(error)(f"Cannot read {shown(path)}: {error}")

    def _read_index(self, rank: int) -> RankIndex:
        if not self.holds(rank):
            raise only_a_part(self.storage.path, self.part, f"it lacks what rank {rank} wrote")
        try:
            return self._parse_index(rank)
        except (CorruptCheckpointError, StorageError) as error:
            return self.from_spare(error, lambda spare: spare.index(rank))

    def from_spare(self, error: CheckpointError, read: Callable[[Reader], T]) -> T:
        """After a read has failed, try it on the next copy. If there is none, this raises the error."""
        if self.spare is None:
            raise error
        logger.warning("Trying another copy. %s", error)
        return read(self.spare)

    def _parse_index(self, rank: int) -> RankIndex:
        key = index_key(self.manifest.attempt, rank)
        with parsing(self.storage.name(key)):
            data = self.storage.read_whole(key, MAX_BYTES)
            if data is None:
                raise CorruptCheckpointError(f"{self.storage.name(key)} is missing.")
            if digest(data) != self.manifest.indexes[rank]:
                raise ValueError("its contents do not match its digest")
            return RankIndex.parse(data, len(self.manifest.indexes))

    def _resolve(self, tag: str, content: Any, path: str, owner: int | None = None) -> Any:
        if tag == "array":
            array = self.arrays.get((owner, content))
            if array is None:
                shared = self.manifest.arrays
                record = shared[content] if owner is None else self.index(owner).arrays[content - len(shared)]
                array = self.arrays[owner, content] = StoredArray(self, content, record, path)
            return array
        if tag == "replicas":
            return self._with_replicas(path, *content)
        node, table, buffer_of = content
        writers = self.manifest.keys[table]
        loaders = {key: partial(self._load, node, key, rank, path) for key, rank in writers.items()}
        self.loaders += loaders.values()
        if not buffer_of:
            return ByRank({key: Deferred(load) for key, load in loaders.items()})
        first = copy.copy(loaders[min(loaders)]())
        if isinstance(first, AbsentArray):  # Another rank's value at least shows the buffer's shape.
            for other in [loaders[key]() for key, rank in writers.items() if self.holds(rank)][:1]:
                first.shape, first.dtype_name = other.shape, other.dtype_name
        first.by_rank = RankValues(int(buffer_of), loaders)
        return first

    def _with_replicas(self, path: str, number: int, node: int, table: int) -> LazyArray:
        """The first replica of an array, which knows how to load each rank's that differs from it."""
        first = self._resolve("array", number, path)

        def load(key: int, rank: int) -> LazyArray:
            if not self.holds(rank):
                return AbsentArray(self.storage.path, self.part, rank, first.shape, first.dtype_name)
            with parsing(self.storage.name(index_key(self.manifest.attempt, rank))):
                return Replica(first, self._load(node, key, rank, path))

        loaders: dict[int, Any] = {key: partial(load, key, rank) for key, rank in self.manifest.keys[table].items()}
        self.loaders += loaders.values()
        array: LazyArray = copy.copy(first)
        array.by_rank = RankValues(len(self.manifest.indexes), {0: lambda: first} | loaders)
        return array

    def _load(self, node: int, key: Any, rank: int, path: str) -> Any:
        """One rank's value."""
        if not self.holds(rank):
            return AbsentArray(self.storage.path, self.part, rank)
        try:
            with parsing(self.storage.name(index_key(self.manifest.attempt, rank))):
                resolve = partial(self._resolve, owner=rank)
                own_path, depth = (f"{path}.{key}", 2) if path else (str(key), 1)
                return decode_tree(self.index(rank).values[node, key], resolve, own_path, depth)
        except (CorruptCheckpointError, StorageError) as error:
            raise self.explain(path, error) from error


class StoredArray(LazyArray):
    """An array in a native checkpoint."""

    zarr: ZarrArray | None = None
    """Its own zarr array, unless it is packed."""

    def __init__(self, reader: Reader, number: int, record: ArrayRecord, path: str) -> None:
        self.dtype_name, self.numpy, self.layout, folder = record
        self.shape, self.path = self.layout.shape, path
        self._reader, self._number, self._stored_as = reader, number, record
        if self.layout.chunk is not None:
            storage, key = reader.storage, f"{reader.manifest.attempt}/{folder}"
            compression, self.zarr_path = reader.manifest.compression, storage.name(key)
            self.zarr = ZarrArray(storage, key, self.shape, self.layout.chunk, self.dtype_name, compression)

    def blocks(self, box: Box) -> Iterator[Box]:
        return (part for _, part in self._touching(box))

    def fill(self, box: Box, out: Bits) -> None:
        try:
            if self.layout.boxes == (box,) and out.flags.c_contiguous:  # Most small leaves are read like this.
                return self._read_block(0, out)
            for number, part in self._touching(box):
                self._fill_from(number, part, out if part == box else out[part.within(box).slices])
        except (CorruptCheckpointError, StorageError) as error:
            raise self._reader.explain(self.path, error) from error

    def digests(self) -> Mapping[Box, str]:
        try:
            return {box: self._record(number)[0] for number, box in enumerate(self.layout.boxes)}
        except (CorruptCheckpointError, StorageError) as error:
            raise self._reader.explain(self.path, error) from error

    def seal(self) -> Hashable:
        """Equal indexes have equal digests for the array of this number, so neither need be opened."""
        indexes = self._reader.manifest.indexes
        return self._number, self.layout.boxes, tuple([indexes[writer] for writer in self.layout.writers])

    def _touching(self, box: Box) -> list[tuple[int, Box]]:
        self._reader.check_cover(self.layout)
        return self.layout.touching(box)

    def _fill_from(self, number: int, part: Box, out: Bits) -> None:
        block, reader = self.layout.boxes[number], self._reader
        if part == block:
            if out.flags.c_contiguous:
                return self._read_block(number, out)
            return np.copyto(out, self._new(number))
        start = part.run_in(block)
        if start is not None and out.flags.c_contiguous and reader.blocks.is_raw(self.zarr, block):
            return self._read_block(number, out, start * self.itemsize)
        key, nbytes = (self.layout, self._number, number), block.size * self.itemsize
        np.copyto(out, reader.blocks.cache.get(key, nbytes, self._new, number)[part.within(block).slices])

    def _new(self, number: int) -> Bits:
        out = empty_bits(self.layout.boxes[number].shape, self.dtype_name)
        self._read_block(number, out)
        return out

    def _read_block(self, number: int, out: Bits, start: int | None = None) -> None:
        """Read a whole block, or the bytes of a raw one from `start` on."""
        try:
            self._read_own_copy(number, out, start)
        except (CorruptCheckpointError, StorageError) as error:
            self._reader.from_spare(error, lambda spare: self._through(spare)._read_block(number, out, start))

    def _through(self, reader: Reader) -> StoredArray:
        return StoredArray(reader, self._number, self._stored_as, self.path)

    def _read_own_copy(self, number: int, out: Bits, start: int | None) -> None:
        reader, block, record = self._reader, self.layout.boxes[number], self._record(number)
        if self.zarr is None:
            size = out.nbytes if start is None else block.size * self.itemsize
            reader.blocks.read_packed(reader.pack(self.layout.writers[number]), size, record, out, start or 0)
        else:
            reader.blocks.read_chunk(self.zarr, block, record[0], out, start or 0)

    def _record(self, number: int) -> BlockRecord:
        writer = self.layout.writers[number]
        record = self._reader.index(writer).blocks.get((self._number, number))
        if record is None:
            name = self._reader.storage.name(index_key(self._reader.manifest.attempt, writer))
            raise CorruptCheckpointError(f"{name} is damaged: it lacks a block.")
        return record
