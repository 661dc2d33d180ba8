"""`map_whole`: functions that need all of an array at once, and the cache that runs them once for many boxes."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import optree
import torch
from torch.overrides import TorchFunctionMode

from treeckpt.errors import MismatchError, SettingError, UnsupportedLeafError, listed, refuse, shown
from treeckpt.layout.box import Box, Shape
from treeckpt.options import MiB, Options
from treeckpt.transforms.derived import DerivedArray
from treeckpt.transforms.leaves import array_of, is_dict_of_parts, leaves_of, noting, with_replaced
from treeckpt.transforms.replacement import TransformCache
from treeckpt.tree.bits import Bits, dtype_name, empty_bits, from_bits, to_bits
from treeckpt.tree.buffers import buffers_not_counted
from treeckpt.tree.globs import Globs, globs_in, matching
from treeckpt.tree.leaf import LazyArray, described, fill_tasks
from treeckpt.tree.paths import Entry, entry_list, map_tree
from treeckpt.workers import run_tasks

_LEAST_KEPT_BYTES = 64 * MiB


def map_whole(tree: Any, glob: Globs, fn: Callable[[torch.Tensor], Any]) -> Any:
    """Apply a function to the whole of each array that `glob` matches, when the result is read.

    `fn` gets a CPU tensor of its own, and returns a tensor of any shape and dtype, or a dict, list or tuple of them.
    It is first called with a meta tensor, to learn those shapes and dtypes. Each array must fit in memory.

    >>> norms = map_whole({"weight": torch.tensor([3.0, 4.0]), "step": 1}, "weight", torch.linalg.norm)
    >>> norms, norms["weight"].read()
    ({'weight': <lazy float32[]>, 'step': 1}, tensor(5.))
    """
    if not callable(fn):
        raise SettingError(f"map_whole takes a tree, a glob and then a function, not {fn!r}.")
    leaves, made, results = leaves_of(tree), TransformCache(), WholeResults()
    trial = cache(lambda shape, dtype: _trial(fn, shape, dtype))
    eager = partial(_call_eagerly, fn)

    def make(array: LazyArray) -> list[LazyArray]:
        if sum(box.size for box in array.local_boxes()) < Box.whole(array.shape).size:
            raise MismatchError("part of it lies on another rank. Use gather, or save it and open the checkpoint")
        return results.arrays_for(WholeCall(eager, [array], [form for _, form in trial(array.shape, array.dtype)]))

    replaced, faults = {}, list[str]()
    for path, entry in matching(leaves, [glob]).items():
        if is_dict_of_parts(entry.value):
            raise UnsupportedLeafError(f"{shown(path)} is a sparse or quantized tensor, or a subclass. Leave it out.")
        if (array := array_of(entry)) is not None:
            with noting(faults, shown(path)):
                parts = zip(trial(array.shape, array.dtype), made.apply(make, [array]), strict=True)
                replaced[path] = [Entry(entry.route + below, part) for (below, _), part in parts]
    refuse("Cannot map_whole", faults)
    if not replaced:
        raise MismatchError(f"map_whole finds no array at {listed(map(repr, globs_in([glob])))}.")
    return with_replaced(leaves, replaced)


class WholeCall(NamedTuple):
    """A function of whole tensors, the arrays to call it with, and meta tensors like those that it returns."""

    function: Callable[..., Any]
    sources: Sequence[LazyArray]
    forms: Sequence[torch.Tensor]


class WholeArray(DerivedArray):
    """One of the tensors that a function returns for the whole of other arrays."""

    def __init__(self, results: WholeResults, call: WholeCall, number: int) -> None:
        self._results, self._call, self._number = results, call, number
        super().__init__(tuple(call.forms[number].shape), call.sources, (id(call.function), number))
        self.dtype_name, self.caches = dtype_name(call.forms[number].dtype), self.caches | {results}

    def input_shardings(self) -> list[Any]:
        return [array.sharding if self._is_like_its_source() else None for array in self.inputs]

    def images(self, parts: Sequence[Sequence[Box]]) -> Sequence[Box]:
        return parts[0] if self._is_like_its_source() else [Box.whole(self.shape)]

    def blocks(self, box: Box) -> Iterator[Box]:
        return LazyArray.blocks(self, box)

    def fill(self, box: Box, out: Bits) -> None:
        out[...] = self._results.get(self._call)[self._number][box.slices]

    def _is_like_its_source(self) -> bool:
        return [array.shape for array in self.inputs] == [self.shape]


@dataclass(eq=False)
class _Computation:
    """The results of one call. Every thread that wants them holds this, so it outlasts its place in the cache."""

    call: WholeCall
    nbytes: int
    parts: list[Bits] | None = None


class WholeResults:
    """Makes the calls of one `map_whole`, one at a time, and keeps their latest results.

    Readers take the boxes of one array before those of the next, with some overlap. So there is room for twice the
    largest result, and the function then runs once for each array.
    """

    def __init__(self) -> None:
        self._room = _LEAST_KEPT_BYTES
        self._kept: collections.OrderedDict[Hashable, _Computation] = collections.OrderedDict()
        self._looking_up, self._computing = threading.Lock(), threading.Lock()

    def arrays_for(self, call: WholeCall) -> list[LazyArray]:
        """A lazy array for each of the tensors that the call will return."""
        self._room = max(self._room, 2 * sum(form.nbytes for form in call.forms))
        return [WholeArray(self, call, number) for number in range(len(call.forms))]

    def get(self, call: WholeCall) -> list[Bits]:
        """The bits of each result of a call."""
        key = id(call.function), *(source.identity() for source in call.sources)
        with self._looking_up:
            found = self._kept.setdefault(key, _Computation(call, sum(form.nbytes for form in call.forms)))
            self._kept.move_to_end(key)
        if found.parts is None:
            # Reading the source may need buffers, which the threads that wait here could otherwise all have taken.
            with buffers_not_counted(), self._computing:
                if found.parts is None:
                    self._make_room(found)
                    found.parts = self._compute(*call)
        return found.parts

    def forget_live_results(self) -> None:
        with self._looking_up:
            for key, kept in list(self._kept.items()):
                if any(source.storages() for source in kept.call.sources):
                    del self._kept[key]

    def _make_room(self, coming: _Computation) -> None:
        with self._looking_up:
            finished = {key: kept for key, kept in self._kept.items() if kept.parts is not None}
            total = coming.nbytes + sum(kept.nbytes for kept in finished.values())
            for key, kept in finished.items():
                if total <= self._room:
                    break
                total -= kept.nbytes
                del self._kept[key]

    def _compute(
        self, function: Callable[..., Any], sources: Sequence[LazyArray], forms: Sequence[torch.Tensor]
    ) -> list[Bits]:
        wholes = [(source, empty_bits(source.shape, source.dtype_name)) for source in sources]
        run_tasks([task for one, bits in wholes for task in fill_tasks(one, Box.whole(one.shape), bits)], Options())
        with torch.no_grad():
            result = function(*(from_bits(bits, source.dtype_name) for source, bits in wholes))
        tensors = [value for _, value in entry_list(result)]
        if list(map(_form_text, tensors)) != list(map(_form_text, forms)) or any(one.is_meta for one in tensors):
            raise MismatchError(
                f"The function of map_whole returned {listed(map(_form_text, tensors))} for a "
                f"{listed(map(described, sources))}. It must return real tensors like those that it gave for "
                f"a meta one: {listed(map(_form_text, forms))}."
            )
        return [to_bits(_compact(tensor.detach().cpu().resolve_conj().resolve_neg())) for tensor in tensors]


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A small view, such as one row, would keep all of the source in the cache."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _form_text(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    if value.layout is not torch.strided or value.is_quantized:
        return "a sparse or quantized tensor"
    return f"{dtype_name(value.dtype)}{list(value.shape)}"


class _OperatorsRead(TorchFunctionMode):
    """Makes `tensor + leaf` a tensor, as it is in the trial, where the leaf stands for a meta tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _read(function(*args, **(kwargs or {})))


