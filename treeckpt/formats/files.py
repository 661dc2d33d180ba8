"""Other tools' files as the readers see them, on any storage, and the errors that blame one."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import posixpath
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from treeckpt.errors import (
    CheckpointChangedError,
    CheckpointError,
    CorruptCheckpointError,
    shown,
)
from treeckpt.formats.findings import Findings
from treeckpt.options import MiB
from treeckpt.storage import AccessDeniedError, FileStatus, MissingFileError, Storage, StorageError
from treeckpt.storage.remote import RemoteStorage, has_suffix, scatter
from treeckpt.store.cache import ChunkCache
from treeckpt.tree.bits import digest
from treeckpt.tree.notes import Notes
from treeckpt.workers import Task, run_tasks

Item = TypeVar("Item")
Result = TypeVar("Result")
ReadExactly = Callable[[Any, int], None]
"""Fills a contiguous buffer from a position."""

_STEP_BYTES = 4 * MiB
_PAGE_BYTES = 4096  # Smaller reads of a remote file are rounded to pages, which neighbours then share.
_CACHED_PAGE_BYTES = 8 * MiB
_ITEMS_AT_ONCE = 256
_in_parallel = threading.local()
_MOST_PROBLEMS = 1000  # One stray name can claim any number of ranks.
_BUILTIN = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, EOFError, AssertionError


@dataclass
class Reading:
    """The readers' way to the storage, by full paths. It records what they meet, so that `verify` can check it all."""

    storage: Storage = field(init=False)
    """That of the path that is being opened, which `detect.read` sets."""
    files: dict[str, OpenedFile] = field(default_factory=dict)
    extents: list[Extent] = field(default_factory=list)
    checks: list[Callable[[], object]] = field(default_factory=list)
    """Work that opening puts off because it is slow. It may add extents."""
    problems: list[str] = field(default_factory=list)
    notes: list[Notes] = field(default_factory=list)
    """For each file of `torch.save`, the `_metadata` of its state dicts, by their paths in that file."""
    findings: Findings = field(default_factory=Findings)
    pages: ChunkCache = field(default_factory=partial(ChunkCache, _CACHED_PAGE_BYTES))

    def aside(self) -> Reading:
        """A new record on the same storage, for a look at files that may not belong to the checkpoint."""
        other = Reading(findings=self.findings, pages=self.pages)
        other.storage = self.storage
        return other

    def status(self, path: str) -> FileStatus:
        """What is at a path. Most are only guesses, so a name that a filesystem refuses counts as absent.

        A server's failure is an error, since a file that is passed over could change the tree. Over HTTP, where a
        folder need not show and a web page proves nothing, only the path that is being opened can count as one.
        """
        if self.storage.is_local:
            with contextlib.suppress(StorageError, ValueError):
                storage = self.storage.at(path)
                return storage.stat("") or FileStatus("broken link" if storage.is_link else None)
            return FileStatus(None)
        status = self.findings.status(path)
        if status is None:
            status = self.findings.statuses.setdefault(path, self._remote_status(path))
        if self.storage.can_list or status.kind == "file":
            return status
        return FileStatus("folder" if path == self.storage.path else None)

    def _remote_status(self, path: str) -> FileStatus:
        try:
            storage = self.storage.at(path)
        except CheckpointError:  # No file of this storage can have such a name.
            return FileStatus(None)
        try:
            return storage.stat("") or FileStatus(None)
        except AccessDeniedError as error:
            if storage.can_list or not error.may_be_absent:
                raise
            return FileStatus(None)

    def kind(self, path: str) -> str | None:
        return self.status(path).kind

    def names_in(self, folder: str, guesses: Iterable[str] = (), *, deep: bool = False) -> Sequence[str]:
        """The names in a folder, and none if it is no folder. Over HTTP, they are the `guesses` that are files."""
        if not self.storage.can_list:
            names = [] if self.kind(folder) == "file" else sorted(guesses)
            kinds = self.each(self.kind, [f"{folder}/{name}" for name in names])
            return [name for name, kind in zip(names, kinds, strict=True) if kind == "file"]
        if self.storage.is_local:
            return self.storage.at(folder).list(deep=deep) if self.kind(folder) == "folder" else []
        if (folder, deep) not in self.findings.listings:
            # A request is saved where a name with a suffix turns out to be a file, as it usually does.
            known = self.status(folder) if has_suffix(folder) else self.findings.status(folder)
            is_no_folder = known is not None and known.kind != "folder"
            listed = [] if is_no_folder else self.storage.at(folder).list(deep=deep)
            # A cloud's console marks a folder with an empty object, whose name ends in a slash.
            self.findings.listings[folder, deep] = [name for name in listed if name and not name.endswith("/")]
        return self.findings.listings[folder, deep]

    def file(self, path: str, named_by: str = "", *, may_be_empty: bool = False) -> OpenedFile:
        if path not in self.files:
            file = OpenedFile(self, path, named_by)
            if not (file.size or may_be_empty):
                raise damaged(path, "is empty: it was truncated, or is still being written.")
            self.files.setdefault(path, file)
        return self.files[path]

    def member(self, listing: str, name: str) -> OpenedFile:
        """The file that another one names, which must not lead out of their folder."""
        if leads_outside(name):
            raise damaged(listing, f"names {shown(name)}, which is outside its folder.")
        return self.file(posixpath.join(posixpath.dirname(listing), name), posixpath.basename(listing))

    def summary(self) -> str:
        """A digest that is the same for two copies of a checkpoint."""
        files = sorted((posixpath.basename(path), file.size) for path, file in self.files.items())
        extents = sorted((extent.file.path, extent.position, extent.crc or 0) for extent in self.extents)
        return digest(repr((files, [crc for _, _, crc in extents])).encode())

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function to all items, so that one error tells of all the damaged files.

        On remote storage, several threads do this at once, so that their requests overlap.
        """
        results, problems = [], []
        for outcome in self._outcomes(function, iter(items)):
            if isinstance(outcome, CorruptCheckpointError):
                problems.append(str(outcome))
                if len(problems) == _MOST_PROBLEMS:
                    break
            else:
                results.append(outcome)
        if problems:
            self.problems += problems
            if len(problems) > 8:
                problems[8:] = ["There is more: see treeckpt.verify."]
            raise CorruptCheckpointError("\n".join(problems))
        return results

    def _outcomes(
        self, function: Callable[[Item], Result], items: Iterator[Item]
    ) -> Iterator[Result | CorruptCheckpointError]:
        def outcome(item: Item) -> Result | CorruptCheckpointError:
            try:
                return function(item)
            except CorruptCheckpointError as error:
                return error

        def work(number: int, item: Item) -> None:
            _in_parallel.is_on = True
            try:
                found[number] = outcome(item)
            finally:
                _in_parallel.is_on = False

        if self.storage.is_local or getattr(_in_parallel, "is_on", False):
            yield from map(outcome, items)
        found: dict[int, Result | CorruptCheckpointError] = {}
        while some := list(itertools.islice(items, _ITEMS_AT_ONCE)):
            run_tasks((Task(0, partial(work, *each), waits=True) for each in enumerate(some)), self.storage.options)
            yield from (found.pop(number) for number in range(len(some)))


class OpenedFile:
    """A file as it was when it was first seen. Reading any other version of it is an error."""

    def __init__(self, reading: Reading, path: str, named_by: str = "") -> None:
        self.path, self._findings, self._pages = path, reading.findings, reading.pages
        self.is_remote = not reading.storage.is_local
        # This follows a link such as "last.ckpt", which may move on meanwhile.
        self._storage = reading.storage.at(path)
        is_seen = self.is_remote and reading.kind(path) == "file"
        status = reading.status(path) if is_seen else self._storage.stat("")
        if status is None:
            state = "is a link to a file that is missing" if self._storage.is_link else "is missing"
            cause = f"{state}, but {shown(named_by)} names it." if named_by else f"{state}."
            raise damaged(path, cause + (self._storage.absence_advice() if self._storage.can_list else ""))
        if status.kind != "file":
            raise damaged(path, "is not a regular file.")
        self.size, self.version = status.size, status.version
        self.head = self.read(0, min(self.size, 32))
        if self.head.startswith(b"version https://git-lfs"):
            raise damaged(path, "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[ReadExactly]:
        """For the values of arrays. Headers go through `read`, whose bytes rank 0 passes on to the other ranks."""

        def read_exactly(buffer: Any, position: int) -> None:
            view = memoryview(buffer).cast("B")
            self.require_range(position, len(view))
            if 0 < len(view) < shared_below:
                view[:] = self.read(position, len(view))
            elif view and not read_into(view, position):
                raise changed(self.path)

        shared_below = _PAGE_BYTES if self.is_remote else 0
        try:
            with self._storage.opened("", self.version) as read_into:
                yield read_exactly
        except MissingFileError:
            raise changed(self.path) from None

    def read(self, start: int, count: int) -> bytes:
        self.require_range(start, count)
        key = (self.path, self.version, start, count)
        data = self._findings.ranges.get(key)
        if data is None:
            data = self._from_pages(start, count) if self.is_remote and count < _PAGE_BYTES else self._get(start, count)
            self._findings.keep(key, data)
        return data

    def read_scattered(self, buffers: Sequence[memoryview], start: int) -> None:
        """Fill buffers with the bytes that follow one another from `start` on."""
        count = sum(map(len, buffers))
        self.require_range(start, count)
        if count < _PAGE_BYTES or not isinstance(self._storage, RemoteStorage):
            return scatter(self.read(start, count), buffers)
        if not self._storage.read_scattered("", buffers, start, self.version):
            raise changed(self.path)

    def _from_pages(self, start: int, count: int) -> bytes:
        data = b""
        while len(data) < count:
            at = start + len(data)
            first = at - at % _PAGE_BYTES
            size = min(_PAGE_BYTES, self.size - first)
            page = self._pages.get((self.path, self.version, first), size, self._get, first, size)
            data += page[at - first : start + count - first]
        return data

    def _get(self, start: int, count: int) -> bytes:
        data = self._storage.read("", start, start + count, self.version)
        if data is None or len(data) != count:
            raise changed(self.path)
        return data

    def require_range(self, start: int, count: int) -> None:
        if start < 0 or start + count > self.size:
            raise damaged(self.path, f"is truncated: it has {self.size} bytes, and lacks {count} from {start} on.")

    def require_unchanged(self) -> None:
        status = self._storage.at(self.path).stat("")
        if status is None or status.version != self.version:
            raise changed(self.path)


@dataclass(eq=False)
class Extent:
    """A range of a file, with its CRC-32 where the format records one."""

    file: OpenedFile
    name: str
    position: int
    size: int
    crc: int | None = None

    @property
    def start(self) -> int:
        """Where the content begins."""
        return self.position

    @property
    def is_plain(self) -> bool:
        """Whether `start` is known without a read, and the file is stored as it is."""
        return type(self) is Extent and type(self.file) is OpenedFile

    def read(self) -> bytes:
        data = self.file.read(self.start, self.size)
        self._require(zlib.crc32(data))
        return data

    def check(self) -> None:
        """Read all of it, in bounded memory."""
        crc, start, buffer = 0, self.start, memoryview(bytearray(min(self.size, _STEP_BYTES)))
        with self.file.opened() as read_into:
            for done in range(0, self.size, _STEP_BYTES):
                part = buffer[: self.size - done]
                read_into(part, start + done)
                crc = zlib.crc32(part, crc)
        self._require(crc)

    def _require(self, crc: int) -> None:
        if self.crc not in (None, crc):
            raise damaged(self.file.path, f"is damaged: {shown(self.name)} does not match its CRC.")


def leads_outside(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


def changed(path: str) -> CheckpointChangedError:
    return CheckpointChangedError(f"{shown(path)} was changed or deleted after it was opened. Open it again.")


def damaged(path: str, reason: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{shown(path)} {reason}")


def mixed(first: str, second: str, what: str) -> CorruptCheckpointError:
    return damaged(second, f"and {shown(first)} are not from one save: they differ in {what}.")


def unsupported(path: str, layout: str, advice: str) -> CheckpointError:
    return CheckpointError(f"{shown(path)} is {layout}, which treeckpt does not read. {advice}")


@contextlib.contextmanager
def parsing(path: str, kind: str) -> Iterator[None]:
    """Blame a file for the errors that its content causes."""
    try:
        yield
    except CheckpointError:
        raise
    except (*_BUILTIN, pickle.PickleError, struct.error, zipfile.BadZipFile) as error:
        cause = shown(f"{type(error).__name__}: {error}"[:300])
        raise damaged(path, f"is truncated or damaged, or is not {kind} ({cause}).") from error


@contextlib.contextmanager
def passing_over_refusals(storage: Storage) -> Iterator[None]:
    """End a look at files quietly if they are refused. A server's failure is raised, since it says nothing of them."""
    try:
        yield
    except CheckpointError as error:
        if isinstance(error, StorageError) and not storage.is_local:
            raise
