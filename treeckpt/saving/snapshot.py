"""Snapshots of a tree's values, in host memory that each snapshot takes over from the one before."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch

from treeckpt.layout.box import Box
from treeckpt.live.arrays import synchronize
from treeckpt.options import Options
from treeckpt.saving.description import TreeToSave
from treeckpt.saving.overlap import OverlappedCopy, finish_overlapped_copy, overlappable
from treeckpt.tree import devices
from treeckpt.tree.bits import Bits, carrier, from_bits
from treeckpt.tree.equality import ties_among
from treeckpt.tree.leaf import LazyArray, fill_tasks
from treeckpt.tree.memory import BitsArray, TensorArray
from treeckpt.tree.paths import ByRank, Entry, map_tree
from treeckpt.workers import Task, run_tasks, uncollected

_ALIGNMENT = 64


@dataclasses.dataclass(eq=False, slots=True)
class _Copy:
    """One array on its way to the staging memory. `event` tells when a copy from a device has ended."""

    source: LazyArray | None
    pieces: list[tuple[Box, Bits]]
    overlapped: OverlappedCopy | None = None
    event: torch.Event | None = None

    def wait(self) -> None:
        if self.overlapped is not None:
            self.overlapped.wait_until_queued()
        if (event := self.event) is not None:
            event.synchronize()


class _StagedArray(BitsArray):
    """Reading it waits for its own copy only, so the first arrays are written while a device still sends the rest."""

    def __init__(self, like: LazyArray, copy: _Copy) -> None:
        super().__init__(like.shape, like.dtype_name, copy.pieces)
        self.held, self.numpy, self.sharding = like.held, like.numpy, like.sharding
        self._copy = copy

    def parts(self, box: Box) -> list[tuple[Box, Bits]]:
        self._copy.wait()
        return super().parts(box)


class StagingMemory:
    """One block of memory, which holds one snapshot at a time."""

    def __init__(self) -> None:
        self._memory: Bits = np.empty(0, np.uint8)
        self._mapping: mmap.mmap | None = None
        self._is_pinned: bool | None = None
        """It is `None` until pinning has been tried, which happens once for each block."""

    @uncollected()
    def snapshot(self, tree: TreeToSave, options: Options) -> TreeToSave:
        """The same tree over copies of its values. It is good until the next snapshot."""
        finish_overlapped_copy()  # A save that failed early may have left it running.
        arrays = {id(array): array for array in tree.arrays()}
        ties = ties_among(arrays)
        copies = self._place({key: array for key, array in arrays.items() if key not in ties})
        synchronize((), arrays.values())  # They may have been written on any stream.

        later, watched = overlappable(tree) if options.overlap else ({}, [])
        now = [copy for key, copy in copies.items() if key not in later]
        try:
            _start(now, options)
        finally:
            _finish(now)

        def staged(leaf: Any) -> Any:
            if isinstance(leaf, LazyArray):
                return _StagedArray(leaf, copies[ties.get(id(leaf), id(leaf))])
            return set(leaf) if type(leaf) is set else leaf

        result = dataclasses.replace(tree, leaves=_map_leaves(staged, tree), stepped=[])
        if not (rest := {key: copy for key, copy in copies.items() if key in later}):
            return result
        start, finish = partial(_start, list(rest.values()), options), partial(_finish, list(rest.values()))
        overlapped = OverlappedCopy(watched, start, finish)
        for key, copy in rest.items():
            copy.source, copy.overlapped = later[key], overlapped
        overlapped.begin()
        return dataclasses.replace(result, require_unchanged=overlapped.require_unchanged)

    def release(self) -> None:
        """Give the memory back to the system. The last snapshot is no longer good."""
        finish_overlapped_copy()
        if self._is_pinned:
            devices.unpin(self._memory)
        if self._mapping is not None and hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):  # A traceback or a forked child may keep the mapping itself alive.
                self._mapping.madvise(mmap.MADV_REMOVE)
        self._memory, self._mapping, self._is_pinned = np.empty(0, np.uint8), None, None

    def _place(self, arrays: dict[int, LazyArray]) -> dict[int, _Copy]:
        """Find room for the boxes that this rank has of each array."""
        offsets: dict[int, list[tuple[Box, int]]] = {}
        end = 0
        for key, array in arrays.items():
            offsets[key] = []
            for box in array.local_boxes():
                if size := box.size:
                    offsets[key].append((box, end))
                    end += -(-size * array.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._reserve(end, next(filter(None, map(_device_with_streams, arrays.values())), None))
        copies, memory = {}, self._memory.data
        for key, array in arrays.items():
            dtype = carrier(array.dtype_name)
            copies[key] = _Copy(array, [(box, np.ndarray(box.shape, dtype, memory, at)) for box, at in offsets[key]])
        return copies

    def _reserve(self, nbytes: int, device: torch.device | None) -> None:
        if nbytes > self._memory.size:
            self.release()
            # A shared mapping is not copied on write, so a DataLoader's forked workers do not double it.
            # The room to spare saves a state that grows a little from starting afresh each time.
            self._mapping = mmap.mmap(-1, nbytes + nbytes // 64)
            self._memory = np.frombuffer(self._mapping, np.uint8)
        if device is not None and self._memory.size and self._is_pinned is None:
            self._is_pinned = devices.pin(self._memory, device)


def _start(copies: list[_Copy], options: Options, is_awaited: Callable[[], bool] = lambda: True) -> None:
    """Queue the copies from devices that have streams, and then make all the others."""
    by_device: dict[torch.device, list[tuple[_Copy, Bits, torch.Tensor, str]]] = {}
    tasks: list[Task] = []
    for copy in copies:
        source = copy.source
        assert source is not None
        device = _device_with_streams(source)
        views: dict[Hashable, torch.Tensor] = dict(source.pieces) if device and isinstance(source, TensorArray) else {}
        for box, out in copy.pieces:
            if device is not None and box in views:
                by_device.setdefault(device, []).append((copy, out, views[box], source.dtype_name))
            else:
                tasks += fill_tasks(source, box, out)
    for device, queued in by_device.items():
        with devices.side_stream(device) as stream:
            for copy, out, view, dtype in queued:
                copy.event = devices.start_copy(from_bits(out, dtype), view.detach(), stream)
    is_from_memory = all(isinstance(copy.source, TensorArray) for copy in copies)
    run_tasks(tasks, options, label="Copying", busy=is_from_memory, is_awaited=is_awaited)


def _finish(copies: list[_Copy]) -> None:
    """Wait for the devices, and let go of the live tensors."""
    for copy in copies:
        if copy.event is not None:
            copy.event.synchronize()
        copy.source = copy.event = None


def _map_leaves(function: Callable[[Any], Any], tree: TreeToSave) -> dict[str, Entry]:
    return {
        path: Entry(route, map_tree(function, value) if isinstance(value, ByRank) else function(value))
        for path, (route, value) in tree.leaves.items()
    }


def _device_with_streams(array: LazyArray) -> torch.device | None:
    return array.device if isinstance(array, TensorArray) and devices.has_streams(array.device) else None
