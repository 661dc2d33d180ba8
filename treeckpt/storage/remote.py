"""What the storages have in common for which each read is a request to a server."""

import re
from collections.abc import Hashable, Iterable, Sequence

from treeckpt.storage.base import Storage


class RemoteStorage(Storage):
    """A storage that can fill many buffers from one request."""

    deadline: float

    def read_scattered(self, key: str, buffers: Sequence[memoryview], start: int, version: Hashable) -> bool:
        """Fill buffers with consecutive bytes, and return whether that version of the file has them all."""
        count = sum(map(len, buffers))
        data = self.read(key, start, start + count, version)
        if data is None or len(data) != count:
            return False
        scatter(data, buffers)
        return True


def scatter(data: bytes, buffers: Iterable[memoryview]) -> None:
    """Copy bytes into buffers, one after the other."""
    rest = memoryview(data)
    for buffer in buffers:
        buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]


def has_suffix(path: str) -> bool:
    """Whether a name ends as those of files usually do. This only decides which request is worth sending."""
    return re.search(r"\.[A-Za-z]\w*$", path) is not None
