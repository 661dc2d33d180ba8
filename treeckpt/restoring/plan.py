"""What a restore will do, as frozen data. `plan_restore` makes it, and `execute.py` carries it out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
import torch

from treeckpt.live.markers import Cut
from treeckpt.restoring.hints import LeafForm
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.plan import Problem


@dataclass(frozen=True, eq=False, slots=True)
class Destination:
    """An array of the result, which is not allocated yet.

    Attributes:
        like: The leaf whose kind, layout and sharding it gets.
        holders: The tensors or arrays to fill in place, which are identical views. Without any, the result is new.
        padded: Whether the reads may leave elements out, which must then be zero.
    """

    like: Any
    dtype: torch.dtype
    device: torch.device
    holders: tuple[Any, ...] = ()
    padded: bool = False


class Read(NamedTuple):
    """A source to copy from. `cut` gives the boxes of the destination that it fills, if that is not all of it."""

    source: LazyArray
    destination: Destination
    cut: Cut | None


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    """A part of the result that is known already, such as a value that is kept."""

    value: Any


@dataclass(frozen=True, eq=False, slots=True)
class LoadResult:
    """The part of the result that the load at this position returns."""

    position: int


class PlannedTree(NamedTuple):
    """A tree to build with `spec.unflatten`. A leaf is a `Destination`, a `Constant`, a `LoadResult` or a scalar."""

    leaves: list[Any]
    spec: optree.PyTreeSpec


class Load(NamedTuple):
    """A node, or the `LoadCode` of a module, that is to get a new state, once the arrays have been read."""

    path: str | None
    node: Any
    state: PlannedTree


class Comparison(NamedTuple):
    """Saved arrays that must be equal, which only reading them can show, and the problem if they are not."""

    arrays: list[LazyArray]
    problem: Problem


@dataclass(frozen=True, eq=False)
class RestorePlan:
    """One rank's restore.

    Attributes:
        destinations: The arrays to allocate or fill.
        reads: Where their values come from.
        loads: The objects to give their state, inner ones first.
        result: What `restore` returns.
        problems: How the source fails to fit this rank's template, apart from extra paths.
        comparisons: Further problems, if reading shows them.
        missing_forms: What the template wants at each missing path that is an array's or a scalar's.
        claimed: The source's paths that this rank uses.
        unclaimed: Those that it neither uses nor keeps.
        idle_globs: The globs in `keep=` that match nothing here.
        warnings: What the caller should hear if the restore goes ahead.
    """

    destinations: tuple[Destination, ...]
    reads: tuple[Read, ...]
    loads: tuple[Load, ...]
    result: PlannedTree
    problems: tuple[Problem, ...]
    comparisons: tuple[Comparison, ...]
    missing_forms: Mapping[str, LeafForm]
    claimed: frozenset[str]
    unclaimed: tuple[str, ...]
    idle_globs: tuple[str, ...]
    warnings: tuple[str, ...]
