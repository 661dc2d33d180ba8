"""Checks every file of a native checkpoint."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial

from treeckpt.errors import CheckpointChangedError, CheckpointError, CorruptCheckpointError, shown
from treeckpt.layout.box import Box
from treeckpt.storage import Storage
from treeckpt.storage.base import claim_tensorstore
from treeckpt.store.commit import read_manifest
from treeckpt.store.manifest import MAX_BYTES
from treeckpt.store.parts import read_file_list
from treeckpt.store.reader import Reader
from treeckpt.store.zarr import Pack, ZarrArray
from treeckpt.tree.checkpoint import Report
from treeckpt.workers import Task, run_tasks


def audit(storage: Storage) -> Report:
    """Read all of a checkpoint, or of a node's part of one, as a zarr reader would, and list what is wrong with it."""
    try:
        reader = Reader(storage, read_manifest(storage), direct=False)
        reader.checkpoint()
    except CorruptCheckpointError as error:
        return Report(storage.path, (str(error),))
    claim_tensorstore(storage.path)  # In a forked child, its refusal of each read would be listed as damage.
    problems: list[str] = []

    def attempt(check: Callable[[], object]) -> None:
        try:
            check()
        except CheckpointChangedError:
            raise
        except CheckpointError as error:
            problems.append(str(error))

    def check_metadata(array: ZarrArray | Pack, of: str) -> None:
        key = f"{array.folder}/zarr.json"
        found = storage.read_whole(key, MAX_BYTES)
        if not _same_json(array.metadata(), found):
            state = "missing" if found is None else "damaged"
            raise CorruptCheckpointError(f"{storage.name(key)}, which describes {of} to zarr readers, is {state}.")

    def check_rank(rank: int) -> None:
        if (local := reader.manifest.local) is not None:
            read_file_list(storage, reader.manifest.attempt, rank, local.file_lists[rank])
        if reader.pack(rank).sizes:
            check_metadata(reader.pack(rank), "a pack")

    for load in list(reader.loaders):  # These add the per-rank arrays to the reader's.
        attempt(load)
    ranks = filter(reader.holds, range(len(reader.manifest.indexes)))
    tasks = [Task(0, partial(attempt, partial(check_rank, rank))) for rank in ranks]
    for array in reader.arrays.values():
        if array.zarr is not None and reader.holds(array.layout.first_writer):
            tasks.append(Task(0, partial(attempt, partial(check_metadata, array.zarr, shown(array.path)))))
        attempt(partial(array.blocks, Box.whole(array.shape)))
        for box, writer in zip(array.layout.boxes, array.layout.writers, strict=True):
            if reader.holds(writer):
                tasks.append(Task(box.size * array.itemsize, partial(attempt, partial(array.bits, box))))
    run_tasks(tasks, storage.options, label="Verifying")
    return Report(storage.path, tuple(sorted(set(problems))), None if reader.part is None else str(reader.part))


def _same_json(expected: bytes, found: bytes | None) -> bool:
    try:
        return bool(json.loads(found or b"") == json.loads(expected))
    except (ValueError, RecursionError):
        return False
