"""`CheckpointManager`: the checkpoints of one training run."""

from __future__ import annotations

import dataclasses
import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from treeckpt.api.restore import restore
from treeckpt.errors import CheckpointError, CheckpointNotFoundError, SettingError, listed, warn
from treeckpt.inspection.run import RunOverview, RunStats, ViewedRun
from treeckpt.manager.folder import Folder
from treeckpt.manager.inspecting import open_in_run, run_overview, run_stats
from treeckpt.manager.node_folder import NodeFolder, NodePruner
from treeckpt.manager.policy import Retention, Schedule, as_metrics, as_step, check_seconds
from treeckpt.manager.pruning import Pruner
from treeckpt.manager.reading import Tier, restore_newest, watch_steps
from treeckpt.manager.signals import SignalFlag
from treeckpt.manager.trigger import SaveDecision, SaveTrigger
from treeckpt.options import Options
from treeckpt.ranks.exchange import rank_in
from treeckpt.saving import background
from treeckpt.saving.copies import require_own_disk
from treeckpt.saving.pipeline import SaveRequest, request_for
from treeckpt.storage import PathLike, Storage, storage_at
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.globs import Globs


class _StepToSave(NamedTuple):
    """The arguments of one call of `save`, and when it was made."""

    step: int
    tree: Any
    metrics: Mapping[str, Any] | None
    force: bool
    called: float


