"""Rank 0's view of all the ranks' trees, and its plan for storing them as one. These functions only compute."""

from __future__ import annotations

import datetime
import itertools
import marshal
import pickle
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treeckpt.errors import MismatchError, refuse, shown
from treeckpt.layout.box import Box, Shape, cover_fault
from treeckpt.layout.chunks import Layout, LayoutPlanner, Ranks, Shards
from treeckpt.options import Options
from treeckpt.saving.description import (
    DECLARED,
    SCALAR,
    UNDECLARED,
    ArrayForm,
    Checksums,
    Compared,
    Renumbering,
    TreeDescription,
    aligned,
    scalar_token,
    unit_of,
)
from treeckpt.saving.plan_message import KeysMessage, LayoutMessage, PathsMessage, steps_between
from treeckpt.store.manifest import ArrayRecord, Encoded, Manifest, Ref, encode_tree, folder_name
from treeckpt.tree.bits import ITEMSIZE
from treeckpt.tree.notes import CHECKSUM, DRIFTED, Notes, merged
from treeckpt.tree.paths import Entry, Route, build, by_path, path_of

_EMPTY: dict[bytes, type] = {scalar_token(kind()): kind for kind in (dict, list, tuple)}
_STEPPED = "Every rank with a shard must take part, and an optimizer has no slots where it has yet to see a gradient."
_APART = "Replicas that are meant to differ each need a path of their own, saved with Options(group=...)."


@dataclass(frozen=True)
class SavePlan:
    """Who writes what. Every rank gets this.

    Attributes:
        arrays: The arrays that are stored once for all ranks.
        numbers: For the path of each such array, its position in `arrays`.
        per_rank: For each path that is stored per rank, its position in `keys`. Its position here is its node number.
        keys: The distinct mappings from a per-rank key to the rank that writes its value.
        differing: The undeclared paths, other than buffers and DTensors, that are stored per rank.
        drifted: The paths of the DTensors whose replicas differ. Of a sharded one, `arrays` has the first replica,
            and each rank that holds other values stores its boxes as its per-rank value.
    """

    world_size: int
    arrays: list[ArrayRecord] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)
    per_rank: dict[str, int] = field(default_factory=dict)
    keys: list[dict[Any, int]] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)
    drifted: list[str] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it in the compact form of `plan_message.py`. The arrays' folders follow from their paths."""
        layouts = {layout: number for number, layout in enumerate(dict.fromkeys(one.layout for one in self.arrays))}
        kinds: dict[tuple[str, bool, int], int] = {}
        arrays = [kinds.setdefault((one.dtype, one.numpy, layouts[one.layout]), len(kinds)) for one in self.arrays]
        parts = (
            [LayoutMessage.of(layout) for layout in layouts],
            list(kinds),
            arrays,
            PathsMessage.of(self.numbers),
            steps_between(self.numbers.values()),
            [KeysMessage.of(table) for table in self.keys],
        )
        packed = zlib.compress(pickle.dumps(parts))
        return _unpickled_plan, (self.world_size, packed, self.per_rank, self.differing, self.drifted)


def _unpickled_plan(
    world_size: int, data: bytes, per_rank: dict[str, int], differing: list[str], drifted: list[str]
) -> SavePlan:
    layout_messages, kinds, arrays, paths, steps, keys = pickle.loads(zlib.decompress(data))
    layouts = [message.layout() for message in layout_messages]
    plan = SavePlan(world_size, [], {}, per_rank, [message.table() for message in keys], differing, drifted)
    for path, number in zip(paths.paths(), itertools.accumulate(steps), strict=True):
        if number == len(plan.arrays):
            dtype, numpy, layout = kinds[arrays[number]]
            _add_array(plan, path, dtype, numpy, layouts[layout])
        plan.numbers[path] = number
    return plan


class ManifestContents(NamedTuple):
    """What only rank 0 needs, for the manifest: the encoded tree, the paths of modules, and the notes."""

    tree: Any
    modules: list[str]
    notes: Notes

    def manifest(self, plan: SavePlan, attempt: str, options: Options, metadata: Any, indexes: list[str]) -> Manifest:
        return Manifest(
            attempt=attempt,
            time=datetime.datetime.now(datetime.UTC),
            compression=options.compression,
            metadata=metadata,
            tree=self.tree,
            arrays=plan.arrays,
            keys=plan.keys,
            modules=self.modules,
            notes=self.notes,
            indexes=indexes,
        )


