"""Writes one rank's blocks and its index."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from treeckpt.layout.box import Box
from treeckpt.options import Options
from treeckpt.storage import Storage, StorageError
from treeckpt.store.base import BaseCheckpoint, PackChunk
from treeckpt.store.manifest import (
    MAX_CHUNK_BYTES,
    ArrayRecord,
    BlockRecord,
    RankIndex,
    block_digest,
    index_key,
    pack_folder,
)
from treeckpt.store.zarr import Pack, ZarrArray
from treeckpt.tree.bits import ITEMSIZE, Bits, carrier, digest, zero_bits
from treeckpt.tree.leaf import SMALL_BYTES, LazyArray, fill_tasks
from treeckpt.tree.memory import BitsArray, TensorArray
from treeckpt.workers import Task, run_tasks

_ALIGNMENT = 16
_RANKS_PER_GROWTH, _MOST_GROWTH = 128, 8
_MOST_SERIAL_READS = 16


@dataclass(frozen=True)
class Share:
    """One rank's part in a save."""

    rank: int
    world_size: int
    shared: Sequence[ArrayRecord]
    """The arrays of the manifest."""
    own: list[ArrayRecord]
    """The arrays in `values`, numbered on from `shared`."""
    sources: Mapping[int, LazyArray]
    """What this rank holds of each array, by number."""
    values: dict[tuple[int, Any], Any]
    """Encoded per-rank values, by node number and key."""


_Block = tuple[tuple[int, int], LazyArray, Box, int]
"""The numbers of an array and of its block, the array, the block's box, and its size in bytes."""


class WriteReport(NamedTuple):
    index: str  # type: ignore[assignment]
    """The digest of the rank's index."""
    nbytes: int
    """The bytes of the blocks that were written, before compression."""


def write_share(
    storage: Storage,
    attempt: str,
    share: Share,
    check: Callable[[], None],
    base: Storage | None,
    is_awaited: Callable[[], bool],
) -> WriteReport:
    """Write a share durably. Files that `base` has already are hard-linked, where that is possible."""
    key = index_key(attempt, share.rank)
    storage.write(key, b"{}")  # Writes make a deleted folder anew, and only this file's absence shows the loss.
    earlier = None if base is None else BaseCheckpoint(base, storage, share.rank)
    writer = _ShareWriter(storage, attempt, share, earlier)
    run = partial(run_tasks, options=storage.options, check=check)

    def require_folder() -> None:
        if not storage.exists(key):
            raise StorageError(f"{storage.name(attempt)} was deleted during the save, which is dropped.")

    try:
        # Requests to a server mostly wait, so many at once take little from training.
        writer.write(partial(run, is_awaited=is_awaited) if storage.is_local else run)
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            require_folder()
        raise
    index = RankIndex(writer.records, writer.pack_sizes, share.own, share.values).dump()
    require_folder()
    storage.write(key, index)
    return WriteReport(digest(index), sum(writer.written))


