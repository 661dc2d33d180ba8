"""Finds the files of an earlier checkpoint that a save can hard-link instead of writing."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from treeckpt.errors import CheckpointError
from treeckpt.layout.box import Box
from treeckpt.storage import Storage, storage_at
from treeckpt.store.commit import read_manifest
from treeckpt.store.manifest import MANIFEST, block_digest, parsing
from treeckpt.store.reader import Reader, StoredArray
from treeckpt.store.zarr import Pack, ZarrArray
from treeckpt.tree.bits import ITEMSIZE, empty_bits

# A rank's blocks are in its own index unless the tree or the job has changed. Reading every index on
# every rank would grow as ranks squared.
_MOST_INDEXES = 16


class PackChunk(NamedTuple):
    """A chunk of one of the base's packs, and the digest of the block at each offset."""

    pack: Pack
    number: int
    digests: dict[int, str]

    @property
    def nbytes(self) -> int:
        return self.pack.sizes[self.number]

    @property
    def path(self) -> str:
        return self.pack.storage.name(self.pack.key(self.number))

    def is_sound(self, sizes: Mapping[str, int]) -> bool:
        """Whether the file is whole, and right in each block that `sizes` has the digest of."""
        wanted = [(offset, expected) for offset, expected in self.digests.items() if expected in sizes]
        storage, key = self.pack.storage, self.pack.key(self.number)
        try:
            if self.pack.compression is not None:
                data = self.pack.read(self.number)
                return all(block_digest(data[at : at + sizes[expected]]) == expected for at, expected in wanted)
            # The chunks of a wide job are large, so this reads one block at a time.
            buffer = empty_bits((max((sizes[expected] for _, expected in wanted), default=0),), "uint8").data
            with storage.opened(key) as read_into:
                for at, expected in wanted:
                    if not read_into(block := buffer[: sizes[expected]], at) or block_digest(block) != expected:
                        return False
            status = storage.stat(key)
        except CheckpointError:
            return False
        return status is not None and status.size == self.nbytes


class BaseCheckpoint:
    """The blocks of a checkpoint by digest. Whatever is wrong with it only makes it offer less."""

    def __init__(self, base: Storage, target: Storage, rank: int) -> None:
        self.packed: list[PackChunk] = []
        self._chunks: dict[Hashable, tuple[ZarrArray, Box]] = {}
        if not target.can_link(base):
            return
        base = storage_at(base.path, dataclasses.replace(base.options, verify=True))
        try:
            self._reader = Reader(base, read_manifest(base))
        except CheckpointError:
            return
        if self._reader.manifest.compression == target.options.compression:
            size = len(self._reader.manifest.indexes)
            for step in range(min(size, _MOST_INDEXES)):
                with contextlib.suppress(CheckpointError), parsing(base.name(MANIFEST)):
                    self._add_index((rank + step) % size)

    def sound_chunk(self, array: ZarrArray, box: Box, expected: str) -> str | None:
        """The path of a file that has just been read, and is what this chunk of `array` would be."""
        found = self._chunks.get(_chunk_identity(array, box, expected))
        if found is None:
            return None
        stored, box = found
        storage, key = stored.storage, stored.key(box)
        try:
            # A direct read stops at the end of the block, and zarr readers need the padding too.
            status, padded = storage.stat(key), math.prod(stored.chunk) * ITEMSIZE[stored.dtype]
            if status is None or (stored.compression is None and status.size != padded):
                return None
            self._reader.blocks.read_chunk(stored, box, expected, empty_bits(box.shape, stored.dtype))
        except CheckpointError:
            return None
        return storage.name(key)

    def mostly_wanted(self, sizes: Mapping[str, int]) -> Iterator[PackChunk]:
        """The pack chunks that are at least half blocks of these digests, so that waste stays bounded."""
        seen: set[str] = set()
        for chunk in self.packed:
            wanted = [found for found in chunk.digests.values() if found in sizes]
            if 2 * sum(sizes[found] for found in wanted) >= chunk.nbytes and not seen.issuperset(wanted):
                seen.update(wanted)
                yield chunk

    def _add_index(self, rank: int) -> None:
        reader, pack = self._reader, self._reader.pack(rank)
        chunks = [PackChunk(pack, number, {}) for number in range(len(pack.sizes))]
        for (number, block), (found, chunk, offset) in reader.index(rank).blocks.items():
            if chunk is not None:
                chunks[chunk].digests[offset] = found
                continue
            array = StoredArray(reader, number, reader.manifest.arrays[number], "")
            if array.zarr is not None:
                box = array.layout.boxes[block]
                self._chunks.setdefault(_chunk_identity(array.zarr, box, found), (array.zarr, box))
        self.packed += chunks


def _chunk_identity(array: ZarrArray, box: Box, found: str) -> Hashable:
    """What decides a chunk's file: the block's bytes, and the padding around them."""
    return found, box.shape, array.chunk
