"""`lazy`: an array whose values come from a function of the caller's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from treeckpt.errors import MismatchError, SettingError
from treeckpt.layout.box import Box, Shape
from treeckpt.tree.bits import (
    ITEMSIZE,
    Bits,
    dtype_name,
    to_bits,
)
from treeckpt.tree.leaf import LazyArray, described

if TYPE_CHECKING:
    import torch


def lazy(shape: Sequence[int], dtype: torch.dtype, read: Callable[[tuple[slice, ...]], torch.Tensor]) -> LazyArray:
    """An array whose values come from a function, a part at a time and only when they are needed.

    `read` gets a slice with a start and a stop for each dimension, and returns that part as a tensor of `dtype`.
    Several threads may call it at once. The result is a leaf like those of an opened checkpoint.

    >>> import torch, treeckpt
    >>> numbers = treeckpt.lazy((10**9,), torch.int64, lambda index: torch.arange(index[0].start, index[0].stop))
    >>> numbers[5:8]
    tensor([5, 6, 7])
    """
    import torch

    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise SettingError(f"The shape of a lazy array is a sequence of whole numbers, not {shape!r}.") from None
    if min(sizes, default=0) < 0:
        raise SettingError(f"The shape of a lazy array has no negative size, and {sizes} does.")
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in ITEMSIZE:
        raise SettingError(f"The dtype of a lazy array is that of a dense tensor, such as torch.int64, not {dtype!r}.")
    if not callable(read):
        raise SettingError(f"read is a function from a tuple of slices to a tensor, not {read!r}.")
    return _FunctionArray(sizes, dtype_name(dtype), read)


class _FunctionArray(LazyArray):
    def __init__(self, shape: Shape, dtype: str, function: Callable[[tuple[slice, ...]], torch.Tensor]) -> None:
        self.shape, self.dtype_name, self._function = shape, dtype, function

    def fill(self, box: Box, out: Bits) -> None:
        import torch

        part = self._function(tuple(map(slice, box.start, box.stop)))
        # Without this check, torch would broadcast or cast a wrong answer into the buffer.
        if not isinstance(part, torch.Tensor) or (part.shape, part.dtype) != (box.shape, self.dtype):
            is_tensor = isinstance(part, torch.Tensor)
            found = f"{dtype_name(part.dtype)}{list(part.shape)}" if is_tensor else f"a {type(part).__name__}"
            raise MismatchError(
                f"The function of a lazy {described(self)} was asked for {box}, and returned {found} in place of "
                f"a tensor of {self.dtype_name}{list(box.shape)}."
            )
        if part.is_meta or part.layout != torch.strided:
            raise MismatchError(f"The function of a lazy {described(self)} returned a meta or sparse tensor for {box}.")
        out[...] = to_bits(part.detach().cpu().resolve_conj().resolve_neg())
