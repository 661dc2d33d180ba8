"""The transforms that change values, one element at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from treeckpt.errors import MismatchError, SettingError, UnsupportedLeafError, refuse, shown
from treeckpt.layout.box import Box
from treeckpt.transforms.derived import Function, MappedArray, converter_to
from treeckpt.transforms.leaves import array_of, is_dict_of_parts, leaves_of
from treeckpt.transforms.optimizers import settings_and_counters
from treeckpt.transforms.replacement import TransformCache
from treeckpt.tree.bits import Bits, dtype_name
from treeckpt.tree.globs import Globs, matching
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.notes import merged, with_notes
from treeckpt.tree.paths import LABEL, Entry, build, is_empty


def cast(tree: Any, dtype: torch.dtype, *globs: Globs) -> Any:
    """Convert the floating arrays that the globs match, or all without globs, to another floating dtype.

    An optimizer's settings and counters, and the parts of a quantized tensor, keep their precision.

    >>> cast({"weight": torch.ones(2), "ids": torch.arange(2)}, torch.bfloat16)
    {'weight': <lazy bfloat16[2]>, 'ids': tensor([0, 1])}
    """
    if not isinstance(dtype, torch.dtype) or not _is_floating(dtype):
        raise SettingError(f"cast takes a floating torch dtype, not {dtype!r}. See map_leaves for other conversions.")
    leaves, made = leaves_of(tree), TransformCache()
    wanted = matching(leaves, globs).keys() - settings_and_counters(leaves)

    def make(*arrays: LazyArray) -> list[LazyArray]:
        return [MappedArray(converter_to(dtype), arrays, dtype)]

    def converted(route: Any, value: Any) -> Any:
        if is_dict_of_parts(value) and str(value[LABEL]).startswith('["sparse_'):
            return value | {"values": converted(route, value["values"])}
        array = array_of(Entry(route, value))
        if array is None or array.dtype == dtype or not _is_floating(array.dtype):
            return value
        return made.apply(make, [array])[0]

    result = build(Entry(e.route, converted(*e)) if path in wanted else e for path, e in leaves.items())
    return with_notes(result, leaves.notes)


def map_leaves(fn: Function, *trees: Any) -> Any:
    """Apply an elementwise function to the arrays that the trees have at each path.

    `fn` gets one CPU tensor from each tree, a box at a time and on any thread. It is first tried on a few made-up
    elements, to learn the dtype of its result. Leaves other than arrays come from the first tree.

    >>> mean = map_leaves(lambda a, b: (a + b) / 2, {"w": torch.zeros(2), "step": 1}, {"w": torch.ones(2), "step": 2})
    >>> mean["w"].read(), mean["step"]
    (tensor([0.5000, 0.5000]), 1)
    """
    if not callable(fn) or not trees:
        raise SettingError("map_leaves takes a function, and then at least one tree.")
    tables, made = [leaves_of(tree) for tree in trees], TransformCache()
    result_dtype = cache(lambda dtypes, ndim: _probe(fn, dtypes, ndim))

    def make(*arrays: LazyArray) -> list[LazyArray]:
        return [MappedArray(fn, arrays, result_dtype(tuple(array.dtype for array in arrays), arrays[0].ndim))]

    result, faults = dict(tables[0]), []
    for path in dict.fromkeys(path for table in tables for path in table):
        found = [table[path] for table in tables if path in table]
        arrays = [array for array in map(array_of, found) if array is not None]
        if any(is_dict_of_parts(entry.value) for entry in found):
            raise UnsupportedLeafError(f"{shown(path)} is a sparse or quantized tensor, or a subclass. Drop it first.")
        if len(found) < len(tables) and not all(is_empty(entry.value) for entry in found):
            lacking = next(number for number, table in enumerate(tables, 1) if path not in table)
            faults.append(f"{shown(path)} is not in tree {lacking}")
        elif arrays and (len(arrays) < len(tables) or len({array.shape for array in arrays}) > 1):
            pairs = zip(found, map(array_of, found), strict=True)
            kinds = (repr(entry.value) if array is None else described(array) for entry, array in pairs)
            faults.append(f"{shown(path)} is {', '.join(kinds)}")
        elif arrays:
            try:
                result[path] = Entry(found[0].route, made.apply(make, arrays)[0])
            except MismatchError as error:
                raise MismatchError(f"At {shown(path)}: {error}") from error.__cause__
    refuse("The trees do not have the same paths and shapes", faults)
    return with_notes(build(result.values()), merged(leaves.notes for leaves in tables))


def _probe(fn: Function, dtypes: Sequence[torch.dtype], ndim: int) -> torch.dtype:
    """The dtype of the function's results. One that looks at other elements would be silently wrong on boxes."""
    shape = tuple(2 if ndim - dim <= 5 else 1 for dim in range(ndim))
    whole = Box.whole(shape)
    # Torch's own generator is left alone. Every dtype holds these numbers, and none is a zero to divide by.
    small, large = (np.random.default_rng(0).integers(*ends, (len(dtypes), *shape)) for ends in ((1, 12), (20, 120)))

    def on(values: Bits) -> torch.Tensor:
        try:
            tensors = torch.tensor(values, device="cpu")
            result = fn(*(tensor.to(dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)))
        except Exception as error:
            names = ", ".join(map(dtype_name, dtypes))
            raise MismatchError(f"the function fails on a box of {names}: {type(error).__name__}: {error}") from error
        if not isinstance(result, torch.Tensor) or result.shape != values.shape[1:]:
            raise MismatchError("the function must return a tensor of the shape that it is given.")
        return result.detach().cpu()

    together = on(small)
    for element in whole.tiles((1,) * ndim):
        everywhere, mixed = (slice(None), *element.slices), large.copy()
        mixed[everywhere] = small[everywhere]
        results = together[element.slices], on(mixed)[element.slices], on(small[everywhere])
        expected, among_others, alone = (result.to(torch.complex128) for result in results)
        # A kernel may round otherwise for another shape, but not for other neighbours.
        for found, rtol in (among_others, 0), (alone, 0.02):
            if not torch.allclose(found, expected, rtol, equal_nan=True):
                raise MismatchError("the function is not elementwise: its result depends on other elements, or chance.")
    return together.dtype


def _is_floating(dtype: torch.dtype) -> bool:
    """Packed dtypes hold several numbers in an element, and torch does not convert them."""
    return dtype.is_floating_point and not dtype_name(dtype).endswith("_x2")
