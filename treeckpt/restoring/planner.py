"""`plan_restore`: goes through a captured template, and finds each of its parts in the source. Nothing is changed."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import nn

from treeckpt.errors import UnsupportedLeafError, listed, located, shown
from treeckpt.live.arrays import ARRAY_TYPES, detached, home, is_subclass, lazy_array
from treeckpt.live.capture import Capture
from treeckpt.live.markers import Mark, Sharded
from treeckpt.live.nodes import Node, live_value
from treeckpt.live.nodes.composite import CompositeNode, names_builtin
from treeckpt.live.nodes.containers import CompoundNode, ContainerNode, PerRankNode, container_node
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.objects import STATE, ObjectNode, RegisteredNode
from treeckpt.live.nodes.optimizer import OptimizerNode, optimizer_of
from treeckpt.live.owners import OwnerFinder
from treeckpt.live.wrappers import without_wrappers
from treeckpt.restoring.arrays import ArrayPlanner, TemplateArray
from treeckpt.restoring.matching import ABSENT, Matching, Rules, kind_of
from treeckpt.restoring.module import module_load, with_saved_versions
from treeckpt.restoring.objects import add_state, check_order, with_live_names
from treeckpt.restoring.optimizer import OptimizerPlanner
from treeckpt.restoring.plan import Constant, Destination, Load, LoadResult, PlannedTree, RestorePlan
from treeckpt.restoring.scheduler import check_class, check_class_name, regrouped
from treeckpt.restoring.source import Source
from treeckpt.restoring.state import Sharing, StatePlanner
from treeckpt.tree.leaf import ArraySpec, LazyArray
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import NAMESPACE, is_empty, is_long_list, join, nested_under
from treeckpt.tree.scalars import is_scalar


def plan_restore(template: Capture, source: Source, rules: Rules) -> RestorePlan:
    template.require_supported()
    exact: set[str] = set()
    while True:
        planner = _TreePlanner(template, Matching(source, rules, exact))
        result = planner.fill(template.root, None)
        if not (ambiguous := planner.matching.ambiguous()):
            return planner.finish(result)
        exact |= ambiguous


class _TreePlanner:
    """Each method returns the tree that is to stand in the result, with a placeholder for each array.

    `fill` follows the template's structure. `adopt` follows the saved structure, which is what an object's state gets,
    and takes only types and placements from the template.
    """

    def __init__(self, template: Capture, matching: Matching) -> None:
        self.template, self.matching = template, matching
        self._loads: list[tuple[str | None, Any, Any]] = []
        self.arrays = ArrayPlanner(matching, self._loads)
        self._state = StatePlanner(matching, self.arrays)
        self._optimized = {id(p) for node in template.nodes_of(OptimizerNode) for group in node.groups for p in group}
        self._optimizers: dict[tuple[OptimizerNode, str | None], OptimizerPlanner] = {}
        self._object_paths: set[str | None] = set()
        """The paths of objects, each of which knows how to take the record of a pickled object of its own type."""
        self._new_arrays: dict[Hashable, Destination] = {}

    def finish(self, result: Any) -> RestorePlan:
        matching = self.matching
        self.arrays.finish()
        unclaimed = tuple(matching.unclaimed())
        return RestorePlan(
            destinations=tuple(self.arrays.destinations),
            reads=tuple(self.arrays.reads),
            loads=tuple(Load(path, node, _flattened(state)) for path, node, state in self._loads),
            result=_flattened(result),
            problems=tuple(matching.problems),
            comparisons=tuple(matching.comparisons),
            missing_forms=matching.missing_forms,
            claimed=frozenset(matching.claimed),
            unclaimed=unclaimed,
            idle_globs=tuple(matching.idle_globs()),
            warnings=tuple(dict.fromkeys(matching.warnings)),
        )

    def fill(self, node: Any, path: str | None) -> Any:
        if isinstance(node, ARRAY_TYPES) or type(node) is CompositeNode:
            return self.arrays.add(path, self.matching.find(path), node, in_place=self._is_filled(live_value(node)))
        if isinstance(node, ContainerNode):
            if isinstance(node.value, dict) and isinstance(getattr(node.value, "_metadata", None), dict):
                node = replace(node, value=with_saved_versions(node.value, path, self.matching.source.notes))
            return replace(
                node, children={key: self.fill(child, join(path, key)) for key, child in node.children.items()}
            )
        if isinstance(node, PerRankNode):
            return replace(node, children={key: self.fill(child, path) for key, child in node.children.items()})
        if isinstance(node, CompoundNode):
            return self._fill_compound(node, path)
        if isinstance(node, ModuleNode):
            self._loads.append((path, *module_load(node, path, self.matching, self.arrays, self._adopt_at)))
            return Constant(node.part or node.value)
        if isinstance(node, OptimizerNode):
            state = self._optimizer(node, path).state()
            return Constant(node.value) if state is None else self._load(path, node, state)
        if isinstance(node, ObjectNode):
            return self._fill_object(node, path)
        if isinstance(node, RegisteredNode):
            self._object_paths.add(path)
            state = self._adopt_at(path, node.children[STATE])
            return Constant(node.value) if state is ABSENT else self._load(path, node, state)
        if node is None:
            state = self._adopt_at(path, None, is_result=True)
            return None if state is ABSENT else state
        if type(node) in (list, tuple):
            return self._fill_long_list(node, path)
        if is_scalar(node):
            return self._fill_scalar(node, path)
        if self.matching.keeps(path):
            return Constant(node)
        name = f"{type(node).__module__}.{type(node).__qualname__}"
        raise located(UnsupportedLeafError(f"cannot fill a {name}. See treeckpt.register"), path)

    def adopt(self, path: str | None, saved: Any, hint: Any, *, is_result: bool = False) -> Any:
        """A saved tree with the types, devices and shardings of `hint`, wherever that has a like part.

        `is_result` says that the caller gets the tree, which is not the state of an object.
        """
        matching, live, part = self.matching, live_value(hint), self._state.parts.pop(path, None)
        if matching.keeps(path) or matching.is_refused(path):
            return Constant(live)
        if isinstance(hint, RegisteredNode):
            self._object_paths.add(path)
            return self._load(path, hint, self.adopt(path, saved, hint.children[STATE]))
        is_module_state = isinstance(live, dict) and hasattr(live, "_metadata")
        if is_module_state and any(isinstance(value, torch.Tensor) and value.is_meta for value in live.values()):
            matching.report("meta", path, "is the state dict of a meta module: put the module itself there")
        if is_module_state or (isinstance(hint, Node) and not isinstance(hint, ContainerNode | CompositeNode)):
            matching.release(path)
            return self.fill(hint, path)
        # A function in another tool's pickle is a placeholder.
        if callable(live) and (saved is None or (isinstance(saved, dict) and "__class__" in saved)):
            return Constant(live)
        if self._belongs_to_object(live):
            return self.arrays.add(path, saved, hint, in_place=True)
        if isinstance(saved, LazyArray):
            if part is not None:
                return self._state.array(path, part, saved, live)
            return self._adopt_array(path, saved, hint, is_result)
        if part is not None:
            hint = self._state.hint(path, part, saved, hint)
            live = live_value(hint)
        if not isinstance(saved, dict | list | tuple):
            return saved
        if is_long_list(saved) and not matching.rules.kept_globs and (hint is None or type(live) is type(saved)):
            return Constant(saved[:])
        label = saved_label(saved)
        if isinstance(saved, dict) and names_builtin(label):
            place = ArraySpec((), torch.uint8, live.device if isinstance(live, torch.Tensor | LazyArray) else None)
            parts = {name: self.adopt(join(path, name), one, place, is_result=is_result) for name, one in saved.items()}
            return CompositeNode(value=None, path=path, children=parts)
        if label is not None and is_subclass(live):
            return self.arrays.add(path, saved, hint, in_place=False)
        if label is not None and not is_result:
            matching.report("kind", path, f"saved {kind_of(saved)}, and the template has none to rebuild it from")
        is_rebuilt = isinstance(hint, ContainerNode) or path in self._object_paths
        if isinstance(saved, dict) and "__class__" in saved and not is_result and not is_rebuilt:
            matching.warnings.append(
                f"{shown(path or '')} is a pickled {shown(str(saved['__class__']))}, which cannot be rebuilt without "
                "running the pickle, so its object gets a dict in its place. See treeckpt.register, or pass keep=."
            )
        return self._adopt_container(path, _nested_like(saved, hint), hint, is_result)

    def _load(self, path: str | None, node: Node, state: Any) -> Any:
        self._loads.append((path, node, state))
        return LoadResult(len(self._loads) - 1) if isinstance(node, RegisteredNode) else Constant(node.value)

    def _fill_scalar(self, scalar: Any, path: str | None) -> Any:
        matching = self.matching
        saved = matching.find(path)
        if saved is ABSENT:
            matching.report_missing(path, is_scalar=True)
        elif not matching.keeps(path) and not matching.is_refused(path):
            if is_scalar(saved) or is_empty(saved):
                return saved
            matching.report("kind", path, f"saved {kind_of(saved)}, template {kind_of(scalar)}; None takes anything")
        return scalar

    def _fill_long_list(self, items: Any, path: str | None) -> Any:
        saved = self.matching.peek(path)
        if is_long_list(saved) and len(saved) == len(items) and not self.matching.rules.kept_globs:
            return Constant(type(items)(self.matching.take(path)))
        return self.fill(container_node(items), path)

    def _fill_compound(self, node: CompoundNode, path: str | None) -> Any:
        for key, child in node.children.items():
            below = path if node.kind is None else join(path, key)
            if key not in node.optional or self.matching.locate(join(path, key)) is not None:
                self.fill(child, below)
        return Constant(node.value)

    def _fill_object(self, node: ObjectNode, path: str | None) -> Any:
        matching, hint = self.matching, node.children[STATE]
        saved, live = matching.find(path), live_value(hint)
        # A scaler that was disabled saves nothing, which an enabled one refuses.
        if saved is ABSENT or (isinstance(node.value, torch.amp.GradScaler) and live and not saved):
            if not is_empty(live) or node.always_saved:
                matching.report_missing(path)
            return Constant(node.value)
        if matching.keeps(path):
            return Constant(node.value)
        if isinstance(live, dict) and not isinstance(saved, dict) and not matching.is_refused(path):
            matching.report(
                "kind", path, f"saved {kind_of(saved)}, template the state of a {type(node.value).__name__}"
            )
        saved = _nested_like(saved, hint)
        if isinstance(saved, dict) and (lacking := [key for key in node.required if key not in saved]):
            matching.report("kind", path, f"is not the state of these generators: it lacks {listed(lacking)}")
        if optimizer_of(node.value) is not None:
            check_class(path, saved, live, matching)
            check_class_name(path, without_wrappers(node.value), matching)
        if (optimizer := self.template.optimizer_for(node)) is not None:
            saved = regrouped(path, saved, live, self._optimizer(optimizer, optimizer.path), matching)
        if not node.last:
            finder = OwnerFinder(without_wrappers(node.value), self.template.nodes_of(ModuleNode))
            check_order(path, saved, finder, self._state)
            saved = with_live_names(path, saved, live, finder, self._state)
            add_state(path, saved, live, finder, self._state, Sharing(follows_ties=False), is_optimizer=False)
        self._object_paths.add(path)
        return self._load(path, node, self.adopt(path, saved, hint))

    def _optimizer(self, node: OptimizerNode, path: str | None) -> OptimizerPlanner:
        if (node, path) not in self._optimizers:
            self._optimizers[node, path] = OptimizerPlanner(node, path, self.template, self._state, self.adopt)
        return self._optimizers[node, path]

    def _adopt_at(self, path: str | None, hint: Any, *, is_result: bool = False) -> Any:
        """What is saved at a path, whatever its structure, or `ABSENT` if the template's value is to stay."""
        saved = self.matching.find(path)
        if saved is ABSENT:
            self.matching.report_missing(path)
        if saved is ABSENT or self.matching.keeps(path):
            return ABSENT
        return self.adopt(path, saved, hint, is_result=is_result)

    def _adopt_container(self, path: str | None, saved: Any, hint: Any, is_result: bool) -> Any:
        like = hint if isinstance(hint, ContainerNode) else None
        hints = {} if like is None else like.children
        items = saved if isinstance(saved, dict) else dict(enumerate(saved))
        children = {k: self.adopt(join(path, k), item, hints.get(k), is_result=is_result) for k, item in items.items()}
        if isinstance(saved, dict):
            for key, child in hints.items():
                if key not in items and self.matching.keeps(join(path, key)):
                    children[key] = Constant(live_value(child))
        if like is not None and like.fixed:  # A dataclass or the like, whose fields are those of the template.
            for key in hints:
                if key not in children:
                    self.matching.report_missing(join(path, key))
            for key in children.keys() - hints.keys():
                self.matching.release(join(path, key))
            return replace(like, children={k: children.get(k, Constant(live_value(one))) for k, one in hints.items()})
        if like is not None and like.kind is type(saved):
            return replace(like, children=children)
        return type(saved)(children if isinstance(saved, dict) else children.values())

    def _adopt_array(self, path: str | None, saved: LazyArray, hint: Any, is_result: bool) -> Any:
        device = self.matching.rules.device
        if isinstance(hint, ARRAY_TYPES):
            like, mark = lazy_array(hint, path), Mark.of(hint)
            device = home(like, device)
            if like.shape == saved.shape:
                destination = Destination(detached(hint) if mark is None else hint, saved.dtype, device)
                return self.arrays.read(path, destination, saved, mark)
            if like.sharding is not None:
                self.matching.report("shape", path, f"saved {saved.shape}, template {like.shape}")
        elif not is_result:
            device = None
        elif saved.identity() in self._new_arrays:  # Tied arrays come back as one tensor.
            return self._new_arrays[saved.identity()]
        spec = ArraySpec.of(saved)
        spec.device = None
        destination = self.arrays.read(path, Destination(spec, saved.dtype, home(spec, device)), saved)
        return self._new_arrays.setdefault(saved.identity(), destination) if is_result else destination

    def _is_filled(self, leaf: Any) -> bool:
        """Whether an array of the template is written to, instead of being replaced by a new one."""
        if isinstance(leaf, Sharded):
            inside = self.matching.rules.inplace or any(self._belongs_to_object(view) for view, _ in leaf.boxes)
            return inside and leaf.device.type != "meta"
        return self.matching.rules.inplace or self._belongs_to_object(leaf)

    def _belongs_to_object(self, value: Any) -> bool:
        return id(value) in self._optimized or (type(value) is not torch.Tensor and isinstance(value, nn.Parameter))