def _read(value: Any) -> Any:
    return value.read() if isinstance(value, LazyArray) else value


def _call_eagerly(fn: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    """Call the user's function, which may combine its tensor with lazy arrays and may return some."""
    with _OperatorsRead():
        result = fn(tensor)
    return map_tree(_read, result)


class _OthersOnMeta(TorchFunctionMode):
    """Lets a function combine its meta argument with real tensors and with lazy arrays, which are not read."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = (args, kwargs or {})
        values, spec = optree.tree_flatten(arguments)
        if any(isinstance(one, LazyArray) or (isinstance(one, torch.Tensor) and one.is_meta) for one in values):
            values = [_on_meta(one) for one in values]
        args, kwargs = spec.unflatten(values)
        return function(*args, **kwargs)


def _on_meta(value: Any) -> Any:
    if isinstance(value, LazyArray):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _trial(fn: Callable[[torch.Tensor], Any], shape: Shape, dtype: torch.dtype) -> list[Entry]:
    """The meta tensors that the function returns for an array of this form, each with its route in the result."""
    try:
        with torch.no_grad(), _OthersOnMeta():
            result = fn(torch.empty(shape, dtype=dtype, device="meta"))
    except Exception as error:
        raise MismatchError(
            f"the function fails on a meta tensor of {dtype_name(dtype)}{list(shape)}, with {type(error).__name__}: "
            f"{error}. If it needs values, let it return an empty tensor of the right shape and dtype where "
            "tensor.is_meta"
        ) from error
    found = [Entry(route, _on_meta(value)) for route, value in entry_list(result)]
    for _, value in found:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_quantized:
            raise MismatchError(f"the function must return dense tensors, and returned {_form_text(value)}")
    return found
