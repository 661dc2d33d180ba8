"""Finds the part of an array that an index needs, so that only that part is read."""

from __future__ import annotations

from typing import Any

import numpy as np

from treeckpt.layout.box import Box, Shape


def bounding_box(index: Any, shape: Shape) -> tuple[Box, tuple[Any, ...]]:
    """The box that an index reaches into, and the index that gives the same result from that box."""
    import torch

    items: list[Any] = [
        item
        if item is None or item is ... or isinstance(item, slice | bool)
        else np.asarray(item.cpu() if isinstance(item, torch.Tensor) else item)
        for item in (index if isinstance(index, tuple) else (index,))
    ]

    def spanned(item: Any) -> int:
        if isinstance(item, np.ndarray):
            return item.ndim if item.dtype == bool else 1
        return int(isinstance(item, slice))

    spare = len(shape) - sum(map(spanned, items))
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    start, stop, rest, dim = [0] * len(shape), list(shape), list[Any](), 0
    for item in items:
        width = spare if item is ... else spanned(item)
        if isinstance(item, slice):
            first, last, step = item.indices(shape[dim])
            if step < 0:
                raise ValueError("step must be greater than zero")
            start[dim], stop[dim], item = first, max(first, last), slice(None, None, step)
        elif isinstance(item, np.ndarray) and item.dtype != bool:
            if item.size and (item.dtype.kind not in "iu" or item.min() < -shape[dim] or item.max() >= shape[dim]):
                raise IndexError(f"{item} is no index into dimension {dim}, of size {shape[dim]}")
            item = item.astype(np.int64) % max(shape[dim], 1)
            start[dim], stop[dim] = (int(item.min()), int(item.max()) + 1) if item.size else (0, 0)
            item = torch.as_tensor(item - start[dim]) if item.ndim else 0
        rest.append(torch.as_tensor(item) if isinstance(item, np.ndarray) else item)
        dim += width
    return Box(tuple(start), tuple(stop)), tuple(rest)
