"""The one walk over a live tree. Every verb reads its result, the `Capture`.

The walk puts a node in the place of each container and object. optree then flattens the nodes into leaves and routes
for a save, and rebuilds a restore's result from them.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import optree
from torch import nn
from torch.optim import Optimizer

from treeckpt.errors import MismatchError, UnsupportedLeafError, located, shown
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.adapters.base import Adapter, LooseTensor
from treeckpt.live.arrays import ARRAY_TYPES, PLAIN_TYPES, detached, is_builtin, is_composite, lazy_array
from treeckpt.live.markers import Mark, PerRank, Stages
from treeckpt.live.naming import GroupIdentity, namings_of, number_groups
from treeckpt.live.nodes import Node
from treeckpt.live.nodes.composite import CompositeNode, decompose
from treeckpt.live.nodes.containers import CompoundNode, PerRankNode, container_node
from treeckpt.live.nodes.module import ModuleNode, module_node
from treeckpt.live.nodes.objects import STATE, ObjectNode, RegisteredNode, object_node, registered_node, registration_of
from treeckpt.live.nodes.optimizer import OptimizerNode, optimizer_node, optimizer_of, per_group_lists
from treeckpt.live.shards import leaves_by_name
from treeckpt.live.state_notes import object_notes, optimizer_notes
from treeckpt.live.trainable import TrainablePart, trainable_node
from treeckpt.tree.bits import digest
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.equality import fingerprint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import Notes, merged
from treeckpt.tree.paths import (
    MAX_DEPTH,
    NAMESPACE,
    ByRank,
    Entry,
    OwnRank,
    Route,
    build,
    by_path,
    is_long_list,
    is_under,
    loaded_tree,
    path_of,
    pruned,
    with_ranks_gathered,
)
from treeckpt.tree.scalars import is_key, is_scalar
from treeckpt.workers import uncollected

NodeType = TypeVar("NodeType", bound=Node)
_HOLD_STATE = (ObjectNode, RegisteredNode, ModuleNode, OptimizerNode, CompositeNode)


@dataclass(frozen=True, eq=False)
class Capture:
    """One rank's tree as nodes. Its leaves are the tree's own arrays and scalars: nothing is copied.

    Attributes:
        top: A node whose only child is the tree.
        nodes: Every node, in the order of the tree.
        loose: The arrays outside modules and optimizers.
        unsupported: What cannot be saved, by path. It is an error only where it is wanted, since `at=` may skip it.
        open_paths: In a template, the paths that take every rank's values: those of `None` and of `ByRank`.
        groups: A digest of the members of each optimizer group.
        group_lists: The route of each list with an item for each group, and the path of that optimizer.
    """

    top: Node
    nodes: list[Node] = field(default_factory=list)
    loose: list[LooseTensor] = field(default_factory=list)
    unsupported: list[tuple[str, Exception]] = field(default_factory=list)
    open_paths: list[str | None] = field(default_factory=list)
    groups: dict[GroupIdentity, str] = field(default_factory=dict)
    group_lists: dict[Route, str] = field(default_factory=dict)

    @property
    def root(self) -> Any:
        """The node or leaf of the tree itself."""
        return self.top.children[STATE]

    def nodes_of(self, kind: type[NodeType]) -> list[NodeType]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def optimizer_for(self, scheduler: ObjectNode) -> OptimizerNode | None:
        """The optimizer in this tree that an object refers to."""
        if (optimizer := optimizer_of(scheduler.value)) is None:
            return None
        return next((node for node in self.nodes_of(OptimizerNode) if node.stands_for(optimizer)), None)

    def notes(self) -> Notes:
        """What the nodes know besides their children. Per-rank values have no notes."""
        nodes = [node for node in self.nodes if all(kind is not ByRank for kind, _ in node.route)]
        modules, tables = self.nodes_of(ModuleNode), [node.notes() for node in nodes]
        for node in nodes:
            if isinstance(node, OptimizerNode):
                tables.append(optimizer_notes(node, modules))
            elif isinstance(node, ObjectNode) and not node.last:
                tables.append(object_notes(node, modules))
        return merged(tables)

    def require_supported(self, at: str | None = None) -> None:
        for path, error in self.unsupported:
            if not at or is_under(path, at) or is_under(at, path or None):
                raise error

    def entries(self, at: str | None = None) -> list[Entry]:
        """The leaves and empty containers with their routes. What lies beside `at` keeps only its name."""
        self.require_supported(at)
        entries = pruned(_flattened(self.top), at)
        has_stages = any(isinstance(node.value, Stages) for node in self.nodes)
        return _with_stages_merged(entries) if has_stages else entries

    def unchecked_entries(self) -> list[Entry]:
        """The entries for a view. What cannot be saved is `None`, and the leaves that stages share are not compared."""
        return _flattened(self.top)

    def plain_tree(self) -> Any:
        """The tree in plain containers of detached tensors."""
        return build(Entry(route, detached(leaf, route)) for route, leaf in by_path(self.entries()).values())

    def lazy_entries(self, at: str | None = None) -> list[Entry]:
        """The same with each array as a `LazyArray`, and with each path's per-rank values as one `ByRank`."""
        entries = _with_lazy_arrays(self.entries(at))
        return with_ranks_gathered(entries) if any(node.kind is ByRank for node in self.nodes) else entries


