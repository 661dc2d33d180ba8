"""What one rank has to save, and what it tells rank 0 about that: first its structure, then its values."""

from __future__ import annotations

import io
import marshal
import pickle
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from treeckpt.errors import UnsupportedLeafError, listed
from treeckpt.layout.box import Box, Shape
from treeckpt.live.capture import Capture
from treeckpt.live.markers import Stages
from treeckpt.live.meshes import layout_of, meshes_of
from treeckpt.live.naming import GroupIdentity, number_groups
from treeckpt.live.nodes import Node
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.optimizer import OptimizerNode
from treeckpt.store.manifest import encode_tree
from treeckpt.tree.equality import checksum, fingerprint, ties_among
from treeckpt.tree.leaf import LazyArray, MeshSharding
from treeckpt.tree.notes import CHECKSUM, MESHES, NEEDS_VERSION_2, Notes, field_by_path
from treeckpt.tree.optimizer_state import WHOLE_STATE
from treeckpt.tree.paths import LABEL, ByRank, Entry, Route, by_path, entries, entry_list, items_of, join, path_of

SCALAR, DECLARED, UNDECLARED = "scalar", "declared", "undeclared"
"""The forms of leaves other than arrays. The last two are kept per rank: by `PerRank`, or because they differ."""
Renumbering = dict[tuple[str, int], int]
"""For each optimizer's path and group whose number changes once all stages' groups are merged, the new number."""
Compared = dict[str, int | None]
"""The paths that several ranks hold a copy of. A sharded one has the number of its set of like arrays."""
_WHOLE_STATE_PATH = re.compile(rf"(^|\.)state\..+\.{WHOLE_STATE}(\.|$)")


class UndeclaredByRank(ByRank):
    """A value whose structure turned out to differ between ranks."""


@dataclass(frozen=True)
class TreeToSave:
    """The part of a capture that a save needs. It refers to no live object but tensors.

    Attributes:
        leaves: The entries by path, with lazy arrays.
        units: The routes of the subtrees, such as one object's state, that must not be mixed with another rank's.
        groups: As in the capture.
        group_lists: As in the capture.
        zero_shares: The path of each `ZeroRedundancyOptimizer`, the rank whose share this is, and of how many.
        buffers: The paths of buffers. One that comes from a checkpoint has the size of the job that it was part of.
        modules: The paths of modules.
        notes: What the tree knows about its parts besides their values.
        stepped: The parameters and slots of the optimizers whose `step()` can be made to wait for a snapshot.
        require_unchanged: Raises if the values may have changed while a snapshot was copying them.
    """

    leaves: dict[str, Entry]
    units: list[Route]
    groups: dict[GroupIdentity, str]
    group_lists: dict[Route, str]
    zero_shares: set[tuple[str, int, int]]
    buffers: dict[str, int | None]
    modules: list[str]
    notes: Notes
    stepped: list[torch.Tensor]
    require_unchanged: Callable[[], None] = lambda: None

    def arrays(self) -> list[LazyArray]:
        """Every array, also within per-rank values."""
        values = [leaf for _, leaf in self.leaves.values()]
        values += [entry.value for own in values if type(own) is ByRank for entry in entry_list(own, keep_lists=True)]
        return [value for value in values if isinstance(value, LazyArray)]

    @staticmethod
    def of(capture: Capture, at: str | None = None) -> TreeToSave:
        modules = [node for node in capture.nodes_of(ModuleNode) if not _is_per_rank(node)]
        optimizers = [node for node in capture.nodes_of(OptimizerNode) if not _is_per_rank(node)]
        buffers: dict[str, int | None] = {join(node.path, name): None for node in modules for name in node.buffers}
        leaves, abstract = by_path(capture.lazy_entries(at)), []
        for path, (route, leaf) in leaves.items():
            if type(leaf) is ByRank:
                abstract += [
                    f"{path}.{below}"
                    for below, (_, value) in entries(leaf, keep_lists=True).items()
                    if _is_abstract(value)
                ]
            elif not isinstance(leaf, LazyArray):
                continue
            elif leaf.by_rank:
                # A stored buffer shows the first rank's value, and saving it again must not drop the others'.
                leaves[path] = Entry(route, ByRank({key: load() for key, load in leaf.by_rank.load.items()}))
                buffers[path] = leaf.by_rank.world_size
            elif leaf.is_abstract():
                abstract.append(path)
        for path, (route, leaf) in leaves.items():
            if type(leaf) in (list, tuple) and leaf and any(other.startswith(path + ".") for other in leaves):
                by_path([*leaves.values(), *items_of(Entry(route, leaf))])  # It refuses two leaves with one path.
        if abstract:
            raise UnsupportedLeafError(f"Meta tensors and array specs have no values to save: {listed(abstract)}.")
        notes = capture.notes()
        if meshes := meshes_of(leaf.sharding for _, leaf in leaves.values() if isinstance(leaf, LazyArray)):
            notes[""] = notes.get("", {}) | {MESHES: meshes}
        has_new_type = any(isinstance(node.value, io.BytesIO | torch.ScriptObject) for node in capture.nodes)
        if has_new_type or _needs_version_2(leaves):
            notes[""] = notes.get("", {}) | {NEEDS_VERSION_2: True}
        # The items of a list that follows the groups only make sense together with the other stages'.
        merged = {route[:depth] for route in capture.group_lists for depth in range(len(route) + 1)}
        return TreeToSave(
            leaves=leaves,
            units=[()] if type(capture.root) in (list, tuple) else [r for r in _units(capture.root) if r not in merged],
            groups=capture.groups,
            group_lists=capture.group_lists,
            zero_shares={(node.path or "", *node.zero_share) for node in optimizers if node.zero_share},
            buffers=buffers,
            modules=[node.path or "" for node in modules],
            notes=notes,
            stepped=[tensor for node in optimizers for tensor in node.changed_by_step()],
        )


