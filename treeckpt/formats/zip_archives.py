"""The members of a zip archive as ranges of bytes. `torch.save`, TorchScript and npz files are such archives."""

from __future__ import annotations

import contextlib
import copy
import io
import struct
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from treeckpt.errors import CorruptCheckpointError, listed, shown
from treeckpt.formats.files import Extent, OpenedFile, ReadExactly, Reading, damaged, parsing, unsupported
from treeckpt.options import MiB

ZIP = b"PK\x03\x04"
"""What a member's header begins with, and so any archive that has a member."""
MAX_PARSED_BYTES = 16 * MiB
"""The most that opening an archive inflates into memory."""
_END, _END_BYTES = b"PK\x05\x06", 22  # The last record, which counts the members up to `_MANY`.
_MANY = 0xFFFF
_UTF8 = 0x800
_BEST_RATIO = 1032  # Deflate cannot do better than this.
_RESUME_BYTES = 4 * MiB
_FEWEST_READ_BYTES = 1024


class RangeStream(io.RawIOBase):
    """A range of an open file, as a stream of its own."""

    def __init__(self, file: OpenedFile, start: int, size: int) -> None:
        self.file, self.start, self.size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self.size - self._position)]
        if view:
            view[:] = self.file.read(self.start + self._position, len(view))
        self._position += len(view)
        return len(view)


def directory(window: RangeStream) -> list[zipfile.ZipInfo]:
    """The files that an archive lists."""
    with zipfile.ZipFile(window) as archive:
        return [info for info in archive.infolist() if not info.is_dir()]


def directory_of(file: OpenedFile) -> list[zipfile.ZipInfo]:
    """The same for an archive that is a whole file, unless damage hides some of them from `zipfile`."""
    with zipfile.ZipFile(RangeStream(file, 0, file.size)) as archive:
        infos, end = archive.infolist(), file.size - len(archive.comment)
    mark, count = struct.unpack("<4s6xH10x", file.read(end - _END_BYTES, _END_BYTES))
    if mark == _END and count not in (len(infos), _MANY):
        raise damaged(file.path, f"is damaged: it should list {count} files, and lists {len(infos)}.")
    return [info for info in infos if info.file_size or not info.is_dir()]


def require_own_name(file: OpenedFile, info: zipfile.ZipInfo) -> None:
    """Compare a listed name with that in the member's header. No CRC covers either."""
    flags, length = struct.unpack("<6xH18xH2x", file.read(info.header_offset, 30))
    name = file.read(info.header_offset + 30, length).decode("utf-8" if flags & _UTF8 else "cp437")
    if name != info.orig_filename:
        raise damaged(file.path, f"is damaged: it lists {shown(name)} as {shown(info.orig_filename)}.")


def names_if_any(reading: Reading, path: str) -> list[str]:
    """The names in a file that may be an archive. One that is not, or is damaged, has none."""
    with contextlib.suppress(CorruptCheckpointError), parsing(path, "a zip archive"):
        file = reading.aside().file(path)
        if file.head.startswith(ZIP):
            return [info.filename for info in directory_of(file)]
    return []


def members(reading: Reading, file: OpenedFile, infos: list[zipfile.ZipInfo], start: int = 0) -> dict[str, Extent]:
    """The content of each listed file, by its name. The archive begins at the byte `start`."""
    found = {info.filename: _member(file, info, start) for info in infos}
    if len(found) < len(infos):
        repeated = (name for name, count in Counter(info.filename for info in infos).items() if count > 1)
        raise damaged(file.path, f"lists {listed(repeated)} more than once.")
    if sum(info.compress_size for info in infos) > file.size:
        raise damaged(file.path, "is damaged: its members are larger than the archive.")
    reading.extents += found.values()
    return found


def require_parsable(file: OpenedFile, parsed: list[Extent]) -> None:
    """Refuse members that must be read whole to open an archive, if they would inflate to very much."""
    size = sum(extent.size for extent in parsed if isinstance(extent.file, _InflatedMember))
    if size > MAX_PARSED_BYTES:
        layout = f"an archive with {size} bytes of compressed text or pickles"
        names = listed(extent.name for extent in parsed)
        raise unsupported(file.path, layout, f"The limit is {MAX_PARSED_BYTES // MiB} MiB. See {names}.")


