"""Lets the ranks of one call read one another's files.

A link is a gloo group of two ranks, made when one first wants a file from the other. So a rank is connected only to
those that it reads from, the training group is never used, and a link that fails takes no other with it.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from treeckpt.errors import CheckpointError, RankError
from treeckpt.options import MiB
from treeckpt.ranks.connection import Connection
from treeckpt.ranks.exchange import Exchange
from treeckpt.storage import MissingFileError, Storage, StorageError
from treeckpt.workers import polls

_SLICE_BYTES = 4 * MiB
_MOST_REPLIES = 8
"""How many slices a rank holds in memory for its peers at once."""
_MESSAGE_BYTES = 2048
_GRACE_SECONDS = 3.0
_LONGEST_SECONDS = 30 * 86400.0
_MISSING, _FAILED = -1, -2
_NETWORK_ADVICE = "If the nodes cannot reach one another, set GLOO_SOCKET_IFNAME to the interface that joins them."


class PeerLinks:
    """Within its `with` block, this rank answers reads of `storage`, and can read the other ranks' in turn.

    The block must end with a round, so that no rank stops answering while another still reads.
    """

    def __init__(self, exchange: Exchange, storage: Storage) -> None:
        self._exchange, self._storage = exchange, storage
        self._timeout = min(storage.options.timeout, _LONGEST_SECONDS)
        self._links: dict[int, _Link] = {}
        self._threads: list[threading.Thread] = []
        self._closed, self._room = threading.Event(), threading.Semaphore(_MOST_REPLIES)
        self._listener = threading.Thread(target=self._listen, name="treeckpt-peers", daemon=True)

    def __enter__(self) -> Self:
        if self._exchange.size > 1:
            self._listener.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:  # The others drop their links only once they have heard.
            self._exchange.call_off(error)
        self._closed.set()
        for link in list(self._links.values()):
            link.close()
        deadline = time.monotonic() + min(self._timeout, _GRACE_SECONDS)
        for thread in [self._listener, *self._threads]:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        vars(self).pop("_shared_devices", None)  # Their ports close now, although a traceback may keep this object.

    def read_into(self, rank: int, key: str, out: memoryview, start: int) -> int:
        """Fill `out` from a position of another rank's file, as far as that goes. Return the file's size."""
        link = self._links.setdefault(rank, _Link())
        size = 0
        for at in range(0, max(len(out), 1), _SLICE_BYTES):
            with link.turn:
                size, cause = self._request(link, rank, key, out[at : at + _SLICE_BYTES], start + at)
            if size == _MISSING:
                raise MissingFileError(f"{key} is missing on the node of rank {rank}.")
            if size == _FAILED:
                raise StorageError(f"Could not read {key} from rank {rank}: {cause}")
        return size

    def _request(self, link: _Link, rank: int, key: str, out: memoryview, start: int) -> tuple[int, str]:
        if link.failure is None:
            try:
                if link.group is None:
                    link.group = self._open(rank)
                link.send(_message(start, len(out), key), self._timeout)
                size, count, cause = link.receive_message(self._timeout)
                link.receive(out[:count], self._timeout)
                return size, cause
            except RuntimeError as error:
                link.close(str(error).partition("\n")[0])
            except BaseException as error:  # A reply may be on its way, which the next request would take for its own.
                link.close(repr(error))
                raise
        self._exchange.check(at_once=True)  # If the other rank has given up, its reason says more.
        return _FAILED, f"it has died, or is stuck or cut off ({link.failure}). {_NETWORK_ADVICE}"

    def _open(self, holder: int) -> Any:
        """Nothing can interrupt gloo while it connects. So a thread does that, while this one watches for failures."""
        group = futures.Future[Any]()

        def connect() -> None:
            try:
                group.set_result(self._connect(self._exchange.rank, holder))
            except BaseException as error:
                group.set_exception(error)

        self._knock(holder)
        self._start(connect)
        while not futures.wait([group], 0.1).done:
            self._check()
        return group.result()

    def _start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="treeckpt-link", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _knock(self, rank: int) -> None:
        """Tell a rank to make its end of a link."""
        store, prefix = self._exchange.mailbox()
        number = store.add(f"{prefix}/knocks/{rank}", 1)
        store.set(f"{prefix}/knocks/{rank}/{number}", str(self._exchange.rank))

    def _listen(self) -> None:
        store, prefix = self._exchange.mailbox()
        knocks = f"{prefix}/knocks/{self._exchange.rank}"
        with contextlib.suppress(RankError):  # The call's next round reports a store that has ended.
            for number in itertools.count(1):
                began = time.monotonic()
                while not store.check([f"{knocks}/{number}"]):
                    if self._closed.wait(min(0.002 + (time.monotonic() - began) / 20, 0.1)):
                        return store.delete_key(knocks)
                reader = int(store.get(f"{knocks}/{number}"))
                store.delete_key(f"{knocks}/{number}")
                self._start(partial(self._answer_all, reader))

    def _answer_all(self, reader: int) -> None:
        """This ends when the reader closes the link. Once there is one, a failure here closes it for the reader."""
        link = _Link()
        try:
            link.group = self._connect(reader, self._exchange.rank)
            while True:
                start, count, key = link.receive_message(_LONGEST_SECONDS)
                with self._room:
                    self._answer(link, key, start, count)
        except (RuntimeError, CheckpointError) as error:
            if link.group is None and not self._closed.is_set():  # The reader would wait for the whole timeout.
                cause = str(error).partition("\n")[0]
                self._exchange.call_off(RankError(f"It cannot connect to rank {reader} ({cause}). {_NETWORK_ADVICE}"))
        finally:
            link.close()

    def _answer(self, link: _Link, key: str, start: int, count: int) -> None:
        try:
            with self._storage.opened(key) as read_into:
                status = self._storage.stat(key)
                size = 0 if status is None else status.size
                data = np.empty(max(0, min(count, size - start)), np.uint8).data
                if not read_into(data, start):
                    raise StorageError(f"{self._storage.name(key)} has shrunk.")
        except StorageError as error:
            status_code = _MISSING if isinstance(error, MissingFileError) else _FAILED
            return link.send(_message(status_code, 0, str(error)), self._timeout)
        link.send(_message(size, len(data), ""), self._timeout)
        link.send(data, self._timeout)

    def _connect(self, reader: int, holder: int) -> Any:
        store, prefix = self._exchange.mailbox()
        meeting = _Rendezvous(store, f"{prefix}/links/{reader}-{holder}", self._timeout, self._check)
        settings = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        # With this variable, gloo tells a device's connections apart by rank alone, and every link has ranks 0 and 1.
        can_share = "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER" not in os.environ
        settings._devices, settings._threads = self._shared_devices if can_share else _new_devices(), 1
        settings._timeout = datetime.timedelta(seconds=self._timeout)
        link, is_holder = _Link(), self._exchange.rank == holder
        link.group = dist.ProcessGroupGloo(meeting, int(is_holder), 2, settings)
        # Gloo's connection can succeed although the other end has failed, and only a transfer shows that it has not.
        (link.send if is_holder else link.receive)(memoryview(bytearray(1)), self._timeout)
        meeting.clear()
        return link.group

    def _check(self) -> None:
        self._exchange.check()
        if self._closed.is_set():
            raise RankError("The call has ended.")

    @cached_property
    def _shared_devices(self) -> Any:
        """The links share their devices, as each costs a thread and a port."""
        return _new_devices()


def _new_devices() -> list[Any]:
    """Devices for the network interfaces that torch would pick. A link hangs on one with TORCH_GLOO_LAZY_INIT."""
    gloo: Any = dist.ProcessGroupGloo
    names = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    devices = [gloo.create_device(interface=name, lazy_init=False) for name in names]
    return devices or [gloo.create_default_device(lazy_init=False)]


class _Link:
    """One end of a link. A message has two numbers and a text, and a reply's bytes follow its message."""

    def __init__(self) -> None:
        self.group: Any = None
        self.failure: str | None = None
        self.turn = threading.Lock()

    def send(self, data: memoryview, seconds: float) -> None:
        self._transfer("send", data, seconds)

    def receive(self, out: memoryview, seconds: float) -> None:
        self._transfer("recv", out, seconds)

    def receive_message(self, seconds: float) -> tuple[int, int, str]:
        message = bytearray(_MESSAGE_BYTES)
        self.receive(memoryview(message), seconds)
        first, second = np.frombuffer(message, "<i8", 2).tolist()
        return first, second, message[16:].rstrip(b"\0").decode(errors="replace")

    def close(self, reason: str = "The link is closed.") -> None:
        self.group, self.failure = None, reason  # Gloo closes the connection once nothing refers to the group.

    def _transfer(self, method: str, data: memoryview, seconds: float) -> None:
        if len(data):
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            getattr(self.group, method)([tensor], 1 - self.group.rank(), 0).wait(datetime.timedelta(seconds=seconds))


def _message(first: int, second: int, text: str) -> memoryview:
    data = np.array([first, second], "<i8").tobytes() + text.encode(errors="replace")
    return memoryview(bytearray(data[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")))


class _Rendezvous(dist.Store):
    """The keys through which the two ends of a link find each other. A wait for one ends if any rank fails."""

    def __init__(self, store: Connection, prefix: str, timeout: float, check: Callable[[], None]) -> None:
        super().__init__()
        self._store, self._prefix, self._seconds, self._check = store, prefix, timeout, check
        self._own: set[str] = set()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._own.add(key)
        self._values[key] = value
        self._store.set(f"{self._prefix}/{key}", value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            if key not in self._values:
                self._values[key] = self._wait_for(f"{self._prefix}/{key}")

    def clear(self) -> None:
        """Delete the other end's keys, which would otherwise pile up in the store with every save."""
        for key in self._values.keys() - self._own:
            self._store.delete_key(f"{self._prefix}/{key}")

    def _wait_for(self, key: str) -> bytes:
        for _ in polls(self._seconds):
            if self._store.check([key]):
                return self._store.get(key)
            self._check()
        raise RuntimeError(f"It did not answer in {self._seconds:g} s.")
