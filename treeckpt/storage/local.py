"""Files on a local or a mounted filesystem."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import stat
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import tensorstore as ts

from treeckpt.errors import CheckpointError, shown
from treeckpt.options import Options
from treeckpt.storage.base import FileStatus, MissingFileError, PathLike, ReadInto, Storage, StorageError
from treeckpt.storage.locks import PAST_THE_DATA, open_for_locking, try_lock
from treeckpt.storage.replacing import MOUNT_ADVICE, Replacer, write_all
from treeckpt.tree.bits import digest

# TensorStore takes a backslash for a slash, and refuses bytes that are not UTF-8 and names like its lock files.
_MISREAD_BY_TENSORSTORE = re.compile(r"[\\\ud800-\udfff]|\.__lock(/|$)")
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EINVAL, errno.EXDEV, errno.EEXIST)


class LocalStorage(Storage):
    """Reads and writes plain bytes without TensorStore, which is faster, and works in a forked child too.

    Nothing is mapped, since a file that shrinks under a map kills the process, and no descriptor outlives a read.
    """

    is_local = True

    def __init__(self, path: str, options: Options) -> None:
        path = os.path.expanduser(path)
        super().__init__(os.path.realpath(path), options)
        self.is_link = os.path.islink(os.path.normpath(path))
        self.has_kvstore = not _MISREAD_BY_TENSORSTORE.search(self.path)
        # Only TensorStore knows what its other settings mean, such as `file_io_sync` or `file_io_concurrency`.
        self.writes_directly = not self.has_kvstore or options.storage.keys() <= {"file_io_locking"}

    def absolute(self, given: PathLike) -> str:
        if os.path.isdir(self.path):
            return self.path
        folder, name = os.path.split(os.path.expanduser(os.fsdecode(given)))
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))

    def stat(self, key: str) -> FileStatus | None:
        with self.naming("read", key), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _status(os.stat(self.name(key)))
        return None

    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        path = self.name(folder)
        if deep and not os.path.islink(path):
            return sorted(os.path.relpath(f"{root}/{name}", path) for root, _, names in os.walk(path) for name in names)
        with self.naming("list", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return [] if deep else sorted(os.listdir(path))
        return []

    def read(self, key: str, start: int = 0, stop: int | None = None, version: Hashable = None) -> bytes | None:
        try:
            with self._descriptor(key, version) as descriptor:
                count = (os.fstat(descriptor).st_size if stop is None else stop) - start
                data = b""
                while len(data) < count and (part := os.pread(descriptor, count - len(data), start + len(data))):
                    data += part
                return data
        except MissingFileError:
            return None

    @contextlib.contextmanager
    def opened(self, key: str, version: Hashable = None) -> Iterator[ReadInto]:
        def read_into(out: memoryview, start: int) -> bool:
            while out and (count := os.preadv(descriptor, [out], start)):
                out, start = out[count:], start + count
            return not out

        with self._descriptor(key, version) as descriptor:
            yield read_into

    @cached_property
    def kvstore(self) -> ts.KvStore:
        spec = {"file_io_concurrency": {"limit": 32}, **self.options.storage, "file_io_locking": {"mode": "non_atomic"}}
        return ts.KvStore.open(spec | {"driver": "file", "path": f"{self.path}/"}).result()

    def write(self, key: str, data: bytes) -> None:
        if self.writes_directly:
            self.write_slices(key, [data])
        else:
            super().write(key, data)

    def write_slices(self, key: str, slices: Iterable[bytes | memoryview]) -> None:
        name = self.name(key)
        with self.naming("write", key):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            with open(name, "wb", buffering=0) as file:
                for data in slices:
                    write_all(file, data, durable=False)
                os.fsync(file.fileno())
            fsync(os.path.dirname(name))

    def read_current(self, key: str, limit: int) -> tuple[bytes | None, bytes]:
        data = self.read_whole(key, limit)
        return data, _generation(data)

    def replace(self, key: str, data: bytes, generation: bytes) -> bool:
        name = self.name(key)
        with self.naming("write", key):
            replaced = self._replacer.replace(name, data, lambda: _generation(self.read(key)) == generation)
            if replaced:
                fsync(os.path.dirname(name))
        return replaced

    def check_replace(self, key: str, scratch: str) -> None:
        with self.naming("write", key):
            self._replacer.wait_until_free(self.name(key))
        name = self.name(scratch)
        try:
            with self.naming("write", scratch):
                os.makedirs(os.path.dirname(name), exist_ok=True)
                _write_blank(name)
                with _needing("rename one file over another", self.path):
                    self._replacer.replace(name, b"{}", lambda: True, durable=False)
                with _needing("write a file again", self.path):
                    _write_blank(name)
        except BaseException:
            with contextlib.suppress(StorageError):
                self.delete([f"{scratch}.__lock", scratch])
            raise

    def delete(self, keys: Iterable[str]) -> None:
        failures = []
        for key in keys:
            try:
                with self.naming("delete", key), contextlib.suppress(FileNotFoundError):
                    os.unlink(self.name(key))
            except StorageError as error:
                failures.append(error)
            with contextlib.suppress(OSError):
                while key := os.path.dirname(key):
                    os.rmdir(self.name(key))
        if failures:
            raise failures[0]

    def is_claimed(self, key: str) -> bool:
        if super().is_claimed(key):
            return True
        try:
            with open_for_locking(self.name(key)) as file:
                return not try_lock(file, PAST_THE_DATA)
        except OSError as error:
            # A file that is gone, or a filesystem without locks, shows no claim. A passing fault proves nothing.
            return error.errno in (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM)

    def claim_scope(self) -> str:
        # A mount's locks may hold on one machine only, and another user may not be allowed to open the file.
        with contextlib.suppress(OSError, ValueError):
            if self._replacer.mode == "os":
                boot = Path("/proc/sys/kernel/random/boot_id").read_text()
                return f"{boot} {_device(self.path)} {os.geteuid()}"
        return super().claim_scope()

    def can_link(self, source: Storage) -> bool:
        return source.is_local and _device(source.path) == _device(self.path)

    def link(self, source: str, key: str) -> bool:
        name = self.name(key)
        try:
            os.makedirs(os.path.dirname(name), exist_ok=True)
            os.link(os.path.realpath(source), name)
        except OSError:
            # NFS can report a failure for a link that it made, and a write would then go to the source too.
            with self.naming("link", key), contextlib.suppress(FileNotFoundError):
                os.unlink(name)
            return False
        with self.naming("sync", key):
            fsync(name)  # The source may be a copy that nobody synced.
            fsync(os.path.dirname(name))
        return True

    def sync(self, folder: str) -> None:
        path = self.name(folder)  # TensorStore syncs only the folder that it writes a file to.
        with self.naming("sync", folder):
            while os.access(path, os.R_OK | os.W_OK):
                fsync(path)
                if os.path.ismount(path):
                    break
                path = os.path.dirname(path)

    def remove_if_empty(self) -> None:
        if not self.is_link:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    @cached_property
    def _replacer(self) -> Replacer:
        return Replacer(self.options)

    def _hold_lock(self, key: str) -> io.FileIO | None:
        if self._replacer.mode != "os":
            return None
        with self.naming("lock", key):
            file = open_for_locking(self.name(key))
            try_lock(file, PAST_THE_DATA)
        return file

    @contextlib.contextmanager
    def _descriptor(self, key: str, version: Hashable) -> Iterator[int]:
        name, descriptor = self.name(key), None
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would otherwise block forever.
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            try:
                yield descriptor
            finally:  # Afterwards, so that a write during the read is seen too.
                if version is not None and _status(os.fstat(descriptor)).version != version:
                    raise MissingFileError(f"{name} has changed.")
        except CheckpointError:
            raise
        except (FileNotFoundError, NotADirectoryError) as error:
            raise MissingFileError(f"{name} is missing.") from error
        except OSError as error:
            raise self._failure("read", name, error) from error
        finally:
            if descriptor is not None:
                os.close(descriptor)


def _generation(data: bytes | None) -> bytes:
    """It depends on the bytes alone, since inode numbers and times change by themselves on FUSE and NFS mounts."""
    return b"" if data is None else digest(data).encode()


def _write_blank(name: str) -> None:
    with open(name, "wb") as file:
        file.write(b"{}")


@contextlib.contextmanager
def _needing(ability: str, path: str) -> Iterator[None]:
    """Explain a refusal that means that the filesystem can never do this, as opposed to a full disk, say."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise StorageError(
            f"The filesystem of {path} cannot {ability}, which a save needs ({error.strerror}). No data was written. "
            f"{MOUNT_ADVICE}"
        ) from error


def _status(found: os.stat_result) -> FileStatus:
    if stat.S_ISREG(found.st_mode):
        return FileStatus("file", found.st_size, (found.st_ino, found.st_size, found.st_mtime_ns))
    return FileStatus("folder" if stat.S_ISDIR(found.st_mode) else "other")


def _device(path: str) -> int:
    """The filesystem that a path is on, or will be on once it is made."""
    while True:
        with contextlib.suppress(OSError):
            return os.stat(path).st_dev
        path = os.path.dirname(path)


def fsync(path: PathLike) -> None:
    """Make a file or a folder's names durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def accessing(verb: str, path: object) -> Iterator[None]:
    """Name the path that the filesystem refuses, for exports, which write their local files themselves."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise StorageError(f"Could not {verb} {shown(str(path))}: {error}") from error
