"""Opens a run's steps, and makes its view and its statistics. Nothing here communicates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from treeckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, SettingError
from treeckpt.inspection.run import MOST_STEPS_SHOWN, RunOverview, RunStats, overview_of, stats_of
from treeckpt.manager.folder import Folder
from treeckpt.manager.policy import Retention, as_step
from treeckpt.saving import background
from treeckpt.store.steps import StoredRun, open_step
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.globs import Globs


def open_in_run(folder: Folder, step: int | None) -> Checkpoint:
    """This step, or else the latest."""
    step = None if step is None else as_step(step)
    background.finish()  # The save's failure stays for the next collective call, which every rank makes.
    while True:
        found = folder.find(step)
        if found is None:
            raise CheckpointNotFoundError(f"{folder.storage.path} holds no committed step.")
        try:
            return open_step(folder.at(found))
        except CheckpointNotFoundError:
            # Another process may have saved a later step and pruned this one since it was found.
            if step is not None or folder.latest() == found:
                raise
        except CorruptCheckpointError as error:
            before = folder.latest(below=found)
            advice = "There is no earlier step." if before is None else f"The one before it is step {before}."
            raise CorruptCheckpointError(f"Step {found} is damaged. {advice} {error}") from error


def run_stats(folder: Folder, globs: Sequence[Globs], steps: Iterable[int] | None) -> RunStats:
    if not isinstance(steps, Iterable | None) or isinstance(steps, str):
        raise SettingError(f"steps is a list of steps, such as manager.steps[-5:], not {steps!r}.")
    wanted = None if steps is None else sorted(set(map(as_step, steps)))
    background.finish()
    return stats_of(_run(folder, wanted), globs)


def run_overview(folder: Folder, retention: Retention) -> RunOverview:
    overview = overview_of(_run(folder), MOST_STEPS_SHOWN)
    if overview.earlier:
        return overview  # The best step may be among those that were not opened.
    scores = {record.step: record.metrics.get(retention.best_metric, math.nan) for record in overview.records}
    return dataclasses.replace(overview, best=next(iter(retention.ranked(scores)), None))


def _run(folder: Folder, steps: Sequence[int] | None = None) -> StoredRun:
    if steps is None:
        steps = folder.numbered()
    if not steps:
        folder.refuse_checkpoint()
    return StoredRun(folder.storage.path, {step: folder.at(step) for step in steps})
