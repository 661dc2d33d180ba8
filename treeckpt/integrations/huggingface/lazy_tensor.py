"""Runs other libraries' tensor code on lazy arrays, without reading them.

transformers converts weights with ordinary calls such as `torch.stack` and `tensor.transpose`. A `LazyTensor` answers
each call that only moves elements with another lazy array, so a rank later reads just the boxes that it needs. Code
that does anything else runs on whole tensors, one group of them at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from treeckpt.transforms.derived import MappedArray, converter_to
from treeckpt.transforms.rearranged import FlattenedArray, PermutedArray, joined, narrowed, reshaped
from treeckpt.transforms.whole import WholeCall, WholeResults
from treeckpt.tree.leaf import LazyArray

Arrays = dict[str, LazyArray]
Tensors = dict[str, torch.Tensor]
TensorFunction = Callable[[Tensors], Tensors]


class NeedsValuesError(Exception):
    """The code does something other than move or cast elements."""


class LazyTensor(torch.Tensor):
    """A meta tensor that stands for a lazy array."""

    array: LazyArray
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, array: LazyArray) -> LazyTensor:
        meta = torch.device("meta")
        tensor: LazyTensor = torch.Tensor._make_wrapper_subclass(cls, array.shape, dtype=array.dtype, device=meta)
        tensor.array = array
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        inputs = args[0] if isinstance(args[0], list | tuple) else [args[0]]
        if not all(isinstance(tensor, LazyTensor) for tensor in inputs):
            raise NeedsValuesError(str(operator))
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name not in _LAZY_OPERATORS:
            raise NeedsValuesError(str(operator))
        # Torch checks the arguments, and works out the shapes.
        like = operator(*tree_map_only(LazyTensor, lambda tensor: meta_like(tensor.array), args), **kwargs)
        result = _LAZY_OPERATORS[name](like, *tree_map_only(LazyTensor, lambda tensor: tensor.array, args))
        return [LazyTensor(array) for array in result] if isinstance(result, list) else LazyTensor(result)


def meta_like(array: LazyArray) -> torch.Tensor:
    return torch.empty(array.shape, dtype=array.dtype, device="meta")


def cast_array(array: LazyArray, dtype: torch.dtype) -> LazyArray:
    return array if array.dtype == dtype else MappedArray(converter_to(dtype), [array], dtype)


def _concatenate(like: torch.Tensor, arrays: Sequence[LazyArray], dim: int = 0) -> LazyArray:
    return joined([cast_array(array, like.dtype) for array in arrays], dim % like.ndim)


def _stack(like: torch.Tensor, arrays: Sequence[LazyArray], dim: int = 0) -> LazyArray:
    return _concatenate(like, [FlattenedArray(array, dim % like.ndim, 0) for array in arrays], dim)


def _split(likes: Sequence[torch.Tensor], array: LazyArray, sizes: Any, dim: int = 0) -> list[LazyArray]:
    edges = [0, *itertools.accumulate(like.shape[dim] for like in likes)]
    return [narrowed(array, dim % array.ndim, start, stop) for start, stop in itertools.pairwise(edges)]


def _select(like: torch.Tensor, array: LazyArray, dim: int, index: int) -> LazyArray:
    index %= array.shape[dim]
    return _reshape(like, narrowed(array, dim % array.ndim, index, index + 1))


def _unbind(likes: Sequence[torch.Tensor], array: LazyArray, dim: int = 0) -> list[LazyArray]:
    return [_select(like, array, dim, index) for index, like in enumerate(likes)]


def _slice(
    like: torch.Tensor, array: LazyArray, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> LazyArray:
    if step != 1:
        raise NeedsValuesError("a slice with a step")
    first = slice(start, stop).indices(array.shape[dim])[0]
    return narrowed(array, dim % array.ndim, first, first + like.shape[dim])


def _permute(like: torch.Tensor, array: LazyArray, dims: Sequence[int]) -> LazyArray:
    return PermutedArray(array, tuple(dim % array.ndim for dim in dims))


def _transpose(like: torch.Tensor, array: LazyArray, first: int, second: int) -> LazyArray:
    dims = list(range(array.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(like, array, dims)


def _reshape(like: torch.Tensor, array: LazyArray, *_: Any) -> LazyArray:
    if like.dtype != array.dtype:
        raise NeedsValuesError("a view as another dtype")
    return reshaped(array, tuple(like.shape))


def _copy(like: torch.Tensor, array: LazyArray) -> LazyArray:
    return cast_array(array, like.dtype)


_LAZY_OPERATORS: dict[str, Callable[..., LazyArray | list[LazyArray]]] = {
    "cat": _concatenate,
    "stack": _stack,
    "split": _split,
    "split_with_sizes": _split,
    "select": _select,
    "unbind": _unbind,
    "slice": _slice,
    "permute": _permute,
    "transpose": _transpose,
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("_to_copy", "clone", "detach", "alias"), _copy),
}
"""By the name of an ATen operator, a function of its result on meta tensors and of its arguments."""


def traced(function: TensorFunction, arrays: Mapping[str, LazyArray]) -> Arrays:
    """What a function of tensors makes of lazy arrays. It raises `NeedsValuesError` if that takes arithmetic."""
    # In inference mode, torch would hand over operators such as `chunk` without taking them apart.
    with torch.inference_mode(False):
        results = function({name: LazyTensor(array) for name, array in arrays.items()})
    lazy = {name: result.array for name, result in results.items() if isinstance(result, LazyTensor)}
    if len(lazy) < len(results):
        raise NeedsValuesError("a result that is made of no input")
    return lazy


def on_whole_tensors(
    function: TensorFunction, arrays: Mapping[str, LazyArray], results: WholeResults, like: Tensors | None = None
) -> Arrays:
    """What a function makes of whole arrays, which are read when a result is. `results` bounds the memory.

    `like` has the names, shapes and dtypes of the results. Without it, the function is tried for them.
    """
    if like is None:
        try:
            like = function({name: meta_like(array) for name, array in arrays.items()})
        except RuntimeError:  # The shapes may depend on the values.
            like = function({name: array.read() for name, array in arrays.items()})
    forms = {name: tensor.to("meta") for name, tensor in like.items()}

    def compute(*tensors: torch.Tensor) -> list[torch.Tensor]:
        computed = function(dict(zip(arrays, tensors, strict=True)))
        return [computed[name].to(form.dtype) for name, form in forms.items()]

    call = WholeCall(compute, list(arrays.values()), list(forms.values()))
    return dict(zip(forms, results.arrays_for(call), strict=True))


def lazily(function: TensorFunction, arrays: Mapping[str, LazyArray], results: WholeResults) -> Arrays:
    """What a function of tensors makes of lazy arrays, box by box if it can be, and else on whole tensors."""
    try:
        return traced(function, arrays)
    except NeedsValuesError:
        return on_whole_tensors(function, arrays, results)
