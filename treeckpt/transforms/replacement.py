"""Replaces some leaves of a tree by others, so that their ties and their optimizer slots follow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import MismatchError, listed, refuse, shown, warn
from treeckpt.live.arrays import lazy_leaves
from treeckpt.transforms.derived import AliasArray, MappedArray
from treeckpt.transforms.leaves import (
    Leaves,
    arrays_in,
    arrays_of,
    is_dict_of_parts,
    leaves_of,
    noting,
    rerouted,
    shape_of,
    with_replaced,
)
from treeckpt.transforms.optimizers import (
    NewMember,
    NewMembers,
    absent_members,
    for_any_owner,
    member_entries,
    non_members,
    optimizers_of,
)
from treeckpt.tree.equality import fingerprint, known_equal
from treeckpt.tree.globs import Matchers, require_matches
from treeckpt.tree.leaf import ArraySpec, LazyArray, RankValues
from treeckpt.tree.memory import NumpyArray, TensorArray
from treeckpt.tree.optimizer_state import OptimizerState
from treeckpt.tree.paths import Entry, path_of
from treeckpt.tree.slot_shapes import is_elementwise

FindChanges = Callable[[Leaves], Iterable["LeafChange"]]
Make = Callable[..., Sequence[LazyArray]]
"""Takes the arrays of one operation and gives its results. Each is a new object, or an input that stays as it is."""


class LeafChange(NamedTuple):
    """The leaves at `results` take the place of those at `sources`."""

    sources: tuple[str, ...]
    results: tuple[str, ...]
    make: Make
    make_slots: Make | None = None
    """What to do with slots, if not the same."""


def replace_leaves(name: str, tree: Any, patterns: Matchers, plan: FindChanges, *, moves_elements: bool = True) -> Any:
    """Make the changes that `plan` finds. It sees an optimizer's slots only where their parameter stays as it is."""
    leaves, cache, faults = leaves_of(tree), TransformCache(), list[str]()
    optimizers = optimizers_of(leaves)
    slots = {path: leaves[path] for optimizer in optimizers for path in optimizer.slot_paths}
    absent = _stand_ins(optimizers, leaves)
    groups = tuple(optimizer.groups_prefix for optimizer in optimizers)
    visible = {path: e for path, e in leaves.items() if path not in slots and not path.startswith(groups)} | absent
    require_matches(patterns, visible | slots)

    changes = list(plan(visible))
    replaced: dict[str, list[Entry]] = {}
    for optimizer, owners in optimizers.items():
        with noting(faults, f"the optimizer at {optimizer}"):
            transformer = _SlotTransformer(optimizer, owners, leaves, visible, cache, moves_elements)
            changed = transformer.new_members(changes, faults)
            replaced |= member_entries(optimizer, leaves, changed)
            followed = {path for name in changed for path in optimizer.slots[name].values()}
            slots = {path: entry for path, entry in slots.items() if path not in followed}
    if not faults:
        changes += plan(slots)
        if not changes:
            raise MismatchError(f"{name} finds no array at {listed(map(repr, patterns))}.")

    for change in changes:
        if change.sources[0] in absent:
            continue
        with noting(faults, listed(change.sources)):
            sources = [leaves[path] for path in change.sources]
            made = zip(change.results, cache.results(change.make, sources, len(change.results)), strict=True)
            replaced |= {path: [] for path in change.sources}
            replaced[change.sources[0]] = [Entry(rerouted(sources[0].route, path), value) for path, value in made]
    refuse(f"Cannot {name}", faults)
    return with_replaced(leaves, replaced)