def pack_chunk_bytes(options: Options, world_size: int) -> int:
    """The size that the chunks of packs aim for.

    A wide job packs nearly everything, so its chunks grow, to keep the count of files down. Compressed ones do not,
    since they can only be read whole.
    """
    if options.compression is not None:
        return options.chunk_bytes
    grown = options.chunk_bytes * min(world_size // _RANKS_PER_GROWTH, _MOST_GROWTH)
    return max(options.chunk_bytes, min(grown, options.max_inflight_bytes, MAX_CHUNK_BYTES // 2))


class _ShareWriter:
    def __init__(self, storage: Storage, attempt: str, share: Share, base: BaseCheckpoint | None) -> None:
        self._storage, self._attempt, self._share, self._base = storage, attempt, share, base
        self.records: dict[tuple[int, int], BlockRecord] = {}
        self.written: list[int] = []
        self._turn = threading.Lock()
        self.pack_sizes: list[int] = []
        self._pack = Pack(storage, pack_folder(attempt, share.rank), self.pack_sizes, storage.options.compression)

    def write(self, run: Callable[..., None]) -> None:
        rank, compression = self._share.rank, self._storage.options.compression
        tasks: list[Task] = []
        packed: list[_Block] = []
        for number, (dtype, _, layout, folder) in enumerate([*self._share.shared, *self._share.own]):
            blocks: list[_Block] = packed if layout.chunk is None else []
            for n, box, size in layout.written_by(rank):
                blocks.append(((number, n), self._share.sources[number], box, size * ITEMSIZE[dtype]))
            if layout.chunk is not None and (blocks or (rank == 0 and not layout.boxes)):
                folder = f"{self._attempt}/{folder}"
                array = ZarrArray(self._storage, folder, layout.shape, layout.chunk, dtype, compression)
                if not blocks or layout.writers[0] == rank:
                    tasks.append(self._metadata_task(array))
                for key, source, box, nbytes in blocks:
                    write = partial(self._write_chunk, array, key, source, box)
                    tasks.append(Task(nbytes, write, source.waits_for_server()))
        groups = self._link_packed(self._base, packed, run) if self._base and self._base.packed else [packed]
        for group in groups:
            tasks += self._pack_tasks(group)
        if self.pack_sizes:
            tasks.append(self._metadata_task(self._pack))
        run(tasks, label="Saving")

    def _metadata_task(self, array: ZarrArray | Pack) -> Task:
        return Task(0, partial(self._storage.write, f"{array.folder}/zarr.json", array.metadata()))

    def _write_chunk(self, array: ZarrArray, key: tuple[int, int], source: LazyArray, box: Box) -> None:
        bits = np.asarray(source.bits(box), order="C")
        found = block_digest(bits)
        self.records[key] = found, None, 0
        same = None if self._base is None else self._base.sound_chunk(array, box, found)
        if same is None or not self._storage.link(same, array.key(box)):
            array.write(box, bits)
            self.written.append(bits.nbytes)

    def _link_packed(self, base: BaseCheckpoint, blocks: list[_Block], run: Callable[..., None]) -> list[list[_Block]]:
        """Link the base's pack chunks that are worth it, and return the blocks that are still to write.

        The unchanged ones among those are a group apart, so that the next save can link their chunks.
        """
        digests: dict[tuple[int, int], str] = {}
        sound: dict[str, bool] = {}

        def hash_block(key: tuple[int, int], source: LazyArray, box: Box) -> None:
            digests[key] = block_digest(np.asarray(source.bits(box), order="C"))

        def check_chunk(chunk: PackChunk) -> None:
            sound[chunk.path] = chunk.is_sound(sizes)

        hashing = (Task(nbytes, partial(hash_block, key, source, box)) for key, source, box, nbytes in blocks)
        run(hashing, label="Comparing")
        sizes = {digests[key]: nbytes for key, _, _, nbytes in blocks}
        chunks = list(base.mostly_wanted(sizes))
        run((Task(chunk.nbytes, partial(check_chunk, chunk)) for chunk in chunks), label="Checking the base")
        linked: dict[str, BlockRecord] = {}
        for chunk in chunks:
            number = len(self.pack_sizes)
            if sound[chunk.path] and self._storage.link(chunk.path, self._pack.key(number)):
                self.pack_sizes.append(chunk.nbytes)
                linked |= {found: (found, number, offset) for offset, found in chunk.digests.items()}
        known = {found for chunk in base.packed for found in chunk.digests.values()}
        unchanged, changed = list[_Block](), list[_Block]()
        for block in blocks:
            key = block[0]
            if digests[key] in linked:
                self.records[key] = linked[digests[key]]
            elif digests[key] in known:
                unchanged.append(block)
            else:
                changed.append(block)
        return [unchanged, changed]

    def _pack_tasks(self, blocks: list[_Block]) -> Iterator[Task]:
        """Add chunks for these blocks to the pack."""
        limit = pack_chunk_bytes(self._storage.options, self._share.world_size)
        members: list[tuple[_Block, int]] = []
        end = 0
        for block in blocks:
            offset, nbytes = end + -end % _ALIGNMENT, block[3]
            if members and offset + nbytes > limit:
                yield self._pack_task(members, end)
                members, offset = [], 0
            members.append((block, offset))
            end = offset + nbytes
        if members:
            yield self._pack_task(members, end)

    def _pack_task(self, members: list[tuple[_Block, int]], nbytes: int) -> Task:
        self.pack_sizes.append(nbytes)
        return Task(nbytes, partial(self._write_pack_chunk, len(self.pack_sizes) - 1, members))

    def _write_pack_chunk(self, number: int, members: list[tuple[_Block, int]]) -> None:
        data = zero_bits((self.pack_sizes[number],), "uint8")
        view, shape_of = data.data, cache(attrgetter("shape"))  # Like arrays have the same boxes.
        # Threads that pack small tensors at once would only take the interpreter's lock from one another.
        is_in_memory = isinstance(members[0][0][1], TensorArray | BitsArray)
        takes_turns = is_in_memory and data.nbytes <= SMALL_BYTES * len(members)
        is_fetched = self._fetch_together(members, data)
        with self._turn if takes_turns else contextlib.nullcontext():
            for (key, source, box, nbytes), offset in members:
                if not is_fetched:
                    source.fill(box, np.ndarray(shape_of(box), carrier(source.dtype_name), data, offset))
                self.records[key] = block_digest(view[offset : offset + nbytes]), number, offset
        self._pack.write(number, data)
        self.written.append(data.nbytes)

    def _fetch_together(self, members: list[tuple[_Block, int]], data: Bits) -> bool:
        """Fill a chunk with overlapping requests, if many of its blocks would each wait for a server in turn."""
        if sum(block[1].waits_for_server() for block, _ in members) <= _MOST_SERIAL_READS:
            return False
        tasks: list[Task] = []
        for (_, source, box, _), offset in members:
            tasks += fill_tasks(source, box, np.ndarray(box.shape, carrier(source.dtype_name), data, offset))
        with self._turn:  # One chunk at a time keeps enough requests in flight.
            run_tasks(tasks, self._storage.options)
        return True
