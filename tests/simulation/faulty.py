"""Puts a world's faults into every operation of `Storage`, and every request of `Exchange` to its store."""

import collections
import contextlib
import gc
import logging
import re
import threading
import types
import warnings
from functools import partial
from unittest import mock

import tensorstore as ts
import torch.distributed as dist

import treeckpt.storage
from tests.simulation.world import TIMEOUT, current_rank
from treeckpt import workers
from treeckpt.ranks import connection, exchange
from treeckpt.saving import background, cleanup, pipeline
from treeckpt.storage import FileStatus, Storage, StorageError, local
from treeckpt.store import commit


class MemoryBucket(Storage):
    """An object store: it has no folders and no locks, and a request may arrive after its sender gave up."""

    objects = None

    @property
    def kvstore(self):
        return self.objects / f"{self.path.removeprefix('memory://')}/"

    def claim_scope(self):
        return f"job {current_rank().job.number}"

    def stat(self, key):
        data = self.read(key) if key else None
        return FileStatus("file", len(data)) if data is not None else FileStatus("folder") if self.list(key) else None

    def list(self, folder="", *, deep=False):
        names = [key.decode() for key in (self.kvstore / (folder and f"{folder}/")).list().result()]
        return sorted(names if deep else {name.partition("/")[0] for name in names})

    def read(self, key, start=0, stop=None, version=None):
        data = self.read_current(key, 0)[0]
        return None if data is None else data[start:stop]

    def read_whole(self, key, limit):
        return self.read(key)

    def read_current(self, key, limit):
        found = self.kvstore.read(key).result()
        return found.value if found.state == "value" else None, found.stamp.generation

    def replace(self, key, data, generation):
        return bool(self.kvstore.write(key, data, if_equal=generation).result().generation)

    def delete(self, keys):
        for key in keys:
            self.kvstore.write(key, None).result()


