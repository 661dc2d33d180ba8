"""Arrays that are computed from others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from treeckpt.errors import MismatchError
from treeckpt.layout.box import Box, Shape
from treeckpt.layout.chunks import fit
from treeckpt.options import MiB
from treeckpt.tree.bits import Bits, carrier, dtype_name, from_bits, to_bits
from treeckpt.tree.buffers import lend_buffers
from treeckpt.tree.leaf import LazyArray, MeshSharding, described
from treeckpt.tree.memory import NumpyArray, TensorArray

Item = TypeVar("Item")
Function = Callable[..., torch.Tensor]
_MOST_INPUT_BYTES = 128 * MiB
"""How much of all its inputs a `MappedArray` reads at a time."""
_TILE_BYTES = MiB // 2
"""How much its function gets in one call.

Smaller tiles cost more calls. Larger ones cost memory, since malloc keeps some twenty freed ones for each thread.
"""


class DerivedArray(LazyArray):
    """An array that reads its inputs when it is read, and lives where the first of them does.

    A subclass that moves elements says where the boxes and dimensions of its inputs go, and then calls `__init__`.
    `recipe` is equal for arrays that treat their inputs alike, so that tied inputs give tied results.
    """

    def __init__(self, shape: Shape, inputs: Sequence[LazyArray], recipe: Hashable, like: LazyArray | None = None):
        like = inputs[0] if like is None else like
        self.shape, self.inputs = shape, inputs
        self.dtype_name, self.device, self.numpy = like.dtype_name, like.device, like.numpy
        sources = (array.identity() for array in inputs)
        # A frozenset remembers its hash, which a tuple would compute again through the whole chain.
        self._identity = frozenset([(type(self).__name__, shape, like.dtype_name, recipe, *sources)])
        self.held = self._carried([array.held for array in inputs])
        self.caches = self.caches.union(*(array.caches for array in inputs))
        shardings = self.input_shardings()
        meshes = [sharding for sharding in shardings if isinstance(sharding, MeshSharding)]
        if not meshes:
            self.sharding = self._carried(shardings)
        elif all(sharding == meshes[0] for sharding in meshes):
            placements = (with_dim(one, lambda dim: self.new_dim(dim % like.ndim)) for one in meshes[0].placements)
            self.sharding = MeshSharding(meshes[0].mesh, tuple(placements))

    def input_shardings(self) -> list[Any]:
        """The sharding of each input, or `None` where it says nothing about the result's."""
        return [array.sharding for array in self.inputs]

    def images(self, parts: Sequence[Sequence[Box]]) -> Iterable[Box]:
        """The disjoint boxes that can be read, given these boxes of each input."""
        common = parts[0]
        for boxes in parts[1:]:
            if boxes != common:
                common = list(filter(None, (one.intersect(other) for one in common for other in boxes)))
        return common

    def blocks(self, box: Box) -> Iterator[Box]:
        return self.inputs[0].blocks(box)

    def new_dim(self, dim: int) -> int | None:
        """The dimension that a sharded dimension of the inputs becomes, if any."""
        return dim

    def identity(self) -> Hashable:
        return self._identity

    def storages(self) -> set[Hashable]:
        return {storage for array in self._origins for storage in array.storages()}

    def waits_for_server(self) -> bool:
        return any(array.waits_for_server() for array in self._origins)

    def is_abstract(self) -> bool:
        return any(array.is_abstract() for array in self._origins)

    @cached_property
    def _origins(self) -> list[LazyArray]:
        """The arrays that its transforms start from, each once.

        Each split and join multiplies the routes to them, so asking every input in turn would take exponential time.
        """
        found: dict[int, LazyArray] = {}
        for array in self.inputs:
            origins = array._origins if isinstance(array, DerivedArray) else [array]
            found |= {id(origin): origin for origin in origins}
        return list(found.values())

    def _carried(self, parts: Sequence[Any]) -> tuple[Box, ...] | None:
        if all(boxes is None for boxes in parts):
            return None
        pairs = zip(self.inputs, parts, strict=True)
        known = [[Box.whole(array.shape)] if boxes is None else boxes for array, boxes in pairs]
        return tuple(box for box in self.images(known) if box.size)


class AliasArray(DerivedArray):
    """The same values as another array, and tied only to aliases with the same `label`."""

    def __init__(self, source: LazyArray, label: Hashable) -> None:
        super().__init__(source.shape, [source], label)

    def fill(self, box: Box, out: Bits) -> None:
        self.inputs[0].fill(box, out)

    def digests(self) -> Mapping[Box, str] | None:
        return self.inputs[0].digests()


