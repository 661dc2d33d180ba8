"""Decides how each array is cut into blocks, and which rank writes each."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treeckpt.layout.box import Box, Shape
from treeckpt.options import MiB, Options


def fit(shape: Shape, itemsize: int, limit: int, grain: Shape | None = None) -> Shape:
    """A tile of at most `limit` bytes (or one element) that cuts `shape` evenly, outer dimensions first.

    Tiles follow `grain`, the blocks in which the source is read, so that no block is read many times.

    >>> fit((10, 4), 1, 16), fit((10, 4), 1, 20, grain=(10, 1))
    ((4, 4), (10, 2))
    """
    tile = [max(1, min(pair)) for pair in zip(shape, grain or shape, strict=True)]
    for dim in reversed(range(len(tile))):
        room = limit // (math.prod(tile) * itemsize)
        if room > 1 and tile[dim] < shape[dim]:
            tile[dim] = min(shape[dim], tile[dim] * _even(-(-shape[dim] // tile[dim]), room))
    for dim in range(len(tile)):
        tile[dim] = _even(tile[dim], _room(tile, dim, itemsize, limit))
    return tuple(tile)


def shard_grid(shape: Shape, shards: Collection[Box], itemsize: int, limit: int) -> Shape | None:
    """A chunk of about `limit` bytes that crosses no shard's edge, or `None` if it would be far smaller."""
    steps = [
        math.gcd(*{edge for box in shards for edge in (box.start[dim], box.stop[dim]) if edge < size})
        for dim, size in enumerate(shape)
    ]
    tile = [step or size for step, size in zip(steps, shape, strict=True)]
    if 4 * math.prod(tile) * itemsize < min(limit, max(box.size for box in shards) * itemsize):
        return None
    for dim, step in enumerate(steps):
        room = _room(tile, dim, itemsize, limit)
        if not step:
            tile[dim] = _even(tile[dim], room)
        elif step > room:
            counts = range(-(-step // room), min(step, 4 * step // room) + 1)
            count = next((count for count in counts if step % count == 0), None)
            if count:
                tile[dim] = step // count
            elif math.prod(tile) * itemsize <= 2 * limit:
                break
    return tuple(tile) if math.prod(tile) * itemsize <= max(2 * limit, itemsize) else None


def _room(tile: list[int], dim: int, itemsize: int, limit: int) -> int:
    """How long `dim` may be, given the other dimensions."""
    return max(1, limit // (math.prod(tile) // tile[dim] * itemsize))


def _even(size: int, most: int) -> int:
    """The shortest step that cuts `size` into as few parts as a step of `most` does."""
    return -(-size // -(-size // most))


Ranks = tuple[int, ...]
_MOST_ZARR_DIMS = 32
_SCALAR_BYTES = 64


@dataclass(frozen=True, eq=False)
class Layout:
    """The blocks of a stored array. A block has one writer, and lies in one file.

    With a `chunk`, the blocks are the chunks of the array's own zarr array. Without, they lie in packs.
    """

    shape: Shape
    chunk: Shape | None
    boxes: tuple[Box, ...]
    writers: Ranks

    def touching(self, box: Box) -> list[tuple[int, Box]]:
        """The number of each block that `box` meets, with the part that they share."""
        if len(self.boxes) == 1:
            return [(0, box)] if box.size else []
        if not box.size:
            return []
        starts, stops = self._corners
        hits = np.flatnonzero(((starts < box.stop) & (stops > box.start)).all(axis=1)).tolist()
        return [(number, part) for number in hits if (part := self.boxes[number].intersect(box))]

    @property
    def first_writer(self) -> int:
        """The rank that writes the `zarr.json` of an array with a `chunk`."""
        return self.writers[0] if self.writers else 0

    def written_by(self, rank: int) -> list[tuple[int, Box, int]]:
        """The number, box and size of each block that a rank writes."""
        return self._by_writer.get(rank, [])

    @cached_property
    def _corners(self) -> NDArray[np.int64]:
        return np.array(self.boxes, np.int64).swapaxes(0, 1)

    @cached_property
    def _by_writer(self) -> dict[int, list[tuple[int, Box, int]]]:
        blocks: dict[int, list[tuple[int, Box, int]]] = {}
        for number, (box, writer) in enumerate(zip(self.boxes, self.writers, strict=True)):
            blocks.setdefault(writer, []).append((number, box, box.size))
        return blocks


@dataclass(frozen=True, eq=False)
class Shards:
    """Boxes that cover an array exactly, each with the ranks that hold it. Like arrays share one."""

    shape: Shape
    holders: Mapping[Box, Ranks]

    @cached_property
    def replicas(self) -> Ranks:
        """The largest set of ranks that hold the same box."""
        return max(self.holders.values(), key=len, default=())


@dataclass(frozen=True, eq=False)
class _Cut:
    chunk: Shape | None
    blocks: list[tuple[Box, Ranks, int]]  # Each block, its holders, and its position within its shard.
    sizes: list[int]  # The bytes of the largest block at each position.


class LayoutPlanner:
    """Lays out one array after another, sharing the writes evenly among the ranks that hold a copy.

    Every shard of an array gives its n-th block to the same replica. Arrays that are sharded alike
    therefore share a few layouts, and the manifest does not grow as leaves times ranks.
    """

    def __init__(self, options: Options, world_size: int, *, packed: bool = False) -> None:
        self._limit = options.chunk_bytes
        self._packed = packed
        self._pack_below = options.pack_below
        if self._pack_below is None:
            self._pack_below = min(MiB * max(1, world_size // 16), options.chunk_bytes // 2)
        self._cuts: dict[tuple[Shards, int, Shape | None], _Cut] = {}
        self._loads: dict[Ranks, list[tuple[int, int]]] = {}
        self._layouts: dict[tuple[_Cut, Ranks], Layout] = {}

    def place(self, shards: Shards, itemsize: int, grain: Shape | None = None) -> Layout:
        key = (shards, itemsize, grain)
        if key not in self._cuts:
            self._cuts[key] = self._cut(*key)
        cut = self._cuts[key]
        turns = tuple(self._next_turn(shards.replicas, nbytes) for nbytes in cut.sizes)
        if (cut, turns) not in self._layouts:
            boxes = tuple(box for box, _, _ in cut.blocks)
            writers = tuple(ranks[turns[position] % len(ranks)] for _, ranks, position in cut.blocks)
            self._layouts[cut, turns] = Layout(shards.shape, cut.chunk, boxes, writers)
        return self._layouts[cut, turns]

    def _next_turn(self, replicas: Ranks, nbytes: int) -> int:
        """The position, among the replicas, of the one with the least to write."""
        # Every rank reads every step counter. Spread over the replicas, they would make it open every rank's files.
        if len(replicas) == 1 or nbytes <= _SCALAR_BYTES:
            return 0
        if replicas not in self._loads:
            self._loads[replicas] = [(0, turn) for turn in range(len(replicas))]
        load, turn = self._loads[replicas][0]
        heapq.heapreplace(self._loads[replicas], (load + nbytes, turn))
        return turn

    def _cut(self, shards: Shards, itemsize: int, grain: Shape | None) -> _Cut:
        assert self._pack_below is not None
        largest = max((box.size for box in shards.holders), default=0) * itemsize
        if self._packed or largest < self._pack_below or len(shards.shape) > _MOST_ZARR_DIMS:
            chunk = None
        elif len(shards.holders) > 1:
            chunk = shard_grid(shards.shape, shards.holders, itemsize, self._limit)
        else:
            chunk = fit(shards.shape, itemsize, self._limit, grain)
        blocks, sizes = [], dict[int, int]()
        for shard, ranks in sorted(shards.holders.items()):
            tile = fit(shard.shape, itemsize, self._limit, grain) if chunk is None else chunk
            for position, box in enumerate(shard.tiles(tile)):
                blocks.append((box, ranks, position))
                sizes[position] = max(sizes.get(position, 0), box.size * itemsize)
        return _Cut(chunk, blocks, list(sizes.values()))
