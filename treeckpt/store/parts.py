"""One node's part of a checkpoint that was saved with `local_copies`, as `docs/format.md` describes it.

The files that one rank wrote are its *share*. A node holds whole shares: those of its own ranks, and copies of others.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from treeckpt.errors import CorruptCheckpointError, PartialCheckpointError, shown
from treeckpt.folding import numbered
from treeckpt.layout.box import Box, Shape
from treeckpt.storage import Storage
from treeckpt.store.manifest import ATTEMPT_FILE, MAX_BYTES, Manifest, parsing
from treeckpt.tree.bits import Bits, digest
from treeckpt.tree.leaf import LazyArray


class ListedFile(NamedTuple):
    size: int
    digest: str


FileList = dict[str, ListedFile]
"""The files of one share, by their names within the attempt."""


def file_list_key(attempt: str, rank: int) -> str:
    return f"{attempt}/files-{rank}.json"


def marker_key(attempt: str, node: int) -> str:
    """The file that says which node's part a folder holds."""
    return f"{attempt}/node-{node}.json"


def staged_manifest_key(attempt: str) -> str:
    """Where each node has the manifest until the commit, which shows in time that there is room for it."""
    return f"{attempt}/manifest.json"


def numbers_in(names: Iterable[str], kind: str) -> list[int]:
    """The numbers of the files of one kind, from the listing of an attempt.

    >>> numbers_in(["index-10.json", "index-2.json", "node-1.json"], "index")
    [2, 10]
    """
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(rf"{kind}-(\d{{1,9}})\.json", name)))


def dump_file_list(files: FileList) -> bytes:
    return json.dumps(dict(sorted(files.items())), separators=(",", ":")).encode()


def read_file_list(storage: Storage, attempt: str, rank: int, expected: str | None = None) -> FileList:
    """`expected` is the digest of the list, if the caller knows it."""
    key = file_list_key(attempt, rank)
    data = storage.read_whole(key, MAX_BYTES)
    if data is None:
        raise CorruptCheckpointError(f"{storage.name(key)} is missing.")
    with parsing(storage.name(key)):
        if expected not in (None, digest(data)):
            raise ValueError("its contents do not match its digest")
        files = {name: ListedFile(int(size), str(found)) for name, (size, found) in json.loads(data).items()}
        if not all(map(ATTEMPT_FILE.fullmatch, files)):
            raise ValueError("it names a file that no rank writes")
    return files


class NodePart(NamedTuple):
    """A folder that has the shares of only some ranks. It may hold the parts of several nodes, copied together."""

    nodes: list[int]
    node_count: int
    ranks: frozenset[int]
    world_size: int

    def __str__(self) -> str:
        return (
            f"the part that {numbered('node', self.nodes)} held of a checkpoint on {self.node_count} nodes, with the "
            f"files of {numbered('rank', self.ranks)} out of {self.world_size}"
        )


def part_in(storage: Storage, manifest: Manifest) -> NodePart | None:
    """Which part of a checkpoint a folder holds. `None` means that it is meant to hold all of it."""
    if manifest.local is None or not storage.can_list:
        return None
    nodes = numbers_in(storage.list(manifest.attempt), "node")
    present = set(nodes)
    ranks = frozenset(rank for rank, holders in enumerate(manifest.local.holders) if present.intersection(holders))
    if not nodes or len(ranks) == len(manifest.indexes):
        return None
    return NodePart(nodes, len(manifest.local.nodes), ranks, len(manifest.indexes))


def only_a_part(path: str, part: object, consequence: str) -> PartialCheckpointError:
    return PartialCheckpointError(
        f"{shown(path)} is {part}, so {consequence}. Restore on the job's nodes together, with "
        "Options(local_copies=...), or copy the nodes' folders over one another."
    )


class AbsentArray(LazyArray):
    """Stands for a per-rank value that another node holds, so that the rest of a part can be looked at."""

    def __init__(
        self, path: str, part: NodePart | None, rank: int, shape: Shape = (), dtype_name: str = "uint8"
    ) -> None:
        self.shape, self.dtype_name = shape, dtype_name
        self._path, self._part, self._rank = path, part, rank

    def fill(self, box: Box, out: Bits) -> None:
        raise only_a_part(self._path, self._part, f"it lacks the value that rank {self._rank} wrote")
