"""Statistics of arrays, read block by block, with sums that neither overflow nor depend on order."""

from __future__ import annotations

import decimal
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeckpt.layout.box import Box, Shape
from treeckpt.layout.chunks import fit
from treeckpt.options import Options
from treeckpt.tree.bits import Bits, numpy_dtype
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.viewed import Viewed
from treeckpt.workers import Task, run_tasks

_BINS = 40
_MOST_ROWS, _MOST_COLUMNS = 32, 48
Numbers = NDArray[Any]
Slabs = Iterator[tuple[Box, list[Bits]]]
"""Boxes with each array's bits there, so small that widening them to 64 bits takes little memory."""
_SLAB = 1 << 16
_WIDE = decimal.Context(prec=40)


@dataclass(frozen=True, repr=False)
class Stats(Viewed):
    """The statistics of one array. `leaf.stats()` makes them.

    `min`, `max`, `mean`, `norm` and `histogram` cover the finite values, and the first three are `None` where
    there is none. So is `norm`, unless the array is empty. Complex values are ordered and binned by magnitude.

    Attributes:
        count: How many values there are, finite or not.
        norm: The square root of the sum of squares.
        nan: How many values are NaN.
        inf: How many are infinite.
        histogram: The counts in equal bins from `min` to `max`. It is `None` in a whole checkpoint's statistics.

    >>> import torch, treeckpt
    >>> stats = treeckpt.transforms.cast(torch.tensor([3.0, 4.0, torch.inf]), torch.half).stats()
    >>> stats.count, stats.min, stats.max, stats.mean, stats.norm, stats.inf, stats.finite
    (3, 3.0, 4.0, 3.5, 5.0, 1, False)
    """

    _array: str
    """The dtype and shape."""
    count: int
    min: float | None
    max: float | None
    mean: float | complex | None
    norm: float | None
    nan: int
    inf: int
    histogram: tuple[int, ...] | None = None
    _heat: Numbers | None = field(default=None, compare=False)
    """The largest magnitude in each cell of a coarse grid, which is NaN or Inf if the cell holds one.

    Rows follow the first dimension that is longer than 1, and columns the rest, flattened.
    """
    _paths: tuple[str, ...] = field(default=(), compare=False)
    """Those of the array, if it is a leaf of a checkpoint."""

    @property
    def finite(self) -> bool:
        """Whether no value is NaN or Inf."""
        return not (self.nan or self.inf)


class TreeStats(Viewed, dict[str, Stats]):
    """The statistics of several arrays, by path. `Checkpoint.stats` makes them, and has an example."""

    @property
    def nonfinite(self) -> list[str]:
        """The paths of the arrays that hold NaN or Inf, in the tree's order."""
        return [path for path, stats in self.items() if not stats.finite]


def tree_stats(leaves: Mapping[str, Any], options: Options) -> TreeStats:
    """Read each array among the leaves once. A buffer's values on the other ranks are listed as `path@rank`."""
    arrays: dict[str, LazyArray] = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, LazyArray):
            others = sorted(leaf.by_rank.load.items())[1:] if leaf.by_rank else []
            arrays |= {path: leaf} | {f"{path}@{rank}": load() for rank, load in others}
    sums = {array.identity(): _RunningSums(array) for array in arrays.values()}
    tasks = (task for each in sums.values() for task in block_tasks([each.array], each.add))
    run_tasks(tasks, options, label="Reading")
    return TreeStats({path: sums[array.identity()].stats() for path, array in arrays.items()})


def array_stats(array: LazyArray, options: Options) -> Stats:
    """Read an array twice, since the bins of its histogram depend on its range."""
    sums = _RunningSums(array)
    run_tasks(block_tasks([array], sums.add), options, label="Reading")
    stats = sums.stats()
    if not stats.count:
        return stats
    pictures = _HistogramAndHeatMap(array, stats)
    run_tasks(block_tasks([array], pictures.add), options, label="Drawing")
    return replace(stats, histogram=tuple(pictures.bins.tolist()), _heat=pictures.heat)


def _finite(values: Numbers) -> Numbers:
    mask = np.isfinite(values)
    return values if mask.all() else values[mask]


