"""A connection to the process group's Store on which no request waits for longer than a timeout.

A TCPStore's own requests wait for as long as the process that hosts it is frozen. So a thread makes them, in order,
and the caller waits for that thread.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from treeckpt.errors import RankError, SettingError

_SLICES = 10
_clones: weakref.WeakKeyDictionary[dist.Store, dist.Store] = weakref.WeakKeyDictionary()
"""The one further socket that this process has to each group's Store. Its host needs a descriptor for every socket."""


class Connection:
    """Its methods are those of a Store. They raise `RankError` if the store has ended or does not answer."""

    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._shared, self._prefix = store, prefix
        self._own: dist.Store | None = None
        self._timeout = self._patience = 0.0
        self._requests: queue.SimpleQueue[Callable[[], None] | None] | None = None
        with contextlib.suppress(RuntimeError):  # No more threads are to be had, so the caller makes the requests.
            requests = queue.SimpleQueue[Callable[[], None] | None]()
            threading.Thread(target=_serve, args=(requests,), name="treeckpt-store", daemon=True).start()
            weakref.finalize(self, requests.put, None).atexit = False  # A save at exit still needs the thread.
            self._requests = requests

    def begin_call(self, timeout: float) -> None:
        """Give each request this long. Once one has run out, the call's later ones are sent without waiting."""
        self._timeout = self._patience = timeout

    def check(self, keys: list[str]) -> bool:
        return bool(self._request("check", keys))

    def get(self, key: str) -> bytes:
        return bytes(self._request("get", key))

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(self._request("multi_get", keys))

    def set(self, key: str, value: bytes | str) -> None:
        self._request("set", key, value)

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return bytes(self._request("compare_set", key, expected, value))

    def add(self, key: str, amount: int) -> int:
        return int(self._request("add", key, amount))

    def delete_key(self, key: str) -> None:
        self._request("delete_key", key)

    def _request(self, method: str, *arguments: object) -> Any:
        try:
            return self._send(lambda: getattr(self._connected(), method)(*arguments), self._patience)
        except dist.DistError as error:
            cause = str(error).partition("\n")[0]
            raise RankError(f"Lost the process group's store: rank 0, or its launcher, has ended. {cause}") from error
        except TimeoutError:
            self._patience = 0
            raise RankError(
                f"The process group's store did not answer in {self._timeout:g} s: rank 0, or its launcher, is frozen "
                "or cut off. Restart the job, or raise Options.timeout if such pauses are to be expected."
            ) from None

    def _send(self, request: Callable[[], Any], seconds: float) -> Any:
        if self._requests is None:
            return request()
        answers = queue.SimpleQueue[tuple[Any, Exception | None]]()

        def answer() -> None:
            try:
                answers.put((request(), None))
            except Exception as error:
                answers.put((None, error))

        self._requests.put(answer)
        for _ in range(_SLICES):  # If it is this process that was frozen, that uses up only one slice.
            with contextlib.suppress(queue.Empty):
                value, error = answers.get(timeout=min(seconds / _SLICES, threading.TIMEOUT_MAX / 2))
                if error is not None:
                    raise error
                return value
        raise TimeoutError

    def _connected(self) -> dist.Store:
        """A socket that no blocking call of torch's can hold up. treeckpt's requests never wait, so they share it."""
        if self._own is None:
            try:
                if self._shared not in _clones:
                    _clones.setdefault(self._shared, self._shared.clone())  # type: ignore[attr-defined]
                self._own = dist.PrefixStore(self._prefix, _clones[self._shared])
            except RuntimeError as error:
                if "pure virtual" not in str(error):
                    raise
                raise SettingError(
                    "The ranks agree through the process group's store, and this group has none, as under the MPI "
                    "backend. Make a torch.distributed.TCPStore on every rank, and pass "
                    "Options(group=torch.distributed.ProcessGroup(store, rank, world_size))."
                ) from error
        return self._own


def _serve(requests: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (request := requests.get()) is not None:
        request()
        del request  # It would keep its connection, and so this thread, alive.
