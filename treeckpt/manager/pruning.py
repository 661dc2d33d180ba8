"""Deletes a run's expired steps, and what killed and failed saves left. Only rank 0 does this.

Deleting can be slow, and so can `on_saved`. Both run through a `Cleanup`, and may then overlap later saves.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial

from treeckpt.errors import CheckpointError, warn
from treeckpt.manager.folder import Folder
from treeckpt.manager.policy import Retention
from treeckpt.saving.background import PendingSave, is_inside
from treeckpt.saving.cleanup import Cleanup
from treeckpt.store.commit import remove
from treeckpt.store.leftovers import remove_leftovers


class Pruner:
    """A step that cannot be judged or deleted is left for the next time, with a warning, and the others go ahead."""

    def __init__(self, folder: Folder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        self._committed: set[int] = set()
        """The steps that were seen committed, which spares a request for each of them at every save."""
        self._scores: dict[int, float] = {}
        self._may_have_leftovers = True
        self._failures: list[CheckpointError] = []
        self._cleanup, self._lock = Cleanup(), threading.Lock()
        self._being_saved: int | None = None
        self._being_deleted: int | None = None
        self._unannounced: list[int] = []
        """The steps that are committed, and that `on_saved` has yet to finish with."""

    def before_save(self, step: int) -> None:
        """Make room before the first save, and before one that follows a failure."""
        storage = self._folder.storage
        with self._lock:
            if step == self._being_deleted:
                raise CheckpointError(
                    f"Step {step} of {storage.path} is still being deleted, so it cannot be saved yet. Try again later."
                )
            self._being_saved = step
        is_needed, self._may_have_leftovers = self._may_have_leftovers, True  # Until this save has committed.
        if is_needed:
            description = f"Deleting what earlier saves left in {storage.path}"
            self._cleanup.run(self._remove_all_leftovers, description, storage.options)

    def after_commit(self, just_saved: int, announce: Callable[[], None]) -> None:
        """Prune, and then call `announce`. The step is not deleted before that has returned."""
        storage = self._folder.storage
        self._may_have_leftovers = False
        with self._lock:
            self._unannounced.append(just_saved)
            self._being_saved = None
        description = f"The pruning or on_saved after step {just_saved} of {storage.path}"
        self._cleanup.run(partial(self._prune_and_announce, just_saved, announce), description, storage.options)

    def finish(self, pending: PendingSave) -> None:
        """Wait for the last save and the work that went on in the background. Only then raise a failure of either."""
        if not is_inside():
            pending.wait()
            self._cleanup.wait()
            pending.raise_unseen()
            self._cleanup.raise_failure()

    def _remove_all_leftovers(self) -> None:
        with self._noting_failure():
            for step in self._folder.numbered():
                with self._noting_failure():
                    remove_leftovers(self._folder.at(step), had_manifest=step in self._committed)
        self._report(f"What earlier saves left in {self._folder.storage.path} could not all be deleted.")

    def _prune_and_announce(self, just_saved: int, announce: Callable[[], None]) -> None:
        try:
            self._prune(just_saved)
            announce()
        finally:
            with self._lock:
                self._unannounced.remove(just_saved)

    def _prune(self, just_saved: int) -> None:
        with self._noting_failure():
            unfinished = self._survey(just_saved)
            for step in self._expired(just_saved):
                self._delete_unless_in_use(step)
            for step in unfinished:
                if step < just_saved:  # A later one began after this manager's first save, so it is someone else's.
                    with self._noting_failure():
                        remove_leftovers(self._folder.at(step))
        self._report(f"Step {just_saved} is saved, but older steps could not all be deleted.")

    def _delete_unless_in_use(self, step: int) -> None:
        with self._lock:
            if step == self._being_saved or step in self._unannounced:
                return
            self._being_deleted = step
        self._forget(step)
        with self._noting_failure():
            remove(self._folder.at(step))
        self._being_deleted = None

    def _survey(self, just_saved: int) -> list[int]:
        """Bring the committed steps and their scores up to date, and return the other numbered folders."""
        numbered, unfinished = set(self._folder.numbered()), []
        for step in (self._committed - numbered) | {just_saved}:
            self._forget(step)
        self._committed.add(just_saved)
        for step in sorted(numbered - self._committed):
            with self._noting_failure():
                if self._folder.is_committed(step):
                    self._committed.add(step)
                else:
                    unfinished.append(step)
        if self._retention.keep_best:
            for step in self._committed - self._scores.keys():
                with self._noting_failure():
                    self._scores[step] = self._folder.read_score(step, self._retention.best_metric)
        return unfinished

    def _expired(self, just_saved: int) -> list[int]:
        """A step expires because others are later or better, so those must still be there."""
        retention = self._retention
        while expired := retention.expired(self._committed, self._scores, just_saved):
            leading = retention.leading(self._committed, self._scores) - {just_saved}
            missing = [step for step in leading if not self._is_still_committed(step)]
            if not missing:
                # A step whose score could not be read may be the best.
                return [step for step in expired if step in self._scores or not retention.keep_best]
            for step in missing:
                self._forget(step)
        return []

    def _is_still_committed(self, step: int) -> bool:
        with self._noting_failure():
            return self._folder.is_committed(step)
        return False

    def _forget(self, step: int) -> None:
        self._committed.discard(step)
        self._scores.pop(step, None)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._failures.append(error)

    def _report(self, summary: str) -> None:
        failures, self._failures = self._failures, []
        if failures:
            others = f" There were {len(failures) - 1} more failures." if len(failures) > 1 else ""
            warn(f"{summary} {failures[0]}{others}")