@uncollected()
def capture(tree: Any, rank: int, *, is_template: bool = False, keep_lists: bool = False) -> Capture:
    """Walk a tree once. Each object is asked for its state once, and nothing is changed.

    A template is captured without what only a save needs, such as an optimizer's slots by name. With `keep_lists`,
    a copy of each long list of scalars is one leaf.
    """
    return _Walk(rank, is_template, keep_lists).run(tree)


def plain_tree(tree: Any, rank: int) -> Any:
    """The tree in plain containers of detached tensors, with live objects replaced by their state."""
    return capture(tree, rank).plain_tree()


def node_for(value: Any, adapters: Sequence[Adapter], rank: int = 0, *, is_template: bool = False) -> Node | None:
    """The node of a value, with live values as its children. It is `None` for a leaf, and for anything unknown."""
    if isinstance(value, ARRAY_TYPES):
        node: Node | None = registered_node(value)
        if node is None and is_composite(value) and (is_template or Mark.of(value) is None):
            return CompositeNode(value=value, children=decompose(value if is_template else detached(value)))
        return node
    if is_scalar(value):
        return None
    if node := registered_node(value):
        return node
    if type(value) in (dict, list, tuple):
        return container_node(value)
    if type(value) is ByRank:
        return container_node(ByRank({rank if type(key) is OwnRank else key: own for key, own in value.items()}))
    if isinstance(value, PerRank):
        return PerRankNode(value=value, children={rank if value.key is None else value.key: value.value})
    if isinstance(value, Stages):
        return CompoundNode(value=value, kind=None, children=dict(enumerate(value)))
    if isinstance(value, TrainablePart):
        return trainable_node(value, node_for(value.module, adapters, rank, is_template=is_template))
    for adapter in adapters:
        if node := adapter.node_for(value, is_template=is_template):
            return node
    if isinstance(value, nn.Module):
        return module_node(value, adapters, is_template=is_template)
    if isinstance(value, Optimizer) and (node := optimizer_node(value)):
        return node
    return object_node(value) or container_node(value)


