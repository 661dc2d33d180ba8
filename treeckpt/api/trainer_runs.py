"""The `checkpoint-N` folders of a Hugging Face Trainer, as the steps of a run."""

from __future__ import annotations

import re

from treeckpt.api.open import open
from treeckpt.storage import Storage
from treeckpt.store.manifest import MANIFEST
from treeckpt.store.steps import StoredRun, open_step
from treeckpt.tree.checkpoint import Checkpoint

_STEP = re.compile(r"checkpoint-(0|[1-9][0-9]{0,17})")


def trainer_run_at(storage: Storage) -> StoredRun | None:
    """The run at a path, if a save of a `TreeTrainer` or of a stock Trainer has finished there."""
    if not storage.can_list:
        return None
    steps = sorted(int(found[1]) for name in storage.list() if (found := _STEP.fullmatch(name)))
    folders = {step: trainer_step_at(storage, step) for step in steps}
    is_run = any(folder.exists(MANIFEST) or _is_stock(folder) for folder in folders.values())
    return StoredRun(storage.path, folders, open_folder=_open_folder) if is_run else None


def trainer_step_at(run: Storage, step: int) -> Storage:
    return run.child(f"checkpoint-{step}")


def _is_stock(folder: Storage) -> bool:
    return folder.exists("trainer_state.json") and not folder.exists(MANIFEST)


def _open_folder(folder: Storage) -> Checkpoint:
    return open(folder.path, format="trainer", options=folder.options) if _is_stock(folder) else open_step(folder)
