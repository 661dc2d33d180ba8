"""Which boxes of a DTensor lie at one place of its mesh, for live tensors and for pickled ones."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from treeckpt.errors import UnsupportedLeafError
from treeckpt.layout.box import Box, Shape

Runs = list[range]
Cut = tuple[int, int]
"""The dimension that a mesh dimension cuts, and its split factor."""
LocalShard = tuple[Shape, list[tuple[Box, Box]]]
"""The local shape, and each global box with its place in that."""


@functools.lru_cache(maxsize=1024)
def shard_at(coordinate: Shape, mesh: Shape, cuts: tuple[Cut | None, ...], shape: Shape, as_order: bool) -> LocalShard:
    """The shard at a coordinate of a mesh. With `as_order`, split factors give the order of the cuts."""
    runs = []
    for dim, size in enumerate(shape):
        factors = {axis: cut[1] for axis, cut in enumerate(cuts) if cut and cut[0] % len(shape) == dim}
        if as_order and (order := _shard_order(factors, mesh)) is not None:
            factors = dict.fromkeys(order, 1)
        held = [range(size)] if size else []
        for axis, factor in factors.items():
            parts = (_chunk(held, factor, part) for part in range(factor))
            held = [run for part in parts for run in _chunk(part, mesh[axis], coordinate[axis])]
        runs.append(held)
    placed = (zip(held, itertools.accumulate(map(len, held), initial=0), strict=False) for held in runs)
    boxes = []
    for choice in itertools.product(*placed):
        box = Box(tuple(run.start for run, _ in choice), tuple(run.stop for run, _ in choice))
        boxes.append((box, Box.at([at for _, at in choice], box.shape)))
    return tuple(sum(map(len, held)) for held in runs), boxes


def require_default_order(shard_order: Iterable[tuple[int, Sequence[int]]]) -> None:
    """Refuse a DTensor with a `shard_order` of its own, since its placements do not tell where its shards lie."""
    for dim, axes in shard_order:
        if list(axes) != sorted(axes):
            raise UnsupportedLeafError(
                f"a DTensor whose shard_order cuts dimension {dim} along the mesh dimensions {tuple(axes)}, in that "
                "order, is not supported. Redistribute it to plain placements first"
            )


def _shard_order(cuts: dict[int, int], mesh_shape: Sequence[int]) -> list[int] | None:
    """Read a split factor as "cut after the later mesh dimensions whose sizes multiply to it", if it can be."""
    order: list[int] = []
    for axis, factor in reversed(cuts.items()):
        products = [math.prod(mesh_shape[other] for other in order[:count]) for count in range(len(order) + 1)]
        if factor not in products:
            return None
        order.insert(products.index(factor), axis)
    return order


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """The part of some runs that `torch.chunk` would give."""
    step = -(-sum(map(len, runs)) // count)
    start, stop, part = index * step, (index + 1) * step, []
    for run in runs:
        part.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in part if run]
