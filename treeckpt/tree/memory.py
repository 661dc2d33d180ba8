"""Arrays in memory, as lazy leaves."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treeckpt.errors import MismatchError, UnsupportedLeafError
from treeckpt.layout.box import Box, Shape
from treeckpt.tree.bits import Bits, carrier, device_type, dtype_name, from_bits, to_bits
from treeckpt.tree.devices import copy_and_wait, host_buffer
from treeckpt.tree.leaf import LazyArray, described

if TYPE_CHECKING:
    import torch

View = TypeVar("View", "torch.Tensor", Bits)


class TensorArray(LazyArray):
    """An array whose boxes are views of plain, strided tensors on any device."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[tuple[Box, torch.Tensor]]) -> None:
        self.shape, self.dtype_name = tuple(shape), dtype_name(dtype)
        self.pieces = [(box, view) for box, view in pieces if view.numel()]

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorArray:
        """The whole of one tensor."""
        array = object.__new__(TensorArray)
        array.shape, whole = _shape_and_box(tensor.shape)
        array.dtype_name, array.device = dtype_name(tensor.dtype), tensor.device
        array.pieces = [] if 0 in array.shape else [(whole, tensor)]
        return array

    def fill(self, box: Box, out: Bits) -> None:
        for part, view in self._views(box):
            target = out if part == box else out[part.within(box).slices]
            target[...] = self._on_host(view)

    def bits(self, box: Box) -> Bits:
        views = self._views(box)
        return self._on_host(views[0][1]) if len(views) == 1 else super().bits(box)

    def detached(self) -> TensorArray:
        """The same array over new views of its memory."""
        array = object.__new__(TensorArray)
        vars(array).update(vars(self), pieces=[(box, view.detach()) for box, view in self.pieces])
        return array

    def identity(self) -> Hashable:
        key: tuple[Hashable, ...] = (self.shape,)
        for box, view in self.pieces:
            key += (box, view_key(view))
        return key if self.pieces else id(self)

    def memory(self) -> Hashable:
        return self.pieces[0][1].untyped_storage() if self.pieces else id(self)

    def storages(self) -> set[Hashable]:
        return {view.untyped_storage().data_ptr() for _, view in self.pieces}

    def is_abstract(self) -> bool:
        return device_type(self.device) == "meta"

    def is_expanded(self) -> bool:
        for _, view in self.pieces:
            if not view.is_contiguous() and any(
                n > 1 and not s for n, s in zip(view.shape, view.stride(), strict=True)
            ):
                return not view.is_meta
        return False

    def _views(self, box: Box) -> list[tuple[Box, torch.Tensor]]:
        if self.is_abstract():
            raise UnsupportedLeafError(f"This {described(self)} is on the meta device, so it has no values.")
        return _parts_of(self, self.pieces, box)

    def _on_host(self, view: torch.Tensor) -> Bits:
        """The bits of a view, which are copied only if they have to be."""
        if is_addressable(view):
            return to_bits(view)
        out = host_buffer(tuple(view.shape), self.dtype_name, view.device)
        copy_and_wait(from_bits(out, self.dtype_name), view.detach())
        return out


class BitsArray(LazyArray):
    """An array whose boxes are buffers in host memory. Arrays with the same list of `pieces` are tied."""

    def __init__(self, shape: Shape, dtype: str, pieces: list[tuple[Box, Bits]]) -> None:
        self.shape, self.dtype_name, self.pieces = shape, dtype, pieces

    def fill(self, box: Box, out: Bits) -> None:
        for part, bits in self.parts(box):
            target = out if part == box else out[part.within(box).slices]
            target[...] = bits

    def bits(self, box: Box) -> Bits:
        parts = self.parts(box)
        return parts[0][1] if len(parts) == 1 else super().bits(box)

    def identity(self) -> Hashable:
        return id(self.pieces)

    def parts(self, box: Box) -> list[tuple[Box, Bits]]:
        return _parts_of(self, self.pieces, box)


class NumpyArray(LazyArray):
    """A NumPy array."""

    numpy = True

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.shape, self.dtype_name = array.shape, array.dtype.name
        self.array = np.asarray(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))

    def fill(self, box: Box, out: Bits) -> None:
        np.copyto(out, self.bits(box))

    def bits(self, box: Box) -> Bits:
        bits: Bits = self.array.view(carrier(self.dtype_name))[box.slices]
        return bits

    def identity(self) -> Hashable:
        array = self.array
        return (array.ctypes.data, array.shape, array.strides, array.dtype) if array.size else id(self)

    def storages(self) -> set[Hashable]:
        owner = self.array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return {owner.ctypes.data}


def _parts_of(array: LazyArray, pieces: list[tuple[Box, View]], box: Box) -> list[tuple[Box, View]]:
    """The views of an array's pieces that make up a box."""
    views = []
    for piece, view in pieces:
        if piece == box:
            return [(box, view)]
        if part := piece.intersect(box):
            views.append((part, view[part.within(piece).slices]))
    if sum(part.size for part, _ in views) != box.size:
        raise MismatchError(
            f"Box {box} of a sharded {described(array)} lies on another rank, in whole or in part. "
            "Pass the tree through treeckpt.transforms.gather, or save it and open the checkpoint."
        )
    return views


@functools.lru_cache(maxsize=1024)
def _shape_and_box(size: torch.Size) -> tuple[Shape, Box]:
    return tuple(size), Box.whole(tuple(size))


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are the bits in host memory that `to_bits` would show."""
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def view_key(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for identical views of the same memory, on the meta device too."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    return storage, offset, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
