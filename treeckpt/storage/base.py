"""The interface through which every format reads, lists and writes its files."""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import tensorstore as ts

from treeckpt.errors import CheckpointError, CorruptCheckpointError
from treeckpt.options import MiB, Options

PathLike = str | os.PathLike[str]
ReadInto = Callable[[memoryview, int], bool]
"""Fills a buffer of bytes from a position of a file, and returns whether the file is long enough for that."""
T = TypeVar("T")
REQUEST_SECONDS = 300.0
"""The longest wait for a server's answer."""

_PROCESS_TOKEN = secrets.token_hex(16)
_owner: int | None = None
_claims: dict[str, io.FileIO | None] = {}
"""The files that this process has claimed, by full path, each with its lock if it has one."""
os.register_at_fork(after_in_child=_claims.clear)


class StorageError(CheckpointError, OSError):
    """The storage refused a read or a write."""


class MissingFileError(StorageError):
    """There is no such file, or no longer in the version that was asked for."""


class AccessDeniedError(StorageError):
    """A web server has denied a request. Object stores answer like this for a file that `may_be_absent` too."""

    may_be_absent = False


class FileStatus(NamedTuple):
    """What is at a key. A file's `version` changes whenever its bytes do."""

    kind: Literal["file", "folder", "broken link", "other"] | None
    size: int = 0
    version: Hashable = None


