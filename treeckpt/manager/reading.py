"""Finds, restores and watches a run's steps on all ranks together. Rank 0 looks at the storage for all."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from treeckpt.api.restore import restore
from treeckpt.errors import CheckpointChangedError, CheckpointError, CorruptCheckpointError, RankError
from treeckpt.manager.folder import Folder
from treeckpt.options import Options
from treeckpt.ranks.exchange import open_exchange, same_everywhere
from treeckpt.saving import background


def find_step(folder: Folder, step: int | None, pending: background.PendingSave, options: Options) -> int | None:
    """This step, or else the latest, if any. It raises if `pending`, the last save, has failed unseen."""

    def pick(asked: list[tuple[str, int | None]]) -> int | None:
        same_everywhere(asked, "the directory and step")
        return folder.find(step)

    background.refuse_collective_inside(options)
    with open_exchange(options, "manager") as exchange:
        pending.join()
        background.finish()  # Another manager's save may be about to prune what is now the latest step.
        return exchange.agree((folder.storage.path, step), pick)


def restore_step(folder: Folder, step: int, template: Any, arguments: dict[str, Any], options: Options) -> Any:
    path = folder.at(step).path
    try:
        return restore(template, path, **{"options": options, **arguments})
    except CheckpointError as error:
        # Callers answer these two with another collective call, so every rank must get the same class.
        if _stems_from(error, CheckpointChangedError):
            raise CheckpointChangedError(f"Step {step} is gone. {error}") from error
        if not _stems_from(error, CorruptCheckpointError):
            raise
        before = folder.latest(below=step)
        advice = (
            "There is no earlier step."
            if before is None
            else f"The one before it is step {before}: restore(template, {before}) reads that, "
            f"and the run resumes from it once {path} is deleted."
        )
        raise CorruptCheckpointError(f"Step {step} is damaged. {advice} {error}") from error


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
            step, left = exchange.agree(folder.storage.path, partial(look, deadline))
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
