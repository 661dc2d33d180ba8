"""A rank's work around a save, such as deleting old files, which must not make it late for the other ranks.

They wait for it for `Options.timeout`. So the rank does such work on a thread, and waits for that for
half as long. Work that takes longer goes on beside training.
"""

from __future__ import annotations

import collections
import logging
import math
import threading
from collections.abc import Callable
from functools import partial

from treeckpt.options import Options
from treeckpt.ranks.exchange import group_of
from treeckpt.workers import polls

logger = logging.getLogger("treeckpt")
_this_thread = threading.local()


def is_cleaning() -> bool:
    """Whether the caller is work that a `Cleanup` runs."""
    return getattr(_this_thread, "is_cleaning", False)


def start_thread(work: Callable[[], None], name: str) -> bool:
    """Start a thread that exit waits for. If this returns False, the caller has to do the work itself."""
    if not threading.main_thread().is_alive():  # The interpreter is exiting, and may not wait for a new thread.
        return False
    try:
        threading.Thread(target=work, name=name, daemon=False).start()
    except RuntimeError:  # No more threads are to be had.
        return False
    return True


class Cleanup:
    """Runs pieces of work one at a time, in the order in which they came."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting = collections.deque[Callable[[], object]]()
        self._is_busy = False
        self._failures: list[BaseException] = []

    def run(self, work: Callable[[], object], description: str, options: Options) -> None:
        """Start `work`, and wait for it. Raise its failure, or that of earlier work that ended late.

        A process that acts alone keeps nobody waiting, so it waits for as long as the work takes.
        """
        group = group_of(options)
        is_alone = group is None or group.size() == 1
        is_late = threading.Event()
        with self._lock:
            self._waiting.append(partial(self._keep_failure, work, description, is_late))
            was_busy, self._is_busy = self._is_busy, True
        if not was_busy and (is_alone or not start_thread(self._do_waiting_work, "treeckpt-cleanup")):
            self._do_waiting_work()
        if not self.wait(math.inf if is_alone else options.timeout / 2):
            is_late.set()
            logger.warning("%s has taken over %g s, and goes on in the background.", description, options.timeout / 2)
        self.raise_failure()

    def wait(self, seconds: float = math.inf) -> bool:
        """Return whether all work has ended in this time."""
        return any(not self._is_busy for _ in polls(seconds))

    def raise_failure(self) -> None:
        """Raise the first failure that has not been raised yet."""
        if self._failures:
            raise self._failures.pop(0)

    def _keep_failure(self, work: Callable[[], object], description: str, is_late: threading.Event) -> None:
        try:
            work()
        except BaseException as error:
            self._failures.append(error)
            if is_late.is_set():  # There may be no later call to raise it.
                logger.error("%s ended with %s: %s", description, type(error).__name__, error)

    def _do_waiting_work(self) -> None:
        was_cleaning, _this_thread.is_cleaning = is_cleaning(), True
        while (work := self._next_work()) is not None:
            work()
        _this_thread.is_cleaning = was_cleaning

    def _next_work(self) -> Callable[[], object] | None:
        with self._lock:
            self._is_busy = bool(self._waiting)
            return self._waiting.popleft() if self._waiting else None
