"""Decides what a call of the manager's `save` does, alike on every rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import CheckpointExistsError
from treeckpt.manager.folder import Folder
from treeckpt.manager.policy import STEP_LIMIT, Schedule
from treeckpt.manager.pruning import Pruner
from treeckpt.manager.signals import SignalFlag
from treeckpt.options import Options
from treeckpt.ranks.exchange import group_of, open_exchange, same_everywhere
from treeckpt.saving import background


class SaveDecision(NamedTuple):
    latest: int
    """The highest step before this call, or -1."""
    save: bool = False
    signalled: bool = False
    failed: bool = False
    """Whether some rank has yet to raise the failure of the last save."""
    must_wait: bool = False
    """Whether the decision has to wait for the save in flight."""


class _SaveCall(NamedTuple):
    """One rank's call of `save`."""

    step: int
    force: bool
    settings: tuple[Any, ...]
    signalled: bool
    failed: bool


class SaveTrigger:
    """Weighs the schedule, the signals and the steps that are there."""

    def __init__(
        self,
        folder: Folder,
        pruner: Pruner,
        schedule: Schedule,
        flag: SignalFlag,
        clock: Callable[[], float],
        options: Options,
    ) -> None:
        self._pruner = pruner
        self._folder, self._schedule, self._flag, self._clock, self._options = folder, schedule, flag, clock, options
        self._saved_at = clock()
        self._latest = STEP_LIMIT  # As far as all ranks know. A step up to this needs a look at the storage.

    def decide(self, step: int, force: bool, pending: background.PendingSave) -> SaveDecision:
        """Raises on every rank if `pending`, the last save, has failed unseen on any."""
        if not force and self._is_surely_idle(step):
            return SaveDecision(self._latest)
        # The manager has a channel of its own, since the ranks meet here while a save is in flight.
        with open_exchange(self._options, "manager") as exchange:
            settings = self._folder.storage.path, self._schedule, bool(self._flag.signals)
            call = _SaveCall(step, force, settings, self._flag.look(), pending.has_unseen_failure())
            verdict = exchange.agree(call, partial(self._judge, pending))
            while verdict.must_wait:
                # A write may last longer than the timeout, so each rank waits for its own part, and not for rank 0.
                background.finish()
                call = call._replace(failed=pending.has_unseen_failure())
                verdict = exchange.agree(call, partial(self._judge, pending))
            if verdict.failed:
                pending.join()
                exchange.agree(None, len)  # A rank that has raised the failure already hears of it again.
        self._latest = max(step, verdict.latest) if verdict.save else verdict.latest
        return verdict

    def restart_clock(self) -> None:
        self._saved_at = self._clock()

    def _is_surely_idle(self, step: int) -> bool:
        """Whether every rank can tell by itself that nothing is to be done, so that they need not meet."""
        if self._flag.signals or self._schedule.every_seconds is not None or group_of(self._options) is None:
            return False
        return step > self._latest and not self._schedule.is_due(step, 0)

    def _judge(self, pending: background.PendingSave, calls: list[_SaveCall]) -> SaveDecision:
        same_everywhere([call.settings for call in calls], "the manager's directory, schedule or signals")
        step = same_everywhere([call.step for call in calls], "the step")
        force = same_everywhere([call.force for call in calls], "force")
        signalled, failed = any(call.signalled for call in calls), any(call.failed for call in calls)
        due = force or signalled or self._schedule.is_due(step, self._clock() - self._saved_at)
        if not (due or failed or step <= self._latest):
            return SaveDecision(self._latest)
        if background.is_in_flight():  # It may be of a later step, and another manager's.
            return SaveDecision(self._latest, must_wait=True)
        if failed or pending.has_unseen_failure():
            return SaveDecision(self._latest, failed=True)
        found = self._folder.latest()
        if found is None:
            self._folder.refuse_checkpoint()
        latest = -1 if found is None else found
        if step < latest and not force:
            raise CheckpointExistsError(
                f"{self._folder.storage.path} holds step {latest}, which is later than step {step}. Resume with "
                "restore_or_init, use another directory, delete the later steps, or pass force=True."
            )
        save = force or (due and step > latest)
        if save:
            self._pruner.before_save(step)
        return SaveDecision(latest, save, signalled)
