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
    """Whether the decision has to wait for the save in flight, and for a survey of the nodes' folders."""


class _SaveCall(NamedTuple):
    """One rank's call of `save`."""

    step: int
    force: bool
    settings: tuple[Any, ...]
    signalled: bool
    failed: bool
    has_waited: bool = False


class SaveTrigger:
    """Weighs the schedule, the signals and the steps that are there.

    Attributes:
        flags: The signals that make a step due, which are the manager's and its backing's.
        lane: The lane that the manager's saves run in.
    """

    def __init__(
        self,
        folder: Folder,
        pruner: Pruner,
        schedule: Schedule,
        flags: list[SignalFlag],
        clock: Callable[[], float],
        options: Options,
    ) -> None:
        self._pruner, self.flags, self.lane = pruner, flags, background.MAIN
        self._folder, self._schedule, self._clock, self._options = folder, schedule, clock, options
        self._saved_at = clock()
        self._latest = STEP_LIMIT  # As far as all ranks know. A step up to this needs a look at the storage.

    def decide(
        self, step: int, force: bool, pending: background.PendingSave, *, signalled: bool = False
    ) -> SaveDecision:
        """If `pending`, the last save, has failed unseen on any rank, every rank must go on to `raise_failure`."""
        if not (force or signalled) and self._is_surely_idle(step):
            return SaveDecision(self._latest)
        # The manager has a channel of its own, since the ranks meet here while a save is in flight.
        with open_exchange(self._options, "manager") as exchange:
            settings = self._folder.shared_name, self._schedule, self._watches_signals()
            looks = [flag.look() for flag in self.flags]
            call = _SaveCall(step, force, settings, signalled or any(looks), pending.has_unseen_failure())
            verdict = exchange.agree(call, partial(self._judge, pending))
            while verdict.must_wait:
                # A write may last longer than the timeout, so each rank waits for its own part, and not for rank 0.
                background.finish(lane=self.lane)
                self._folder.survey(exchange)
                call = call._replace(failed=pending.has_unseen_failure(), has_waited=True)
                verdict = exchange.agree(call, partial(self._judge, pending))
            if verdict.save and self._folder.is_on_nodes:
                self._pruner.before_save(step)
                exchange.agree(None, len)
        self._latest = max(step, verdict.latest) if verdict.save else verdict.latest
        return verdict

    def raise_failure(self, pending: background.PendingSave) -> None:
        with open_exchange(self._options, "manager") as exchange:
            pending.join()
            exchange.agree(None, len)  # A rank that has raised the failure already hears of it again.

    def restart_clock(self) -> None:
        self._saved_at = self._clock()

    def _watches_signals(self) -> bool:
        return any(flag.signals for flag in self.flags)

    def _is_surely_idle(self, step: int) -> bool:
        """Whether every rank can tell by itself that nothing is to be done, so that they need not meet."""
        if self._watches_signals() or self._schedule.every_seconds is not None or group_of(self._options) is None:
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
        # The save in flight may be of a later step, and another manager's.
        if background.is_in_flight(self.lane) or (self._folder.is_on_nodes and not calls[0].has_waited):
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
        if save and not self._folder.is_on_nodes:
            self._pruner.before_save(step)
        return SaveDecision(latest, save, signalled)