class _Walk:
    def __init__(self, rank: int, is_template: bool, keep_lists: bool) -> None:
        self._keep_lists = keep_lists
        self._rank, self._is_template, self._adapters = rank, is_template, adapters_in_use()
        self._capture = Capture(CompoundNode(value=None, kind=None, children={}))
        self._plain_types = {cls for cls in PLAIN_TYPES if registration_of(cls) is None}
        self._opened: dict[int, Node] = {}
        """By the `id` of its object, each node whose state must not be asked for twice."""

    def run(self, tree: Any) -> Capture:
        found = self._capture
        self._add_children(found.top, {STATE: tree}, depth=0, holder=None)
        for adapter in self._adapters:
            for tensor, reason in adapter.placeholders(found.loose):
                self._refuse(tensor.parent, tensor.key, reason)
        self._add_master_copies()
        if not self._is_template:
            self._add_optimizers()
        return found

    def _add_children(self, parent: Node, values: dict[Any, Any], depth: int, holder: Node | None) -> None:
        """Give a node its children. `holder` is the nearest object, at or above it, whose state they are."""
        if depth > MAX_DEPTH and values:
            where = shown(parent.path or "")[:200]
            raise UnsupportedLeafError(
                f"The tree is nested more than {MAX_DEPTH} deep, or contains itself, at {where}."
            )
        is_loose = holder is None or isinstance(holder, ObjectNode | RegisteredNode)
        for key, value in values.items():
            if type(key) not in (str, OwnRank) and not self._is_template and not is_key(key):
                advice = "Use a string, a number or a tuple of those"
                self._refuse(parent, key, f"cannot save a key of type {type(key).__name__}. {advice}", parent)
            if is_loose and isinstance(value, ARRAY_TYPES):
                self._capture.loose.append(LooseTensor(parent, key, value))
            if type(value) in self._plain_types and not is_builtin(value):  # Most leaves are such tensors.
                parent.children[key] = value
            else:
                parent.children[key] = self._captured(value, parent, key, depth, holder)

    def _captured(self, value: Any, parent: Node, key: Any, depth: int, holder: Node | None) -> Any:
        """A leaf, or a node that knows its place in the tree and whose children are captured too."""
        if isinstance(value, Checkpoint):
            value = loaded_tree(value._stored) if self._is_template else value.tree
        if isinstance(value, LazyArray):
            value.refresh()
        if self._keep_lists and type(value) in (list, tuple, collections.deque):
            items = list(value) if type(value) is collections.deque and not self._is_template else value
            if is_long_list(items) and self._may_keep_list(len(items), holder):
                return items[:]
        if self._is_template and holder is None and (value is None or isinstance(value, ByRank)):
            self._capture.open_paths.append(parent.path_of(key))
        try:
            opened = self._opened.get(id(value))
            opened = opened or node_for(value, self._adapters, self._rank, is_template=self._is_template)
        except (UnsupportedLeafError, MismatchError) as error:
            raise located(error, parent.path_of(key)) from None
        if opened is None:
            if self._is_template or is_scalar(value) or isinstance(value, ARRAY_TYPES):
                return value
            # A function within an object's state is left to the template, and saved as `None`.
            if holder is None or not callable(value):
                name = f"{type(value).__module__}.{type(value).__qualname__}"
                self._refuse(parent, key, f"cannot save a {name}. See treeckpt.register")
            return None
        node = replace(opened, children={}, route=parent.route_of(key), path=parent.path_of(key))
        self._capture.nodes.append(node)
        if isinstance(node, _HOLD_STATE):
            self._opened[id(value)] = opened
            holder = node
        self._add_children(node, opened.children, depth + 1, holder)
        return node

    def _may_keep_list(self, length: int, holder: Node | None) -> bool:
        """The items of an optimizer's and a scheduler's lists may belong to groups, which other ranks number too."""
        if holder is None or self._is_template:
            return holder is None
        if isinstance(holder, OptimizerNode):
            return False
        return length != len(getattr(optimizer_of(holder.value), "param_groups", ()))

    def _refuse(self, parent: Node, key: Any, reason: str, blamed: Node | None = None) -> None:
        path = path_of(parent.route_of(key))
        error = located(UnsupportedLeafError(reason), path if blamed is None else path_of(blamed.route))
        self._capture.unsupported.append((path, error))

    def _add_master_copies(self) -> None:
        """Training goes on from the master copies, so they are the weights wherever their optimizer is saved."""
        flats = {p: flat for node in self._capture.nodes_of(OptimizerNode) for p, flat in node.flats.items()}
        if not (flats or self._is_template):
            return
        for module in self._capture.nodes_of(ModuleNode):
            for adapter in self._adapters:
                try:
                    module.masters.update(leaves_by_name(adapter.master_copies(module.parameters, flats)))
                except UnsupportedLeafError as error:
                    raise located(error, module.path) from None
            if not self._is_template:
                module.children.update(module.masters)

    def _add_optimizers(self) -> None:
        """Give each optimizer its children, now that the modules which name its parameters are known."""
        found = self._capture
        identities: dict[OptimizerNode, list[GroupIdentity]] = {}
        for node in found.nodes_of(OptimizerNode):
            try:
                identities[node] = self._add_optimizer(node)
            except (UnsupportedLeafError, MismatchError) as error:
                found.unsupported.append((path_of(node.route), located(error, node.path)))

        # The optimizers of several stages share a path. Their groups, and their schedulers' lists, get one numbering.
        lists = [(node.children["param_groups"], groups) for node, groups in identities.items()]
        for scheduler in found.nodes_of(ObjectNode):
            if (optimizer := found.optimizer_for(scheduler)) in identities:
                lists += [(one, identities[optimizer]) for one in per_group_lists(scheduler.children[STATE])]
        numbers = number_groups([found.groups])
        for one, groups in lists:
            if groups and len(one.children) == len(groups):
                items = list(one.children.values())
                one.children.clear()
                one.children.update(zip([numbers[group] for group in groups], items, strict=True))
                found.group_lists[one.route] = groups[0].optimizer

    def _add_optimizer(self, node: OptimizerNode) -> list[GroupIdentity]:
        """Add an optimizer's children in treeckpt's form, and return the identity of each of its groups."""
        found = self._capture
        naming = namings_of(node, found.nodes_of(ModuleNode), found.loose).candidates[0]
        node.naming.update(naming)
        node.stepped.update(node.slots_by_name())
        members = [[names[0] for holder in group for _, names in naming[holder]] for group in node.groups]
        children = {
            "state": {name: slots for name, slots in node.stepped.items() if slots},
            "param_groups": [
                settings | {"params": dict.fromkeys(names, True)}
                for settings, names in zip(node.settings, members, strict=True)
            ],
        }
        self._add_children(node, children | node.extras, depth=len(node.route) + 1, holder=node)

        identities = []
        for position, group in node.children["param_groups"].children.items():
            settings = replace(group, children={key: group.children[key] for key in node.settings[position]})
            values = fingerprint(build(_with_lazy_arrays(_flattened(settings))))
            identity = GroupIdentity(node.path or "", position, values)
            earlier = found.groups.setdefault(identity, "")
            if members[position]:
                found.groups[identity] = digest((earlier + ascii(members[position])).encode())
            identities.append(identity)
        return identities


