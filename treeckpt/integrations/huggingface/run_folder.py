"""A Trainer's `checkpoint-N` folders: which are whole, what lies beside a native checkpoint, and which to delete.

A native checkpoint is whole once its manifest is there, since it holds the Trainer's state too. A stock Trainer writes
`trainer_state.json` last. Only rank 0 calls the functions here, and none of them communicates.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from treeckpt.api.open import open
from treeckpt.errors import CheckpointNotFoundError, SettingError
from treeckpt.formats.trainer_folders import STATE_FILE, with_log_history
from treeckpt.options import Options
from treeckpt.storage import accessing, storage_at
from treeckpt.store.commit import attempts_in, lists_manifest, remove
from treeckpt.store.leftovers import remove_leftovers
from treeckpt.store.manifest import MANIFEST

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_INCOMPLETE = "checkpoint-is-incomplete.txt"  # Trainer writes this around a save that a signal has asked for.
_STEP_FILE = re.compile(
    r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|pytorch_model_fsdp(\.bin|_0)|optimizer(\.pt|\.bin|_0)|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|latest|global_step\d+"
)


def folder_of(run: str, step: int) -> Path:
    return Path(run, f"checkpoint-{step}")


def is_native(folder: Path) -> bool:
    """A network filesystem can deny a file that is there, so the listing is asked too."""
    storage = storage_at(folder, Options())
    return storage.exists(MANIFEST) or (folder.is_dir() and lists_manifest(storage, storage.list()))


def is_whole(folder: Path) -> bool:
    if is_native(folder):
        return True
    if not (folder / STATE_FILE).is_file() or (folder / _INCOMPLETE).exists():
        return False
    try:
        json.loads((folder / STATE_FILE).read_bytes())
    except ValueError:  # The run was killed while it wrote this file.
        return False
    return True


def checkpoints_in(run: Path) -> list[Path]:
    """The folders that are named like a checkpoint, whole or not, in the order of their steps."""
    folders = [folder for folder in run.glob("checkpoint-*") if _CHECKPOINT.fullmatch(folder.name) and folder.is_dir()]
    return sorted(folders, key=lambda folder: int(folder.name.rpartition("-")[2]))


def folder_to_resume(wanted: str | bool, run: str) -> tuple[Path, Path | None]:
    """The checkpoint that `resume_from_checkpoint` stands for, and the unfinished one that it named instead, if any.

    Scripts often pass what `get_last_checkpoint` finds. After a kill, that can be a save that never finished.
    """
    if isinstance(wanted, bool):
        if not (whole := list(filter(is_whole, checkpoints_in(Path(run))))):
            raise SettingError(f"No valid checkpoint found in output directory ({run}).")
        return whole[-1], None
    folder = Path(wanted)
    if is_whole(folder):
        return folder, None
    if not folder.is_dir():
        raise CheckpointNotFoundError(f"There is no checkpoint at {folder}: it is not a folder.")
    siblings = checkpoints_in(folder.parent)
    whole = list(filter(is_whole, siblings))
    if whole and folder == siblings[-1]:
        return whole[-1], folder
    advice = f" The latest whole one is {whole[-1]}." if whole else ""
    raise CheckpointNotFoundError(f"{folder} is not a Trainer's checkpoint, or its save did not finish.{advice}")


def write_state(folder: Path, state: dict[str, Any], options: Options) -> None:
    """Write `trainer_state.json` as Trainer does, but whole or not at all."""
    aside = folder / f".{STATE_FILE}.new"
    with accessing("write", folder / STATE_FILE):
        with aside.open("w", encoding="utf-8") as file:
            file.write(json.dumps(state, indent=2, sort_keys=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        aside.replace(folder / STATE_FILE)
    storage_at(folder, options).sync("")


def write_state_if_missing(folder: Path, options: Options) -> None:
    """A run may have been killed between a commit and this file. One that is there may hold the user's edits."""
    if not (folder / STATE_FILE).exists():
        checkpoint = open(folder, format="treeckpt", options=options)
        if "trainer_state" not in checkpoint._stored:
            raise CheckpointNotFoundError(f"{folder} is a checkpoint, but not one of a Trainer. See treeckpt.restore.")
        write_state(folder, with_log_history(checkpoint._stored), options)


def files_of_earlier_save(folder: Path) -> dict[Path, int]:
    """What an earlier save of the same step left that would be taken for a part of a new one, with its times."""
    with accessing("list", folder):
        adapters = [config.parent for config in folder.glob("*/adapter_config.json")]
        paths = [path for place in (folder, *adapters) for path in place.iterdir()]
        outdated = [path for path in paths if path.name == STATE_FILE or _STEP_FILE.fullmatch(path.name)]
        return {path: path.lstat().st_mtime_ns for path in outdated}


def remove_unchanged(files: dict[Path, int]) -> None:
    """A file that has changed since it was listed was written by a callback, for the new save."""
    for path, time in files.items():
        with accessing("delete", path), contextlib.suppress(FileNotFoundError):
            if path.lstat().st_mtime_ns == time:
                _delete(path)


def remove_unfinished(run: str, options: Options) -> None:
    """Remove the data of saves that were killed. Files that treeckpt did not write stay."""
    for folder in checkpoints_in(Path(run)):
        # A folder that has lost its manifest is damaged, and may yet be repaired.
        if is_native(folder) or not is_whole(folder):
            storage = storage_at(folder, options)
            remove_leftovers(storage)
            if not storage.is_link:
                storage.remove_if_empty()


def rotate(latest: Path, limit: int | None, best: str | None, options: Options) -> None:
    """Delete the whole checkpoints that were saved longest ago, down to `limit`. The best and the latest stay."""
    if limit is None or limit <= 0:
        return
    with accessing("delete old checkpoints in", latest.parent):
        whole = sorted(filter(is_whole, checkpoints_in(latest.parent)), key=_time_saved)
        spared = {latest.name, Path(best or latest).name}
        for folder in [folder for folder in whole if folder.name not in spared][: max(0, len(whole) - limit)]:
            _delete_checkpoint(folder, options)


def _time_saved(folder: Path) -> int:
    return (folder / (MANIFEST if is_native(folder) else STATE_FILE)).stat().st_mtime_ns


def _delete_checkpoint(folder: Path, options: Options) -> None:
    """If this is interrupted, what is left is either a whole native checkpoint or counts as unfinished."""
    if folder.is_symlink():
        return
    (folder / STATE_FILE).unlink(missing_ok=True)
    for path in folder.iterdir():
        if path.name != MANIFEST and not attempts_in([path.name]):
            _delete(path)
    remove(storage_at(folder, options))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
