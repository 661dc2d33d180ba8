"""The registry of formats: finds which tool wrote a path, and opens or checks it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from treeckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    SettingError,
    listed,
    shown,
)
from treeckpt.formats import (
    dcp,
    megatron,
    npz,
    orbax,
    registered,
    torchscript,
    trainer_folders,
    tutel_files,
    verl,
    weights,
    zero,
)
from treeckpt.formats.files import Reading as Reading
from treeckpt.formats.files import parsing, passing_over_refusals
from treeckpt.formats.registered import CheckpointFiles
from treeckpt.storage import AccessDeniedError, PathLike, Storage
from treeckpt.storage.remote import has_suffix
from treeckpt.store.commit import UnexplainedAbsenceError, manifest_at
from treeckpt.store.manifest import MANIFEST
from treeckpt.tree.checkpoint import Checkpoint, LeftOut, Report
from treeckpt.workers import Task, run_tasks, uncollected

# Each gives `None` for a path that is not in its format. The flag says that the caller named the format.
# A trainer's folder can hold its whole state and a copy of the weights, so the fuller formats come first.
_FORMATS: dict[str, Callable[[Reading, str, bool], Checkpoint | None]] = {
    "deepspeed": zero.read,
    "dcp": dcp.read,
    "tutel": tutel_files.read,
    "safetensors": partial(weights.read, "safetensors"),
    "torch": partial(weights.read, "torch"),
    # These come last, so that they change the tree of no path that the formats above open.
    "trainer": trainer_folders.read_trainer,
    "accelerate": trainer_folders.read_accelerate,
    "verl": verl.read,  # Before Megatron, which writes a tracker file of the same name.
    "megatron": megatron.read,
    "orbax": orbax.read,
    "torchscript": torchscript.read,
    "npz": npz.read,
}
# What a built-in format refuses, no other one opens, with these exceptions. Tutel claims any files with names like its
# own, and torch any zip archive and any numbered .bin files.
_SECOND_CHOICES = {"tutel": ("verl",), "torch": ("verl", "torchscript", "npz")}
# The formats that give more of a folder than the one that it opens as. Each function gets the path and the name of
# that one, and says in a few words what its tree leaves out, or gives `None`.
_FULLER_FORMATS: dict[str, Callable[[Reading, str, str], str | None]] = {
    "megatron": megatron.left_out,
    "trainer": trainer_folders.trainer_left_out,
    "accelerate": trainer_folders.accelerate_left_out,
    "verl": verl.left_out,
    "orbax": orbax.left_out,
}
_BUILT_IN = ("treeckpt", *_FORMATS)


def register_format(
    name: str, *, detect: Callable[[CheckpointFiles], bool], read: Callable[[CheckpointFiles], Any]
) -> None:
    """Teach every verb to read a format of your own. Registering a name again replaces its functions.

    Both functions get the files at a path, as an object with `path`, `names()`, `size(name)` and
    `read(name, start=0, stop=None)`. The name `""` is the path itself. Every rank must register the format.

    Args:
        name: What `format=` and `Checkpoint.format` call it.
        detect: Whether the files are in this format. It is asked once no built-in format has opened them.
        read: Their tree, of dicts, lists, tuples, scalars, tensors, NumPy arrays and `treeckpt.lazy` arrays.

    >>> import pathlib, tempfile, torch, treeckpt
    >>> def read(files):
    ...     def part(index):
    ...         return torch.tensor(list(files.read("", index[0].start, index[0].stop)), dtype=torch.uint8)
    ...     return {"pixels": treeckpt.lazy([files.size("")], torch.uint8, part)}
    >>> treeckpt.register_format("pixels", detect=lambda files: files.path.endswith(".pixels"), read=read)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.pixels").write_bytes(bytes(range(100)))
    ...     treeckpt.open(f"{folder}/a.pixels")["pixels"][5:8]
    tensor([5, 6, 7], dtype=torch.uint8)
    """
    if not (isinstance(name, str) and name and name.isprintable()):
        raise SettingError(f"The name of a format is a printable str, not {name!r}.")
    if name in _BUILT_IN:
        raise SettingError(f"{name!r} is the name of a built-in format. Choose another.")
    if not (callable(detect) and callable(read)):
        raise SettingError(f"detect and read are functions of a checkpoint's files, not {detect!r} and {read!r}.")
    _FORMATS[name] = partial(registered.read, name, detect, read)


@uncollected()
def read(
    reading: Reading,
    given: PathLike,
    storage: Storage,
    format: str | None,
    absent: CheckpointNotFoundError | None,
    *,
    is_audit: bool = False,
) -> Checkpoint:
    """Open another tool's checkpoint. `absent` says why there is no native one, and is raised if nothing fits."""
    reading.storage, path = storage, storage.absolute(given)
    if absent and storage.path.endswith(f"/{MANIFEST}") and reading.kind(storage.path) != "folder":
        raise CheckpointNotFoundError(f"{shown(storage.path)} is only the manifest of a checkpoint. Pass its folder.")
    if absent and format:
        raise absent
    if format not in (None, *_FORMATS):
        raise SettingError(f"There is no format called {format!r}. There are treeckpt, {', '.join(_FORMATS)}.")
    refusal: CheckpointError | None = None
    refused_by = ""
    for name in list(_FORMATS) if format is None else [format]:
        if refusal and name in _BUILT_IN and name not in _SECOND_CHOICES.get(refused_by, ()):
            continue
        try:
            with parsing(path, f"a {name} checkpoint"):
                found = _FORMATS[name](reading, path, format is not None)
            if found is not None:
                reading.problems.clear()  # They are those of a format that has refused the path.
                return dataclasses.replace(found, _left_out=_left_out(reading.aside(), path, found.format, is_audit))
        except CheckpointError as error:
            if name not in _BUILT_IN:
                if refusal and isinstance(error, registered.DetectionError):  # It must not hide the file's damage.
                    raise type(refusal)(f"{refusal}\nAlso, {error}") from error
                raise
            refusal, refused_by = error, name  # A registered format may yet take a file that has a suffix such as .bin.
            if name in ("deepspeed", "dcp") and (usual := weights.usual_in(reading, path)):
                refusal = type(error)(f"{error}\nFor the weights alone, open {shown(usual)}.")
    if refusal:
        raise refusal
    zero.refuse_lost_tag(reading, path)
    if not storage.can_list and reading.kind(path) != "file":
        _refuse_hidden(storage)
    if isinstance(absent, UnexplainedAbsenceError):
        explained = manifest_at(storage, "treeckpt")
        absent = explained if isinstance(explained, CheckpointNotFoundError) else CheckpointNotFoundError(str(absent))
    exists, files = reading.kind(path), weights.files_in(reading, path)
    hint = f" Name the file that you mean: {listed(files)}." if files else ""
    if exists != "file":
        hint += _in_place_of_file(reading, path) + storage.absence_advice()
    if absent is None:
        reason = "no files of that format are there" if exists else "the path does not exist"
        raise CheckpointNotFoundError(f"There is no {format} checkpoint at {shown(path)}: {reason}.{hint}")
    raise (
        CheckpointNotFoundError(f"{absent} No other tool's format fits it either.{hint}") if exists or hint else absent
    )


