"""The saves that a process has in flight, and what becomes of their failures.

There is one save in flight at a time. Beside it there may be one to a manager's backing, which can take much longer.
A failure belongs to the save's owner, which is a manager, or else the plain verbs together. Only the owner raises it.
"""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from treeckpt.errors import CheckpointError, shown
from treeckpt.options import Options
from treeckpt.ranks.exchange import group_of
from treeckpt.saving.cleanup import is_cleaning, start_thread
from treeckpt.saving.description import TreeToSave
from treeckpt.saving.pipeline import SaveRequest, logger, open_save
from treeckpt.saving.snapshot import StagingMemory

MAIN, BACKING = "save", "save to the backing"
"""The lanes. Each has one save in flight at most, and its own channel between the ranks."""


class PendingSave(Future[None]):
    """A future that knows whether anyone has looked at it. It cannot be cancelled, as other ranks count on it."""

    def __init__(self, *, seen: bool = False) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._seen = seen
        self._pid = os.getpid()
        self._is_awaited = False

    @staticmethod
    def finished() -> PendingSave:
        pending = PendingSave()
        pending.set_result(None)
        return pending

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait(timeout)
        self._seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def wait(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the end, and return the failure without counting that as a look."""
        if self._pid != os.getpid():
            raise CheckpointError("This save belongs to the parent process, so a forked child cannot wait for it.")
        if timeout != 0:
            self._is_awaited = True
        return super().exception(timeout)

    def is_awaited(self) -> bool:
        """Whether the program has waited for this save, or has ended. There is then no training to spare."""
        return self._is_awaited or not threading.main_thread().is_alive()

    def has_unseen_failure(self) -> bool:
        return not self._seen and self._pid == os.getpid() and self.done() and self.wait() is not None

    def raise_unseen(self) -> None:
        if self.has_unseen_failure():
            self.result()

    def join(self) -> None:
        """Wait for the end, and raise a failure that nobody has seen. A callback of a save does not wait."""
        if not is_inside():
            self.wait()
            self.raise_unseen()


class _Staged:
    """Staging memory, the snapshot that it holds, and the saves that read that."""

    def __init__(self) -> None:
        self.memory = StagingMemory()
        self.tree: TreeToSave | None = None
        self.readers: list[PendingSave] = []

    def is_free(self) -> bool:
        return all(pending.done() for pending in self.readers)


class _ProcessState:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.staged: list[_Staged] = []
        self.last = {MAIN: PendingSave.finished(), BACKING: PendingSave.finished()}
        self.last_by_owner = weakref.WeakKeyDictionary[object, PendingSave]()
        self.unseen: list[PendingSave] = []
        """The saves that may have a failure to report at exit."""
        self.writers: set[threading.Thread] = set()

    def free_staging(self) -> _Staged:
        """Memory for a new snapshot. There is a second block only while a save to a backing reads the first."""
        free = [staged for staged in self.staged if staged.is_free()]
        for spare in free[1:]:
            spare.memory.release()
            self.staged.remove(spare)
        if not free:
            self.staged.append(_Staged())
        chosen = free[0] if free else self.staged[-1]
        chosen.tree, chosen.readers = None, []
        return chosen

    def last_of(self, owner: object) -> PendingSave:
        return self.last_by_owner.get(self if owner is None else owner) or PendingSave.finished()

    def record(self, pending: PendingSave, owner: object, lane: str) -> None:
        self.last[lane] = self.last_by_owner[self if owner is None else owner] = pending
        self.unseen = [*(one for one in self.unseen if not one.done() or one.has_unseen_failure()), pending]


_process = _ProcessState()


def is_inside() -> bool:
    """Whether the caller is a callback of the save in flight, which it therefore must not wait for."""
    return threading.current_thread() in _process.writers or is_cleaning()


def is_in_flight(lane: str = MAIN) -> bool:
    return not _process.last[lane].done()


def refuse_collective_inside(options: Options) -> None:
    """The other ranks run no callback, so they would never come."""
    if is_inside() and (group := group_of(options)) is not None and group.size() > 1:
        raise CheckpointError("on_saved runs on rank 0 alone. Pass Options(solo=True) to what it calls.")


def finish(owner: object = None, lane: str = MAIN) -> PendingSave:
    """Wait for the save in flight, whoever owns it, and return this owner's last save."""
    if is_inside():
        return PendingSave.finished()
    pending = _process.last_of(owner)
    _process.last[lane].wait()
    return pending


def finish_all() -> None:
    """Wait for the saves in flight in both lanes."""
    finish()
    finish(lane=BACKING)


def release() -> None:
    """Free the staging memory, once the saves in flight have done with it."""
    if is_inside():
        return  # Another thread may hold the turn, and be waiting for this one.
    with _process.turn:
        finish_all()
        while _process.staged:
            _process.staged.pop().memory.release()


def start(
    tree: Any,
    prepare: Callable[[Any], SaveRequest],
    path: object,
    options: Options,
    called: float,
    then: Callable[[], None] | None = None,
    owner: object = None,
    lane: str = MAIN,
    follows: PendingSave | None = None,
) -> PendingSave:
    """Take a snapshot of `prepare(tree)`, and write it on another thread, where `then` is called after the commit.

    `follows` is a save of the same tree that has just started. This one then shares its snapshot, which `prepare`
    gets in place of the tree, and is written once that has ended.
    """
    if is_inside():
        raise CheckpointError("A callback of an asynchronous save cannot start another. Call treeckpt.save there.")
    group = group_of(options)  # The thread must act with today's group, whatever the caller does to it next.
    options = dataclasses.replace(options, group=group, solo=group is None)
    accepted = Future[bool]()
    with _process.turn:
        earlier = finish(owner, lane)
        try:
            earlier.raise_unseen()
            staged = next((one for one in _process.staged if follows in one.readers), None) or _process.free_staging()
            request = prepare(tree if staged.tree is None else staged.tree)
            if staged.tree is None:
                staged.tree = staged.memory.snapshot(request.tree, options)
                request = dataclasses.replace(request, tree=staged.tree)
        except BaseException as error:
            # The other ranks are told from the thread, so that this one need not wait for them to come.
            refuse = partial(_refuse, options, path, lane, f"{type(error).__name__}: {error}")
            _launch(PendingSave(seen=True), owner, lane, refuse)
            raise
        blocked = time.perf_counter() - called
        pending = PendingSave()
        request = dataclasses.replace(request, is_awaited=pending.is_awaited)
        write = partial(_write, request, options, path, lane, accepted, (called, blocked), then, follows)
        staged.readers.append(_launch(pending, owner, lane, write))
    # Another rank may be raising the earlier failure from this very call. Unless this rank raises now too,
    # the two would fail each other's saves by turns, for ever.
    if earlier.wait() is not None and not accepted.result():
        pending.result()
    if not threading.main_thread().is_alive():  # It may be too late for the report at exit.
        pending.result()
    return pending


def _write(
    request: SaveRequest,
    options: Options,
    path: object,
    lane: str,
    accepted: Future[bool],
    times: tuple[float, float],
    then: Callable[[], None] | None,
    follows: PendingSave | None,
) -> None:
    """`accepted` learns whether every rank has come with a snapshot."""

    def accept() -> None:
        accepted.set_result(True)
        if follows is not None:  # It would otherwise have to share the processor and the network with this one.
            Future.exception(follows)  # Unlike `wait`, this does not hurry it.

    try:
        with open_save(options, path, lane) as run:
            run.save(request, accept)
            run.log(*times)
            if then is not None:
                run.afterwards(then)
    except BaseException as error:
        where = shown(request.storage.path)
        logger.error("The background save to %s ended with %s: %s", where, type(error).__name__, error)
        error.add_note(f"This comes from the background save to {where}.")
        raise
    finally:
        if not accepted.done():
            accepted.set_result(False)


def _refuse(options: Options, path: object, lane: str, cause: str) -> None:
    with open_save(options, path, lane):
        raise CheckpointError(f"it could not take its snapshot. {cause}")


def _launch(pending: PendingSave, owner: object, lane: str, work: Callable[[], None]) -> PendingSave:
    def run() -> None:
        _process.writers.add(threading.current_thread())
        try:
            work()
        except BaseException as error:
            report = partial(pending.set_exception, error)
        else:
            report = partial(pending.set_result, None)
        # Once the save has ended, its callbacks and other threads may start the next.
        _process.writers.discard(threading.current_thread())
        report()

    _process.record(pending, owner, lane)
    if not start_thread(run, "treeckpt-save"):
        run()
    return pending


@atexit.register
def _report_unseen() -> None:
    for pending in filter(PendingSave.has_unseen_failure, _process.unseen):
        print("treeckpt: an asynchronous save failed, and nothing looked at its result.", file=sys.stderr)
        traceback.print_exception(pending.exception())


def _start_afresh() -> None:
    """A forked child has no copy of the thread, and must keep out of the parent's staging memory."""
    global _process
    _process = _ProcessState()


os.register_at_fork(after_in_child=_start_afresh)
