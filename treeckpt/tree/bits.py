"""Array contents as raw bits: NumPy arrays of unsigned integers as wide as the real elements.

Every layer moves data in this form, so any dtype keeps its bits and the store needs no torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from treeckpt.errors import UnsupportedLeafError
from treeckpt.layout.box import Shape

if TYPE_CHECKING:
    import torch

Bits = NDArray[Any]

_NAMES_BY_SIZE = {
    1: "bool uint8 int8 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2 "
    "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEMSIZE = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_MAPPED_BYTES = 4 << 20
_CARRIER = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


@functools.cache
def carrier(dtype: str) -> str:
    """The dtype of the bits of a dtype."""
    return _CARRIER[ITEMSIZE[dtype]]


def empty_bits(shape: Shape, dtype: str) -> Bits:
    """An uninitialised buffer. A large one is mapped, because malloc keeps freed blocks for each I/O thread."""
    nbytes = math.prod(shape) * ITEMSIZE[dtype]
    if nbytes < _MAPPED_BYTES:
        return np.empty(shape, carrier(dtype))
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every kernel.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, carrier(dtype), memory)


def zero_bits(shape: Shape, dtype: str) -> Bits:
    bits = empty_bits(shape, dtype)
    if bits.nbytes < _MAPPED_BYTES:  # A new mapping is zero already.
        bits[...] = 0
    return bits


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def device_type(device: torch.device | None) -> str | None:
    """torch builds this string anew each time, which costs as much as reading a small leaf."""
    return None if device is None else device.type


@functools.cache
def torch_dtype(name: str) -> torch.dtype:
    import torch

    if not hasattr(torch, name):
        raise UnsupportedLeafError(f"torch {torch.__version__} has no {name}. Upgrade torch.")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's dtype of that name. Raises `TypeError` for the few that only torch has."""
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def to_bits(tensor: torch.Tensor) -> Bits:
    """The bits of a plain CPU tensor, in the same memory. `Tensor.numpy` would leave it unresizable for good."""
    size, storage = tensor.itemsize, tensor.untyped_storage()
    count, strides = tensor.numel(), None
    if not count:
        return np.empty(tensor.shape, _CARRIER[size])
    if not tensor.is_contiguous():
        count = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        strides = [stride * size for stride in tensor.stride()]
    if (tensor.storage_offset() + count) * size > storage.nbytes():
        raise UnsupportedLeafError(f"The memory of a tensor of shape {tuple(tensor.shape)} has been freed or shrunk.")
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = storage
    return np.ndarray(tensor.shape, _CARRIER[size], memory, 0, strides)


class _Memory(ctypes.c_char * (1 << 62)):  # type: ignore[misc]
    """All the memory from an address on, which keeps its owner alive."""

    __slots__ = ("owner",)


def from_bits(bits: Bits, dtype: str) -> torch.Tensor:
    """The tensor that these bits stand for, in the same memory."""
    import torch

    return torch.from_numpy(bits).view(torch_dtype(dtype))


def digest(data: bytes | memoryview | Bits) -> str:
    """The xxh3-128 of some bytes, or of an array's bytes in row-major order."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(data).data if isinstance(data, np.ndarray) else data)
