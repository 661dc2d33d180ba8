"""The array leaf that every source, transform and template is made of."""

from __future__ import annotations

import math
import numbers
import operator
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from treeckpt.errors import UnsupportedLeafError
from treeckpt.layout.box import Box, Shape
from treeckpt.layout.chunks import fit
from treeckpt.options import MiB, Options
from treeckpt.tree.bits import (
    ITEMSIZE,
    Bits,
    dtype_name,
    empty_bits,
    from_bits,
    numpy_dtype,
    torch_dtype,
)
from treeckpt.tree.buffers import buffers_not_counted
from treeckpt.tree.indexing import bounding_box
from treeckpt.workers import RemoteRange, Task, run_tasks

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

    from treeckpt.tree.stats import Stats

BLOCK_BYTES = 16 * MiB
SMALL_BYTES = MiB // 16
"""Up to this size, Python takes longer over a box than copying it does."""


class MeshSharding(NamedTuple):
    """How a DTensor is laid out."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]


class RankValues(NamedTuple):
    """The values of a buffer that differed between the ranks of a job of `world_size`."""

    world_size: int
    load: Mapping[int, Callable[[], Any]]


class ResultCache(Protocol):
    """Keeps arrays that were computed whole, so that their other boxes cost only a copy."""

    def forget_live_results(self) -> None:
        """Drop what was computed from live tensors."""


class LazyArray:
    """An array that knows its global shape and dtype, and can fill a buffer with any box of itself.

    A subclass sets `shape` and `dtype_name`, and implements `fill`. In a template, a lazy array is
    not read: it says what the result looks like, and `device` and `sharding` say where it goes.
    """

    shape: Shape
    dtype_name: str
    numpy: bool = False
    """Whether it was a NumPy array, and comes back as one without a template."""
    held: tuple[Box, ...] | None = None
    """For one rank's part of a sharded array, the disjoint, non-empty boxes that this rank can read."""
    inputs: Sequence[LazyArray] = ()
    """The arrays that `fill` reads."""
    caches: frozenset[ResultCache] = frozenset()
    """The caches that `fill` goes through. If there are any, its boxes are best read one after another."""
    is_remote: bool = False
    """Whether `fill` sends a request to a server, however small the box is."""
    device: torch.device | None = None
    sharding: MeshSharding | tuple[Box, ...] | None = None
    by_rank: RankValues | None = None
    paths: tuple[str, ...] = ()
    """Its paths in the checkpoint that it is a leaf of, for its view. A tied array has several."""
    zarr_path: str | None = None
    """Where stock zarr readers find the array, or `None` if it is not a zarr array of its own."""

    @abstractmethod
    def fill(self, box: Box, out: Bits) -> None:
        """Write the bits of a non-empty `box` to `out`, which has its shape and may be strided.

        Several threads may call this at once.
        """

    def blocks(self, box: Box) -> Iterator[Box]:
        """Cut `box` into the parts that are cheapest to read one at a time, each of bounded size."""
        return box.tiles(fit(box.shape, self.itemsize, BLOCK_BYTES))

    def bits(self, box: Box) -> Bits:
        """The bits of a box. They may be a view of the source, so they must not be written to."""
        out = empty_bits(box.shape, self.dtype_name)
        if out.size:
            self.fill(box, out)
        return out

    def refresh(self) -> None:
        """Begin a new read, which must see the values that live tensors have now."""
        for cache in self.caches:
            cache.forget_live_results()

    def local_boxes(self) -> tuple[Box, ...]:
        """What this rank has of the array: its boxes if it is sharded, else the whole."""
        return (Box.whole(self.shape),) if self.held is None else self.held

    def digests(self) -> Mapping[Box, str] | None:
        """The digest of each block, where those are known without reading the array."""
        return None

    def seal(self) -> Hashable | None:
        """Something that is known at once, and is equal only for arrays with equal digests."""
        return None

    def identity(self) -> Hashable:
        """A key that is equal for tied arrays."""
        return id(self)

    def memory(self) -> Hashable:
        """A key that is equal for tied arrays, and perhaps for others. It is quicker to find than `identity`."""
        return self.identity()

    def storages(self) -> set[Hashable]:
        """The memory of live tensors that `fill` reads."""
        return {storage for array in self.inputs for storage in array.storages()} if self.inputs else set()

    def remote_range(self, box: Box, out: Bits) -> RemoteRange | None:
        """What `fill` does, if that is no more than to read one range of a remote file into `out`."""
        return None

    def waits_for_server(self) -> bool:
        """Whether it or one of its inputs is remote. Its small reads must then overlap, and not share a thread."""
        return self.is_remote or (bool(self.inputs) and any(array.waits_for_server() for array in self.inputs))

    def is_abstract(self) -> bool:
        """Whether it has no values, like a meta tensor."""
        return bool(self.inputs) and any(array.is_abstract() for array in self.inputs)

    def is_expanded(self) -> bool:
        """Whether it is a view that repeats its memory along a dimension, and so cannot be filled."""
        return False

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.dtype_name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype_name]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def read(self) -> torch.Tensor:
        """Read the whole array into a new CPU tensor.

        >>> import torch, treeckpt
        >>> treeckpt.transforms.cast(torch.tensor([3.0, 4.0]), torch.half).read()
        tensor([3., 4.], dtype=torch.float16)
        """
        return self[...]

    def stats(self, *, options: Options | None = None) -> Stats:
        """Read the array in bounded memory for its statistics, a histogram and a heat map.

        >>> import torch, treeckpt
        >>> treeckpt.transforms.cast(torch.tensor([3.0, 4.0]), torch.half).stats().norm
        5.0
        """
        from treeckpt.tree.stats import array_stats

        self.refresh()
        return array_stats(self, options or Options())

    def to(self, dtype: torch.dtype) -> LazyArray:
        """The array in another dtype, lazily.

        >>> import torch, treeckpt
        >>> ones = treeckpt.transforms.cast(torch.ones(2, 3), torch.half)
        >>> (ones.to(torch.float64) * 2 + torch.arange(3)).T
        <lazy float64[3, 2]>
        """
        from treeckpt.transforms.arithmetic import converted

        return converted(self, dtype)

    @property
    def T(self) -> LazyArray:
        """The array with its dimensions in reverse order, lazily."""
        from treeckpt.transforms.arithmetic import transposed

        return transposed(self)

    def __add__(self, other: object) -> Any:
        return _calculated("+", self, other)

    def __radd__(self, other: object) -> Any:
        return _calculated("+", other, self)

    def __sub__(self, other: object) -> Any:
        return _calculated("-", self, other)

    def __rsub__(self, other: object) -> Any:
        return _calculated("-", other, self)

    def __mul__(self, other: object) -> Any:
        return _calculated("*", self, other)

    def __rmul__(self, other: object) -> Any:
        return _calculated("*", other, self)

    def __truediv__(self, other: object) -> Any:
        return _calculated("/", self, other)

    def __rtruediv__(self, other: object) -> Any:
        return _calculated("/", other, self)

    def __neg__(self) -> Any:
        return _calculated("neg", self)

    __array_priority__ = -1.0
    """Above NumPy's scalars, whose products with it are then lazy, and below its arrays, which read it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from treeckpt.transforms.torch_functions import call_torch_function

        return call_torch_function(function, args, kwargs or {})

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Read the smallest box around the index, and index it as torch would."""
        box, rest = bounding_box(index, self.shape)
        part = from_bits(self._read(box), self.dtype_name)[rest]
        return part if part.numel() == box.size else part.clone()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Bits:
        array = self._read(Box.whole(self.shape)).view(numpy_dtype(self.dtype_name))
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        """`torch.as_tensor` and `torch.tensor` read it through this, since they do not ask `__torch_function__`."""
        return self.read().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # DLPack's code for the CPU, and the device's number.

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._compared(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compared(operator.ne, other)

    def __lt__(self, other: object) -> Any:
        return self._compared(operator.lt, other)

    def __le__(self, other: object) -> Any:
        return self._compared(operator.le, other)

    def __gt__(self, other: object) -> Any:
        return self._compared(operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return self._compared(operator.ge, other)

    def _compared(self, compare: Callable[[Any, Any], Any], other: object) -> Any:
        """Read the array, and compare each element with a number or another array, as torch or NumPy does."""
        if not isinstance(other, numbers.Number | np.bool_) and not hasattr(other, "__array__"):
            return NotImplemented
        if isinstance(self, ArraySpec) or isinstance(other, ArraySpec):
            return NotImplemented
        if isinstance(other, np.ndarray):
            return compare(np.asarray(self), other)
        if isinstance(other, np.generic):
            other = other.item()
        elif isinstance(other, LazyArray):
            other = other.read()
        return compare(self.read().to(getattr(other, "device", "cpu")), other)

    def __repr__(self) -> str:
        return f"<lazy {described(self)}>"

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        # With `_repr_html_`, treescope would embed a whole view under every leaf of a tree.
        from treeckpt.inspection import html

        return {"text/html": html.leaf(self)}

    def __treescope_repr__(self, path: str | None, renderer: Any) -> Any:
        from treeckpt.inspection import treescope_hooks

        return treescope_hooks.render(self, path, renderer)

    def __treescope_ndarray_adapter__(self) -> Any:
        from treeckpt.inspection import treescope_hooks

        return treescope_hooks.TreescopeAdapter()

    def _read(self, box: Box) -> Bits:
        self.refresh()
        out = empty_bits(box.shape, self.dtype_name)
        with buffers_not_counted():  # The function of another array may be the reader, in the middle of its `fill`.
            run_tasks(fill_tasks(self, box, out), Options())
        return out


def _calculated(symbol: str, *operands: object) -> Any:
    from treeckpt.transforms.arithmetic import calculate  # It imports torch, which opening a checkpoint does without.

    return calculate(symbol, *operands)


class ArraySpec(LazyArray):
    """An array without values: a template for a result of this shape and dtype, in this place.

    `sharding` is a DTensor's `(mesh, placements)`, the boxes of a `Sharded`, or `None`.

    >>> import torch
    >>> ArraySpec((2, 3), torch.float32)
    ArraySpec(shape=(2, 3), dtype=torch.float32, device=None, sharding=None)
    """

    tie: object | None = None
    """An object that is shared by the specs that `abstract` made of one tie."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None = None, sharding: Any = None
    ) -> None:
        import torch

        self.shape, self.dtype_name = tuple(shape), dtype_name(dtype)
        self.device = None if device is None else torch.device(device)
        if sharding is not None and not all(isinstance(box, Box) for box in sharding):
            sharding = MeshSharding(sharding[0], tuple(sharding[1]))
        self.sharding = sharding

    @staticmethod
    def of(array: LazyArray) -> ArraySpec:
        spec = ArraySpec(array.shape, array.dtype, array.device, array.sharding)
        spec.numpy = array.numpy
        return spec

    def fill(self, box: Box, out: Bits) -> None:
        raise UnsupportedLeafError(f"{self!r} has no values: it is a template, and cannot be read.")

    def is_abstract(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArraySpec) and self._fields() == other._fields()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return "ArraySpec(shape={}, dtype={}, device={}, sharding={})".format(*self._fields())

    def _fields(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.device, self.sharding


def described(array: LazyArray) -> str:
    """An array's dtype and shape, as in `float32[2, 3]`."""
    return f"{array.dtype_name}{list(array.shape)}"


def fill_tasks(array: LazyArray, box: Box, out: Bits) -> list[Task]:
    """The tasks that fill `out` with a box of any size."""
    waits = array.waits_for_server()

    def task(block: Box, part: Bits) -> Task:
        found = array.remote_range(block, part) if waits else None
        return Task(part.nbytes, partial(array.fill, block, part), waits, found)

    if 0 < out.nbytes <= SMALL_BYTES:
        return [task(box, out)]
    return [task(block, out[block.within(box).slices]) for block in array.blocks(box)]
