"""A cache of what has been read, which threads share."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any


class ChunkCache:
    """A least-recently-used cache, bounded in bytes. Threads that want the same entry share one load."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._empty()

    def _empty(self) -> None:
        self._nbytes = 0
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _CacheEntry] = {}
        self._latest: tuple[Hashable, Any] | None = None
        self._pid = os.getpid()

    def get(self, key: Hashable, nbytes: int, load: Callable[..., Any], *args: Any) -> Any:
        """The entry of a key, which is `load(*args)` and takes `nbytes`."""
        latest = self._latest
        if latest is None or latest[0] != key:  # Neighbours mostly want the same entry, which then takes no lock.
            latest = self._latest = key, self._get(key, nbytes, partial(load, *args))
        return latest[1]

    def _get(self, key: Hashable, nbytes: int, load: Callable[[], Any]) -> Any:
        if self._pid != os.getpid():  # The threads that held the lock or were loading are not in a forked child.
            self._empty()
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is None:
                entry = _CacheEntry(nbytes, threading.Lock())
                self._nbytes += nbytes
                while self._entries and self._nbytes > self._limit:
                    self._nbytes -= self._entries.pop(next(iter(self._entries))).nbytes
            self._entries[key] = entry
        with entry.lock:
            if entry.error is not None:
                raise entry.error
            try:
                if entry.value is None:
                    entry.value = load()
            except BaseException as error:
                entry.error = error
                with self._lock:  # The threads that are waiting share the failure, and the next read tries again.
                    if self._entries.get(key) is entry:
                        self._nbytes -= self._entries.pop(key).nbytes
                raise
        return entry.value


@dataclass(slots=True)
class _CacheEntry:
    nbytes: int
    lock: threading.Lock
    value: Any = None
    error: BaseException | None = None
