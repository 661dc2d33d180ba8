"""Where another tool's zarr arrays have their metadata and chunks: in a file each, or in an OCDBT store."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable

from treeckpt.errors import shown
from treeckpt.formats import ocdbt
from treeckpt.formats.files import Extent, OpenedFile, Reading, damaged, leads_outside

Value = Extent | bytes
"""What is stored under a key. OCDBT keeps small values inside its nodes, so those are in memory."""


def size_of(value: Value) -> int:
    return len(value) if isinstance(value, bytes) else value.size


def part_of(value: Value, start: int, size: int) -> Value:
    if start < 0 or start + size > size_of(value):
        raise ValueError(f"it has {size_of(value)} bytes, and lacks {size} from {start} on")
    if isinstance(value, bytes):
        return value[start : start + size]
    return Extent(value.file, value.name, value.start + start, size)


def bytes_of(value: Value) -> bytes:
    return value if isinstance(value, bytes) else value.file.read(value.start, value.size)


class ZarrStore(ABC):
    """The values below a folder by key, such as `params.kernel/0.1`."""

    def __init__(self, reading: Reading, folder: str) -> None:
        self.reading, self.folder = reading, folder

    @abstractmethod
    def find(self, key: str) -> Value | None:
        """The value of a key, if there is one."""

    @abstractmethod
    def place_of(self, key: str) -> str:
        """What a message calls a key."""

    def survey(self, name: str) -> Callable[[str], Value | bool | None]:
        """A function that is quick enough to call for every chunk of an array while the checkpoint is opened.

        It gives what `find` would, or else `True` for a key that is not known to be missing.
        """
        return self.find

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise if a chunk that `find` has just seen for the first time may be from a later save."""


class OcdbtStore(ZarrStore):
    def __init__(self, reading: Reading, folder: str) -> None:
        super().__init__(reading, folder)
        self._values = ocdbt.values(reading, folder)

    def find(self, key: str) -> Value | None:
        return self._values.get(key)

    def place_of(self, key: str) -> str:
        value = self._values.get(key)
        return f"{key} in {value.file.path if isinstance(value, Extent) else f'{self.folder}/{ocdbt.MANIFEST}'}"


class FolderStore(ZarrStore):
    """A file for each key.

    A remote chunk is first looked at when it is read, which may be long after the opening. It belongs to the same
    save if the `witness`, which is a file that any later save would change, is still as it was.
    """

    def __init__(self, reading: Reading, folder: str, witness: OpenedFile) -> None:
        super().__init__(reading, folder)
        self._witness = witness

    def find(self, key: str) -> Value | None:
        if leads_outside(key):
            raise damaged(self.folder, f"names {shown(key)}, which is outside it.")
        path = self.place_of(key)
        if path not in self.reading.files and not self.reading.kind(path):
            return None
        file = self.reading.file(path)
        return Extent(file, key, 0, file.size)

    def require_unchanged(self) -> None:
        if not self.reading.storage.is_local:
            self._witness.require_unchanged()

    def place_of(self, key: str) -> str:
        return f"{self.folder}/{key}"

    def survey(self, name: str) -> Callable[[str], Value | bool | None]:
        if self.reading.storage.is_local:
            return self.find
        if not self.reading.storage.can_list:
            return lambda key: True
        keys = {posixpath.join(name, below) for below in self.reading.names_in(self.place_of(name), deep=True)}
        return lambda key: key in keys or None
