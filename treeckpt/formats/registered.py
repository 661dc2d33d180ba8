"""Reads a format that was added with `register_format`, through the two functions that came with it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from treeckpt.errors import CheckpointError, CorruptCheckpointError, SettingError, UnsupportedLeafError, shown
from treeckpt.formats.files import OpenedFile, Reading, changed, damaged, leads_outside
from treeckpt.layout.box import Box
from treeckpt.storage import AccessDeniedError
from treeckpt.tree.bits import ITEMSIZE, Bits
from treeckpt.tree.checkpoint import Checkpoint, leaves_by_path
from treeckpt.tree.equality import checksum
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.memory import NumpyArray, TensorArray
from treeckpt.tree.paths import MAX_DEPTH, join
from treeckpt.tree.scalars import is_key, is_scalar


class DetectionError(CheckpointError):
    """The `detect` function of a registered format has raised."""


class CheckpointFiles:
    """The files at a `path` on any storage, by name. The name `""` is the path itself."""

    def __init__(self, reading: Reading, path: str) -> None:
        self.path, self._reading = path, reading
        self._versions: dict[str, object] = {}

    def names(self) -> list[str]:
        """The sorted names of the files at any depth, such as `layers/0.bin`. A single file has none.

        Over HTTP, which cannot list a folder, there are none either.
        """
        return list(self._names)

    def size(self, name: str) -> int:
        return self._file(name).size

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes from `start` up to `stop`, or to the end. A range past the end is an error."""
        file = self._file(name)
        stop = max(start, file.size) if stop is None else stop
        if not 0 <= start <= stop:
            raise SettingError(f"{start}:{stop} is no range of the bytes of {shown(file.path)}.")
        return file.read(start, stop - start)

    @cached_property
    def _names(self) -> list[str]:
        return list(self._reading.names_in(self.path, deep=True))

    def _pin(self) -> None:
        """Note each file's version, since a lazy array may first ask for its file long after the opening."""
        names = ["", *self._names]
        statuses = self._reading.each(self._reading.status, map(self._path_of, names))
        self._versions = {name: status.version for name, status in zip(names, statuses, strict=True)}

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def _file(self, name: str) -> OpenedFile:
        if not isinstance(name, str) or leads_outside(name):
            raise SettingError(f"{name!r} is not the name of a file inside {shown(self.path)}.")
        path, version = self._path_of(name), self._versions.get(name)
        if path not in self._reading.files and version is not None and self._reading.status(path).version != version:
            raise changed(path)
        return self._reading.file(path, may_be_empty=True)


def read(
    name: str, detect: Callable[..., bool], read_tree: Callable[..., Any], reading: Reading, path: str, forced: bool
) -> Checkpoint | None:
    if not reading.kind(path) or not (forced or _detects(name, detect, CheckpointFiles(reading.aside(), path))):
        return None
    for record in (reading.files, reading.extents, reading.checks, reading.problems):
        record.clear()  # What the built-in readers have met is no part of this checkpoint.
    files = CheckpointFiles(reading, path)
    files._pin()
    arrays: dict[int, LazyArray] = {}  # One array under two names is a tie.

    def plain(node: Any, at: str | None, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UnsupportedLeafError(f"The format {name!r} gave a tree that is nested more than {MAX_DEPTH} deep.")
        if isinstance(node, dict) and all(map(is_key, node)):
            return {key: plain(value, join(at, key), depth + 1) for key, value in node.items()}
        if isinstance(node, list | tuple):
            items = [plain(item, join(at, index), depth + 1) for index, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        if is_scalar(node):
            return node
        if id(node) not in arrays:
            blame = partial(_blaming, name, path, f"the array at {shown(at or '')}")
            arrays[id(node)] = _RegisteredArray(_as_lazy(node, name, at or ""), blame)
            arrays[id(node)].is_remote = not reading.storage.is_local
        return arrays[id(node)]

    with _blaming(name, path, "its tree"):
        tree = read_tree(files)
    if tree is None:
        raise UnsupportedLeafError(f"read of the format {name!r} returned None, and not a tree.")
    tree = plain(tree, None, 0)
    leaves_by_path(tree)  # This refuses two leaves with one path.
    reading.checks += [partial(checksum, array, Box.whole(array.shape)) for array in arrays.values()]
    return Checkpoint(path, name, tree)


def _detects(name: str, detect: Callable[..., bool], files: CheckpointFiles) -> bool:
    try:
        return bool(detect(files))
    except CorruptCheckpointError:  # It asked for a file or a range that is not there.
        return False
    except AccessDeniedError as error:
        if error.may_be_absent and not files._reading.storage.can_list:
            return False
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise DetectionError(f"detect of the format {name!r} failed on {shown(files.path)} ({cause}).") from error


@contextlib.contextmanager
def _blaming(name: str, path: str, what: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = shown(f"{type(error).__name__}: {error}"[:300])
        raise damaged(path, f"is damaged, or the format {name!r} has a fault in reading {what} ({cause}).") from error


def _as_lazy(value: Any, name: str, at: str) -> LazyArray:
    array = value
    if isinstance(value, np.ndarray):
        array = NumpyArray(value)
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested:
        array = TensorArray.of(value.detach())
    if not isinstance(array, LazyArray) or array.dtype_name not in ITEMSIZE or array.is_abstract():
        raise UnsupportedLeafError(
            f"The format {name!r} gave an unsupported {type(value).__name__} at {shown(at)}. Its tree may hold lists, "
            "tuples, dicts with scalar keys, scalars, treeckpt.lazy arrays, and dense tensors and NumPy arrays of "
            "numbers."
        )
    return array


class _RegisteredArray(LazyArray):
    """An array whose failures name the format and the file."""

    def __init__(self, array: LazyArray, blame: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self.shape, self.dtype_name, self.numpy = array.shape, array.dtype_name, array.numpy
        self.inputs, self._blame = (array,), blame

    def fill(self, box: Box, out: Bits) -> None:
        with self._blame():
            self.inputs[0].fill(box, out)
