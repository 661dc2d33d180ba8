"""The one save that a process may have in flight, and what becomes of its failure.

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

from treeckpt.errors import CheckpointError, shown
from treeckpt.options import Options
from treeckpt.ranks.exchange import group_of
from treeckpt.saving.cleanup import is_cleaning, start_thread
from treeckpt.saving.pipeline import SaveRequest, logger, open_save
from treeckpt.saving.snapshot import StagingMemory


class PendingSave(Future[None]):
    """A future that knows whether anyone has looked at it. It cannot be cancelled, as other ranks count on it."""

    def __init__(self, *, seen: bool = False) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._seen = seen
        self._pid = os.getpid()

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
        return super().exception(timeout)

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


class _ProcessState:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.staging = StagingMemory()
        self.last = PendingSave.finished()
        self.last_by_owner = weakref.WeakKeyDictionary[object, PendingSave]()
        self.unseen: list[PendingSave] = []
        """The saves that may have a failure to report at exit."""
        self.writer: threading.Thread | None = None

    def last_of(self, owner: object) -> PendingSave:
        return self.last_by_owner.get(self if owner is None else owner) or PendingSave.finished()

    def record(self, pending: PendingSave, owner: object) -> None:
        self.last = self.last_by_owner[self if owner is None else owner] = pending
        self.unseen = [*filter(PendingSave.has_unseen_failure, self.unseen), pending]


_process = _ProcessState()


def is_inside() -> bool:
    """Whether the caller is a callback of the save in flight, which it therefore must not wait for."""
    return threading.current_thread() is _process.writer or is_cleaning()


def is_in_flight() -> bool:
    return not _process.last.done()


def refuse_collective_inside(options: Options) -> None:
    """The other ranks run no callback, so they would never come."""
    if is_inside() and (group := group_of(options)) is not None and group.size() > 1:
        raise CheckpointError("on_saved runs on rank 0 alone. Pass Options(solo=True) to what it calls.")


def finish(owner: object = None) -> PendingSave:
    """Wait for the save in flight, whoever owns it, and return this owner's last save."""
    if is_inside():
        return PendingSave.finished()
    pending = _process.last_of(owner)
    _process.last.wait()
    return pending


def release() -> None:
    """Free the staging memory, once the save in flight has done with it."""
    if is_inside():
        return  # Another thread may hold the turn, and be waiting for this one.
    with _process.turn:
        finish()
        _process.staging.release()


def start(
    prepare: Callable[[], SaveRequest],
    path: object,
    options: Options,
    called: float,
    then: Callable[[], None] | None = None,
    owner: object = None,
) -> PendingSave:
    """Take a snapshot of a request, and write it on another thread. Rank 0 calls `then` there, after the commit."""
    if is_inside():
        raise CheckpointError("A callback of an asynchronous save cannot start another. Call treeckpt.save there.")
    group = group_of(options)  # The thread must act with today's group, whatever the caller does to it next.
    options = dataclasses.replace(options, group=group, solo=group is None)
    accepted = Future[bool]()
    with _process.turn:
        earlier = finish(owner)
        try:
            earlier.raise_unseen()
            request = prepare()
            request = dataclasses.replace(request, tree=_process.staging.snapshot(request.tree, options))
        except BaseException as error:
            # The other ranks are told from the thread, so that this one need not wait for them to come.
            _launch(PendingSave(seen=True), owner, partial(_refuse, options, path, f"{type(error).__name__}: {error}"))
            raise
        blocked = time.perf_counter() - called
        pending = _launch(
            PendingSave(), owner, partial(_write, request, options, path, accepted, (called, blocked), then)
        )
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
    accepted: Future[bool],
    times: tuple[float, float],
    then: Callable[[], None] | None,
) -> None:
    """`accepted` learns whether every rank has come with a snapshot."""
    try:
        with open_save(options, path) as run:
            run.save(request, partial(accepted.set_result, True))
            run.log(*times)
            if then is not None:
                run.exchange.afterwards(then)
    except BaseException as error:
        where = shown(request.storage.path)
        logger.error("The background save to %s ended with %s: %s", where, type(error).__name__, error)
        error.add_note(f"This comes from the background save to {where}.")
        raise
    finally:
        if not accepted.done():
            accepted.set_result(False)


def _refuse(options: Options, path: object, cause: str) -> None:
    with open_save(options, path):
        raise CheckpointError(f"it could not take its snapshot. {cause}")


def _launch(pending: PendingSave, owner: object, work: Callable[[], None]) -> PendingSave:
    def run() -> None:
        _process.writer = threading.current_thread()
        try:
            work()
        except BaseException as error:
            report = partial(pending.set_exception, error)
        else:
            report = partial(pending.set_result, None)
        _process.writer = None  # Once the save has ended, its callbacks and other threads may start the next.
        report()

    _process.record(pending, owner)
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