class Faults:
    def __init__(self, world):
        self.world = world
        self.commits = []
        """The path and the version of each manifest that has arrived, in order."""
        self.before_data = lambda: None
        """Called before each chunk is written."""
        self._inside = threading.local()
        self._answers = collections.defaultdict(list)
        self._hidden_until, self._busy_until, self._broken = {}, {}, set()

    @contextlib.contextmanager
    def suspended(self):
        was_inside, self._inside.value = getattr(self._inside, "value", False), True
        try:
            yield
        finally:
            self._inside.value = was_inside

    def storage_class(self, base):
        def wrapped(name):
            return lambda storage, *arguments, **settings: self._operate(base, name, storage, arguments, settings)

        def delete(storage, keys):  # One file at a time, so that a fault can come between any two.
            for key in keys:
                self._operate(base, "delete", storage, ([key],), {})

        def write_slices(storage, key, slices):  # As one write, which then meets the faults of any other.
            Storage.write_slices(storage, key, slices)

        def claim(storage, key):
            base.claim(storage, key)
            current_rank().at_exit.append(partial(storage.release, key))

        names = ["stat", "list", "read", "read_current", "call", "replace", "sync"]
        others = {"delete": delete, "claim": claim, "write_slices": write_slices}
        return type(base.__name__, (base,), {name: wrapped(name) for name in names} | others)

    def _operate(self, base, name, storage, arguments, settings):
        def perform():
            with self.suspended():
                answer = getattr(base, name)(storage, *arguments, **settings)
            if name == "replace" and answer:
                self.commits.append((storage.path, int(re.search(rb"version (\d+)", arguments[1])[1])))
            return answer

        if current_rank() is None or getattr(self._inside, "value", False):
            return perform()
        operation, key = arguments[:2] if name == "call" else (name, arguments[0] if arguments else "")
        path = storage.name(key[0] if name == "delete" else key)
        fault = self.world.fault_for(operation, path)
        if operation == "write" and "/c." in path:
            self.before_data()
        if fault == "arrive late":
            self.world.schedule(self.world.delay_of(fault), perform)
        elif delay := self.world.delay_of(fault):
            self.world.sleep(delay)
        if fault == "lose the reply":
            perform()
        if fault in ("fail", "lose the reply", "arrive late"):
            raise StorageError(f"Could not {operation} {path}: a simulated fault")
        answer = perform()
        if name in ("stat", "list", "read", "read_current"):
            return self._perhaps_out_of_date((name, path, arguments[1:], *settings), fault, answer)
        return answer

    def _perhaps_out_of_date(self, question, fault, answer):
        """A stale answer is an earlier one, or the one from before the file was made. A lag hides another's index."""
        name, path, *_ = question
        earlier = self._answers[question]
        if answer not in earlier:
            earlier.append(answer)
        if fault == "stale":
            return self.world.random.choice([*earlier[:-1], {"list": [], "read_current": (None, b"")}.get(name)])
        if name == "read" and re.search(r"index-[1-9]", path) and "/" in path:
            if fault == "lag" and len(earlier) == 1 and not self._is_committed(path):
                self._hidden_until.setdefault(path, self.world.now + TIMEOUT / 5)
            if self.world.now < self._hidden_until.get(path, 0):
                return None
        return answer

    def _is_committed(self, index):
        return any(index.startswith(f"{path}/") and "/run/" in path for path, _ in self.commits)

    def request(self, real, link, method, *arguments):
        """A connection's requests arrive in order, so one that stalls holds up those behind it."""
        rank, world = current_rank(), self.world
        fault = world.fault_for(method, "of the store")

        def send(request, seconds):
            if fault == "lose the reply":
                request()
            if fault in ("fail", "lose the reply"):
                self._broken.add(link)
            if link in self._broken or rank.job.store_has_ended:
                raise dist.DistNetworkError("a simulated fault")
            self._busy_until[link] = max(world.now, self._busy_until.get(link, 0)) + world.delay_of(fault)
            wait = self._busy_until[link] - world.now
            if wait > seconds:
                world.schedule(wait, request)
                world.sleep(seconds)
                raise TimeoutError
            if wait:
                world.sleep(wait)
            return request()

        link._send = send
        return real(link, method, *arguments)


class _NoThreads:
    """Stands in for `threading`. Without a thread to be had, treeckpt does the work on its caller's."""

    def __getattr__(self, name):
        return getattr(threading, name)

    def Thread(self, **_):
        raise RuntimeError("can't start new thread")


class _StateOfEachRank(threading.local, background._ProcessState):
    def __init__(self):
        background._ProcessState.__init__(self)


@contextlib.contextmanager
def installed(world):
    faults, request = Faults(world), connection.Connection._request
    tokens = types.SimpleNamespace(token_hex=lambda count: world.random.randbytes(count).hex())
    replacements = [
        (treeckpt.storage, "LocalStorage", faults.storage_class(local.LocalStorage)),
        (treeckpt.storage, "_BY_SCHEME", {"memory": faults.storage_class(MemoryBucket)}),
        (MemoryBucket, "objects", ts.KvStore.open("memory://").result()),
        (connection.Connection, "_request", lambda *arguments: faults.request(request, *arguments)),
        (connection, "threading", _NoThreads()),
        (background, "start_thread", lambda work, name: False),
        (cleanup, "start_thread", world.start_thread),
        (background, "_process", _StateOfEachRank()),
        (pipeline, "_agreements", {}),
        (exchange, "time", world),
        (
            workers,
            "time",
            types.SimpleNamespace(monotonic=world.monotonic, sleep=world.sleep_between_polls, process_time=float),
        ),
        (commit, "secrets", tokens),
        (local, "fsync", lambda path: None),  # No power is cut here.
        (logging.getLogger("treeckpt"), "disabled", True),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(gc.enable)  # Each save puts back the setting that it found, which may be another rank's.
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield faults
