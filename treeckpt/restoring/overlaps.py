"""Finds the arrays that are filled in place and share some memory, and checks that their saved values agree there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from treeckpt.errors import listed
from treeckpt.layout.box import Box
from treeckpt.restoring.plan import Comparison
from treeckpt.tree.bits import from_bits, to_bits
from treeckpt.tree.function_array import lazy
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.memory import NumpyArray, TensorArray
from treeckpt.tree.plan import Problem


class _Write(NamedTuple):
    """A box of a saved array, and the view that it goes to. `start` and `stop` bound the view's addresses."""

    start: int
    stop: int
    path: str
    saved: LazyArray
    box: Box
    view: Any


def overlap_comparisons(filled: Iterable[tuple[str, LazyArray, LazyArray]]) -> Iterator[Comparison]:
    """A comparison for each set of targets that overlap. `filled` has each path, target and saved array."""
    by_device: dict[Any, list[_Write]] = {}
    for path, target, saved in filled:
        if isinstance(target, NumpyArray):
            start, stop = np.lib.array_utils.byte_bounds(target.array)
            write = _Write(start, stop, path, saved, Box.whole(target.shape), target.array)
            by_device.setdefault(torch.device("cpu"), []).append(write)
        elif isinstance(target, TensorArray):
            for box, view in target.pieces:
                if start := view.data_ptr():  # A meta tensor has no address.
                    write = _Write(start, start + _span(view), path, saved, box, view)
                    by_device.setdefault(target.device, []).append(write)
    for writes in by_device.values():
        for group in filter(_share_bytes, _touching(writes)):
            first, *others = dict.fromkeys(write.path for write in group)
            detail = f"overlaps {listed(others) or 'itself'} in memory here, and the saved values differ there"
            # The values are read only when the comparison is made.
            agreement = lazy((), torch.bool, partial(_agree, group))
            yield Comparison([agreement, NumpyArray(np.array(True))], Problem("tie", first, detail))


def _span(view: torch.Tensor) -> int:
    if view.is_contiguous():
        return view.nbytes
    return view.itemsize * (1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)))


def _touching(writes: list[_Write]) -> list[list[_Write]]:
    """The groups of several writes whose ranges of addresses meet."""
    groups: list[list[_Write]] = []
    stop = 0
    for write in sorted(writes, key=lambda write: write.start):
        if write.start >= stop:
            groups.append([])
        groups[-1].append(write)
        stop = max(stop, write.stop)
    return [group for group in groups if len(group) > 1]


def _scratch_views(group: list[_Write], unit: int) -> list[np.ndarray[Any, Any]]:
    """Views that overlap as the group's do, in new memory with a zero byte for each `unit` bytes of theirs.

    Each has a further, last dimension for the bytes of one element.
    """
    base = group[0].start
    scratch = np.zeros((max(write.stop for write in group) - base) // unit, np.uint8)
    views = []
    for write in group:
        address, strides = _layout(write.view)
        shape = (*write.view.shape, write.view.itemsize // unit)
        views.append(as_strided(scratch[(address - base) // unit :], shape, (*(s // unit for s in strides), 1)))
    return views


def _layout(view: Any) -> tuple[int, tuple[int, ...]]:
    """The address of a view's first element, and its strides in bytes."""
    if isinstance(view, np.ndarray):
        return view.ctypes.data, view.strides
    return view.data_ptr(), tuple(step * view.itemsize for step in view.stride())


def _share_bytes(group: list[_Write]) -> bool:
    """Whether some byte is in two views. The columns of one matrix have ranges that meet, and share none."""
    sizes = [size for one in group for size in (one.view.itemsize, one.start - group[0].start, *_layout(one.view)[1])]
    for marks in _scratch_views(group, int(np.gcd.reduce(sizes))):
        if marks.any():
            return True
        marks[...] = 1
    return False


def _agree(group: list[_Write], _: object) -> torch.Tensor:
    """Make all the writes in new memory, and see whether each can still be read back."""
    places = list(zip(group, _scratch_views(group, 1), strict=True))
    for write, place in places:
        place[...] = _bytes_of(write)
    return torch.tensor(all(np.array_equal(place, _bytes_of(write)) for write, place in places), device="cpu")


def _bytes_of(write: _Write) -> np.ndarray[Any, Any]:
    view = write.view
    values = from_bits(np.array(write.saved.bits(write.box)), write.saved.dtype_name)
    values = values.to(NumpyArray(view).dtype if isinstance(view, np.ndarray) else view.dtype)
    if isinstance(view, torch.Tensor) and view.is_conj():
        values = values.conj_physical()
    return np.ascontiguousarray(to_bits(values)).view(np.uint8).reshape(*view.shape, view.itemsize)
