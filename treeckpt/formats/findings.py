"""What has been learnt from a storage while a checkpoint is opened, so that nothing is asked for twice."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from treeckpt.options import MiB
from treeckpt.storage import FileStatus

MAX_SHARED_BYTES = 256 * MiB
"""The most bytes of headers that rank 0 passes on. Each rank reads any further ones for itself."""
RangeKey = tuple[str, Hashable, int, int]
"""A file's full path and version, and a start and a count of bytes in it."""


@dataclass
class Findings:
    """Plain data, which rank 0 sends to the other ranks. They parse it again, and so need not read any header.

    Attributes:
        statuses: What is at each full path. Only remote storage has these and `listings`. A local path may be a copy
            on each node, so each rank looks for itself, and uses the `ranges` of the files that are the very same.
        listings: The names in each folder, by its full path and whether the listing is deep.
        ranges: The bytes that have been read.
        room: How many more bytes `ranges` takes. It is 0 unless there are other ranks to send them to.
    """

    statuses: dict[str, FileStatus] = field(default_factory=dict)
    listings: dict[tuple[str, bool], Sequence[str]] = field(default_factory=dict)
    ranges: dict[RangeKey, bytes] = field(default_factory=dict)
    room: int = 0

    def status(self, path: str) -> FileStatus | None:
        """What is at a path, if that is known or follows from a listing."""
        if path in self.statuses:
            return self.statuses[path]
        if self.listings.get((path, False)):
            return FileStatus("folder")
        folder, _, name = path.rpartition("/")
        if folder in self.statuses and self.statuses[folder].kind == "file":
            return FileStatus(None)
        neighbours = self.listings.get((folder, False))
        return FileStatus(None) if neighbours is not None and name not in neighbours else None

    def keep(self, key: RangeKey, data: bytes) -> None:
        if len(data) <= self.room and key not in self.ranges:
            self.ranges[key] = data
            self.room -= len(data)

    def finish(self) -> Findings:
        """End the opening, and give what it has found. The headers' bytes then no longer stay in memory."""
        found = Findings(dict(self.statuses), dict(self.listings), self.ranges)
        self.ranges, self.room = {}, 0
        return found