class Storage(ABC):
    """The files at and below one path, by key. The key `""` is the path itself.

    A subclass implements `stat`, `list` and `read`. One that can be written adds `kvstore`, `read_current`,
    `replace` and `delete`. A storage can be passed wherever a path can. Unlike its `path`, it has the credentials.
    """

    is_local = False
    is_link = False
    """Whether the caller named a symbolic link. `path` is then where it leads."""
    can_list = True
    """Whether `list` works, and `stat` shows every folder. Over HTTP, a file is found only by its name."""
    has_kvstore = True
    """Whether TensorStore can reach the path. If not, chunks pass through `read` and `write`."""
    writes_directly = False
    """Whether `write_slices` writes without TensorStore. Uncompressed chunks then go through it, which costs less."""
    deadline: float | None = None
    """The seconds that one operation of TensorStore's may take."""

    def __init__(self, path: str, options: Options) -> None:
        self.path, self.options = path, options

    def __fspath__(self) -> str:
        return self.path

    def name(self, key: str) -> str:
        """The full path of a key."""
        return f"{self.path}/{key}" if key else self.path

    def at(self, path: str) -> Storage:
        """The same kind of storage at another full path."""
        return type(self)(path, self.options)

    def with_options(self, options: Options) -> Storage:
        return type(self)(self.path, options)

    def pinned(self) -> Any:
        """Plain data that says which state of the files this storage reads, if it can hold on to one."""
        return None

    def pin(self, state: Any) -> None:  # noqa: B027
        """Read the state that `pinned` gave on another rank."""

    def absence_advice(self) -> str:
        """Why files that exist may not have been found here, as sentences to add to a message."""
        return ""

    def child(self, name: str) -> Storage:
        return self.at(self.name(name))

    def absolute(self, given: PathLike) -> str:
        """The path that this storage was made from, in full, but without following a link to a file."""
        return self.path

    @abstractmethod
    def stat(self, key: str) -> FileStatus | None:
        """What is at a key, without reading it. A storage that cannot say raises, since what is absent gets pruned."""

    @abstractmethod
    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        """The sorted names in a folder, or with `deep` those of the files at any depth, not following links."""

    @abstractmethod
    def read(self, key: str, start: int = 0, stop: int | None = None, version: Hashable = None) -> bytes | None:
        """A file's bytes, or `None` if there is no such file or version. A range past the end gives too few."""

    @contextlib.contextmanager
    def opened(self, key: str, version: Hashable = None) -> Iterator[ReadInto]:
        """For reads into the caller's buffers. Without such a file or version, it raises `MissingFileError`."""

        def read_into(out: memoryview, start: int) -> bool:
            data = self.read(key, start, start + len(out), version)
            if data is None:
                raise MissingFileError(f"{self.name(key)} is missing.")
            out[: len(data)] = data
            return len(data) == len(out)

        yield read_into

    def next_copy(self) -> Storage | None:
        """Where to read the same files if they turn out to be damaged here."""
        return None

    def exists(self, key: str) -> bool:
        """Whether there is such a file."""
        status = self.stat(key)
        return status is not None and status.kind == "file"

    def read_whole(self, key: str, limit: int) -> bytes | None:
        """Like `read`, but a file of more than `limit` bytes is refused without being read."""
        self._refuse_over(key, limit)
        return self.read(key)

    @property
    def kvstore(self) -> ts.KvStore:
        """TensorStore's view of the folder, for files with one writer and for compressed chunks. Use it in `call`."""
        raise StorageError(f"TensorStore cannot reach {self.path}.")

    def write(self, key: str, data: bytes) -> None:
        """Write a file that nothing reads before the commit."""
        self.call("write", key, lambda: self.kvstore.write(key, data))

    def write_slices(self, key: str, slices: Iterable[bytes | memoryview]) -> None:
        """Like `write`, for a file that comes in slices, each of which may take over the memory of the one before."""
        self.write(key, b"".join(map(bytes, slices)))

    def read_current(self, key: str, limit: int) -> tuple[bytes | None, bytes]:
        """What `read_whole` gives, and the generation that `replace` needs."""
        raise StorageError(f"{self.path} is read-only.")

    def replace(self, key: str, data: bytes, generation: bytes) -> bool:
        """Write a file atomically and durably, unless it has changed since `generation`."""
        raise StorageError(f"{self.path} is read-only.")

    def check_replace(self, key: str, scratch: str) -> None:  # noqa: B027
        """Raise now if `replace` would not work for `key`. To find out, it may write `{}` to the key `scratch`."""

    def delete(self, keys: Iterable[str]) -> None:
        """Delete files, and the folders below the path that this leaves empty. One failure does not stop the rest."""
        raise StorageError(f"{self.path} is read-only.")

    def reserve(self, key: str) -> None:
        """Claim a file that is not there yet. It cannot be locked, so this shows only within this process."""
        _claims[self.name(key)] = None

    def claim(self, key: str) -> None:
        """Mark a file as in use, until `release` or the end of this process."""
        _claims[self.name(key)] = self._hold_lock(key)

    def release(self, key: str) -> None:
        if lock := _claims.pop(self.name(key), None):
            with contextlib.suppress(OSError):
                lock.close()

    def is_claimed(self, key: str) -> bool:
        """Whether a live process has claimed a file. Without locks, only this process's claims show."""
        return self.name(key) in _claims

    def claim_scope(self) -> str:
        """Equal for two storages at one path only if each is certain to see the other's claims."""
        return f"{_PROCESS_TOKEN} {os.getpid()}"

    def can_link(self, source: Storage) -> bool:
        """Whether `link` is worth trying for the files of another storage."""
        return False

    def link(self, source: str, key: str) -> bool:
        """Make `key` a durable hard link to the file of that full path, if the storage will."""
        return False

    def sync(self, folder: str) -> None:  # noqa: B027
        """Make the names in a folder, and its own, durable."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove the folder at the path, unless it holds anything."""

    def call(self, verb: str, key: str, start: Callable[[], ts.Future[T]]) -> T:
        """Start an operation of TensorStore's, and wait for it until the deadline."""
        claim_tensorstore(self.path)
        with self.naming(verb, key):
            return wait(start(), self.deadline)

    @contextlib.contextmanager
    def naming(self, verb: str, key: str) -> Iterator[None]:
        """Turn a failure of the storage into an error that names the file and the cause."""
        try:
            yield
        except CheckpointError:
            raise
        except (OSError, ValueError) as error:
            raise self._failure(verb, self.name(key), error) from error

    def _hold_lock(self, key: str) -> io.FileIO | None:
        """Lock a file that exists, if the storage has locks."""
        return None

    def _failure(self, verb: str, place: str, error: Exception) -> StorageError:
        # TensorStore appends source locations, its spec and the server's reply to the cause.
        text = re.sub(r" \[(source locations|\w+_(spec|code|body)|x-amzn-\w+)\S*=.*", "", str(error), flags=re.DOTALL)
        cause = text if text.isprintable() else ascii(text)
        if status := re.search(r"\[http_response_code='(\d+)'\]", str(error)):
            cause += f" (HTTP {status[1]})"
        return StorageError(f"Could not {verb} {place}: {cause}")

    def _refuse_over(self, key: str, limit: int) -> None:
        if self.read(key, limit, limit + 1):
            raise too_large(self.name(key), limit)


def too_large(name: str, limit: int) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{name} is over the limit of {limit // MiB} MiB.")


def claim_tensorstore(name: str) -> None:
    """Call before any use of TensorStore. A fork copies none of its threads, so a child would wait forever."""
    global _owner
    if _owner not in (None, os.getpid()):
        raise CheckpointError(
            f"Cannot use {name} in a forked child of a process that has used TensorStore, whose threads do not "
            "survive a fork. Start the child with the 'spawn' or 'forkserver' method (multiprocessing_context= "
            "in a DataLoader), or do this in the parent."
        )
    _owner = os.getpid()


def wait(future: ts.Future[T], seconds: float | None) -> T:
    try:
        return future.result(timeout=seconds)
    except TimeoutError:
        future.cancel()
        raise TimeoutError(f"there was no answer in {seconds:g} s") from None
