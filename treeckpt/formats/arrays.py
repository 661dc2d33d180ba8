"""The two lazy leaves of all formats: strided bytes in a file, and boxes of other leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treeckpt.errors import shown
from treeckpt.formats.files import Extent, ReadExactly, damaged, unsupported
from treeckpt.layout.box import Box, Shape
from treeckpt.layout.chunks import fit
from treeckpt.options import MiB
from treeckpt.tree.bits import Bits, from_bits
from treeckpt.tree.leaf import BLOCK_BYTES, LazyArray, described
from treeckpt.workers import REQUEST_BYTES, RemoteRange

_SCRATCH_BYTES = 2 * MiB
_GAP_BYTES = 32 * 1024  # Reading through a gap of this size costs about as much as one more read.
# A request to a server costs far more. So the gaps between short rows are read too, where they are not huge.
_SHORT_ROW_BYTES, _REMOTE_GAP_BYTES = 32 * 1024, MiB // 2
_FEW_ROWS = 16
_MOST_REPEATED_BYTES = 256 * MiB


def naturals(numbers: Iterable[Any]) -> Shape:
    """Sizes or positions that a file gave, once they are shown to be whole numbers."""
    found = tuple(numbers)
    if not all(type(number) is int and 0 <= number < 2**59 for number in found):
        raise ValueError(f"{found} are no sizes or positions")
    return found


def checked_shape(sizes: Iterable[Any]) -> Shape:
    """A shape that NumPy and torch can have. No count of bytes bounds that of an empty or a meta tensor."""
    shape = naturals(sizes)
    if len(shape) > 32 or math.prod(filter(None, shape)) > 2**40:
        raise ValueError(f"the shape {shape} has over 32 dimensions or 2**40 elements")
    return shape


def row_major(shape: Sequence[int], unit: int = 1) -> Shape:
    return tuple(unit * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _span(shape: Shape, strides: Shape) -> int:
    """How many elements lie between the first of a view and its last, with both."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class FileArray(LazyArray):
    """A view of an extent. The offset and the strides count elements."""

    def __init__(
        self,
        extent: Extent,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        signs: frozenset[str] = frozenset(),
    ) -> None:
        self.extent, self.dtype_name, self.shape = extent, dtype, checked_shape(shape)
        self.strides = row_major(self.shape) if strides is None else naturals(strides)
        (self.offset,) = naturals([offset])
        self.is_remote, self.signs = extent.file.is_remote, signs
        """Torch's pending `conj` and `neg`, which the bytes do not reflect."""
        if (offset + _span(self.shape, self.strides)) * self.itemsize > extent.size and self.nbytes:
            raise damaged(extent.file.path, f"is damaged: {shown(extent.name)} is too short for a {described(self)}.")
        if self.nbytes > extent.size + _MOST_REPEATED_BYTES:
            layout = f"a file in which {extent.size} bytes stand for a {described(self)}"
            raise unsupported(extent.file.path, layout, "Save the tensor without its expand(), or after contiguous().")

    def view(self, shape: Shape, strides: Shape, skip: int = 0) -> FileArray:
        return FileArray(self.extent, self.dtype_name, shape, strides, self.offset + skip, self.signs)

    def run(self, start: int, shape: Shape) -> FileArray:
        """The elements of a vector from `start` on, in a shape."""
        (stride,) = self.strides
        return self.view(shape, row_major(shape, stride), start * stride)

    def fill(self, box: Box, out: Bits) -> None:
        position = self.extent.start + (self.offset + sum(map(mul, box.start, self.strides))) * out.itemsize
        order = self._order()
        with self.extent.file.opened() as read_into:
            strides = tuple(sorted(self.strides, reverse=True))
            _gather(read_into, position, strides, out.transpose(order), self.is_remote)
        if "conj" in self.signs:
            from_bits(out, self.dtype_name).conj_physical_()
        if "neg" in self.signs:
            from_bits(out, self.dtype_name).neg_()

    def remote_range(self, box: Box, out: Bits) -> RemoteRange | None:
        is_as_stored = type(self).fill is FileArray.fill and not self.signs and self.strides == row_major(self.shape)
        first = box.run_in(Box.whole(self.shape))
        if not (is_as_stored and self.extent.is_plain and out.flags.c_contiguous) or first is None:
            return None
        start = self.extent.start + (self.offset + first) * self.itemsize
        return RemoteRange(self.extent.file.read_scattered, start, out.reshape(-1).view(np.uint8).data)

    def blocks(self, box: Box) -> Iterator[Box]:
        order = self._order()
        limit = REQUEST_BYTES if self.is_remote else BLOCK_BYTES
        tile = fit(tuple(box.shape[dim] for dim in order), self.itemsize, limit)
        return box.tiles(tuple(tile[order.index(dim)] for dim in range(self.ndim)))

    def _order(self) -> list[int]:
        """The dimensions in the order of the file, outermost first."""
        return sorted(range(self.ndim), key=self.strides.__getitem__, reverse=True)


def _gather(read_into: ReadExactly, position: int, strides: Shape, out: Bits, is_remote: bool) -> None:
    """Fill `out` from a view whose strides descend, with few reads and little scratch memory."""
    strides = tuple(stride for stride, size in zip(strides, out.shape, strict=True) if size > 1)
    out, itemsize = out.squeeze(), out.itemsize
    if out.flags.c_contiguous and strides == row_major(out.shape):
        return read_into(out.reshape(-1).view(np.uint8), position)
    span, step = _span(out.shape, strides), strides[0] * itemsize
    row_bytes = _span(out.shape[1:], strides[1:]) * itemsize
    has_many_short_rows = is_remote and row_bytes < _SHORT_ROW_BYTES and len(out) > _FEW_ROWS
    if step - row_bytes > (_REMOTE_GAP_BYTES if has_many_short_rows else _GAP_BYTES):
        rows = 1
    elif span * itemsize > (REQUEST_BYTES if is_remote else _SCRATCH_BYTES):
        rows = len(out) // 2
    else:
        scratch = np.empty(span, out.dtype)
        read_into(scratch.view(np.uint8), position)
        return np.copyto(out, as_strided(scratch, out.shape, [stride * itemsize for stride in strides]))
    for row in range(0, len(out), rows):
        _gather(read_into, position + row * step, strides, out[row : row + rows], is_remote)


class Piece(NamedTuple):
    """A non-empty box of an array, its values, and the rank that wrote them."""

    box: Box
    array: LazyArray
    rank: int


class PiecewiseArray(LazyArray):
    """An array made of pieces that cover it exactly. They are listed on first use, as there can be very many."""

    def __init__(self, shape: Sequence[int], dtype: str, pieces: Callable[[], Iterable[Piece]]) -> None:
        self.shape, self.dtype_name, self._list = checked_shape(shape), dtype, pieces

    @cached_property
    def _pieces(self) -> list[Piece]:
        return list(self._list())

    def waits_for_server(self) -> bool:
        return bool(self._pieces) and self._pieces[0].array.waits_for_server()

    @property
    def origins(self) -> list[tuple[Box, int]]:
        """Which rank wrote which box."""
        return [(piece.box, piece.rank) for piece in self._pieces]

    def fill(self, box: Box, out: Bits) -> None:
        for piece in self._pieces:
            if part := piece.box.intersect(box):
                piece.array.fill(part.within(piece.box), out[part.within(box).slices])
