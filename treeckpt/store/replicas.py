"""A sharded array whose replicas differ is stored as its first replica, and the boxes in which a rank differs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from treeckpt.layout.box import Box
from treeckpt.tree.bits import Bits
from treeckpt.tree.leaf import LazyArray


class BoxArray(LazyArray):
    """One box of an array, as an array of its own."""

    def __init__(self, whole: LazyArray, box: Box) -> None:
        self.shape, self.dtype_name, self.inputs, self._box = box.shape, whole.dtype_name, (whole,), box

    def fill(self, box: Box, out: Bits) -> None:
        self.inputs[0].fill(box.shift(self._box.start), out)

    def identity(self) -> Hashable:
        return self.inputs[0].identity(), self._box


class Replica(LazyArray):
    """An array as one rank held it: the first replica, with that rank's own boxes in place."""

    def __init__(self, first: LazyArray, own: Sequence[tuple[Sequence[int], LazyArray]]) -> None:
        self.shape, self.dtype_name, self.inputs = first.shape, first.dtype_name, (first, *(part for _, part in own))
        self._own = [(Box.at(start, part.shape), part) for start, part in own]
        if not all(box.fits(self.shape) and part.dtype_name == self.dtype_name for box, part in self._own):
            raise ValueError("a replica's box does not fit its array")

    def fill(self, box: Box, out: Bits) -> None:
        parts = [(own, array, common) for own, array in self._own if (common := box.intersect(own))]
        if sum(common.size for _, _, common in parts) < box.size:
            self.inputs[0].fill(box, out)
        for own, array, common in parts:
            array.fill(common.within(own), out[common.within(box).slices])
