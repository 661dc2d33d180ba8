"""The transforms that give arrays other shapes: each by itself, or by joining and cutting them."""

from __future__ import annotations

import itertools
import math
import operator
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from treeckpt.errors import MismatchError, SettingError, listed, refuse, shown
from treeckpt.layout.box import Shape
from treeckpt.transforms.derived import spliced
from treeckpt.transforms.leaves import Leaves, array_of, arrays_in, is_dict_of_parts
from treeckpt.transforms.rearranged import (
    FlattenedArray,
    IndexedArray,
    PaddingArray,
    PermutedArray,
    UnflattenedArray,
    joined,
    narrowed,
    reshaped,
)
from treeckpt.transforms.replacement import LeafChange, Make, replace_leaves
from treeckpt.tree.bits import Bits, carrier, to_bits
from treeckpt.tree.globs import Globs, matchers_of, one_string
from treeckpt.tree.leaf import LazyArray, described

_HOLE = re.compile(r"(\{\}|\*)")


def permute(tree: Any, glob: Globs, dims: Sequence[int]) -> Any:
    """Reorder the dimensions of the arrays that `glob` matches, as `torch.permute` does.

    >>> permute({"weight": torch.ones(2, 3)}, "weight", (1, 0))
    {'weight': <lazy float32[3, 2]>}
    """
    dims = integers(dims, "dims")

    def make(array: LazyArray) -> list[LazyArray]:
        order = tuple(dimension(array, dim) for dim in dims)
        if sorted(order) != list(range(array.ndim)):
            raise MismatchError(f"{dims} does not name each dimension of {described(array)} once")
        return [PermutedArray(array, order)]

    return _replace_each("permute", tree, glob, make)