class MappedArray(DerivedArray):
    """An elementwise function of arrays whose shapes broadcast. By default, its `recipe` is the function itself."""

    def __init__(
        self, function: Function, inputs: Sequence[LazyArray], dtype: torch.dtype, recipe: Hashable = None
    ) -> None:
        shape = np.broadcast_shapes(*{array.shape for array in inputs})
        self._full = [array for array in inputs if array.shape == shape]
        super().__init__(shape, inputs, recipe or id(function), (self._full or inputs)[0])
        self._function, self.dtype_name = function, dtype_name(dtype)

    def input_shardings(self) -> list[Any]:
        return [array.sharding if array.shape == self.shape else None for array in self.inputs]

    def images(self, parts: Sequence[Sequence[Box]]) -> Iterable[Box]:
        pairs = zip(self.inputs, parts, strict=True)
        return super().images([[_expanded(box, array.shape, self.shape) for box in boxes] for array, boxes in pairs])

    def blocks(self, box: Box) -> Iterator[Box]:
        # Any box of an array in memory is cheap, so a stored array's blocks are the ones to follow.
        lead = min(self._full, key=lambda array: isinstance(array, TensorArray | NumpyArray), default=None)
        itemsize = max(sum(array.itemsize for array in self.inputs), self.itemsize)
        for block in LazyArray.blocks(self, box) if lead is None else lead.blocks(box):
            yield from block.tiles(fit(block.shape, itemsize, _MOST_INPUT_BYTES))

    def fill(self, box: Box, out: Bits) -> None:
        for block in self.blocks(box):
            with copies(self.inputs, block) as parts:
                self._compute(parts, out[block.within(box).slices])

    def _compute(self, parts: Sequence[Bits], out: Bits) -> None:
        tensors = [from_bits(part, array.dtype_name) for part, array in zip(parts, self.inputs, strict=True)]
        # Small tiles keep the function's temporaries small, and in the processor's cache.
        itemsize = max(self.inputs[0].itemsize, self.itemsize)
        for tile in Box.whole(out.shape).tiles(fit(out.shape, itemsize, _TILE_BYTES)):
            result = self._function(*(tensor[_broadcast_from(tile, tensor.shape).slices] for tensor in tensors))
            if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (tile.shape, self.dtype):
                raise MismatchError(f"The function is not elementwise: it did not give {described(self)} box by box.")
            out[tile.slices] = to_bits(result.cpu().resolve_conj().resolve_neg())


def _broadcast_from(box: Box, shape: Shape) -> Box:
    """The box of an array of `shape` that broadcasting puts into a box of the result."""
    if len(shape) == len(box.start) and 1 not in shape:
        return box
    added = len(box.start) - len(shape)
    ranges = zip(box.start[added:], box.stop[added:], shape, strict=True)
    ends = [(0, 1) if size == 1 else (start, stop) for start, stop, size in ranges]
    return Box(tuple(start for start, _ in ends), tuple(stop for _, stop in ends))


def _expanded(box: Box, shape: Shape, result: Shape) -> Box:
    """The box of the result that broadcasting fills from a box of an array of `shape`."""
    added = len(result) - len(shape)
    stops = (new if old == 1 else stop for stop, old, new in zip(box.stop, shape, result[added:], strict=True))
    return Box((0,) * added + box.start, (*result[:added], *stops))


def with_dim(placement: Any, new_dim: Callable[[int], int | None]) -> Any:
    """A placement that cuts another dimension, or that replicates where there is none."""
    from torch.distributed.tensor import Replicate

    dim = new_dim(placement.dim) if hasattr(placement, "dim") else None
    if dim == getattr(placement, "dim", None):
        return placement
    extra = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return Replicate() if dim is None else type(placement)(dim, **extra)


def spliced(items: tuple[Item, ...], dim: int, count: int, new: Iterable[Item]) -> tuple[Item, ...]:
    """A shape or an index with `count` dimensions from `dim` on replaced."""
    return (*items[:dim], *new, *items[dim + count :])


def spanning(box: Box, dim: int, start: int, stop: int) -> Box:
    """A box with another range in one dimension."""
    return Box(spliced(box.start, dim, 1, [start]), spliced(box.stop, dim, 1, [stop]))


@contextlib.contextmanager
def copies(arrays: Sequence[LazyArray], box: Box) -> Iterator[list[Bits]]:
    """A box of each array, in contiguous memory that the caller may change until the block ends.

    An array that broadcasts gives only the elements that would be repeated over the box.
    """
    wanted = [(array, _broadcast_from(box, array.shape)) for array in arrays]
    with lend_buffers([own.size * array.itemsize for array, own in wanted]) as buffers:
        parts = []
        for (array, own), buffer in zip(wanted, buffers, strict=True):
            parts.append(np.ndarray(own.shape, carrier(array.dtype_name), buffer.data))
            array.fill(own, parts[-1])
        yield parts


@cache
def converter_to(dtype: torch.dtype) -> Function:
    """Tied arrays stay tied only if the very same function is mapped over them."""
    return lambda tensor: tensor.to(dtype)