class Cohort(NamedTuple):
    """The ranks that describe their trees alike."""

    ranks: Ranks
    description: TreeDescription
    renumbering: Renumbering


class _Claim(NamedTuple):
    """A leaf that one cohort has. `tie` is an earlier path with the same view, and a buffer has its job's size."""

    cohort: int
    ranks: Ranks
    route: Route
    form: Any
    tie: str | None
    buffer_of: int


class MergedTree:
    """The structure of all the ranks' trees together. Making it checks that the shards cover their arrays.

    Attributes:
        uneven: The paths of the units whose structure differs between ranks.
        claims: By path, each cohort that has a leaf there.
        compared: The values that ranks must send checksums of.
        replicated: The paths of the sharded arrays of which several ranks hold the same box.
    """

    def __init__(self, cohorts: Sequence[Cohort], boxes: Sequence[list[tuple[Box, ...]]]) -> None:
        self.cohorts, self._boxes = cohorts, boxes
        self._shards: dict[Hashable, Shards] = {}
        self.uneven = _uneven_units(cohorts)
        self.claims: dict[str, list[_Claim]] = {}
        for number, cohort in enumerate(cohorts):
            self._add_claims(number, cohort)
        self.compared: Compared = {}
        self.replicated: dict[Shards, list[str]] = {}
        faults = []
        for path, claims in self.claims.items():
            if any(type(claim.form) is ArrayForm and claim.form.held is not None for claim in claims):
                try:
                    if len((shards := self.shards_of(claims)).replicas) > 1:
                        self.replicated.setdefault(shards, []).append(path)
                except MismatchError as error:
                    faults.append(f"{shown(path)}: {error}")
            elif len(claims) > 1 or len(claims[0].ranks) > 1:
                self.compared[path] = None
        refuse("The ranks' shards do not make whole arrays, so nothing was saved", faults, _STEPPED)
        self.compared |= {path: number for number, paths in enumerate(self.replicated.values()) for path in paths}

    def boxes_of(self, rank: int, form: ArrayForm) -> tuple[Box, ...]:
        if form.held is not None:
            return self._boxes[rank][form.held]
        return () if 0 in form.shape else (Box.whole(form.shape),)

    def shards_of(self, claims: list[_Claim]) -> Shards:
        """Which ranks hold which box of an array. Arrays that are sharded alike get the same object."""
        if len(claims) > 1 and len(kinds := {_kind(claim.form): claim.ranks[0] for claim in claims}) > 1:
            raise MismatchError(", and ".join(f"rank {rank} has {kind}" for kind, rank in kinds.items()))
        shape: Shape = claims[0].form.shape
        key = (shape, *[(claim.cohort, claim.form.held) for claim in claims])
        if key not in self._shards:
            holders: dict[Box, list[int]] = {}
            for claim in claims:
                for rank in claim.ranks:
                    for box in self.boxes_of(rank, claim.form):
                        holders.setdefault(box, []).append(rank)
            if fault := cover_fault(shape, holders):
                raise MismatchError(_cover_message(shape, fault[0], holders))
            self._shards[key] = Shards(shape, {box: tuple(sorted(ranks)) for box, ranks in holders.items()})
        return self._shards[key]

    def _add_claims(self, number: int, cohort: Cohort) -> None:
        ranks, description, renumbering = cohort
        rows = [Entry(route, row) for row, route in enumerate(description.routes)]
        first_paths: dict[int, str] = {}
        for path, (route, row) in by_path(aligned(rows, description, renumbering, self.uneven, lambda _: None)).items():
            form, tie = UNDECLARED if row is None else description.forms[row], None
            if row is not None and (first := first_paths.setdefault(description.ties.get(row, row), path)) != path:
                tie = first
            claim = _Claim(number, ranks, route, form, tie, description.buffers.get(path, 0))
            self.claims.setdefault(path, []).append(claim)