def reshape(tree: Any, glob: Globs, shape: Sequence[int]) -> Any:
    """Give the arrays that `glob` matches another shape, as `torch.reshape` does. One size may be -1.

    >>> reshape({"weight": torch.ones(6, 4)}, "weight", (2, -1, 4))
    {'weight': <lazy float32[2, 3, 4]>}
    """
    sizes = integers(shape, "shape", least=-1)

    def make(array: LazyArray) -> list[LazyArray]:
        count, known = math.prod(array.shape), math.prod(size for size in sizes if size >= 0)
        new = tuple(count // known if size < 0 and known else size for size in sizes)
        if math.prod(new) != count or sizes.count(-1) > 1 or -1 in new:
            raise MismatchError(f"{described(array)} does not have the elements for the shape {sizes}")
        return [reshaped(array, new)]

    return _replace_each("reshape", tree, glob, make)


def resize(tree: Any, glob: Globs, shape: Sequence[int], fill: complex = 0) -> Any:
    """Cut or pad the arrays that `glob` matches, at the far end of each dimension. A size of -1 stays as it is.

    New elements are `fill`, and those of optimizer slots are zero.

    >>> resize({"bias": torch.ones(2)}, "bias", (4,), fill=7)["bias"].read()
    tensor([1., 1., 7., 7.])
    """
    sizes = integers(shape, "shape", least=-1)

    def make(value: complex, array: LazyArray) -> list[LazyArray]:
        if len(sizes) != array.ndim:
            raise MismatchError(f"{described(array)} has {array.ndim} dimensions, and {sizes} has {len(sizes)}")
        for dim, size in enumerate(sizes):
            if 0 <= size < array.shape[dim]:
                array = narrowed(array, dim, 0, size)
        for dim, size in enumerate(sizes):
            if size > array.shape[dim]:
                rest = spliced(array.shape, dim, 1, [size - array.shape[dim]])
                array = joined([array, PaddingArray(rest, _element(value, array), array)], dim)
        return [array]

    return _replace_each("resize", tree, glob, partial(make, fill), partial(make, 0))


def take(tree: Any, glob: Globs, indices: Any, dim: int = 0) -> Any:
    """Keep, reorder or repeat slices of the arrays that `glob` matches, as `torch.index_select` does.

    `indices` is a sequence, array or tensor of integers. Negative ones count from the end.

    >>> take({"bias": torch.tensor([10, 11, 12])}, "bias", [2, 0, 0])["bias"].read()
    tensor([12, 10, 10])
    """
    rows = indices.tolist() if isinstance(indices, torch.Tensor | np.ndarray) else indices
    if isinstance(rows, Sequence) and any(isinstance(row, bool) for row in rows):
        raise SettingError("indices is a sequence of integers, not a mask.")
    wanted = np.array(integers(rows, "indices"))

    def make(array: LazyArray) -> list[LazyArray]:
        axis = dimension(array, dim)
        size = array.shape[axis]
        outside = wanted[(wanted < -size) | (wanted >= size)]
        if len(outside):
            raise MismatchError(f"{outside[0]} is no index into dimension {dim} of {described(array)}")
        return [IndexedArray(array, axis, wanted.astype(np.int64) % max(size, 1))]

    return _replace_each("take", tree, glob, make)


def dimension(array: LazyArray, dim: int) -> int:
    """A dimension counted from the front."""
    if not isinstance(dim, int | np.integer) or not -array.ndim <= dim < array.ndim:
        raise MismatchError(f"{described(array)} has no dimension {dim!r}")
    return int(dim) % array.ndim


def integers(values: Iterable[int], what: str, least: int | None = None) -> Shape:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise SettingError(f"{what} is a sequence of integers, not {reprlib.repr(values)}.") from None
    if least is not None and min(numbers, default=least) < least:
        raise SettingError(f"{what} has no number below {least}, and {numbers} does.")
    return numbers


def _replace_each(name: str, tree: Any, glob: Globs, make: Make, make_slots: Make | None = None) -> Any:
    patterns = matchers_of([glob])

    def plan(leaves: Leaves) -> Iterator[LeafChange]:
        for path, entry in leaves.items():
            if any(matches(path) for matches in patterns.values()) and (
                is_dict_of_parts(entry.value) or array_of(entry)
            ):
                yield LeafChange((path,), (path,), make, make_slots)

    return replace_leaves(name, tree, patterns, plan)


def _element(value: complex, array: LazyArray) -> Bits:
    """The bits of a number. Floating dtypes round it, and the others must hold it exactly."""
    try:
        element = torch.full((), value, dtype=array.dtype, device="cpu")
        if array.dtype.is_floating_point or array.dtype.is_complex or element.item() == value:
            return to_bits(element)
    except (RuntimeError, TypeError, OverflowError):
        if isinstance(value, int) and value == 0:  # Torch cannot fill every dtype.
            return np.zeros((), carrier(array.dtype_name))
    raise MismatchError(f"{described(array)} cannot hold the fill value {value!r}")


def stack(tree: Any, parts: str, whole: str) -> Any:
    """Stack numbered arrays along a new first dimension. `{}` in `parts` is the index, which counts from 0.

    >>> import torch
    >>> stack({"experts.0.w": torch.ones(3), "experts.1.w": torch.ones(3)}, "experts.{}.w", "experts.w")
    {'experts.w': <lazy float32[2, 3]>}
    """
    source, result = PathPattern(parts, indexed=True), _unnumbered(whole)
    source.require_like(result)

    def make(*arrays: LazyArray) -> list[LazyArray]:
        _require_alike(arrays, described)
        return [joined([FlattenedArray(array, 0, 0) for array in arrays], 0)]

    def plan(leaves: Leaves) -> Iterator[LeafChange]:
        matches: dict[PathMatch, dict[int, str]] = {}
        for path in leaves:
            if found := source.find(path):
                matches.setdefault(found[0], {})[found[1]] = path
        # A weight and its bias count together, so a last index that only one of them lacks is a gap too.
        counts: dict[Any, int] = {}
        for match, paths in matches.items():
            counts[match.above, match.shared] = max(counts.get((match.above, match.shared), 0), max(paths) + 1)
        gaps = []
        for match, paths in matches.items():
            if len(paths) < counts[match.above, match.shared]:
                lacking = next(index for index in itertools.count() if index not in paths)
                gaps.append(f"{shown(source.spell(match, lacking))} is missing, beside {listed(paths.values())}")
        refuse("Cannot stack, since the indices have a gap", gaps)
        for match, paths in matches.items():
            yield LeafChange(tuple(paths[index] for index in range(len(paths))), (result.spell(match),), make)

    return replace_leaves("stack", tree, {parts: source.find}, plan)


def unstack(tree: Any, whole: str, parts: str) -> Any:
    """Cut arrays along their first dimension into numbered ones: the inverse of `stack`.

    >>> import torch
    >>> unstack({"experts.w": torch.ones(2, 3)}, "experts.w", "experts.{}.w")
    {'experts.0.w': <lazy float32[3]>, 'experts.1.w': <lazy float32[3]>}
    """
    source, result = _unnumbered(whole), PathPattern(parts, indexed=True)
    source.require_like(result)

    def make(array: LazyArray) -> list[LazyArray]:
        return [UnflattenedArray(narrowed(array, 0, index, index + 1), 0, ()) for index in range(len(array))]

    def plan(leaves: Leaves) -> Iterator[LeafChange]:
        found = {path: source.find(path) for path in leaves}
        matches = {path: one[0] for path, one in found.items() if one is not None}
        arrays = arrays_in(leaves, matches)
        counts = {matches[path][:2]: array.shape[0] for path, array in arrays.items() if array.ndim}
        faults = []
        for path, match in matches.items():
            # A value that is no array goes to each of the parts that the arrays beside it make.
            count = next(iter(arrays[path].shape), 0) if path in arrays else counts.get(match[:2], 0)
            if not count:
                faults.append(f"{shown(path)} has no first dimension to cut, or an empty one")
            yield LeafChange((path,), tuple(result.spell(match, index) for index in range(count)), make)
        refuse("Cannot unstack", faults)

    return replace_leaves("unstack", tree, {whole: source.find}, plan)


def concat(tree: Any, parts: Sequence[str], whole: str, dim: int = 0) -> Any:
    """Join arrays along a dimension, in the order of `parts`. `{}` is any text that their paths share.

    >>> import torch
    >>> concat({"attn.q.bias": torch.ones(8), "attn.k.bias": torch.ones(2)}, ["{}.q", "{}.k"], "{}.qk")
    {'attn.qk.bias': <lazy float32[10]>}
    """
    if isinstance(parts, str) or not parts:
        raise SettingError(f"concat takes a list of patterns, not {parts!r}.")
    sources, result = [PathPattern(part) for part in parts], PathPattern(whole)
    result.require_like(*sources)

    def make(*arrays: LazyArray) -> list[LazyArray]:
        _require_alike(arrays, lambda array: (array.dtype_name, spliced(array.shape, dimension(array, dim), 1, [0])))
        return [joined(arrays, dimension(arrays[0], dim))]

    def plan(leaves: Leaves) -> Iterator[LeafChange]:
        found = ((source.find(path), path) for path in leaves for source in sources)
        matches = {one[0]: path for one, path in found if one is not None}
        faults, used = [], set[str]()
        for match, seen in matches.items():
            paths = tuple(source.spell(match) for source in sources)
            if lacking := [path for path in paths if path not in leaves]:
                faults.append(f"{listed(lacking)} is missing, beside {shown(seen)}")
            elif twice := [path for n, path in enumerate(paths) if path in used or path in paths[:n]]:
                faults.append(f"{listed(twice)} matches more than one of the patterns")
            used.update(paths)
            yield LeafChange(paths, (result.spell(match),), make)
        refuse("Cannot concat", faults)

    return replace_leaves("concat", tree, {source.text: source.find for source in sources}, plan)


def split(tree: Any, whole: str, parts: Mapping[str, int], dim: int = 0) -> Any:
    """Cut arrays along a dimension into parts of the given sizes: the inverse of `concat`.

    >>> import torch
    >>> split({"attn.qk.bias": torch.ones(10)}, "{}.qk", {"{}.q": 8, "{}.k": 2})
    {'attn.q.bias': <lazy float32[8]>, 'attn.k.bias': <lazy float32[2]>}
    """
    if not isinstance(parts, Mapping) or not parts:
        raise SettingError(f"split takes a dict of patterns and their sizes, not {parts!r}.")
    source, results = PathPattern(whole), [PathPattern(part) for part in parts]
    source.require_like(*results)
    sizes = integers(list(parts.values()), "The sizes of split", least=0)
    edges = [0, *itertools.accumulate(sizes)]

    def make(array: LazyArray) -> list[LazyArray]:
        axis = dimension(array, dim)
        if array.shape[axis] != edges[-1]:
            raise MismatchError(f"the sizes {sizes} do not add up to dimension {dim} of {described(array)}")
        return [narrowed(array, axis, start, stop) for start, stop in itertools.pairwise(edges)]

    def plan(leaves: Leaves) -> Iterator[LeafChange]:
        for path in leaves:
            if found := source.find(path):
                yield LeafChange((path,), tuple(result.spell(found[0]) for result in results), make)

    return replace_leaves("split", tree, {whole: source.find}, plan)


def _unnumbered(pattern: str) -> PathPattern:
    result = PathPattern(pattern)
    if "{}" in pattern:
        raise SettingError(f"The stacked array has no index, so {pattern!r} must have no {{}}. Use * for any text.")
    return result


def _require_alike(arrays: Sequence[LazyArray], form: Callable[[LazyArray], object]) -> None:
    first = form(arrays[0])
    for number, array in enumerate(arrays):
        if form(array) != first:
            raise MismatchError(f"part 0 is {described(arrays[0])}, and part {number} is {described(array)}")


class PathMatch(NamedTuple):
    """All of a matching path that the pattern leaves open, other than an index."""

    above: str
    shared: tuple[str, ...]
    below: str


class PathPattern:
    """Whole keys anywhere in a path. `*` stands for any text, and `{}` for an index if `indexed`, else for text.

    >>> match, index = PathPattern("experts.{}", indexed=True).find("model.experts.3.weight")
    >>> PathPattern("fused").spell(match), index
    ('model.fused.weight', 3)
    """

    def __init__(self, pattern: str, *, indexed: bool = False) -> None:
        self.text, parts = pattern, _HOLE.split(one_string(pattern))
        self._fixed, self._is_index = parts[::2], [indexed and hole == "{}" for hole in parts[1::2]]
        if not pattern or sum(self._is_index) != indexed:
            raise SettingError(f"The pattern {pattern!r} must have {'one {}, for the index' if indexed else 'a key'}.")
        holes = ["(0|[1-9][0-9]*)" if is_index else "(.+?)" for is_index in self._is_index]
        body = "".join(re.escape(fixed) + hole for fixed, hole in zip(self._fixed, [*holes, ""], strict=True))
        self._regex = re.compile(rf"((?:.*?\.)??){body}(\..*|)", re.DOTALL)
        self._longest = max(self._fixed, key=len)

    def find(self, path: str) -> tuple[PathMatch, int] | None:
        """The first match in a path, and its index."""
        found = self._regex.fullmatch(path) if self._longest in path else None
        if found is None:
            return None
        above, *holes, below = found.groups()
        index = int(holes.pop(self._is_index.index(True))) if any(self._is_index) else 0
        return PathMatch(above, tuple(holes), below), index

    def spell(self, match: PathMatch, index: int = 0) -> str:
        shared = iter(match.shared)
        holes = [str(index) if is_index else next(shared) for is_index in self._is_index]
        return match.above + "".join(map(str.__add__, self._fixed, [*holes, ""])) + match.below

    def require_like(self, *others: PathPattern) -> None:
        for other in others:
            if other._is_index.count(False) != self._is_index.count(False):
                raise SettingError(f"{self.text!r} and {other.text!r} must have as many wildcards as each other.")
