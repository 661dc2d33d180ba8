"""Replaces a local file atomically: lock `<name>.__lock`, write the new bytes to it, and rename it."""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator

from treeckpt.options import Options
from treeckpt.storage.base import StorageError
from treeckpt.storage.locks import open_for_locking, try_lock

_MODES = ("os", "lockfile", "none", "non_atomic")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
MOUNT_ADVICE = (
    "If this is a mount of an object store, such as Mountpoint for S3, save to the bucket's s3:// or gs:// URL "
    "instead. Otherwise choose a path on another filesystem."
)


class Replacer:
    """Keeps writers apart in the way that the `file_io_locking` setting asks for.

    TensorStore does the same, but its wait for a lock cannot be stopped, and the write would follow at any later time.
    """

    def __init__(self, options: Options) -> None:
        shared = options.storage.get("context", {}).get("file_io_locking", {})
        setting = options.storage.get("file_io_locking")
        setting = setting if isinstance(setting, dict) else shared
        self.mode = setting.get("mode", "os")
        if self.mode not in _MODES:
            raise ValueError(f"the mode of file_io_locking is one of {', '.join(_MODES)}, not {self.mode!r}")
        # Half of the timeout is left for the other ranks to hear why the save failed.
        self._seconds = options.timeout / 2
        if self.mode == "lockfile":
            parts = re.findall(r"([\d.]+)(ms|s|m|h)", setting.get("acquire_timeout", "60s"))
            self._seconds = min(self._seconds, sum(float(count) * _SECONDS_IN[unit] for count, unit in parts))

    def replace(self, name: str, data: bytes, condition: Callable[[], bool], *, durable: bool = True) -> bool:
        """Replace a file if `condition` holds once the lock is taken. The caller syncs the folder."""
        os.makedirs(os.path.dirname(name), exist_ok=True)
        if self.mode == "non_atomic":
            if not condition():
                return False
            with open(name, "wb", buffering=0) as file:
                write_all(file, data, durable=durable)
            return True
        lock = f"{name}_{secrets.token_hex(8)}.__lock" if self.mode == "none" else f"{name}.__lock"
        with self._locked(lock) as file:
            try:
                if not condition():
                    _remove(lock)
                    return False
                file.truncate(0)  # A writer that was killed may have left bytes in it.
                write_all(file, data, durable=durable)
                os.replace(lock, name)
            except BaseException:
                if _is_at(file, lock):  # After a rename that took place, the name may be the next writer's lock.
                    _remove(lock)
                raise
        return True

    def wait_until_free(self, name: str) -> None:
        """Raise if the lock for replacing a file stays taken."""
        lock = f"{name}.__lock"
        if self.mode in ("os", "lockfile") and os.path.lexists(lock):
            with self._locked(lock):
                _remove(lock)

    @contextlib.contextmanager
    def _locked(self, lock: str) -> Iterator[io.FileIO]:
        deadline, pause = time.monotonic() + self._seconds, 0.001
        while (file := self._try_to_take(lock)) is None:
            if time.monotonic() >= deadline:
                raise StorageError(self._explain_wait(lock))
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            pause = min(2 * pause, 0.25)
        with file:
            yield file

    def _try_to_take(self, lock: str) -> io.FileIO | None:
        if self.mode != "os":
            with contextlib.suppress(FileExistsError):
                return open_for_locking(lock, os.O_CREAT | os.O_EXCL)
            return None
        file = open_for_locking(lock, os.O_CREAT)
        try:
            # The last holder may have renamed or removed the file since it was opened here.
            if try_lock(file) and _is_at(file, lock):
                return file
        except OSError as error:
            file.close()
            raise StorageError(
                f"Could not lock {lock}: {error}. If this filesystem has no locks, pass "
                f'Options(storage={{"file_io_locking": {{"mode": "lockfile"}}}}). {MOUNT_ADVICE}'
            ) from error
        file.close()
        return None

    def _explain_wait(self, lock: str) -> str:
        if self.mode == "os":
            return (
                f"Another process has held the lock on {lock} for over {self._seconds:g} s, so nothing was committed. "
                "It is probably a save that is frozen. End that process, or save to another path."
            )
        return (
            f"The lock file {lock} was still there after {self._seconds:g} s, so nothing was committed. A save that "
            "is killed in its commit leaves it behind. If no other job is saving to this path, delete it and try again."
        )


def write_all(file: io.FileIO, data: bytes | memoryview, *, durable: bool = True) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    if durable:
        os.fsync(file.fileno())


def _is_at(file: io.FileIO, name: str) -> bool:
    # Opening a file makes NFS ask the server, where `stat` may answer from its cache.
    with contextlib.suppress(FileNotFoundError), io.FileIO(name) as other:
        return os.path.sameopenfile(file.fileno(), other.fileno())
    return False


def _remove(name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name)