def _member(file: OpenedFile, info: zipfile.ZipInfo, start: int) -> Extent:
    name, position = info.filename, start + info.header_offset
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        layout = "an archive that is encrypted, or compressed with another method than deflate"
        raise unsupported(file.path, layout, f"See {shown(name)}.")
    if info.compress_type == zipfile.ZIP_STORED:
        file.require_range(position, info.file_size)
        # With torch.serialization.set_crc32_options(False), every CRC is zero.
        return _ZipMember(file, name, position, info.file_size, info.CRC or None)
    file.require_range(position, info.compress_size)
    if info.file_size > _BEST_RATIO * info.compress_size:
        raise damaged(file.path, f"is damaged: {shown(name)} claims more bytes than it could inflate to.")
    deflated = _ZipMember(file, name, position, info.compress_size)
    return Extent(_InflatedMember(deflated, info.file_size, info.CRC), name, 0, info.file_size, info.CRC or None)


class _ZipMember(Extent):
    """A member as it is stored. Its position is that of its header."""

    _start: int | None = None  # In Python 3.11, a `cached_property` would let only one thread at a time read.

    @property
    def start(self) -> int:
        if self._start is None:
            mark, name, extra = struct.unpack("<4s22xHH", self.file.read(self.position, 30))
            if mark != ZIP:
                raise damaged(self.file.path, f"is damaged: {shown(self.name)} has no header.")
            self._start = int(self.position + 30 + name + extra)
        return self._start


class _Inflater:
    """A place in a deflated member, from which inflating can go on."""

    def __init__(self, deflated: Extent) -> None:
        self._deflated, self._stream = deflated, zlib.decompressobj(-zlib.MAX_WBITS)
        self._pending = b""
        self._consumed = self.position = self.crc = 0

    def copy(self) -> _Inflater:
        other = copy.copy(self)
        other._stream, other._pending = self._stream.copy(), b""
        return other

    def inflate(self, most: int) -> bytes:
        """The next bytes, of which there is at least one."""
        deflated, data = self._deflated, b""
        while not data:
            if not self._pending:
                count = min(max(most, _FEWEST_READ_BYTES), deflated.size - self._consumed)
                self._pending = deflated.file.read(deflated.start + self._consumed, count) if count else b""
            given = self._pending
            try:
                data = self._stream.decompress(given, most)
            except zlib.error as error:
                reason = f"is damaged: {shown(deflated.name)} cannot be inflated ({error})."
                raise damaged(deflated.file.path, reason) from error
            self._pending = self._stream.unconsumed_tail
            self._consumed += len(given) - len(self._pending)
            if not data and (self._stream.eof or not given):
                raise damaged(deflated.file.path, f"is damaged: {shown(deflated.name)} ends too early.")
        self.position += len(data)
        self.crc = zlib.crc32(data, self.crc)
        return data


class _InflatedMember(OpenedFile):
    """The content of a deflated member, as a file of its own.

    Deflate can only be read from its start. So the inflater's state is kept every few megabytes, and a later read
    goes on from the nearest one. Reading all parts in any order then takes linear time and little memory.
    """

    def __init__(self, deflated: Extent, size: int, crc: int) -> None:
        self.path, self.version, self.size = deflated.file.path, deflated.file.version, size
        self._deflated, self._crc, self.is_remote = deflated, crc, deflated.file.is_remote
        self._kept: dict[int, _Inflater] = {}
        self._lock = threading.Lock()  # Without it, every thread would inflate all that lies before its part.

    @contextlib.contextmanager
    def opened(self) -> Iterator[ReadExactly]:
        inflater = _Inflater(self._deflated)

        def read_exactly(buffer: Any, position: int) -> None:
            nonlocal inflater
            view = memoryview(buffer).cast("B")
            self.require_range(position, len(view))
            with self._lock:
                inflater = self._nearest(inflater, position)
                while inflater.position < position:
                    self._advance(inflater, position - inflater.position)
                while view:
                    data = self._advance(inflater, len(view))
                    view[: len(data)] = data
                    view = view[len(data) :]

        yield read_exactly

    def read(self, start: int, count: int) -> bytes:
        self.require_range(start, count)
        with self.opened() as read_into:
            read_into(data := bytearray(count), start)
        return bytes(data)

    def _nearest(self, current: _Inflater, position: int) -> _Inflater:
        """The inflater that has the least to do before it reaches a position."""
        kept = min(position // _RESUME_BYTES, len(self._kept)) * _RESUME_BYTES
        if kept <= current.position <= position:
            return current
        return self._kept[kept].copy() if kept else _Inflater(self._deflated)

    def _advance(self, inflater: _Inflater, most: int) -> bytes:
        data = inflater.inflate(min(most, _RESUME_BYTES - inflater.position % _RESUME_BYTES))
        if inflater.position == self.size and self._crc not in (0, inflater.crc):
            raise damaged(self.path, f"is damaged: {shown(self._deflated.name)} does not match its CRC.")
        if inflater.position % _RESUME_BYTES == 0 and inflater.position not in self._kept:
            self._kept[inflater.position] = inflater.copy()
        return data