class TransformCache:
    """Applies the operations of one transform. Tied inputs give the very same results."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Sequence[LazyArray], Sequence[LazyArray]]] = {}

    def apply(self, make: Make, arrays: Sequence[LazyArray]) -> Sequence[LazyArray]:
        key = (make, *(array.identity() for array in arrays))
        if key not in self._made:
            results = make(*arrays)
            _carry_rank_values(make, arrays, results)
            self._made[key] = arrays, results  # An identity may be an address, so the inputs are kept alive.
        return self._made[key][1]

    def results(self, make: Make, sources: list[Entry], count: int) -> list[Any]:
        """The `count` values that `make` gives for some entries. Values other than arrays are copied."""
        arrays = arrays_of(sources)
        if not arrays:
            return self.copies(sources, count)
        return [sources[0].value if made is arrays[0] else made for made in self.apply(make, arrays)]

    def copies(self, sources: list[Entry], count: int) -> list[Any]:
        """The one value that some counters or scalars have, `count` times."""
        if len(sources) == count == 1:
            return [sources[0].value]
        values = [lazy_leaves(value, route) for route, value in sources]
        if all(isinstance(value, LazyArray) for value in values):
            return list(self.apply(partial(_agreed, listed(path_of(route) for route, _ in sources), count), values))
        if any(isinstance(value, LazyArray) for value in values) or len(set(map(fingerprint, values))) > 1:
            raise MismatchError(f"the values differ: {listed(map(repr, values))}")
        return [sources[0].value] * count


def _agreed(where: str, count: int, *arrays: LazyArray) -> list[LazyArray]:
    """Copies of equal arrays. Those that cannot be compared without a read are compared when they are read."""
    first, differ = arrays[0], f"the values of {where} differ"
    same = [known_equal(first, other) for other in arrays[1:]]
    if None in same and any(array.is_abstract() for array in arrays):
        same = [known is not False for known in same]
    elif None in same and all(isinstance(array, TensorArray | NumpyArray) for array in arrays):
        same = [len(set(map(fingerprint, arrays))) == 1]
    if False in same:
        raise MismatchError(differ)

    def checked(one: Any, *others: Any) -> Any:
        if not all(map(one.equal, others)):
            raise MismatchError(f"Cannot join optimizer counters: {differ}.")
        return one

    source = MappedArray(checked, arrays, first.dtype) if None in same else first
    # Tied counters would be restored as one tensor, which each parameter's step would then advance.
    return [AliasArray(source, object()) for _ in range(count)]


def _carry_rank_values(make: Make, arrays: Sequence[LazyArray], results: Sequence[LazyArray]) -> None:
    """Treat each rank's value of a buffer as the first rank's has been."""
    known = [array.by_rank for array in arrays if array.by_rank]
    if not known or len({values.world_size for values in known}) > 1:
        return

    def load(rank: int, number: int) -> LazyArray:
        return make(*(array.by_rank.load[rank]() if array.by_rank else array for array in arrays))[number]

    ranks = [rank for rank in known[0].load if all(rank in values.load for values in known)]
    for number, result in enumerate(results):
        if not any(result is array for array in arrays):
            result.by_rank = RankValues(known[0].world_size, {rank: partial(load, rank, number) for rank in ranks})


def _stand_ins(optimizers: dict[OptimizerState, list[str]], leaves: Leaves) -> Leaves:
    """For each member whose parameter is not in the tree, something of its shape for the patterns to match."""
    found = {}
    for optimizer, owners in optimizers.items():
        for name in absent_members(optimizer, owners):
            paths = (path for slot, path in optimizer.slots[name].items() if slot not in optimizer.counters)
            slots = list(arrays_in(leaves, paths).values())
            shape = tuple(map(max, zip(*(array.shape for array in slots if array.ndim), strict=False)))
            found[optimizer.state_prefix + name] = Entry((), ArraySpec(shape, slots[0].dtype) if slots else True)
    return found


@dataclass
class _SlotTransformer:
    """Does to an optimizer's slots what a transform does to their parameters."""

    optimizer: OptimizerState
    owners: list[str]
    leaves: Leaves
    parameters: Leaves
    """The leaves that the changes are about, stand-ins included."""
    cache: TransformCache
    moves_elements: bool

    def new_members(self, changes: list[LeafChange], faults: list[str]) -> NewMembers:
        """What becomes of each member that changes. Where several become one, it takes the place of the first."""
        optimizer = self.optimizer
        if optimizer.by_index:
            # Shapes do not tell whose slots they are: a factored or quantized slot does not have its parameter's.
            slots = (self.leaves[path] for path in optimizer.slot_paths)
            if self.moves_elements and any(shape_of(slot) or is_dict_of_parts(slot.value) for slot in slots):
                raise MismatchError(
                    "it keeps its slots by index, so they cannot follow. Drop the optimizer, or restore it into a "
                    "live one first. If it steps none of these arrays, transform the module alone"
                )
            return {}
        changed: NewMembers = {}
        for change in for_any_owner(optimizer, self.owners, partial(self._own, changes)):
            changed |= {name: [] for name in change.sources}
            with noting(faults, listed(map(self._path_of, change.sources))):
                changed[change.sources[0]] = self._follow(change)
        if self.moves_elements:
            if changed and any("func_evals" in slots for slots in optimizer.slots.values()):
                raise MismatchError("LBFGS keeps one vector for all parameters, which cannot follow. Drop its state")
            self._warn_of_ties(changes, changed)
        return changed

    def _path_of(self, name: str) -> str:
        """Where a member's parameter is, or else its stand-in."""
        starts = self.optimizer.state_prefix, *self.owners
        return next(start + name for start in starts if start + name in self.parameters)

    def _own(self, changes: list[LeafChange], owner: str) -> list[LeafChange]:
        """The changes to its members, in terms of their names."""
        optimizer, found = self.optimizer, []
        for change in changes:
            start = optimizer.state_prefix if change.sources[0].startswith(optimizer.state_prefix) else owner
            names = {path: path[len(start) :] for path in (*change.sources, *change.results) if path.startswith(start)}
            others = [path for path in change.sources if names.get(path) not in optimizer.members]
            if len(others) == len(change.sources):
                continue
            if others:
                raise MismatchError(f"it steps only some of {listed(change.sources)}, and not {listed(others)}")
            if outside := [path for path in change.results if path not in names]:
                raise MismatchError(
                    f"{listed(outside)} lies outside its module, {shown(start[:-1])}. Move it with rename"
                )
            sources, results = (tuple(names[path] for path in paths) for paths in (change.sources, change.results))
            found.append(change._replace(sources=sources, results=results))
        return sorted(found, key=lambda change: change.sources)

    def _follow(self, change: LeafChange) -> list[NewMember]:
        optimizer = self.optimizer
        groups = dict.fromkeys(optimizer.groups_prefix + optimizer.members[name].groups[0] for name in change.sources)
        if len(groups) > 1:
            raise MismatchError(f"they are in different groups, {listed(groups)}")
        paths = [optimizer.slots[name] for name in change.sources]
        if any(own.keys() != paths[0].keys() for own in paths):
            have = (f"{name} has {list(optimizer.slots[name])}" for name in change.sources)
            raise MismatchError(f"their optimizer slots are not the same ones: {listed(have)}. Drop the slots first")
        members = [NewMember(name, {}) for name in change.results]
        for slot, path in paths[0].items():
            try:
                values = self._slot(slot, [self.leaves[own[slot]] for own in paths], change)
            except MismatchError as error:
                raise MismatchError(f"{shown(path)} cannot follow: {error}. Drop the slots first") from None
            for member, value in zip(members, values, strict=True):
                member.slots[slot] = value
        return members

    def _slot(self, slot: str, sources: list[Entry], change: LeafChange) -> list[Any]:
        """The value of one slot for each result."""
        ours = list(map(shape_of, sources))
        theirs = [shape_of(self.parameters[self._path_of(name)]) for name in change.sources]
        if all(is_elementwise(slot, *shapes, self.optimizer.counters) for shapes in zip(ours, theirs, strict=True)):
            return self.cache.results(change.make_slots or change.make, sources, len(change.results))
        if self.moves_elements and arrays_of(sources) and any(ours):
            raise MismatchError(f"it has the shape {ours[0]}, and its parameter {theirs[0]}")
        return self.cache.copies(sources, len(change.results))

    def _warn_of_ties(self, changes: list[LeafChange], changed: NewMembers) -> None:
        """Without its first name, the later name of a tie looks like a buffer shaped like an absent member's slots."""
        optimizer = self.optimizer
        absent = [name for name in absent_members(optimizer, self.owners) if name not in changed]
        shapes = {shape_of(self.parameters[optimizer.state_prefix + name]): name for name in absent}
        if not any(shapes):
            return
        sources = {path: self.parameters[path] for change in changes for path in change.sources}
        for owner in self.owners:
            for name, array in non_members(optimizer, owner, sources).items():
                if array.shape and array.shape in shapes:
                    warn(
                        f"The optimizer at {optimizer} has slots for {shown(shapes[array.shape])}, which is not in "
                        f"the tree, and they do not follow {shown(owner + name)}, which has their shape. If the two "
                        "were tied, rename the slots first. If not, drop them."
                    )
                    return
