"""A run's directory, as the steps that it holds. Nothing here communicates."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from treeckpt.errors import (
    CheckpointChangedError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    SettingError,
    listed,
    warn,
)
from treeckpt.manager.policy import STEP_LIMIT
from treeckpt.options import MiB
from treeckpt.ranks.exchange import Exchange
from treeckpt.saving.pipeline import SaveRequest
from treeckpt.storage import PathLike, Storage
from treeckpt.store.commit import lists_manifest
from treeckpt.store.manifest import MANIFEST
from treeckpt.store.steps import open_step, step_numbers
from treeckpt.workers import Task, run_tasks


class Folder:
    """A directory that all ranks share. `NodeFolder` is one on each node's own disk."""

    is_on_nodes = False

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @property
    def shared_name(self) -> str:
        """What must be the same on all ranks."""
        return "the nodes' own disks" if self.is_on_nodes else self.storage.path

    def survey(self, exchange: Exchange) -> None:
        """On all ranks, before rank 0 decides for them. Here it sees all that there is by itself."""

    def source_at(self, step: int) -> PathLike:
        """What to restore a step from."""
        return self.at(step).path

    def request_at(self, step: int, request: SaveRequest) -> SaveRequest:
        """The request to save a step, with what only the folder knows."""
        return request

    def passed_over(self, chosen: int | None, step: int | None) -> list[str]:
        """Why better steps than the `chosen` one cannot be restored. `step` is the one that was asked for, if any."""
        return []

    def pass_over(self, step: int, error: CorruptCheckpointError) -> None:
        """Take no more notice of a step that has turned out to be damaged. On shared storage, that is an error."""
        before = self.latest(below=step)
        advice = (
            "There is no earlier step."
            if before is None
            else f"The one before it is step {before}: restore(template, {before}) reads that, "
            f"and the run resumes from it once {self.at(step).path} is deleted."
        )
        raise CorruptCheckpointError(f"Step {step} is damaged. {advice} {error}") from error

    def why_not_here(self, step: int) -> str | None:
        """Why the step's folder must not be looked at as that step of this run, if there is a reason."""
        return None

    def at(self, step: int) -> Storage:
        return self.storage.child(str(step))

    def numbered(self) -> list[int]:
        """The children that are named like a step, committed or not, in order."""
        return step_numbers(self.storage)

    def first_committed(self, steps: Iterable[int]) -> int | None:
        return next(filter(self.is_committed, steps), None)

    def steps(self) -> list[int]:
        committed: list[int] = []

        def look(step: int) -> None:
            if self.is_committed(step):
                committed.append(step)

        # Requests to an object store run side by side, which they do only if each counts as a large task.
        nbytes = 0 if self.storage.is_local else 4 * MiB
        run_tasks((Task(nbytes, partial(look, step)) for step in self.numbered()), self.storage.options)
        return sorted(committed)

    def latest(self, below: int = STEP_LIMIT) -> int | None:
        """The highest committed step, also while another process is saving and pruning."""
        earlier = None
        while True:
            numbered = [step for step in self.numbered() if step < below]
            found = self.first_committed(reversed(numbered))
            # A step that was passed over may have been committed since, and those below it pruned.
            if found == max(numbered, default=None) or (numbered, found) == earlier:
                return found
            earlier = numbered, found

    def find(self, step: int | None) -> int | None:
        """The step to restore: this one, or else the latest. `None` means that the run is new."""
        storage = self.storage
        if step is not None:
            if self.is_committed(step):
                return step
            others = listed(map(str, reversed(self.steps()))) or "none"
            raise CheckpointNotFoundError(f"{storage.path} has no committed step {step}. It has {others}.")
        latest = self.latest()
        if latest is None:
            self.refuse_checkpoint()
        elif storage.exists(MANIFEST):
            warn(
                f"{storage.path} holds a checkpoint of its own beside the run's steps. The manager takes step "
                f"{latest}, although that checkpoint may be newer: treeckpt.restore reads it. Save it elsewhere."
            )
        return latest

    def refuse_checkpoint(self) -> None:
        """For a directory without steps. Those saved into a checkpoint would be hidden from whoever restores it."""
        storage = self.storage
        if storage.exists(MANIFEST) or (storage.is_local and storage.exists("")):
            raise SettingError(
                f"{storage.path} is one checkpoint or file, and a manager needs the directory that holds a run's "
                "steps. Pass that, or read this path with treeckpt.restore."
            )

    def score(self, step: int, metric: str) -> float:
        """A metric that was saved with a step. It is NaN if there is none, or the step cannot be restored."""
        try:
            return self.read_score(step, metric)
        except (CheckpointChangedError, CheckpointNotFoundError, CorruptCheckpointError):
            return math.nan

    def read_score(self, step: int, metric: str) -> float:
        """Like `score`, but it raises if the manifest is missing or damaged, which says nothing about the metric."""
        return score_in(open_step(self.at(step)).metadata, metric)

    def is_committed(self, step: int) -> bool:
        """A network filesystem can deny a file that is there, so the step's listing is asked too."""
        if self.storage.exists(f"{step}/{MANIFEST}"):
            return True
        return lists_manifest(self.at(step), self.storage.list(str(step)))


def score_in(metadata: Any, metric: str) -> float:
    match metadata:
        case {"metrics": dict(metrics)} if isinstance(metrics.get(metric), int | float):
            return float(metrics[metric])
    return math.nan