def _needs_version_2(leaves: dict[str, Entry], above: str = "") -> bool:
    """Release 0.1 would give a dict in the place of a jagged tensor, or of a parameter's state that is one value."""
    for path, (_, leaf) in leaves.items():
        if type(leaf) is ByRank:
            if _needs_version_2(entries(leaf, keep_lists=True), f"{above}{path}."):
                return True
            continue
        is_jagged = type(leaf) is str and path.endswith(LABEL) and leaf.startswith('["jagged"')
        if is_jagged or (WHOLE_STATE in path and _WHOLE_STATE_PATH.search(above + path)):
            return True
    return False


class ArrayForm(NamedTuple):
    """An array without its values.

    Attributes:
        is_shard: Whether it is this rank's part of a sharded array.
        held: If this rank has less than all of it, the position of its boxes among the rank's.
        grain: For a large array, the shape of the blocks in which it is cheapest to read.
        layout: For a DTensor, its mesh's sizes and its placements.
        mesh_size: How many ranks that mesh has, or 0.
    """

    dtype: str
    shape: Shape
    numpy: bool
    is_shard: bool
    held: int | None
    grain: Shape | None
    layout: str | None
    mesh_size: int


class TreeDescription(NamedTuple):
    """A rank's tree without its values or its boxes, and so the same on most ranks. A row is one leaf.

    Attributes:
        routes: The route of each row.
        forms: The form of each row.
        ties: For each row that is the very same view as an earlier one, the first such row.
        notes: The tree's notes without the checksums, which are values.
    """

    routes: list[Route]
    forms: list[ArrayForm | str]
    ties: dict[int, int]
    buffers: dict[str, int]
    units: list[Route]
    group_lists: dict[Route, str]
    modules: list[str]
    notes: Notes


class Checksums(NamedTuple):
    """The part of a rank's values that differs from rank to rank.

    Attributes:
        shards: For each set of arrays that are sharded alike and each box, their checksums in the order of `Compared`.
        keys: For each per-rank path, the fingerprint of each key's value.
        unsaved: The checksum of each non-persistent buffer.
    """

    shards: dict[tuple[int, Box], str]
    keys: dict[str, dict[Any, str]]
    unsaved: dict[str, str]


def describe(tree: TreeToSave, world_size: int, chunk_bytes: int) -> tuple[TreeDescription, list[tuple[Box, ...]]]:
    """The description, and the distinct sets of boxes that this rank holds."""
    forms: list[ArrayForm | str] = []
    distinct: dict[Hashable, ArrayForm] = {}  # Rows that share one object for their form are pickled much faster.
    boxes: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    arrays: dict[int, LazyArray] = {}
    for row, (_, leaf) in enumerate(tree.leaves.values()):
        if not isinstance(leaf, LazyArray):
            forms.append(DECLARED if isinstance(leaf, ByRank) else SCALAR)
            continue
        arrays[row] = leaf
        held = grain = None
        if leaf.held is not None and leaf.held != (Box.whole(leaf.shape),):
            held = boxes.setdefault((leaf.shape, leaf.held), len(boxes))
        elif leaf.nbytes > chunk_bytes:
            grain = max(leaf.blocks(Box.whole(leaf.shape)), key=lambda box: box.size).shape
        layout, mesh_size = None, 0
        if leaf.held is not None and type(leaf.sharding) is MeshSharding:
            layout, mesh_size = layout_of(leaf.sharding), leaf.sharding.mesh.size()
        fields = leaf.dtype_name, leaf.shape, leaf.numpy, leaf.held is not None, held, grain, layout, mesh_size
        if fields not in distinct:
            distinct[fields] = ArrayForm(*fields)
        forms.append(distinct[fields])
    routes = [entry.route for entry in tree.leaves.values()]
    buffers = {path: size or world_size for path, size in sorted(tree.buffers.items())}
    notes = {path: note for path, note in tree.notes.items() if CHECKSUM not in note}
    ties = ties_among(arrays)
    description = TreeDescription(routes, forms, ties, buffers, tree.units, tree.group_lists, tree.modules, notes)
    return description, [held for _, held in boxes]


