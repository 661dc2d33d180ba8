"""A whole run: what each of its steps holds, and their statistics. Nothing here communicates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from treeckpt.errors import CheckpointChangedError, CheckpointError, CheckpointNotFoundError, PartialCheckpointError
from treeckpt.inspection.roles import optimizer_state_paths
from treeckpt.inspection.summary import CheckpointSummary
from treeckpt.storage import Storage
from treeckpt.store.steps import StoredRun
from treeckpt.tree.globs import Globs, globs_in, matchers_of, require_matches
from treeckpt.tree.paths import glob_matcher
from treeckpt.tree.stats import TreeStats, tree_stats
from treeckpt.tree.viewed import Viewed

StepState = Literal["committed", "unfinished", "pruned", "partial", "unreadable"]
MOST_STEPS_SHOWN = 100


@dataclass(frozen=True)
class StepRecord:
    """One step of a run. Only a committed one has the fields after `error`.

    Attributes:
        totals: What `CheckpointSummary.totals` gives.
        facts: What `CheckpointSummary.facts` gives.
        metrics: The numbers that were saved with it.
        metadata: Its other metadata, as text.
    """

    step: int
    state: StepState
    path: str
    error: str = ""
    totals: Mapping[str, Any] = field(default_factory=dict)
    facts: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    metadata: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True, repr=False)
class RunOverview(Viewed):
    """The steps of a run, with their sizes and metrics.

    Attributes:
        earlier: How many earlier steps were left out.
        best: The step with the best metric, if a manager has said what is best.
    """

    path: str
    records: Sequence[StepRecord]
    earlier: int = 0
    best: int | None = None


class RunStats(Viewed, dict[int, TreeStats]):
    """The statistics of a run's arrays, by step. `CheckpointManager.stats` makes them, and has an example."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._skipped: list[StepRecord] = []
        """The steps that could not be read."""
        self._optimizer_paths: set[str] = set()

    def __missing__(self, step: int) -> TreeStats:
        for record in self._skipped:
            if record.step == step:
                raise KeyError(f"Step {step} is {record.state}, so it has no statistics. {record.error}")
        raise KeyError(step)


class ViewedRun(ABC):
    """Something that stands for a run. A notebook shows its steps, and so does `treeckpt.show`."""

    @abstractmethod
    def _overview(self) -> RunOverview: ...

    def _repr_html_(self) -> str:
        return self._overview()._repr_html_()


def overview_of(run: StoredRun, most: int | None = None) -> RunOverview:
    """Open the latest `most` steps, or all of them. No array is read."""
    steps = list(run.folders)[-most:] if most else list(run.folders)
    return RunOverview(run.path, [_record(run, step) for step in steps], len(run.folders) - len(steps))


def stats_of(run: StoredRun, globs: Sequence[Globs]) -> RunStats:
    """Read the arrays that the globs match, one step at a time. A step that cannot be read is noted and left out."""
    _require_matches_in_some_step(run, globs)
    found, is_wanted = RunStats(run.path), glob_matcher(globs_in(globs) or True)
    for step, folder in run.folders.items():
        try:
            leaves = run.open(step)._leaves
            wanted = {name: leaf for name, leaf in leaves.items() if is_wanted(name)}
            found[step] = tree_stats(wanted, folder.options)
        except CheckpointError as error:
            found._skipped.append(_failure(step, folder, error))
        else:
            found._optimizer_paths |= optimizer_state_paths(leaves)
    return found


def _require_matches_in_some_step(run: StoredRun, globs: Sequence[Globs]) -> None:
    """Refuse a mistyped glob before any array is read. Early steps may lack a path, such as an optimizer's state."""
    unmatched, paths = matchers_of(globs), dict[str, None]()
    for step in reversed(list(run.folders)):
        if not unmatched:
            return
        try:
            leaves = run.open(step)._leaves
        except CheckpointError:
            continue
        paths |= dict.fromkeys(leaves)
        unmatched = {glob: matches for glob, matches in unmatched.items() if not any(map(matches, leaves))}
    if paths:
        require_matches(unmatched, paths)


def _record(run: StoredRun, step: int) -> StepRecord:
    folder = run.folders[step]
    try:
        summary = CheckpointSummary(run.open(step))
        totals, facts = summary.totals(), summary.facts()
    except CheckpointError as error:
        return _failure(step, folder, error)
    metrics = _metrics(summary.checkpoint.metadata)
    return StepRecord(step, "committed", folder.path, "", totals, facts, metrics, summary.notes(8)[1])


def _failure(step: int, folder: Storage, error: CheckpointError) -> StepRecord:
    state: StepState = "unreadable"
    if isinstance(error, CheckpointChangedError):
        state = "pruned"
    elif isinstance(error, CheckpointNotFoundError):
        state = "unfinished" if folder.list() else "pruned"
    elif isinstance(error, PartialCheckpointError):
        state = "partial"
    return StepRecord(step, state, folder.path, str(error))


def _metrics(metadata: Any) -> dict[str, float]:
    """The metrics that a manager saved, or else the numbers in the metadata."""
    if not isinstance(metadata, Mapping):
        return {}
    named = metadata["metrics"] if isinstance(metadata.get("metrics"), Mapping) else metadata
    return {str(name): value for name, value in named.items() if name != "step" and _is_figure(value)}


def _is_figure(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and value.bit_length() <= 64)
