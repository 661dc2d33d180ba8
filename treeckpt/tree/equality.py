"""Tells whether arrays and trees are equal: by their memory, by stored digests, or by reading them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import xxhash

from treeckpt.layout.box import Box
from treeckpt.layout.chunks import fit
from treeckpt.tree import scalars
from treeckpt.tree.bits import (
    digest,
)
from treeckpt.tree.leaf import BLOCK_BYTES, LazyArray, described
from treeckpt.tree.paths import entries, is_empty

Key = TypeVar("Key")


def ties_among(arrays: Mapping[Key, LazyArray]) -> dict[Key, Key]:
    """For each array that is the very same view as an earlier one, the key of the first."""
    memories = [array.memory() for array in arrays.values()]
    counts = Counter(memories)
    if len(counts) == len(memories):
        return {}
    firsts: dict[Hashable, Key] = {}
    ties = {}
    for (key, array), memory in zip(arrays.items(), memories, strict=True):
        if counts[memory] > 1 and (first := firsts.setdefault(array.identity(), key)) != key:
            ties[key] = first
    return ties


def checksum(array: LazyArray, box: Box) -> str:
    """The digest of a box's row-major bytes, however the array is stored."""
    hasher = xxhash.xxh3_128()
    for slab in box.tiles(fit(box.shape, array.itemsize, BLOCK_BYTES)):
        hasher.update(np.ascontiguousarray(array.bits(slab)).data)
    return hasher.hexdigest()


def fingerprint(value: Any) -> str:
    """Text that is equal for equal plain trees. It reads every element of their arrays that is held here."""
    if isinstance(value, LazyArray):
        boxes = value.local_boxes()
        return described(value) + digest("".join(f"{box}{checksum(value, box)}" for box in boxes).encode())
    if is_empty(value):
        return repr(value)
    if isinstance(value, dict | list | tuple):
        parts = sorted((repr(entry.route), fingerprint(entry.value)) for entry in entries(value).values())
        return digest(json.dumps(parts).encode())
    return json.dumps(scalars.encode(value))


def known_equal(first: LazyArray, second: LazyArray) -> bool | None:
    """Whether two arrays are equal, or `None` if only reading them can tell."""
    if first.identity() == second.identity():
        return True
    if first.shape != second.shape or first.dtype_name != second.dtype_name:
        return False
    if (seal := first.seal()) is not None and seal == second.seal():
        return True
    ours, theirs = first.digests(), second.digests()
    if ours is None or theirs is None:
        return None
    return ours == theirs or (False if ours.keys() == theirs.keys() else None)
