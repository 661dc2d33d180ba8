"""Writes an export aside, and moves it into place so that a reader finds all of it or none of it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from treeckpt.errors import CheckpointExistsError
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, IndexWriter, SlabReader
from treeckpt.storage import accessing, fsync
from treeckpt.tree.bits import digest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_READY = "ready"


@contextlib.contextmanager
def staging(target: ExportTarget, *, overwrite: bool) -> Iterator[Path]:
    """An empty folder on the target's filesystem, which only this export uses.

    Its name follows from the target, so that its lock keeps out a second writer, and so that the next
    export finishes or clears what a killed one left.
    """
    path = target.path
    with accessing("export to", path):
        target.require_room(overwrite)
        inside = target.is_folder and path.is_dir() and (path.is_mount() or not os.access(path.parent, os.W_OK))
        stage = (path if inside else path.parent) / f".treeckpt-export-{digest(os.fsencode(path.name))[:16]}"
        stage.mkdir(parents=True, exist_ok=True)
        with _locked(stage / "lock", path):
            try:
                _finish(stage / _READY, target.folder)
                target.require_room(overwrite)
                shutil.rmtree(stage / "work", ignore_errors=True)
                (stage / "work").mkdir()
                yield stage / "work"
            finally:
                _finish(stage / _READY, target.folder)
                shutil.rmtree(stage, ignore_errors=True)


def publish(target: ExportTarget, files: ExportFiles, work: Path, reader: SlabReader) -> None:
    """Write the files below `work`, and put them in the place of the target's."""
    new, folder, names = work / "new", target.folder, list(files.writers)
    with accessing("export to", target.path):
        new.mkdir()
        for name, write in files.writers.items():
            with _durable(new / name) as file:
                write(file, reader)
        if files.index:
            names.append(files.index[0])
            with _durable(new / names[-1]) as file:
                file.write(files.index[1]({name: name for name in files.writers}))
        changed = [name for name, data in files.companions.items() if not _holds(folder / name, data)]
        for name in changed:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            with _durable(new / name) as file:
                file.write(files.companions[name])
        fsync(new)
        old = target.present()
        if not folder.exists():
            new.rename(folder)
        elif changed:
            if not (old and _exchange(new, target, [*old, *changed])):
                _delete(folder, old)  # The old weights would otherwise be read with the new config.
                _move(new, folder, [*changed, *names])
        elif _last_name_commits(target, files, old):
            _move(new, folder, names)
        elif files.index:
            _swap_indexed(new, folder, list(files.writers), *files.index)
        elif not _exchange(new, target, old):
            ready = new.rename(work.with_name(_READY))
            fsync(ready.parent)
            _delete(folder, old)
            _finish(ready, folder)
        _delete(folder, [name for name in target.present() if name not in names])
        for above in folder.parents:  # Any of them may be new.
            with contextlib.suppress(OSError):
                fsync(above)


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


@contextlib.contextmanager
def _locked(lock: Path, path: Path) -> Iterator[None]:
    busy = CheckpointExistsError(f"Another export is writing {path}.")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(lock.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        except OSError:  # Some cluster filesystems are mounted without locks.
            if not lock.exists():
                raise
        yield


def _last_name_commits(target: ExportTarget, files: ExportFiles, old: list[str]) -> bool:
    """Whether a reader finds one whole export at every step, if the files are simply moved in."""
    if files.index:
        return not set(old) & set(files.writers)
    return len(files.writers) == 1 and bool(target.entries or set(old) <= set(files.writers))


def _swap_indexed(new: Path, folder: Path, names: list[str], index: str, render: IndexWriter) -> None:
    """Replace files that an index names. While they are swapped, the index names copies of the new ones."""
    token = secrets.token_hex(4)
    aliases = {name: f"{Path(name).stem}.{token}{Path(name).suffix}" for name in names}
    for name, alias in aliases.items():
        try:
            os.link(new / name, new / alias)
        except OSError:
            fsync(shutil.copyfile(new / name, new / alias))
    with _durable(new.with_name(index)) as file:
        file.write(render(aliases))
    _move(new, folder, list(aliases.values()))
    _move(new.parent, folder, [index])
    _move(new, folder, [*names, index])


def _finish(ready: Path, folder: Path) -> None:
    """Move in what is left of a set of rank files. Without rank 0's it is refused, where a mixed set might load."""
    names = sorted(os.listdir(ready), reverse=True) if ready.exists() else []
    if names:
        _delete(folder, names[-1:])
        _move(ready, folder, names)


def _exchange(new: Path, target: ExportTarget, old: list[str]) -> bool:
    """Swap the whole folder in one step, where Linux can, with links to its other files in the new one."""
    folder, swap = target.folder, getattr(ctypes.CDLL(None), "renameat2", None)
    if not (swap and old and target.is_folder) or folder.samefile("."):
        return False
    others = set(os.listdir(folder)) - set(old)
    try:
        for name in others:
            os.link(folder / name, new / name, follow_symlinks=False)
        shutil.copymode(folder, new)
        fsync(new)
        if swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
            raise OSError("this filesystem cannot exchange folders")
    except OSError:
        for name in others:
            (new / name).unlink(missing_ok=True)
        return False
    for name in set(os.listdir(new)) - set(old):  # Any of them may have been written since it was linked.
        (new / name).replace(folder / name)
    return True


def _move(source: Path, folder: Path, names: list[str]) -> None:
    """Move files so that the last one arrives after the others, across a power cut too."""
    for batch in (names[:-1], names[-1:]):
        for name in batch:
            (folder / name).parent.mkdir(exist_ok=True)
            (source / name).replace(folder / name)
        fsync(folder)


def _delete(folder: Path, names: list[str]) -> None:
    """Delete files so that the first one goes before the others, across a power cut too."""
    for batch in filter(None, (names[:1], names[1:])):
        for name in batch:
            (folder / name).unlink(missing_ok=True)
        fsync(folder)


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