def _ordered(values: Numbers) -> Numbers:
    return np.abs(values) if values.dtype.kind == "c" else values


class _RunningSums:
    def __init__(self, array: LazyArray) -> None:
        self.array = array
        self._lock = threading.Lock()
        self._finite = self._nan = 0
        self._real = self._imaginary = self._squares = Fraction(0)
        self._ends: list[Any] = []

    def add(self, slabs: Slabs) -> None:
        for _, (bits,) in slabs:
            values = numbers(bits, self.array.dtype_name)
            finite = _finite(values)
            nan = int(np.isnan(values).sum()) if finite.size < values.size else 0
            real, imaginary = total(finite.real), total(finite.imag) if finite.dtype.kind == "c" else 0
            squared, ordered = squares(finite), _ordered(finite)
            ends = [ordered.min().item(), ordered.max().item()] if finite.size else []
            with self._lock:
                self._finite += finite.size
                self._nan += nan
                self._real += real
                self._imaginary += imaginary
                self._squares += squared
                ends = sorted(self._ends + ends)
                self._ends = ends[:1] + ends[-1:]

    def stats(self) -> Stats:
        array, finite = self.array, self._finite
        count = math.prod(array.shape) * per_element(array.dtype_name)
        low, high = self._ends or (None, None)
        mean: float | complex | None = float(self._real / finite) if finite else None
        if mean is not None and "complex" in array.dtype_name:
            mean = complex(mean, float(self._imaginary / finite))
        inf = count - finite - self._nan
        norm = root(self._squares) if finite or not count else None
        return Stats(described(array), count, low, high, mean, norm, self._nan, inf, _paths=array.paths)