def _flattened(top: Node) -> list[Entry]:
    steps, leaves, _ = optree.tree_flatten_with_path(top, _is_leaf, none_is_leaf=True, namespace=NAMESPACE)  # type: ignore[arg-type]
    return [
        Entry(tuple(filter(None, route)), leaf.kind() if isinstance(leaf, Node) else leaf)  # type: ignore[misc]
        for route, leaf in zip(steps, leaves, strict=True)
    ]


def _is_leaf(value: Any) -> bool:
    """An empty container counts as a leaf, so that it is saved."""
    return not isinstance(value, Node) or (value.kind is not None and not value.children)


def _with_lazy_arrays(entries: Iterable[Entry]) -> list[Entry]:
    return [
        Entry(entry.route, lazy_array(entry.value, entry.route)) if isinstance(entry.value, ARRAY_TYPES) else entry
        for entry in entries
    ]


def _with_stages_merged(entries: list[Entry]) -> list[Entry]:
    """Several stages may have the same leaf, such as a tied weight. It is kept once."""
    merged: dict[Route, Entry] = {}
    for entry in entries:
        first = merged.setdefault(entry.route, entry)
        if first is not entry and len({fingerprint(leaf) for _, leaf in _with_lazy_arrays([first, entry])}) > 1:
            raise MismatchError(
                f"Two stages have different values for {shown(path_of(entry.route))}. Give each stage's layers "
                "the names that they have in the whole model."
            )
    return list(merged.values())