def _flattened(tree: Any) -> PlannedTree:
    leaves, spec = optree.tree_flatten(tree, none_is_leaf=True, namespace=NAMESPACE)
    return PlannedTree([leaf.outcome if type(leaf) is TemplateArray else leaf for leaf in leaves], spec)


def _nested_like(saved: Any, hint: Any) -> Any:
    """A saved tree with the nesting of `hint`, wherever it has been flattened to dotted keys."""
    if not (type(saved) is dict and saved and isinstance(hint, ContainerNode)):
        return saved
    firsts = [key.partition(".")[0] if isinstance(key, str) else "" for key in saved]
    has_positions = all(type(key) is int for key in hint.children) and bool(hint.children or hint.kind is not dict)
    is_numbered = has_positions and all(map(str.isdecimal, firsts))
    keys = {int(first) for first in firsts} if is_numbered else set(hint.children)
    leaves = {
        key for key, child in hint.children.items() if isinstance(key, str) and not isinstance(child, ContainerNode)
    }
    items = {
        key: _nested_like(item, hint.children.get(key)) for key, item in nested_under(saved, keys - leaves).items()
    }
    if is_numbered and hint.kind in (list, tuple) and items.keys() == set(range(len(items))):
        return hint.kind(items[index] for index in range(len(items)))
    return items
