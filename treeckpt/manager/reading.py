"""Finds, restores and watches a run's steps on all ranks together. Rank 0 looks at the storage for all."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from treeckpt.api.restore import PARTLY_FILLED, plan, restore
from treeckpt.errors import CheckpointChangedError, CheckpointError, CorruptCheckpointError, RankError, listed, warn
from treeckpt.manager.folder import Folder
from treeckpt.options import Options
from treeckpt.ranks.exchange import open_exchange, same_everywhere
from treeckpt.saving import background

T = TypeVar("T")


class Tier(NamedTuple):
    """A manager's directory or its backing's, with its last save and the lane that this runs in."""

    folder: Folder
    pending: background.PendingSave
    lane: str


class ChosenStep(NamedTuple):
    """The step to restore, the position of its tier, and what to say about the later steps that are passed over."""

    step: int | None
    tier: int
    warnings: list[str]


def restore_newest(
    tiers: list[Tier], step: int | None, template: Any, arguments: dict[str, Any]
) -> tuple[Any, int | None]:
    """Restore this step, or else the latest in any tier. In a new run, this gives `(template, None)`."""
    damaged: list[int] = []
    while True:
        chosen = _choose_step(tiers, step)
        folder, result = tiers[chosen.tier].folder, template
        if chosen.step is not None:
            try:
                if damaged and arguments.get("allow_missing"):
                    _require_refill(tiers, damaged, chosen, template, arguments)
                result = _call_on_step(restore, folder, chosen.step, template, arguments)
            except CorruptCheckpointError as error:
                folder.pass_over(chosen.step, error)
                damaged.append(chosen.step)
                continue
        if chosen.warnings:
            outcome = "starts afresh" if chosen.step is None else f"takes step {chosen.step} of {folder.storage.path}"
            warn(" ".join([*chosen.warnings, f"The manager {outcome}."]).replace(f" {PARTLY_FILLED}", ""))
        return result, chosen.step


def _choose_step(tiers: list[Tier], step: int | None) -> ChosenStep:
    """It raises if a tier's last save has failed unseen. Of equal steps, the first tier's is taken."""
    first = tiers[0].folder

    def pick(asked: list[tuple[list[str], int | None]]) -> ChosenStep:
        same_everywhere(asked, "the directory and step")
        found: dict[int, int] = {}
        for position, (folder, _, _) in enumerate(tiers):
            number = folder.find(None) if step is None else step if folder.is_committed(step) else None
            if number is not None:
                found.setdefault(number, position)
        newest = max(found, default=None)
        warnings = first.passed_over(newest, step)
        if newest is None:
            return ChosenStep(first.find(step), 0, warnings)  # For a step that was asked for, this raises.
        return ChosenStep(newest, found[newest], warnings)

    options = first.storage.options
    background.refuse_collective_inside(options)
    for tier in tiers:  # Another manager's save may be about to prune what is now the latest step.
        background.finish(lane=tier.lane)
    with open_exchange(options, "manager") as exchange:
        for tier in tiers:
            tier.pending.join()
        first.survey(exchange)
        return exchange.agree(([tier.folder.shared_name for tier in tiers], step), pick)


def _require_refill(
    tiers: list[Tier], damaged: list[int], chosen: ChosenStep, template: Any, arguments: dict[str, Any]
) -> None:
    """A restore that found damage has left bytes in the template, which the chosen step must replace."""
    assert chosen.step is not None
    folder = tiers[chosen.tier].folder
    missing = _call_on_step(plan, folder, chosen.step, template, arguments).missing
    for step in damaged:
        with contextlib.suppress(CorruptCheckpointError):  # A step that cannot be planned was never read.
            untouched = set(_call_on_step(plan, tiers[0].folder, step, template, arguments).missing)
            if spoiled := [path for path in missing if path not in untouched]:
                raise CheckpointError(
                    f"{' '.join(chosen.warnings)} The manager cannot go on to step {chosen.step} of "
                    f"{folder.storage.path}, which lacks {listed(spoiled)}: they may now hold bytes of step {step}. "
                    f"Delete step {step} on every node, and start the job again."
                )


def _call_on_step(verb: Callable[..., T], folder: Folder, step: int, template: Any, arguments: dict[str, Any]) -> T:
    own = folder.storage.options
    options = dataclasses.replace(arguments.get("options") or own, local_copies=own.local_copies)
    try:
        return verb(template, folder.source_at(step), **dict[str, Any](arguments, options=options))
    except CheckpointError as error:
        # Callers answer these two with another collective call, so every rank must get the same class.
        if _stems_from(error, CheckpointChangedError):
            raise CheckpointChangedError(f"Step {step} is gone. {error}") from error
        if _stems_from(error, CorruptCheckpointError) and not isinstance(error, CorruptCheckpointError):
            raise CorruptCheckpointError(str(error)) from error
        raise


def watch_steps(folder: Folder, after: int, timeout: float, poll_seconds: float, options: Options) -> Iterator[int]:
    seen: set[int] = set()

    def look(deadline: float, directories: list[str]) -> tuple[int | None, float]:
        same_everywhere(directories, "the directory")
        new = (step for step in folder.numbered() if step > after and step not in seen)
        return folder.first_committed(new), deadline - time.monotonic()

    background.refuse_collective_inside(options)
    deadline = time.monotonic() + timeout
    while True:
        with open_exchange(options, "manager") as exchange:
            folder.survey(exchange)
            step, left = exchange.agree(folder.shared_name, partial(look, deadline))
        if step is not None:
            seen.add(step)
            yield step
            deadline = time.monotonic() + timeout
        elif left <= 0:
            return
        else:
            time.sleep(min(poll_seconds, left))


def _stems_from(error: CheckpointError, kind: type[CheckpointError]) -> bool:
    return isinstance(error, kind) or (isinstance(error, RankError) and f"{kind.__name__}: " in str(error))
