"""How a run lies in storage: a folder for each step, named by its number."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from treeckpt.errors import CheckpointError
from treeckpt.storage import Storage
from treeckpt.store.commit import read_manifest
from treeckpt.store.manifest import MANIFEST
from treeckpt.store.reader import Reader
from treeckpt.tree.checkpoint import Checkpoint

_STEP = re.compile(r"0|[1-9][0-9]{0,17}")


def open_step(folder: Storage) -> Checkpoint:
    return Reader(folder, read_manifest(folder)).checkpoint()


class StoredRun(NamedTuple):
    """A run's path, and the folders of some of its steps, in order.

    Attributes:
        refused: For each step whose folder must not be taken for that step of this run, the reason.
        open_folder: Opens the folder of a step.
    """

    path: str
    folders: Mapping[int, Storage]
    refused: Mapping[int, str] = {}
    open_folder: Callable[[Storage], Checkpoint] = open_step

    def open(self, step: int) -> Checkpoint:
        if step in self.refused:
            raise CheckpointError(self.refused[step])
        return self.open_folder(self.folders[step])


def step_numbers(storage: Storage) -> list[int]:
    """The children that are named like a step, committed or not, in order."""
    return sorted(int(name) for name in storage.list() if _STEP.fullmatch(name))


def run_at(storage: Storage) -> StoredRun | None:
    """The run at a path, if that is no checkpoint itself and holds a committed step."""
    if not storage.can_list or storage.exists(MANIFEST):
        return None
    folders = {step: storage.child(str(step)) for step in step_numbers(storage)}
    is_run = any(folder.exists(MANIFEST) for folder in folders.values())
    return StoredRun(storage.path, folders) if is_run else None