class _HistogramAndHeatMap:
    def __init__(self, array: LazyArray, stats: Stats) -> None:
        self._array, self._low, self._high = array, stats.min, stats.max
        long = [dim for dim, size in enumerate(array.shape) if size > 1]
        self._cut = long[0] + 1 if len(long) > 1 else 0
        rows, columns = math.prod(array.shape[: self._cut]), math.prod(array.shape[self._cut :])
        self.heat = np.zeros((min(rows, _MOST_ROWS), min(columns, _MOST_COLUMNS)))
        self.bins = np.zeros(_BINS, np.int64)
        self._lock = threading.Lock()

    def add(self, slabs: Slabs) -> None:
        for box, (bits,) in slabs:
            self._draw(box, numbers(bits, self._array.dtype_name))

    def _draw(self, box: Box, values: Numbers) -> None:
        (height, width), heat = self.heat.shape, np.zeros(self.heat.size)
        rows = _cells(self._array.shape, box, slice(self._cut), height)
        columns = _cells(self._array.shape, box, slice(self._cut, None), width)
        cells = np.add.outer(rows * width, columns).reshape(-1).repeat(values.size // box.size)
        counts = self._binned(_ordered(_finite(values)))
        with np.errstate(invalid="ignore"):
            np.maximum.at(heat, cells, np.abs(values if values.dtype.kind in "cf" else values.astype(np.float64)))
            with self._lock:
                self.bins += counts
                np.maximum(self.heat, heat.reshape(height, width), out=self.heat)

    def _binned(self, values: Numbers) -> Numbers:
        ends = np.array([self._low or 0, self._high or 0], values.dtype)
        if np.isinf(difference(ends[1:], ends[:1])):  # The range of float64 is wider than its largest value.
            values, ends = values / 2, ends / 2
        share = difference(values, ends[:1]) / (difference(ends[1:], ends[:1]).item() or 1)
        return np.bincount(np.fmin(share * _BINS, _BINS - 1).astype(np.int64), minlength=_BINS)


def _cells(shape: Shape, box: Box, dims: slice, count: int) -> Numbers:
    """Flatten some dimensions and cut them into `count` equal cells. This is the cell of each index in the box."""
    flat = np.zeros(1, np.int64)
    for size, start, stop in zip(shape[dims], box.start[dims], box.stop[dims], strict=True):
        flat = np.add.outer(flat * size, np.arange(start, stop)).reshape(-1)
    return flat * count // math.prod(shape[dims])


def block_tasks(arrays: Sequence[LazyArray], visit: Callable[[Slabs], None]) -> Iterator[Task]:
    """A task for each block of some arrays of one shape. The block is read when `visit` asks for its first slab."""

    def slabs(block: Box) -> Slabs:
        parts = [array.bits(block) for array in arrays]
        for slab in Box.whole(block.shape).tiles(fit(block.shape, 1, _SLAB)):
            yield slab.shift(block.start), [part[slab.slices] for part in parts]

    # Any box of an array in memory is cheap, so another array's blocks are the ones to follow.
    lead = min(arrays, key=lambda array: bool(array.storages()))
    if not lead.nbytes:
        return
    for block in lead.blocks(Box.whole(lead.shape)):
        nbytes = block.size * sum(array.itemsize for array in arrays)
        waits = any(array.waits_for_server() for array in arrays)
        yield Task(nbytes, partial(lambda box: visit(slabs(box)), block), waits)


def per_element(dtype: str) -> int:
    """How many numbers one element holds."""
    return 2 if dtype == "float4_e2m1fn_x2" else 1


def numbers(bits: Bits, dtype: str) -> Numbers:
    """The exact values in row-major order, as a flat array of int64, uint64, float64 or complex128.

    The dtypes to which torch gives no arithmetic, such as `uint4` and `bits8`, count as the integers that store them.
    """
    flat = np.ascontiguousarray(bits).reshape(-1)
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN sets this flag.
        if dtype == "float4_e2m1fn_x2":
            flat, dtype = np.stack([flat & 15, flat >> 4], axis=1).reshape(-1), "float4_e2m1fn"
        if "complex" in dtype:
            part = numpy_dtype("bfloat16" if dtype == "bcomplex32" else f"float{4 * flat.itemsize}")
            return flat.view(part).astype(np.float64).view(np.complex128)
        if "float" in dtype:
            return flat.view(numpy_dtype(dtype)).astype(np.float64)
    if dtype.startswith("int"):
        return flat.view(f"i{flat.itemsize}").astype(np.int64)
    return (flat != 0 if dtype == "bool" else flat).astype(np.uint64)


def difference(after: Numbers, before: Numbers) -> Numbers:
    """`after - before` in floating point, also for neighbouring integers that float64 cannot tell apart."""
    (high, low), (old_high, old_low) = _halves(after), _halves(before)
    with np.errstate(invalid="ignore", over="ignore"):
        result: Numbers = (high - old_high) + (low - old_low)
    return result


def total(values: Numbers) -> Fraction:
    """The sum of a slab of finite, real values. It is exact for integers."""
    if values.dtype.kind in "iu":
        return Fraction((int((values >> 32).sum()) << 32) + int((values & 0xFFFFFFFF).sum()))
    scaled, scale = _scaled(values)
    return Fraction(float(scaled.sum())) * scale


def squares(values: Numbers) -> Fraction:
    """The sum of the squared magnitudes of a slab of finite values."""
    scaled, scale = _scaled(values.view(np.float64) if values.dtype.kind in "cf" else values.astype(np.float64))
    return Fraction(float(np.square(scaled).sum())) * scale**2


def root(value: Fraction) -> float:
    """The square root of a number that may lie beyond the range of floats."""
    return float(_WIDE.sqrt(_WIDE.divide(value.numerator, value.denominator)))


def _halves(values: Numbers) -> tuple[Numbers, Any]:
    """Two parts that add up to the values, each exact in floating point."""
    if values.dtype.kind not in "iu":
        return values, 0.0
    low = values & 0x7FF
    return (values - low).astype(np.float64), low.astype(np.float64)


def _scaled(values: Numbers) -> tuple[Numbers, Fraction]:
    """Values whose squares stay in range, and the power of two that they were divided by."""
    exponent = math.frexp(max(values.max(initial=0), -values.min(initial=0)))[1]
    return (values, Fraction(1)) if abs(exponent) < 300 else (np.ldexp(values, -exponent), Fraction(2) ** exponent)
