"""`show`: the view of any tree, checkpoint or run."""

from __future__ import annotations

import os
from typing import Any

from treeckpt.api.open import open
from treeckpt.api.trainer_runs import trainer_run_at
from treeckpt.errors import CheckpointNotFoundError
from treeckpt.inspection import html, text
from treeckpt.inspection.run import MOST_STEPS_SHOWN, ViewedRun, overview_of
from treeckpt.options import Options
from treeckpt.storage import PathLike, storage_at
from treeckpt.store.steps import StoredRun, run_at
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.viewed import Viewed
from treeckpt.workers import uncollected


class View:
    """What `show` returns. It is drawn at once, so it keeps no tensor alive and does not follow later changes."""

    def __init__(self, thing: object) -> None:
        self._text, self._html = text.plain(text.view(thing)), html.view(thing)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


@uncollected()
def show(source: Any) -> View:
    """The view of any tree, live or lazy. A notebook draws it, and `print` gives it as text.

    A live tree is shown as it would be saved, with its devices and shardings. The source may also be a checkpoint, a
    manager, or the path of a checkpoint or a run. No array is read, and nothing is sent to other ranks.

    >>> import torch, treeckpt
    >>> print(treeckpt.show({"model": torch.nn.Linear(4, 2), "step": 3}))
    Tree
      size        40 B
      parameters  10
      leaves      3
      dtypes      float32 40 B
      devices     cpu 40 B
      objects     model: Linear
    ├─ model      40 B  2 leaves
    │  ├─ weight  32 B  float32[2, 4]
    │  └─ bias     8 B  float32[2]
    └─ step             3
    """
    if isinstance(source, str | os.PathLike):
        source = open_checkpoint_or_run(source)
    if isinstance(source, StoredRun):
        return View(overview_of(source, MOST_STEPS_SHOWN))
    if isinstance(source, ViewedRun):
        return View(source._overview())
    if isinstance(source, Viewed | LazyArray):
        return View(source)
    from treeckpt.inspection.live import summary_of  # It imports torch, which a native checkpoint does without.

    return View(summary_of(source))


def open_checkpoint_or_run(path: PathLike, format: str | None = None) -> Checkpoint | StoredRun:
    """The checkpoint at a path, or else the run. A Trainer's run often has its final model at the top."""
    storage = storage_at(path, Options())
    if format == "trainer" and (run := trainer_run_at(storage)):
        return run
    try:
        return open(path, format=format)
    except CheckpointNotFoundError:
        run = (run_at(storage) or trainer_run_at(storage)) if format in (None, "treeckpt") else None
        if run is None:
            raise
        return run