class CheckpointManager(ViewedRun):
    """Saves the steps of a run to `<directory>/<step>` when they are due, and deletes those no longer wanted.

    With a process group, every rank makes one with the same arguments, and calls `save`, `restore`,
    `restore_or_init` and `watch` together. `open`, `stats` and the properties never communicate. Opening
    deletes nothing. A notebook shows the run's steps, and `print(treeckpt.show(manager))` gives them as text.

    Args:
        every_steps: Save the multiples of this.
        every_seconds: Save once this long has passed since the last save. With neither, every step is due.
        keep_last: Keep this many of the latest steps.
        keep_every: Keep the multiples of this.
        keep_best: Keep this many steps with the best `metrics[best_metric]`. With no `keep_*`, all are kept.
        best_mode: Whether the `"min"` or the `"max"` is best. NaN never is.
        incremental: Use the latest step as the `base` of the next.
        on_signal: Signals that, on any rank, make all ranks save one step and set `preempted`.
        on_saved: Called as `on_saved(step, path)` after each commit, on rank 0's background thread.
        backing: Another manager, on lasting storage. `save` also saves the steps that are due there, from the same
            snapshot, and a restore takes the newest step that is whole in either. `close` closes it too.
        clock: Gives the time in seconds for `every_seconds`. Rank 0's counts.

    >>> import tempfile, torch, treeckpt
    >>> state = {"model": torch.nn.Linear(2, 2)}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with treeckpt.CheckpointManager(directory, every_steps=10, keep_last=2) as manager:
    ...         state, last = manager.restore_or_init(state)
    ...         for step in range((last or 0) + 1, 46):
    ...             _ = manager.save(step, state)
    ...     manager.steps
    [30, 40]
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str = "loss",
        best_mode: Literal["min", "max"] = "min",
        incremental: bool = False,
        on_signal: int | str | Iterable[int | str] = (),
        on_saved: Callable[[int, str], object] | None = None,
        backing: CheckpointManager | None = None,
        options: Options | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        schedule = Schedule(every_steps, every_seconds)
        self._retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        if on_saved is not None and not callable(on_saved):
            raise SettingError(f"on_saved is a function of a step and its path, not {on_saved!r}.")
        if not callable(clock):
            raise SettingError(f"clock is a function that gives the time in seconds, not {clock!r}.")
        self._options = options or Options()
        storage = storage_at(directory, self._options)
        require_own_disk(storage)
        self._backing = None if backing is None else _checked_backing(backing, storage)
        if self._options.local_copies is None:
            self._folder = Folder(storage)
            self._pruner = Pruner(self._folder, self._retention)
        else:
            self._folder = NodeFolder(storage, None if backing is None else backing.directory)
            self._pruner = NodePruner(self._folder, self._retention)
        self._incremental, self._on_saved = incremental, on_saved
        self._pending = background.PendingSave.finished()
        self._preempted = self._closed = False
        self._flag = SignalFlag(on_signal)
        flags = [self._flag] if backing is None else [self._flag, backing._flag]
        self._trigger = SaveTrigger(self._folder, self._pruner, schedule, flags, clock, self._options)
        if backing is not None:
            backing._trigger.lane = background.BACKING

    @property
    def directory(self) -> str:
        """The absolute path or URL of the run."""
        return self._folder.storage.path

    @property
    def steps(self) -> list[int]:
        """The committed steps, in order. A save in flight is not yet one of them, and a backing lists its own.

        With local copies, they are those that were whole when the ranks last met, and before that this node's.
        """
        return self._folder.steps()

    @property
    def latest_step(self) -> int | None:
        """The highest committed step, here or in the backing."""
        found = [manager._folder.latest() for manager in self._with_backing()]
        return max((step for step in found if step is not None), default=None)

    @property
    def best_step(self) -> int | None:
        """The committed step with the best metric, in this run or an earlier one in the directory."""
        metric = self._retention.best_metric
        return next(iter(self._retention.ranked({step: self._folder.score(step, metric) for step in self.steps})), None)

    @property
    def preempted(self) -> bool:
        """Whether a signal has come and `save` has committed a step for it. It turns true on all ranks at once."""
        return self._preempted

    def save(self, step: int, tree: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """Start an asynchronous save if the step is due, and return whether it did.

        The latest step is not saved again, and an earlier one is an error. `force` saves any step, in
        place of one that is there. `metrics` are numbers or one-element tensors; rank 0's are stored.
        """
        if self._closed:
            raise CheckpointError(f"The manager of {self.directory} is closed.")
        if background.is_inside():
            raise CheckpointError("on_saved runs within a save, so it cannot start another. Call treeckpt.save there.")
        call = _StepToSave(as_step(step), tree, metrics, bool(force), time.perf_counter())
        verdict = self._trigger.decide(call.step, call.force, self._pending)
        try:
            self._carry_out(verdict, call)
        except Exception:
            self._save_to_backing(verdict, call, None)  # A full disk here must not cost the backing its step.
            raise
        is_backed = self._save_to_backing(verdict, call, self._pending if verdict.save else None)
        if verdict.signalled:
            for manager in reversed(self._with_backing()):
                manager.wait()
            for manager in self._with_backing():
                manager._preempted = True
                manager._flag.lower()
        return verdict.save or is_backed

    def restore(self, template: Any, step: int | None = None, **restore_arguments: Any) -> Any:
        """`treeckpt.restore` from a step, by default the latest. A save in flight finishes first."""
        step = None if step is None else as_step(step)
        result, found = restore_newest(self._tiers(), step, template, restore_arguments)
        if found is None:
            raise CheckpointNotFoundError(f"{self.directory} holds no committed step.")
        return result

    def restore_or_init(self, template: Any, **restore_arguments: Any) -> tuple[Any, int | None]:
        """The latest step's tree and its number, or `(template, None)` if there is no step."""
        # A misspelt argument would otherwise pass in a new run, and fail only at its first restart.
        inspect.signature(restore).bind(template, self.directory, **restore_arguments)
        return restore_newest(self._tiers(), None, template, restore_arguments)

    def open(self, step: int | None = None) -> Checkpoint:
        """`treeckpt.open` of a step, by default the latest. A save in flight finishes first."""
        return open_in_run(self._folder, self._backing_folder(), step)

    def stats(self, *globs: Globs, steps: Iterable[int] | None = None) -> RunStats:
        """`Checkpoint.stats` of these steps, or of all, by step. A notebook plots each array's norm across them.

        A step that is pruned or damaged is left out, and the view says so. A save in flight finishes first.
        The steps of a backing count too.

        >>> import tempfile, torch, treeckpt
        >>> with tempfile.TemporaryDirectory() as directory, treeckpt.CheckpointManager(directory) as manager:
        ...     for step, value in enumerate([3.0, 4.0, torch.nan]):
        ...         _ = manager.save(step, {"w": torch.tensor([value])})
        ...     stats = manager.stats()
        >>> stats[1]["w"].norm, [step for step, found in stats.items() if found.nonfinite]
        (4.0, [2])
        """
        return run_stats(self._folder, self._backing_folder(), globs, steps)

    def watch(
        self, *, after: int | None = None, timeout: float | None = None, poll_seconds: float = 1.0
    ) -> Iterator[int]:
        """Yield each committed step above `after` once, oldest first, and wait for more.

        Steps that are deleted before their turn are left out. It ends once it has waited `timeout` seconds
        for a step; with 0, it yields those that are there.
        """
        check_seconds("poll_seconds", poll_seconds)
        check_seconds("timeout", timeout or None)
        after, timeout = -1 if after is None else as_step(after), math.inf if timeout is None else timeout
        return watch_steps(self._folder, after, timeout, poll_seconds, self._options)

    def wait(self) -> None:
        """Wait until the save in flight is committed and old steps are deleted. Raise its failure, once.

        On several ranks, deleting and `on_saved` get half of the timeout. Only `close` waits for them beyond that.
        This does not wait for the backing, which has a `wait` of its own.
        """
        self._pending.join()

    def close(self) -> None:
        """Wait, give the signals back to their handlers, and free the staging memory. Reading still works."""
        self._closed = True
        try:
            self._pruner.finish(self._pending)
        finally:
            try:
                if self._backing is not None:
                    self._backing.close()
            finally:
                self._flag.close()
                background.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            for flag in self._trigger.flags:
                flag.close()  # The save may be waiting for a dead rank, and the launcher must be able to end this.
        self.close()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self.directory!r}>"

    def _overview(self) -> RunOverview:
        return run_overview(self._folder, self._retention)

    def _with_backing(self) -> list[CheckpointManager]:
        return [self] if self._backing is None else [self, self._backing]

    def _backing_folder(self) -> Folder | None:
        return None if self._backing is None else self._backing._folder

    def _tiers(self) -> list[Tier]:
        return [Tier(manager._folder, manager._pending, manager._trigger.lane) for manager in self._with_backing()]

    def _carry_out(
        self, verdict: SaveDecision, call: _StepToSave, follows: background.PendingSave | None = None
    ) -> None:
        if verdict.failed:
            self._trigger.raise_failure(self._pending)
        if verdict.save:
            self._pending = background.start(
                call.tree,
                partial(self._request, call, verdict.latest),
                (self._folder.shared_name, call.step),
                self._options,
                call.called,
                then=partial(self._after_commit, call.step, rank_in(self._options)),
                owner=self,
                lane=self._trigger.lane,
                follows=follows,
            )
            self._trigger.restart_clock()

    def _save_to_backing(self, own: SaveDecision, call: _StepToSave, started: background.PendingSave | None) -> bool:
        """This comes second, since it may have to wait for the backing's last write."""
        backing = self._backing
        if backing is None:
            return False
        if backing._closed:
            raise CheckpointError(f"The manager of {backing.directory}, which is the backing, is closed.")
        verdict = backing._trigger.decide(call.step, call.force, backing._pending, signalled=own.signalled)
        backing._carry_out(verdict, call, started)
        return verdict.save

    def _request(self, call: _StepToSave, latest: int, tree: Any) -> SaveRequest:
        step, _, metrics, force, _ = call
        numbers, metric = as_metrics(metrics), self._retention.best_metric
        if self._retention.keep_best and numbers and metric not in numbers:
            warn(f"keep_best ranks steps by {metric!r}, and the metrics have only {listed(numbers)}. Set best_metric.")
        metadata = {"step": step, "metrics": numbers}
        request = request_for(tree, self._folder.at(step).path, self._options, overwrite=force, metadata=metadata)
        base = self._folder.at(latest) if self._incremental and latest >= 0 else None
        return self._folder.request_at(step, dataclasses.replace(request, base=base, needs_base=False))

    def _after_commit(self, step: int, rank: int) -> None:
        self._pruner.after_commit(step, partial(self._call_on_saved, step, rank))

    def _call_on_saved(self, step: int, rank: int) -> None:
        if self._on_saved is not None and rank == 0:
            try:
                self._on_saved(step, self._folder.at(step).path)
            except Exception as error:
                error.add_note(f"on_saved raised this after step {step} was committed.")
                raise


def _checked_backing(backing: object, storage: Storage) -> CheckpointManager:
    if not isinstance(backing, CheckpointManager):
        raise SettingError(f"backing is another CheckpointManager, not {backing!r:.100}. Make one for that path.")
    theirs, ours = backing._options, storage.options
    if theirs.local_copies is not None or backing._backing is not None:
        raise SettingError("A backing is on lasting storage, so it has no local_copies and no backing of its own.")
    if backing.directory == storage.path:
        raise SettingError(f"A manager and its backing each need a directory, and both have {storage.path}.")
    if theirs.group is not ours.group or theirs.solo != ours.solo:
        raise SettingError(
            "A manager and its backing save the same ranks' trees, so their group and solo must be equal."
        )
    return backing