def scalar_token(value: Any) -> bytes:
    """A scalar or a long list in the manifest's encoding, as bytes that are equal just if the values are."""
    return marshal.dumps(encode_tree(value), 2)  # Later versions of marshal, like pickle, depend on object identity.


def values_of(leaves: Mapping[str, Entry], compared: Compared, notes: Notes) -> tuple[bytes, Checksums]:
    """The first result is a pickled dict of each scalar's token and each compared array's fingerprint, by path."""
    tokens: dict[str, str | bytes] = {}
    keys = {}
    fingerprints: dict[Hashable, str] = {}
    for path, (_, leaf) in leaves.items():
        if isinstance(leaf, ByRank):
            compare = path in compared and type(leaf) is not UndeclaredByRank
            keys[path] = {key: fingerprint(own) if compare else "" for key, own in leaf.items()}
        elif not isinstance(leaf, LazyArray):
            tokens[path] = scalar_token(leaf)
        elif path in compared and compared[path] is None:
            view = leaf.identity()
            tokens[path] = fingerprints[view] = fingerprints.get(view) or fingerprint(leaf)
    shards: dict[tuple[int, Box], list[str]] = {}
    for path, number in compared.items():
        if number is not None and path in leaves:
            array = leaves[path].value
            for box in array.local_boxes():
                shards.setdefault((number, box), []).append(checksum(array, box))
    joined = {key: " ".join(found) for key, found in shards.items()}
    return pickle.dumps(tokens), Checksums(joined, keys, field_by_path(notes, CHECKSUM))


def renumbering_of(groups: dict[GroupIdentity, str], merged: Mapping[GroupIdentity, int]) -> Renumbering:
    """How one rank's own numbering of its groups differs from that of all ranks."""
    own = number_groups([groups])
    return {(group.optimizer, own[group]): merged[group] for group in groups if own[group] != merged[group]}


def aligned(
    items: list[Entry],
    description: TreeDescription,
    renumbering: Renumbering,
    uneven: set[str],
    set_apart: Callable[[list[Entry]], Any],
) -> list[Entry]:
    """A rank's entries under paths that mean the same on all ranks.

    Groups get their merged numbers. Each unit whose structure is `uneven` between ranks becomes one entry, with what
    `set_apart` makes of the entries in it. A rank applies this to its leaves, and rank 0 to that rank's rows.
    """
    units = {route: list[Entry]() for route in description.units if path_of(route) in uneven}
    if not (units or renumbering):
        return items
    result: dict[Route, Any] = {}
    for route, value in items:
        for depth, (kind, key) in enumerate(route):
            if (optimizer := description.group_lists.get(route[:depth])) is not None:
                route = (*route[:depth], (kind, renumbering.get((optimizer, key), key)), *route[depth + 1 :])  # type: ignore[arg-type]
                break
        unit = unit_of(route, units)
        if unit is None:
            result[route] = value
        else:
            units[unit].append(Entry(route[len(unit) :], value))
            result[unit] = None  # This keeps its place in the order.
    result |= {route: set_apart(below) for route, below in units.items()}
    return [Entry(route, value) for route, value in result.items()]


def unit_of(route: Route, units: Mapping[Route, Any]) -> Route | None:
    return next((route[:depth] for depth in range(len(route) + 1) if route[:depth] in units), None)


def _units(node: Any) -> Iterator[Route]:
    """A sequence or an object's state is one unit, unless it has names that other ranks may add to."""
    if not isinstance(node, Node) or node.kind is ByRank or isinstance(node.value, Stages):
        return
    if isinstance(node, OptimizerNode):
        # Also where there are no slots: a rank that has yet to step a parameter must not get another rank's.
        yield from ((*node.route, (dict, "state"), (dict, name)) for name in node.stepped)
    elif node.kind is not dict and not _has_names(node):
        yield node.route
    else:
        for key, child in node.children.items():
            if type(child) in (list, tuple) or (
                isinstance(node, ModuleNode) and key not in node.owned and not _has_names(child)
            ):  # A long list, which another rank may have as a short one.
                yield node.route_of(key)
            elif isinstance(child, Node):
                yield from _units(child)


def _has_names(node: Any) -> bool:
    if isinstance(node, ModuleNode | OptimizerNode):
        return True
    return isinstance(node, Node) and any(map(_has_names, node.children.values()))


def _is_per_rank(node: Node) -> bool:
    return any(kind is ByRank for kind, _ in node.route)


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, LazyArray) and leaf.is_abstract()
