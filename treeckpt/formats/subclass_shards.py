"""Joins the shards of a tensor subclass, each a dict of its parts, into the parts of the whole tensor."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from treeckpt.formats.arrays import Piece, PiecewiseArray
from treeckpt.formats.rank_files import same
from treeckpt.layout.box import Box, Shape, cover_fault
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.parts import saved_label, whole_label, whole_shapes
from treeckpt.tree.paths import LABEL


def joined(shards: Mapping[Box, Any], shape: Shape, ranks: Sequence[int]) -> Any:
    """The whole tensor's parts. If there are none, the shards are listed under a label that no template has."""
    if len(shards) == 1:
        return next(iter(shards.values()))
    if (whole := _whole(shards, shape, ranks)) is not None:
        return whole
    kind, _, dtype, *_ = json.loads(next(filter(None, map(saved_label, shards.values()))))
    label = json.dumps([kind, shape, dtype, "shards whose parts do not make a whole"])
    return {LABEL: label, "shards": list(shards.values())}


def _whole(shards: Mapping[Box, Any], shape: Shape, ranks: Sequence[int]) -> dict[str, Any] | None:
    if not all(map(saved_label, shards.values())):
        return None
    parts = [{name: part for name, part in shard.items() if name != LABEL} for shard in shards.values()]
    if not all(isinstance(part, LazyArray) for own in parts for part in own.values()):
        return None
    box, first = max(shards.items(), key=lambda item: item[0].size)
    cut = [dim for dim, size in enumerate(shape) if any(one.shape[dim] != size for one in shards)]
    own_shapes = {name: part.shape for name, part in first.items() if name != LABEL}
    shapes = whole_shapes(json.loads(first[LABEL])[0], own_shapes, box.shape, shape, cut)
    if shapes is None or any(own.keys() != shapes.keys() for own in parts):
        return None
    labels = {whole_label(shard[LABEL], shape, shapes) for shard in shards.values()}
    result: dict[str, Any] = {LABEL: labels.pop()}
    for name, whole in shapes.items():
        arrays = [own[name] for own in parts]
        if whole is None:
            result[name] = arrays[0] if all(same(arrays[0], array) for array in arrays) else None
        else:
            result[name] = _piecewise(list(zip(shards, arrays, ranks, strict=True)), shape, whole)
    return None if labels or any(part is None for part in result.values()) else result


def _piecewise(shards: list[tuple[Box, LazyArray, int]], shape: Shape, whole: Shape) -> PiecewiseArray | None:
    """One part of shape `whole`, in which each shard's piece starts as far along as the shard does in `shape`."""
    pieces = []
    for box, array, rank in shards:
        start = [at * size // outer for at, size, outer in zip(box.start, whole, shape, strict=False)]
        pieces.append(Piece(Box.at(start, array.shape), array, rank))
    boxes, dtypes = [piece.box for piece in pieces], {piece.array.dtype_name for piece in pieces}
    if len(dtypes) > 1 or not all(box.fits(whole) for box in boxes) or cover_fault(whole, boxes):
        return None
    return PiecewiseArray(whole, dtypes.pop(), pieces.__iter__)
