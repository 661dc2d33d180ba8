"""Other nodes' files as a `Storage`, so that the reader of the native format need not know where a file is."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from treeckpt.layout.chunks import Layout
from treeckpt.peers.links import PeerLinks
from treeckpt.storage import FileStatus, MissingFileError, Storage, StorageError
from treeckpt.storage.base import ReadInto
from treeckpt.store.manifest import MANIFEST, Manifest
from treeckpt.store.parts import marker_key
from treeckpt.store.zarr import chunk_name


class PeerStorage(Storage):
    """The folder of one other rank's node, to read from. `own` is this rank's folder."""

    is_local = True  # A request costs little, so the reader checks each stripe as it arrives in its destination.
    has_kvstore = False

    def __init__(self, own: Storage, links: PeerLinks, rank: int) -> None:
        super().__init__(own.path, own.options)
        self._links, self._rank = links, rank

    def name(self, key: str) -> str:
        return f"rank {self._rank}'s copy of {key}"

    def stat(self, key: str) -> FileStatus | None:
        with contextlib.suppress(MissingFileError):
            return FileStatus("file", self._links.read_into(self._rank, key, memoryview(b""), 0))
        return None

    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        raise StorageError(f"The files of rank {self._rank} are read by name, and cannot be listed.")

    def read(self, key: str, start: int = 0, stop: int | None = None, version: Hashable = None) -> bytes | None:
        try:
            if stop is None:
                stop = self._links.read_into(self._rank, key, memoryview(b""), 0)
            out = np.empty(max(0, stop - start), np.uint8).data
            size = self._links.read_into(self._rank, key, out, start)
        except MissingFileError:
            return None
        return bytes(out[: max(0, size - start)])

    @contextlib.contextmanager
    def opened(self, key: str, version: Hashable = None) -> Iterator[ReadInto]:
        yield lambda out, start: self._links.read_into(self._rank, key, out, start) >= start + len(out)


def sources_for(rank: int, holders: Sequence[int], nodes: Mapping[int, Sequence[int]]) -> list[int]:
    """The ranks that `rank` asks for a file, in turn: itself if its node is one of the `holders`, and then peers.

    Each node is given by its first rank. Different ranks start with different nodes, and ask different ranks there.

    >>> nodes = {0: [0, 1], 2: [2, 3], 4: [4, 5]}
    >>> sources_for(3, [0, 2], nodes), sources_for(4, [0, 2], nodes), sources_for(5, [0, 2], nodes)
    ([3, 1], [0, 2], [3, 1])
    """
    others = [nodes[first] for first in holders if rank not in nodes[first]]
    turn = rank // len(others[0]) + rank if others else 0
    peers = [ranks[rank % len(ranks)] for ranks in (others[(turn + step) % len(others)] for step in range(len(others)))]
    return peers if len(peers) == len(holders) else [rank, *peers]


class PooledStorage(Storage):
    """One checkpoint, as if the nodes' folders were copied over one another. Each file comes from its nearest copy.

    `locations` has, for each rank that wrote the checkpoint, the nodes that hold its files.
    """

    is_local = True
    has_kvstore = False

    def __init__(
        self,
        own: Storage,
        links: PeerLinks,
        rank: int,
        data: bytes,
        locations: Sequence[Sequence[int]],
        nodes: Mapping[int, Sequence[int]],
    ) -> None:
        super().__init__(own.path, own.options)
        self._own, self._links, self._rank, self._data = own, links, rank, data
        self._locations, self._nodes = locations, nodes
        self._manifest = Manifest.parse(data, own.name(MANIFEST))
        self._layouts = {record.folder: record.layout for record in self._manifest.arrays}
        self._writers: dict[Layout, dict[str, int]] = {}
        self._choice = 0
        """Which copy of each file this reads, counted from the nearest."""

    def next_copy(self) -> Storage | None:
        if self._choice + 1 >= max(map(len, self._locations)):
            return None
        other = copy.copy(self)
        other._choice += 1
        return other

    def stat(self, key: str) -> FileStatus | None:
        return FileStatus("file", len(self._data)) if key == MANIFEST else self._holder_of(key).stat(key)

    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        """A reader lists only the attempt, to learn which nodes' parts are there."""
        local, attempt = self._manifest.local, self._manifest.attempt
        nodes = range(len(local.nodes) if local is not None and folder == attempt else 0)
        return [marker_key(attempt, node).removeprefix(f"{attempt}/") for node in nodes]

    def read(self, key: str, start: int = 0, stop: int | None = None, version: Hashable = None) -> bytes | None:
        return self._data[start:stop] if key == MANIFEST else self._holder_of(key).read(key, start, stop)

    def opened(self, key: str, version: Hashable = None) -> contextlib.AbstractContextManager[ReadInto]:  # type: ignore[override]
        return self._holder_of(key).opened(key)

    def source_of(self, key: str) -> int:
        """The rank that this file is read from."""
        sources = sources_for(self._rank, self._locations[self._writer_of(key)], self._nodes)
        return sources[min(self._choice, len(sources) - 1)]

    def _holder_of(self, key: str) -> Storage:
        source = self.source_of(key)
        return self._own if source == self._rank else PeerStorage(self._own, self._links, source)

    def _writer_of(self, key: str) -> int:
        folder, _, name = key.removeprefix(f"{self._manifest.attempt}/").partition("/")
        if found := re.fullmatch(r"index-(\d+)\.json|pack-(\d+)", folder):
            return int(found[1] or found[2])
        layout = self._layouts[folder]
        if layout not in self._writers:
            assert layout.chunk is not None
            names = [chunk_name(box, layout.chunk) for box in layout.boxes]
            self._writers[layout] = dict(zip(names, layout.writers, strict=True))
        return self._writers[layout][name]