def _in_place_of_file(reading: Reading, path: str) -> str:
    """What a web server has answered for a URL that looks like a file's, as a sentence to add to a message."""
    status = reading.findings.status(path)
    if reading.storage.can_list or status is None or not has_suffix(path) or "{rank}" in path:
        return ""
    if status.kind == "folder":
        return " The server answers this URL with a web page, such as a preview or a login form, and not with a file."
    return " The server has no file at this URL."


def _refuse_hidden(storage: Storage) -> None:
    """A web server that denies a request may hold a checkpoint, and the caller must not take it for absent."""
    try:
        storage.stat("")
        storage.stat(MANIFEST)
    except AccessDeniedError as error:
        raise AccessDeniedError(
            f"{error} If it is a folder, no checkpoint shows in it.{storage.absence_advice()}"
        ) from None


def _left_out(reading: Reading, path: str, opened_as: str, is_audit: bool) -> LeftOut | None:
    """What a fuller format would add to a checkpoint. Damage to that must not keep the checkpoint from opening.

    Nor must a server's failure, except in an audit, which would call files sound that it has not read.
    """
    for name, left_out in _FULLER_FORMATS.items():
        passing_over = passing_over_refusals(reading.storage) if is_audit else contextlib.suppress(CheckpointError)
        with passing_over, parsing(path, f"a {name} checkpoint"):
            if name != opened_as and (what := left_out(reading, path, opened_as)):
                return LeftOut(what, name)
    return None


def audit(
    given: PathLike, storage: Storage, absent: CheckpointNotFoundError | None, format: str | None = None
) -> Report:
    """Read every byte of another tool's checkpoint, and list what its format shows to be wrong.

    Unless a format is named, a folder that holds more than its tree is also checked in the format that gives the rest.
    """
    reading, path = Reading(), storage.absolute(given)
    left_out = _open_for_audit(reading, given, storage, format, absent)
    readings = [reading]
    if left_out and format is None and reading.kind(path) != "file":
        fuller = Reading()
        with passing_over_refusals(storage):  # If that format refuses the layout, the tree is checked alone.
            _open_for_audit(fuller, given, storage, left_out.format, None)
            has_the_tree = not fuller.problems and fuller.files.keys() >= reading.files.keys()
            readings = [fuller] if has_the_tree else [reading, fuller]
    for each in readings:
        _check_all(each, path)
    return Report(path, tuple(sorted({problem for each in readings for problem in each.problems})))


def _open_for_audit(
    reading: Reading, given: PathLike, storage: Storage, format: str | None, absent: CheckpointNotFoundError | None
) -> LeftOut | None:
    """Open a checkpoint, record the damage that this meets, and say what its tree leaves out."""
    try:
        return read(reading, given, storage, format, absent, is_audit=True)._left_out
    except CorruptCheckpointError as error:
        if not reading.problems:
            reading.problems.append(str(error))
        return None


def _check_all(reading: Reading, path: str) -> None:
    """Do what the opening has put off, read every extent, and add the damage to `reading.problems`."""

    def attempt(check: Callable[[], object]) -> None:
        try:
            with parsing(path, "a checkpoint"):
                check()
        except CorruptCheckpointError as error:
            reading.problems.append(str(error))

    while checks := reading.checks:  # A check may add others.
        reading.checks = []
        reading.each(attempt, checks)
    tasks = [Task(extent.size, partial(attempt, extent.check), extent.file.is_remote) for extent in reading.extents]
    run_tasks(tasks, reading.storage.options, label="Verifying")
