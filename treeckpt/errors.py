"""The errors that treeckpt raises, and its warning."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

from treeckpt.folding import folded


class CheckpointError(Exception):
    """The base of every error that treeckpt raises.

    >>> import treeckpt
    >>> try:
    ...     treeckpt.restore({"step": 0}, {"epoch": 1})
    ... except treeckpt.CheckpointError as error:
    ...     print(type(error).__name__)
    MismatchError
    """


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no committed checkpoint at the path.

    >>> import tempfile, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     try:
    ...         state = treeckpt.restore({"step": 0}, path)
    ...     except treeckpt.CheckpointNotFoundError:
    ...         print("Starting afresh")
    Starting afresh
    """


class CheckpointExistsError(CheckpointError, FileExistsError):
    """The path holds a checkpoint already, or another writer committed one first.

    >>> import tempfile, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:  # doctest: +ELLIPSIS
    ...     treeckpt.save({"step": 1}, path)
    ...     treeckpt.save({"step": 2}, path)
    Traceback (most recent call last):
    treeckpt.errors.CheckpointExistsError: ...overwrite=True...
    """


class MismatchError(CheckpointError, ValueError):
    """Paths, shapes, dtypes or shards do not fit together.

    >>> import torch, treeckpt
    >>> treeckpt.restore({"bias": torch.ones(2)}, {"bias": torch.ones(3)})  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    treeckpt.errors.MismatchError: ...saved (3,), template (2,)...
    """


class UnsupportedLeafError(CheckpointError, TypeError):
    """The tree holds something that cannot be saved or filled.

    >>> import threading, treeckpt
    >>> treeckpt.to_tree({"lock": threading.Lock()})  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    treeckpt.errors.UnsupportedLeafError: ...treeckpt.register...
    """


class CorruptCheckpointError(CheckpointError):
    """A file is missing, or is not what was written.

    >>> import pathlib, tempfile, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:  # doctest: +ELLIPSIS
    ...     treeckpt.save({"step": 1}, path)
    ...     _ = pathlib.Path(path, "treeckpt.json").write_text("{")
    ...     treeckpt.open(path)
    Traceback (most recent call last):
    treeckpt.errors.CorruptCheckpointError: ...treeckpt.json...
    """


class CheckpointChangedError(CheckpointError):
    """The checkpoint was replaced or deleted while it was being read.

    >>> import tempfile, torch, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:  # doctest: +ELLIPSIS
    ...     treeckpt.save({"bias": torch.zeros(2)}, path)
    ...     old = treeckpt.open(path)
    ...     treeckpt.save({"bias": torch.ones(2)}, path, overwrite=True)
    ...     old["bias"].read()
    Traceback (most recent call last):
    treeckpt.errors.CheckpointChangedError: ...
    """


class RankError(CheckpointError):
    """Another rank failed, disagreed or did not arrive.

    The rank at fault gets its own exception, so a job can leave the traceback to that rank:

    >>> import sys, tempfile, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     try:
    ...         treeckpt.save({"step": 1}, path)
    ...     except treeckpt.RankError as error:
    ...         sys.exit(str(error))
    """


class CommitUnknownError(RankError, OSError):
    """The commit itself stalled, so this rank cannot know whether the save took place, or still will.

    The path holds the old checkpoint or the new one, whole. After any other error, a save never commits.

    >>> import tempfile, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     try:
    ...         treeckpt.save({"step": 1}, path)
    ...     except treeckpt.CommitUnknownError:
    ...         print("Look at the path before you count on this step.")
    """


class SettingError(CheckpointError, TypeError, ValueError):
    """An argument makes no sense."""


class NewerFormatError(CheckpointError):
    """A sound checkpoint holds something that only a later release knows."""


class PartialCheckpointError(CheckpointError):
    """The folder is one node's part of a checkpoint, and what is wanted lies on other nodes."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but some state may not be what the caller expects.

    >>> import treeckpt, warnings
    >>> with warnings.catch_warnings(action="error", category=treeckpt.CheckpointWarning):  # doctest: +ELLIPSIS
    ...     treeckpt.restore({"lr": 0.1}, {"lr": 0.5}, keep=["rate"])
    Traceback (most recent call last):
    treeckpt.errors.CheckpointWarning: ...rate...
    """


def warn(message: str) -> None:
    """Issue a `CheckpointWarning` that points at the first caller outside this package."""
    frame, level, ours = sys._getframe(), 1, (os.path.dirname(__file__) + os.sep, contextlib.__file__)
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def shown(path: str) -> str:
    """A canonical path as messages print it, with control characters escaped."""
    return (path if path.isprintable() else ascii(path)) or "the root"


def listed(paths: Iterable[str], most: int = 8) -> str:
    """The first few of some paths, for a message. Those that differ only in their indices count as one."""
    names, left = _first_folded(map(shown, paths), most)
    return ", ".join(names) + (f" and {left} more" if left else "")


def refuse(title: str, faults: list[str], advice: str = "", most: int = 20) -> None:
    """Raise all of some faults as one mismatch, if there are any."""
    if faults:
        lines, left = _first_folded(faults, most)
        more = [f"and {left} more"] if left else []
        raise MismatchError("\n  ".join([f"{title}:", *lines, *more]) + (advice and f"\n{advice}"))


def _first_folded(texts: Iterable[str], most: int) -> tuple[list[str], int]:
    """The first few texts once repeats are folded, and how many texts those leave out."""
    lines = folded(("", text) for text in texts)
    return [line.text for line in lines[:most]], sum(line.repeats for line in lines[most:])


@contextlib.contextmanager
def at_path(path: str | None) -> Iterator[None]:
    """Put the path into the message of a refusal that does not know where it is."""
    try:
        yield
    except (UnsupportedLeafError, MismatchError) as error:
        raise located(error, path) from None


def located(error: Exception, path: str | None) -> Exception:
    return type(error)(f"At {shown(path or '')}: {str(error).rstrip('.')}.")
