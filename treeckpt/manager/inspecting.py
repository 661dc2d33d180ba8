"""Opens a run's steps, and makes its view and its statistics. Nothing here communicates."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Sequence

from treeckpt.api.trainer_runs import trainer_run_at, trainer_step_at
from treeckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, SettingError, listed
from treeckpt.inspection.run import MOST_STEPS_SHOWN, RunOverview, RunStats, overview_of, stats_of
from treeckpt.manager.folder import Folder
from treeckpt.manager.policy import Retention, as_step
from treeckpt.saving import background
from treeckpt.store.steps import StoredRun
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.globs import Globs


def open_in_run(folder: Folder, backing: Folder | None, step: int | None) -> Checkpoint:
    """This step, or else the latest. A backing has all of a step, and so goes before one node's part."""
    step = None if step is None else as_step(step)
    background.finish_all()  # The save's failure stays for the next collective call, which every rank makes.
    if backing is not None:
        wanted = step
        if wanted is None:
            wanted = max((found for found in (folder.latest(), backing.latest()) if found is not None), default=None)
        if wanted is not None and backing.is_committed(wanted):
            return open_in_run(backing, None, wanted)
    if run := _trainer_run(folder):
        return _open_in_trainer_run(run, step)
    while True:
        found = folder.find(step)
        if found is None:
            raise CheckpointNotFoundError(f"{folder.storage.path} holds no committed step.")
        try:
            return _run(folder, [found]).open(found)
        except CheckpointNotFoundError:
            # Another process may have saved a later step and pruned this one since it was found.
            if step is not None or folder.latest() == found:
                raise
        except CorruptCheckpointError as error:
            before = folder.latest(below=found)
            advice = "There is no earlier step." if before is None else f"The one before it is step {before}."
            raise CorruptCheckpointError(f"Step {found} is damaged. {advice} {error}") from error


def run_stats(folder: Folder, backing: Folder | None, globs: Sequence[Globs], steps: Iterable[int] | None) -> RunStats:
    """The statistics of these steps, or else of all. Each is read where `open_in_run` finds it."""
    if not isinstance(steps, Iterable | None) or isinstance(steps, str):
        raise SettingError(f"steps is a list of steps, such as manager.steps[-5:], not {steps!r}.")
    wanted = None if steps is None else sorted(set(map(as_step, steps)))
    background.finish_all()
    run = _run(folder, wanted)
    if backing is not None:
        lasting = {step: backing.at(step) for step in backing.steps() if wanted is None or step in wanted}
        refused = {step: reason for step, reason in run.refused.items() if step not in lasting}
        run = run._replace(folders=dict(sorted({**run.folders, **lasting}.items())), refused=refused)
    return stats_of(run, globs)


def run_overview(folder: Folder, retention: Retention) -> RunOverview:
    overview = overview_of(_run(folder), MOST_STEPS_SHOWN)
    if overview.earlier:
        return overview  # The best step may be among those that were not opened.
    scores = {record.step: record.metrics.get(retention.best_metric, math.nan) for record in overview.records}
    return dataclasses.replace(overview, best=next(iter(retention.ranked(scores)), None))


def _trainer_run(folder: Folder) -> StoredRun | None:
    """A Trainer's run can be looked at through a manager, as long as the manager has no steps of its own there."""
    return None if folder.is_on_nodes or folder.numbered() else trainer_run_at(folder.storage)


def _open_in_trainer_run(run: StoredRun, step: int | None) -> Checkpoint:
    for number in reversed(list(run.folders)):
        if step in (None, number):
            with contextlib.suppress(CheckpointNotFoundError):
                return run.open(number)
    others = listed(map(str, reversed(list(run.folders))))
    raise CheckpointNotFoundError(f"{run.path} has no committed step {step}. It has folders for {others}.")


def _run(folder: Folder, steps: Sequence[int] | None = None) -> StoredRun:
    if run := _trainer_run(folder):
        wanted = run.folders if steps is None else steps
        return run._replace(folders={step: trainer_step_at(folder.storage, step) for step in wanted})
    if steps is None:
        steps = folder.numbered()
    if not steps:
        folder.refuse_checkpoint()
    refused = {step: reason for step in steps if (reason := folder.why_not_here(step))}
    return StoredRun(folder.storage.path, {step: folder.at(step) for step in steps}, refused)