def plan_save(
    tree: MergedTree, values: Sequence[tuple[bytes, Checksums]], options: Options, last: SavePlan | None
) -> tuple[SavePlan, ManifestContents]:
    """Decide which values are stored per rank, and who writes each block. This gives the manifest's contents too.

    `values` is what `values_of` gave on each rank. The result is the `last` plan itself if that still holds.
    """
    checksums = [own for _, own in values]
    versions = [list(map(pickle.loads, {values[rank][0] for rank in cohort.ranks})) for cohort in tree.cohorts]
    plan, leaves, faults = SavePlan(len(values)), dict[str, Any](), list[str]()
    tables: dict[Hashable, int] = {}

    def keep_per_rank(path: str, writers: dict[Any, int]) -> list[int]:
        table = plan.per_rank[path] = tables.setdefault(tuple(writers.items()), len(tables))
        if table == len(plan.keys):
            plan.keys.append(writers)
        return [len(plan.per_rank) - 1, table]

    replicas: dict[str, list[int]] = {}
    for path, unequal in _unequal_replicas(tree, checksums).items():
        if _is_one_dtensor(tree.claims[path]):
            plan.drifted.append(path)
            replicas[path] = keep_per_rank(path, {rank: rank for rank in sorted({rank for _, rank, _ in unequal})})
        else:
            first, rank, box = unequal[0]
            faults.append(f"{shown(path)}: ranks {first} and {rank} both hold {box}, with different values")
    for path, claims in tree.claims.items():
        form = claims[0].form
        if len(claims) == 1 and type(form) is ArrayForm and path not in tree.compared:
            continue
        tokens = {version.get(path) for claim in claims for version in versions[claim.cohort]}
        if len(tokens) > 1 or any(claim.form in (DECLARED, UNDECLARED) for claim in claims):
            try:
                writers = _writers_by_key(claims, path, checksums)
            except MismatchError as error:
                faults.append(f"{shown(path)}: {error}")
                continue
            buffer_of = min(claim.buffer_of for claim in claims)
            if _is_one_dtensor(claims) and not buffer_of:  # It is whole on every rank, and is stored as a buffer is.
                plan.drifted.append(path)
                buffer_of = len(values)
            elif form != DECLARED and not buffer_of:
                plan.differing.append(path)
            leaves[path] = Ref("ranks", [*keep_per_rank(path, writers), buffer_of])
        elif form == SCALAR:
            leaves[path] = _scalar(tokens.pop())
    refuse("The ranks disagree on values that they declare to be the same, so nothing was saved", faults, _APART)

    if last is not None and (last.per_rank, last.keys) == (plan.per_rank, plan.keys):
        plan = last
    else:
        planner = LayoutPlanner(options, len(values))
        for path in tree.claims:
            if path not in leaves:
                _place_array(path, tree, plan, planner)
    leaves |= {path: Ref("array", number) for path, number in plan.numbers.items()}
    leaves |= {path: Ref("replicas", [plan.numbers[path], *place]) for path, place in replicas.items()}
    try:
        encoded = encode_tree(build((claims[0].route, leaves[path]) for path, claims in tree.claims.items()))
    except MismatchError as error:
        raise MismatchError(f"The ranks' trees do not merge: {error} Wrap it in treeckpt.PerRank.") from None
    descriptions = [cohort.description for cohort in tree.cohorts]
    modules = list(dict.fromkeys(path for description in descriptions for path in description.modules))
    unsaved = sorted({pair for rank in checksums for pair in rank.unsaved.items()})
    notes = merged([*(one.notes for one in descriptions), *({path: {CHECKSUM: found}} for path, found in unsaved)])
    for path in plan.drifted:
        notes[path] = notes.get(path, {}) | {DRIFTED: tree.claims[path][0].form.layout}
    return plan, ManifestContents(encoded, modules, notes)


def _place_array(path: str, tree: MergedTree, plan: SavePlan, planner: LayoutPlanner) -> None:
    claims = tree.claims[path]
    # A rank whose shard is empty cannot tell whether it is tied.
    ties = {claim.tie for claim in claims if tree.boxes_of(claim.ranks[0], claim.form)}
    if len(ties) == 1 and (tie := ties.pop()) in plan.numbers:
        plan.numbers[path] = plan.numbers[tie]
        return
    form, shards = claims[0].form, tree.shards_of(claims)
    if path in plan.drifted:
        shards = Shards(shards.shape, {box: ranks[:1] for box, ranks in shards.holders.items()})
    _add_array(plan, path, form.dtype, form.numpy, planner.place(shards, ITEMSIZE[form.dtype], form.grain))


