"""What differs between two trees, and by how much."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from treeckpt.errors import UnsupportedLeafError, listed
from treeckpt.inspection.roles import optimizer_state_paths
from treeckpt.options import Options
from treeckpt.tree.bits import Bits, carrier
from treeckpt.tree.equality import fingerprint, known_equal
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.memory import NumpyArray
from treeckpt.tree.optimizer_state import in_treeckpt_form
from treeckpt.tree.paths import by_bare_name
from treeckpt.tree.stats import Slabs, block_tasks, difference, numbers, per_element, root, squares
from treeckpt.tree.viewed import Viewed
from treeckpt.workers import Task, run_tasks

Leaves = Mapping[str, Any]


@dataclass(frozen=True)
class Change:
    """How a leaf differs. The figures are `None` where the two sides cannot be subtracted.

    Attributes:
        kind: `"value"`, `"dtype"`, `"shape"`, `"type"`, or `"ranks"` for a buffer that other ranks saved.
        before: The leaf of the first tree. An array is lazy.
        after: The leaf of the second.
        max_abs: The largest `|after - before|`. It is Inf if an element became, or ceased to be, NaN or Inf.
        relative: `norm(after - before) / norm(before)`.
        differing: How many elements differ: in their bits, or in their values where the dtypes differ.
        nonfinite: How many elements became, or ceased to be, NaN or Inf.
        rank: For a buffer that differed between ranks, the rank on which it changed most.

    >>> import treeckpt
    >>> treeckpt.diff({"step": 4}, {"step": 6}).changed["step"]
    Change(kind='value', before=4, after=6, max_abs=2.0, relative=0.5, differing=1, nonfinite=0, rank=None)
    """

    kind: str
    before: Any
    after: Any
    max_abs: float | None = None
    relative: float | None = None
    differing: int | None = None
    nonfinite: int = 0
    rank: int | None = None


def severity(change: Change) -> tuple[float, float]:
    """A sort key, which is highest for changes that have no figure or an infinite one."""
    return (math.inf, math.inf) if change.relative is None else (change.relative, change.max_abs or 0)


def _comparisons(before: Any, after: Any) -> list[LeafComparison]:
    """The comparisons that are open or have failed. A buffer that differed between ranks has one for each rank."""
    ours, theirs = _loaders(before), _loaders(after)
    if ours and theirs and ours.keys() != theirs.keys():
        return [LeafComparison(Change("ranks", before, after), differs=True)]
    comparisons = []
    for rank in ours or theirs or [None]:
        old, new = ours[rank]() if ours else before, theirs[rank]() if theirs else after
        kind = _kind(old, new)
        equal = _equal_unread(old, new) if kind == "value" else False
        if not equal:
            comparisons.append(LeafComparison(Change(kind, old, new, rank=rank), differs=equal is False))
    return comparisons


class LeafComparison:
    """Two leaves that are known to differ, or that only reading can tell apart."""

    def __init__(self, change: Change, *, differs: bool) -> None:
        self._change, self.differs, self._arrays = change, differs, _subtractable(change)
        self._lock = threading.Lock()
        self._largest, self._differing, self._nonfinite = 0.0, 0, 0
        self._moved = self._base = Fraction(0)

    def probes(self) -> Iterable[Task]:
        """The tasks that settle `differs`."""
        return block_tasks(self._arrays, self._probe) if self._arrays and not self.differs else ()

    def measures(self) -> Iterable[Task]:
        """The tasks that find the figures of `change`."""
        return block_tasks(self._arrays, self._measure) if self._arrays and self.differs else ()

    def change(self) -> Change:
        if not self._arrays:
            return self._change
        if self._base and math.isfinite(self._largest):
            relative = root(self._moved / self._base)
        else:
            relative = math.inf if self._largest else 0.0
        return replace(
            self._change, max_abs=self._largest, relative=relative, differing=self._differing, nonfinite=self._nonfinite
        )

    def _probe(self, slabs: Slabs) -> None:
        if not self.differs and any(_unlike(*bits).any() for _, bits in slabs):
            self.differs = True

    def _measure(self, slabs: Slabs) -> None:
        dtypes = [array.dtype_name for array in self._arrays]
        for _, bits in slabs:
            old, new = map(numbers, bits, dtypes)
            step = difference(new, old)
            finite, nonfinite = np.isfinite(step), 0
            if not finite.all():
                with np.errstate(invalid="ignore"):  # Comparing a signalling NaN sets this flag.
                    alike = (old == new) | (np.isnan(old) & np.isnan(new))
                nonfinite = int((~alike & ~(np.isfinite(old) & np.isfinite(new))).sum())
                step, old = np.where(finite, step, np.where(alike, 0, np.inf)), old[np.isfinite(old)]
            differing = np.count_nonzero(_unlike(*bits) if dtypes[0] == dtypes[1] else step)
            largest = float(np.abs(step).max())
            moved, base = squares(step) if math.isfinite(largest) else 0, squares(old)
            with self._lock:
                self._largest = max(self._largest, largest)
                self._differing += int(differing)
                self._nonfinite += nonfinite
                self._moved += moved
                self._base += base


def _loaders(leaf: Any) -> Mapping[Any, Callable[[], Any]]:
    return leaf.by_rank.load if isinstance(leaf, LazyArray) and leaf.by_rank else {}


def _equal_unread(before: Any, after: Any) -> bool | None:
    return known_equal(before, after) if isinstance(before, LazyArray) else fingerprint(before) == fingerprint(after)


def _kind(before: Any, after: Any) -> str:
    if not (isinstance(before, LazyArray) and isinstance(after, LazyArray)):
        return "value" if type(before) is type(after) else "type"
    return "shape" if before.shape != after.shape else "dtype" if before.dtype_name != after.dtype_name else "value"


def _subtractable(change: Change) -> list[LazyArray]:
    """Both leaves as arrays, if they have the same number of numbers in the same places."""
    old, new = _as_array(change.before), _as_array(change.after)
    if change.kind == "ranks" or old is None or new is None or old.shape != new.shape:
        return []
    return [old, new] if per_element(old.dtype_name) == per_element(new.dtype_name) else []


def _as_array(leaf: Any) -> LazyArray | None:
    if isinstance(leaf, float | complex | np.generic) or (isinstance(leaf, int) and -(2**63) <= leaf < 2**64):
        return NumpyArray(np.asarray(leaf))
    return leaf if isinstance(leaf, LazyArray) else None


def _unlike(old: Bits, new: Bits) -> Bits:
    """Which elements differ in their bits."""
    if old.dtype == carrier("complex128"):  # The one carrier that is no integer, and so takes -0.0 for 0.0.
        old, new = (np.ascontiguousarray(bits).reshape(-1, 1).view(np.uint64) for bits in (old, new))
        return np.asarray((old != new).any(axis=1))
    return np.asarray(old != new)


@dataclass(frozen=True, repr=False)
class Diff(Viewed):
    """What `treeckpt.diff(a, b)` found. It is true if anything differs.

    Attributes:
        added: The leaves that only `b` has, by path.
        removed: The leaves that only `a` has.
        changed: A `Change` for each path whose leaves differ.

    >>> import treeckpt
    >>> print(treeckpt.diff({"lr": 0.5, "best": None}, {"lr": 0.25, "step": 1}))
    a and b differ: 1 changed, 1 added, 1 removed, 0 unchanged.
               path  max abs  relative  detail
      added    step                     1
      removed  best                     None
      changed  lr       0.25       0.5  0.5 -> 0.25
    """

    added: dict[str, Any]
    removed: dict[str, Any]
    changed: dict[str, Change]
    _unchanged: int
    _names: tuple[str, str]
    _optimizer_paths: Collection[str] = ()
    """The paths of what optimizers keep for each parameter, which the view sets apart."""

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def compare(before: Leaves, after: Leaves, names: tuple[str, str], options: Options) -> Diff:
    """Compare the leaves of two trees. Only what digests leave open is read."""
    shared = {path: (leaf, after[path]) for path, leaf in before.items() if path in after}
    if abstract := [path for path, both in shared.items() if any(map(_is_abstract, both))]:
        raise UnsupportedLeafError(
            f"Meta tensors and array specs have no values to compare: {listed(abstract)}. "
            "treeckpt.plan compares shapes and dtypes."
        )
    comparisons = {path: _comparisons(*both) for path, both in shared.items()}
    every = [comparison for group in comparisons.values() for comparison in group]
    # Comparing bits is several times faster than measuring, so it comes first.
    run_tasks((task for comparison in every for task in comparison.probes()), options, label="Comparing")
    run_tasks((task for comparison in every for task in comparison.measures()), options, label="Measuring")
    changes = {path: [one.change() for one in group if one.differs] for path, group in comparisons.items()}
    changed = {path: max(found, key=severity) for path, found in changes.items() if found}
    added = {path: leaf for path, leaf in after.items() if path not in before}
    removed = {path: leaf for path, leaf in before.items() if path not in after}
    slots = optimizer_state_paths({**before, **after}) if added or removed or changed else ()
    return Diff(added, removed, changed, len(shared) - len(changed), names, slots)


def aligned(before: Leaves, after: Leaves, *, typed: bool) -> tuple[Leaves, Leaves]:
    """Both sides' leaves, under one path wherever they spell it differently.

    `typed` says that both sides were made from modules, whose names hold no wrapper's.
    """
    if before.keys() == after.keys():
        return before, after

    def unwrapped(before: Leaves, after: Leaves) -> tuple[Leaves, Leaves]:
        ours, theirs = ({}, {}) if typed else (by_bare_name(before), by_bare_name(after))
        names = {theirs[key]: ours[key] for key in ours.keys() & theirs.keys()}
        return before, {names.get(path, path): leaf for path, leaf in after.items()}

    spellings = unwrapped(before, after), unwrapped(in_treeckpt_form(before), in_treeckpt_form(after))
    return min(spellings, key=lambda sides: len(sides[0].keys() ^ sides[1].keys()))


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, LazyArray) and leaf.is_abstract()
