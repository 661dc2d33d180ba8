"""Reads what `numpy.savez` and `numpy.savez_compressed` write: a zip archive with one `.npy` file for each array."""

from __future__ import annotations

import io
import math
import sys
import tokenize
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from treeckpt.errors import listed, shown, warn
from treeckpt.formats import zip_archives
from treeckpt.formats.arrays import FileArray, checked_shape, row_major
from treeckpt.formats.files import Extent, Reading, damaged, parsing, unsupported
from treeckpt.formats.pickle_records import RecordingUnpickler
from treeckpt.formats.pickles import plain
from treeckpt.formats.sound_trees import require_sound_tree
from treeckpt.layout.box import Box, Shape
from treeckpt.tree.bits import ITEMSIZE, Bits
from treeckpt.tree.checkpoint import Checkpoint

_SUFFIX = ".npy"
_MOST_HEADER_BYTES = 10_000  # NumPy's own limit.
_MOST_ITEMS = 1_000_000
_PARSED_KINDS = "USO"  # Text, bytes and objects, which become Python values.


class _NpyFile(NamedTuple):
    """What a member's header says, and the bytes after that header."""

    shape: Shape
    by_column: bool
    dtype: np.dtype[Any]
    data: Extent

    @property
    def is_parsed(self) -> bool:
        return self.dtype.kind in _PARSED_KINDS or self.dtype.hasobject

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biufc" and self.dtype.name in ITEMSIZE


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    if reading.kind(path) not in ("file", "broken link"):
        return None
    if not (forced or path.endswith(".npz") or any(map(_is_array, zip_archives.names_if_any(reading, path)))):
        return None
    file = reading.file(path)
    with parsing(path, "an npz file"):
        infos = zip_archives.directory_of(file)
        members = zip_archives.members(reading, file, infos)
        reading.each(partial(zip_archives.require_own_name, file), infos)
        names = list(filter(_is_array, members))
        if members and not names:
            raise unsupported(path, "a zip archive that numpy.savez did not write", "It has no .npy file.")
        arrays = reading.each(lambda name: _header(members[name]), names)
        zip_archives.require_parsable(file, [array.data for array in arrays if array.is_parsed])
        if sum(math.prod(filter(None, array.shape)) for array in arrays if array.is_parsed) > _MOST_ITEMS:
            raise unsupported(path, f"an npz file with over {_MOST_ITEMS} strings or objects", "Save them apart.")
        for name, array in zip(names, arrays, strict=True):
            if array.is_parsed:
                members[name].check()
        tree = {name.removesuffix(_SUFFIX): _value(array) for name, array in zip(names, arrays, strict=True)}
        require_sound_tree(path, tree)
    if others := [name for name in members if not _is_array(name)]:
        warn(f"{shown(path)} has files that are no arrays, and they are left out: {listed(others)}.")
    if raw := [f"{one.data.name} ({one.dtype})" for one in arrays if not (one.is_parsed or one.is_numeric)]:
        warn(
            f"{shown(path)} has arrays whose dtypes torch lacks: {listed(raw)}. Each is shown as uint8, with the "
            "bytes of an element in a last dimension. NumPy saves bfloat16 as |V2, so that is among them."
        )
    return Checkpoint(path, "npz", tree)


def _is_array(name: str) -> bool:
    return name.endswith(_SUFFIX)


def _header(member: Extent) -> _NpyFile:
    file = member.file
    with parsing(file.path, f"an npz file with an array in {shown(member.name)}"):
        head = file.read(member.start, min(member.size, 12))
        version = npy.read_magic(io.BytesIO(head))
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"it has the version {version}")
        begin = 10 if version == (1, 0) else 12
        end = begin + int.from_bytes(head[8:begin], "little")
        if end > min(member.size, begin + _MOST_HEADER_BYTES):
            raise ValueError(f"its header claims {end} bytes")
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        try:
            shape, by_column, dtype = read_header(io.BytesIO(file.read(member.start + 8, end - 8)))
        except (SyntaxError, MemoryError, tokenize.TokenError) as error:  # Python's parser has these for bad text.
            raise ValueError(f"its header cannot be parsed: {error}") from None
        data = Extent(file, member.name, member.start + end, member.size - end)
        array = _NpyFile(checked_shape(shape), by_column, dtype, data)
    if not dtype.hasobject and data.size != math.prod(shape) * dtype.itemsize:
        raise damaged(file.path, f"is damaged: {shown(member.name)} has {data.size} bytes for {dtype}{list(shape)}.")
    return array


def _value(array: _NpyFile) -> Any:
    shape, by_column, dtype, data = array
    if array.is_parsed:
        return _objects(array) if dtype.hasobject else _strings(array)
    unit = 1 if array.is_numeric else dtype.itemsize
    strides = row_major(shape[::-1], unit)[::-1] if by_column else row_major(shape, unit)
    if not array.is_numeric:
        leaf = FileArray(data, "uint8", (*shape, unit), (*strides, 1))
    else:
        leaf = (_BigEndianArray if dtype.str.startswith(">") else FileArray)(data, dtype.name, shape, strides)
    leaf.numpy = True
    return leaf


def _strings(array: _NpyFile) -> Any:
    """Text or bytes, in nested lists of the array's shape."""
    shape, by_column, dtype, data = array
    content = data.read()
    if dtype.kind == "U" and np.frombuffer(content, f"{dtype.str[0]}u4").max(initial=0) > sys.maxunicode:
        raise ValueError(f"{data.name} holds no text")
    return np.ndarray(shape, dtype, content, order="F" if by_column else "C").tolist()


def _objects(array: _NpyFile) -> Any:
    """The items of a pickled array as plain data, in nested lists of its shape."""
    content = array.data.read()
    record = RecordingUnpickler(io.BytesIO(content)).load()
    items, _ = plain(record.state[-1], len(content), dict[str, Extent]().__getitem__)
    if not isinstance(items, list) or len(items) != math.prod(array.shape):
        raise ValueError(f"{array.data.name} does not hold the objects that its header lists")
    return np.fromiter(items, object, len(items)).reshape(array.shape).tolist()


class _BigEndianArray(FileArray):
    def fill(self, box: Box, out: Bits) -> None:
        super().fill(box, out)
        out.view(self.dtype_name).byteswap(inplace=True)