def _add_array(plan: SavePlan, path: str, dtype: str, numpy: bool, layout: Layout) -> None:
    number = plan.numbers[path] = len(plan.arrays)
    folder = None if layout.chunk is None else folder_name(number, path)
    plan.arrays.append(ArrayRecord(dtype, numpy, layout, folder))


def _uneven_units(cohorts: Sequence[Cohort]) -> set[str]:
    """The units whose paths differ between ranks, other than those with parts that need the other ranks' parts."""
    if len(cohorts) == 1:
        return set()
    structures: dict[str, set[frozenset[str]]] = {}
    shared: set[str] = set()
    for _, description, _ in cohorts:
        units: dict[Route, list[str]] = {route: [] for route in description.units}
        for route, form in zip(description.routes, description.forms, strict=True):
            if (unit := unit_of(route, units)) is not None:
                units[unit].append(path_of(route))
                if form == DECLARED or (isinstance(form, ArrayForm) and form.is_shard):
                    shared.add(path_of(unit))
        for unit, paths in units.items():
            structures.setdefault(path_of(unit), set()).add(frozenset(paths))
    return {path for path, found in structures.items() if len(found) > 1} - shared


def _unequal_replicas(tree: MergedTree, checksums: list[Checksums]) -> dict[str, list[tuple[int, int, Box]]]:
    """By path: the first rank that holds a box, a rank that holds other values in it, and the box."""
    found: dict[str, list[tuple[int, int, Box]]] = {}
    for number, (shards, paths) in enumerate(tree.replicated.items()):
        for box, (first, *others) in shards.holders.items():
            ours = checksums[first].shards[number, box]
            for rank in others:
                if (theirs := checksums[rank].shards[number, box]) != ours:
                    for path, one, other in zip(paths, ours.split(), theirs.split(), strict=True):
                        if one != other:
                            found.setdefault(path, []).append((first, rank, box))
    return found


def _is_one_dtensor(claims: list[_Claim]) -> bool:
    """Whether all the ranks have parts of one DTensor. Those of several meshes under one path are not replicas."""
    ranks = sum(len(claim.ranks) for claim in claims)
    return all(type(claim.form) is ArrayForm and claim.form.mesh_size >= ranks for claim in claims)


def _writers_by_key(claims: list[_Claim], path: str, checksums: list[Checksums]) -> dict[Any, int]:
    """The rank that writes each key's value, for a path that is stored per rank."""
    if len({claim.form == DECLARED for claim in claims}) > 1:
        raise MismatchError("it is a PerRank on some ranks only")
    ranks = sorted(rank for claim in claims for rank in claim.ranks)
    if claims[0].form != DECLARED:
        return {rank: rank for rank in ranks}
    writers: dict[Any, int] = {}
    for rank in ranks:
        for key, token in checksums[rank].keys[path].items():
            first = writers.setdefault(key, rank)
            if checksums[first].keys[path][key] != token:
                raise MismatchError(f"ranks {first} and {rank} both give the key {key!r}, with different values")
    return writers


def _scalar(token: bytes) -> Any:
    """Empty containers stay what they are, since they give way to another rank's full ones."""
    return _EMPTY[token]() if token in _EMPTY else Encoded(marshal.loads(token))


def _kind(form: ArrayForm | str) -> str:
    return f"{form.dtype}{list(form.shape)}" if isinstance(form, ArrayForm) else "no array"


def _cover_message(shape: Shape, index: Shape, holders: dict[Box, list[int]]) -> str:
    point = Box.at(index, (1,) * len(index))
    there = [f"{box} on rank {ranks[0]}" for box, ranks in holders.items() if box.intersect(point)]
    if there:
        return f"{' and '.join(there[:2])} overlap"
    return f"there is a gap: no rank of this save holds index {list(index)} of shape {list(shape)}"
