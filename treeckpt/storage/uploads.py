"""Streams an object of any size into a bucket. It shows under its name only once it is completed, and then whole."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from typing import Any

from treeckpt.options import MiB

PART_BYTES = 8 * MiB
_PARTS_OF_ONE_SIZE = 1000  # S3 takes 10,000 parts. Doubling their size after each 1,000 leaves room for 8 TB.


class Upload(ABC):
    """The requests of one object store. All parts but the last are multiples of `PART_BYTES`."""

    @abstractmethod
    def send(self, parts: list[bytearray], *, is_last: bool) -> None:
        """Add parts to the object, which does not show yet. There is at least one."""

    @abstractmethod
    def complete(self) -> bool:
        """Make the object show. This is false if it was not to replace another, and one of its name is there."""

    @abstractmethod
    def abort(self) -> None:
        """Free the parts of an object that has not been completed."""


class UploadStream(io.RawIOBase):
    """A file that can only be appended to. It holds about `window` bytes at a time, and at least one part."""

    def __init__(self, upload: Upload, window: int) -> None:
        self._upload, self._window = upload, window
        self._parts = [bytearray()]
        self._sent_parts = self._position = 0
        self._has_failed = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        count = rest.nbytes
        self._position += count
        # A writer such as `zipfile` adds its trailer even while a failure passes through it.
        while rest.nbytes and not self._has_failed:
            if len(self._parts[-1]) == self._part_bytes():
                if sum(map(len, self._parts)) + len(self._parts[-1]) > self._window:
                    self._send(is_last=False)
                self._parts.append(bytearray())
            rest, room = rest.cast("B"), self._part_bytes() - len(self._parts[-1])
            self._parts[-1] += rest[:room]
            rest = rest[room:]
        return count

    def finish(self) -> None:
        """Send what is left. The upload can then be completed."""
        assert not self._has_failed
        self._send(is_last=True)

    def _part_bytes(self) -> int:
        """The size at which the last part is full."""
        return PART_BYTES << (self._sent_parts + len(self._parts) - 1) // _PARTS_OF_ONE_SIZE

    def _send(self, *, is_last: bool) -> None:
        self._has_failed = True
        self._upload.send(self._parts, is_last=is_last)
        self._sent_parts += len(self._parts)
        self._parts, self._has_failed = [], False
