"""The summary of a live tree. This is the one module here that imports torch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from treeckpt.errors import MismatchError, UnsupportedLeafError, shown
from treeckpt.inspection.outline import Unsaveable
from treeckpt.inspection.placement import RankedBoxes
from treeckpt.inspection.summary import TreeSummary
from treeckpt.live.arrays import ARRAY_TYPES, lazy_array
from treeckpt.live.capture import Capture, capture
from treeckpt.live.dtensor import boxes_on_mesh
from treeckpt.live.markers import GlobalGenerators
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.objects import ObjectNode
from treeckpt.live.nodes.optimizer import OptimizerNode
from treeckpt.options import Options
from treeckpt.ranks.exchange import rank_in
from treeckpt.tree.leaf import LazyArray, MeshSharding
from treeckpt.tree.paths import Route, is_empty, join, path_of


def summary_of(tree: Any) -> TreeSummary:
    """What a save of this rank's tree would hold. A value that it would refuse is shown with the reason."""
    live = capture(tree, rank_in(Options()))
    leaves = _leaves(live)
    modules = [node.path or "" for node in live.nodes_of(ModuleNode)]
    objects = [
        (node.path or "", "RNG" if isinstance(node.value, GlobalGenerators) else type(node.value).__name__)
        for node in live.nodes
        if isinstance(node, ModuleNode | OptimizerNode | ObjectNode)
    ]
    return TreeSummary(leaves, modules, objects, _mesh_layouts(leaves))


def _leaves(live: Capture) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    routes: dict[str, Route] = {}
    for route, leaf in live.unchecked_entries():
        path = path_of(route)
        try:
            if routes.setdefault(path, route) != route:
                leaves[path] = Unsaveable("two leaves have this path. Rename one.")
            elif not is_empty(leaf):
                leaves.setdefault(path, lazy_array(leaf, route) if isinstance(leaf, ARRAY_TYPES) else leaf)
        except (UnsupportedLeafError, MismatchError) as error:
            leaves[path] = _unsaveable(path, error)
    for path, refusal in live.unsupported:
        leaves[path] = _unsaveable(path, refusal)
    for node in live.nodes_of(OptimizerNode):
        if not node.children:
            leaves |= _leaves_by_position(node)
    return leaves


def _leaves_by_position(node: OptimizerNode) -> dict[str, Any]:
    """An optimizer whose parameters have no names, since their model is not in the tree, is numbered as torch does."""
    parameters = [parameter for group in node.groups for parameter in group]
    state = {number: node.slots.get(parameter, {}) for number, parameter in enumerate(parameters)}
    leaves = _leaves(capture({"state": state, "param_groups": node.settings}, rank_in(Options())))
    return {join(node.path, path): leaf for path, leaf in leaves.items()}


def _unsaveable(path: str, error: Exception) -> Unsaveable:
    return Unsaveable(str(error).removeprefix(f"At {shown(path)}: "))


def _mesh_layouts(leaves: Mapping[str, Any]) -> dict[RankedBoxes, list[str]]:
    """The paths of the arrays that are cut alike over a mesh, under the boxes that its ranks hold."""
    alike: dict[Hashable, list[str]] = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, LazyArray) and isinstance(leaf.sharding, MeshSharding):
            alike.setdefault((leaf.shape, id(leaf.sharding.mesh), leaf.sharding.placements), []).append(path)
    layouts: dict[RankedBoxes, list[str]] = {}
    for paths in alike.values():
        array = leaves[paths[0]]
        boxes = tuple(boxes_on_mesh(array.shape, array.sharding).items())
        if len(boxes) > 1:
            layouts.setdefault(boxes, []).extend(paths)
    return layouts
