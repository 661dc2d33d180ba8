"""Plans an optimizer's new state: finds the saved parameter for each live one, by name or else by index."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from treeckpt.errors import at_path, listed, shown
from treeckpt.layout.box import Shape
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.arrays import ARRAY_TYPES, is_composite, is_subclass
from treeckpt.live.capture import Capture, capture
from treeckpt.live.naming import namings_of
from treeckpt.live.nodes.composite import CompositeNode, decompose, names_builtin
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.optimizer import NOT_SETTINGS, Naming, OptimizerNode, as_slots, counts_on_cpu
from treeckpt.live.owners import OwnerFinder, array_shape, items_of, listed_indices, parts_of, path_below
from treeckpt.live.shards import ParameterShard
from treeckpt.restoring.arrays import UNFILLED
from treeckpt.restoring.matching import ABSENT
from treeckpt.restoring.objects import add_state, changed_order
from treeckpt.restoring.plan import Constant
from treeckpt.restoring.state import Sharing, StatePart, StatePlanner
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.optimizer_state import SHARED_STATE, Member, optimizer_at
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import bare, by_bare_name, is_under, join, nested_under
from treeckpt.tree.plan import Problem
from treeckpt.tree.scalars import is_scalar
from treeckpt.tree.slot_shapes import is_elementwise, misplaced_slots

Members = dict[ParameterShard, list[Member]]
"""The saved parameters that each live one stands for. A tied one may have been saved under several names."""

# These say how a step runs on this machine, so they stay as the template has them.
_MACHINE_SETTINGS = frozenset({"foreach", "fused", "capturable", "differentiable"})
# Older releases of torch lack these, and so may a checkpoint of the same optimizer.
_LATER_SETTINGS = _MACHINE_SETTINGS | {"maximize", "decoupled_weight_decay"}
# Torch's optimizers read these on the host at each step, which would wait for an accelerator.
_CPU_COUNTERS = ("step", "mu_product")


class _SavedSlot(NamedTuple):
    shard: ParameterShard
    path: str
    source_path: str
    value: Any


class OptimizerPlanner:
    """Pairs a live optimizer's parameters and groups with the saved ones.

    Attributes:
        groups: The keys of the saved groups.
        origins: For each live group, the saved groups that its members come from.
    """

    def __init__(
        self,
        node: OptimizerNode,
        path: str | None,
        template: Capture,
        planner: StatePlanner,
        adopt: Callable[[str | None, Any, Any], Any],
    ) -> None:
        self._node, self._path, self._planner, self._adopt_node = node, path, planner, adopt
        self._matching, self._modules = planner.matching, template.nodes_of(ModuleNode)
        self._saved = optimizer_at(path, self._matching.leaves)
        self.groups = self._saved.groups
        with at_path(path):
            namings, self._full_paths = namings_of(node, self._modules, template.loose)
        if self._saved.by_index:
            self._naming, self._members = namings[0], self._match_by_index(namings[0])
        else:
            self._naming, self._members = self._match_by_name(namings)
        self.origins = [self._origins_of(position) for position in range(len(node.groups))]
        bases = set(type(node.optimizer).__mro__) - {torch.optim.Optimizer}
        self._is_torchs = any(cls.__module__.startswith("torch.optim") for cls in bases)
        # Torch's own steps are known: what shapes their slots have, and that they share none.
        self._has_torchs_step = getattr(type(node.optimizer).step, "__module__", "").startswith("torch.optim")
        self._sharing = Sharing(follows_ties=self._saved.has_indices and not self._has_torchs_step)

    def state(self) -> dict[str, Any] | None:
        """What the node is to load, or `None` if the optimizer stays as it is."""
        node, matching, prefix = self._node, self._matching, self._saved.groups_prefix
        if not self.groups:
            if not all(matching.keeps(join(self._path, key)) for key in ("state", "param_groups")):
                matching.report_missing(join(self._path, "param_groups"))
            return None
        for key in set(self.groups).difference(*(member.groups for member in self._saved.members.values())):
            matching.take(prefix + key)  # A group with no members has nothing to lose.
        pairs = zip(node.groups, node.settings, strict=True)
        settings_of = {holder: settings for group, settings in pairs for holder in group}
        slots = [self._slots(holder, settings_of[holder]) for holder in node.slots]
        settings = [self._settings(position) for position in range(len(node.groups))]
        extras = self._extras()
        if isinstance(node.optimizer, torch.optim.LBFGS) and not matching.keeps(self._path):
            order = [member for members in self._members.values() for member in members]
            if order != list(self._saved.members.values()):
                detail = "LBFGS keeps one vector for all parameters, so their order must not change"
                matching.report("groups", self._path, detail)
        if self._saved.by_index and not self._has_torchs_step:
            self._check_order_by_shapes()
        return {"slots": slots, "settings": settings, "extras": extras}

    def _match_by_index(self, naming: Naming) -> Members:
        matching, path = self._matching, join(self._path, "param_groups")
        live = [[shard for holder in group for shard, _ in naming[holder]] for group in self._node.groups]
        saved = [[member for member in self._saved.members.values() if key in member.groups] for key in self.groups]
        ours, theirs = list(map(len, live)), list(map(len, saved))
        shards, members = [shard for group in live for shard in group], [one for group in saved for one in group]
        can_pair = ours == theirs
        if not can_pair:
            detail = f"saved by index, with groups of {theirs} parameters, and the template's have {ours}"
            if not matching.keeps(path):
                matching.report("groups", path, detail)
            elif self._saved.slot_paths and not matching.keeps(join(self._path, "state")):
                can_pair = len(shards) == len(members)
                outcome = "goes to its parameters in order, which is right only if that order is the saved one"
                matching.warnings.append(
                    f"The optimizer at {shown(self._path or '')} was {detail}. "
                    f"Its state {outcome if can_pair else 'is not restored'}."
                )
        if can_pair:
            return {shard: [member] for shard, member in zip(shards, members, strict=True)}
        matching.take(self._path)
        self.groups = ()
        return {shard: [] for shard in shards}

    def _check_order_by_shapes(self) -> None:
        """With only indices, nothing but the shapes can show that the saved state belongs to other parameters."""
        states, leaves, prefix = [], self._matching.leaves, self._saved.state_prefix
        names = {member.key: name for name, member in self._saved.members.items()}
        for shard, (own, *_) in _pairs(self._naming):
            if array_shape(shard.local) is None:
                continue
            # A file that each rank wrote for itself has the shapes of that rank's shards.
            local = getattr(shard.local, "_local_tensor", shard.local).shape
            shapes: dict[str, Shape] = {}
            for slot, source in self._saved.slots[names[self._members[shard][0].key]].items():
                shape, path = array_shape(leaves[source]), f"{prefix}{own}.{slot}"
                if shape and not self._matching.keeps(path):
                    shapes[path] = shard.shape if shape == local else shape
            states.append((shard.shape, shapes))
        misplaced = misplaced_slots(states)
        for own_shape, shapes in states:
            for path in filter(misplaced.__contains__, shapes):
                detail = f"saved {shapes[path]}, for a parameter of shape {own_shape}"
                advice = f"It fits one of shape {misplaced[path]}, so the parameters were saved in another order"
                self._matching.report("shape", path, f"{detail}. {advice}")

    def _match_by_name(self, namings: list[Naming]) -> tuple[Naming, Members]:
        """The naming that finds the most parameters, and what it finds."""
        saved = dict(self._saved.members)
        by_full_path = all(names == self._full_paths.get(shard) for shard, names in _pairs(namings[0]))
        if by_full_path and (owner := self._saved_owner()) is not None:
            saved = {join(owner, name): member for name, member in saved.items()}

        def members_under(naming: Naming) -> Members:
            members = {shard: [saved[name] for name in names if name in saved] for shard, names in _pairs(naming)}
            if not all(members.values()):  # Try again without the names of wrappers.
                ours, theirs = by_bare_name(name for _, names in _pairs(naming) for name in names), by_bare_name(saved)
                for shard, names in _pairs(naming):
                    retried = [saved[theirs[name]] for name in map(bare, names) if name in ours and name in theirs]
                    members[shard] = members[shard] or retried
            return members

        found = [(naming, members_under(naming)) for naming in namings]
        naming, members = max(found, key=lambda pair: sum(map(bool, pair[1].values())))
        for shard, names in _pairs(naming):
            members[shard] = members[shard] or self._through_ties(shard, names[0], saved)
        return naming, members

    def _saved_owner(self) -> str | None:
        """The module that the saved names are relative to, for an optimizer that has since come to span several."""
        names, modules = self._saved.members, self._matching.source.modules
        complete = {
            prefix.removesuffix(".") for prefix, found in self._saved.owners.items() if set(found) == set(names)
        }
        # A save gives full paths only where no one module has all the parameters.
        in_one = any(all(is_under(name, module) for name in names) for module in modules)
        if not names or ("" in complete and not in_one):
            return None
        paths = [path for found in self._full_paths.values() for path in found]
        above = {path[:end] for path in paths for end, letter in enumerate(path) if letter == "."}
        # A source of plain containers, such as a transform gives, does not say where its modules are.
        owners = sorted(complete.intersection(above, modules or above))
        if len(owners) > 1 and not self._matching.keeps(join(self._path, "state")):
            detail = (
                f"was saved for one module, which may be any of {listed(owners)}, and now spans several. Put that "
                "module's path before the saved names of its parameters, with treeckpt.transforms.rename"
            )
            self._matching.report("groups", self._path, detail)
        return owners[0] if len(owners) == 1 else None

    def _through_ties(self, shard: ParameterShard, name: str, saved: dict[str, Member]) -> list[Member]:
        """A tied parameter is saved under its first name only, and a pipeline stage may know it by another."""
        weight, full = self._weight(shard), self._full_paths.get(shard, [""])[0]
        if not isinstance(weight, LazyArray) or not full.endswith(name):
            return []
        owner = full.removesuffix(name)
        tied = (path for path in self._paths_by_identity[weight.identity()] if path.startswith(owner))
        return [saved[path.removeprefix(owner)] for path in tied if path.removeprefix(owner) in saved]

    @cached_property
    def _paths_by_identity(self) -> dict[Hashable, list[str]]:
        paths: dict[Hashable, list[str]] = {}
        for path, leaf in self._matching.leaves.items():
            if isinstance(leaf, LazyArray):
                paths.setdefault(leaf.identity(), []).append(path)
        return paths

    def _weight(self, shard: ParameterShard) -> Any:
        """What is saved for a parameter itself, if that is known."""
        leaves = self._matching.leaves
        return next((leaves[path] for path in self._full_paths.get(shard, ()) if path in leaves), None)

    def _origins_of(self, position: int) -> list[str]:
        if not (holders := self._node.groups[position]):
            return list(self.groups[position : position + 1])
        members = (member for holder in holders for shard, _ in self._naming[holder] for member in self._members[shard])
        return list(dict.fromkeys(group for member in members for group in member.groups))

    def _adopt(self, path: str, saved: Any, live: Any) -> Any:
        is_leaf = is_scalar(live) or (isinstance(live, ARRAY_TYPES) and not is_composite(live))
        return self._adopt_node(path, saved, live if is_leaf else capture(live, 0, is_template=True).root)

    def _extras(self) -> dict[str, Any]:
        """All in the state dict that is neither a group nor a parameter's slot."""
        matching, live = self._matching, self._node.extras
        keys = dict.fromkeys(key for key in live if key != SHARED_STATE)
        if type(self._node.optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
            keys |= dict.fromkeys(self._further_keys())  # Its own code may take what it has yet to make.
        saved = {key: matching.take(join(self._path, key)) for key in keys}
        extras: dict[str, Any] = {key: Constant(live[key]) for key in keys if saved[key] is ABSENT}
        for key in extras:
            matching.report_missing(join(self._path, key))
            del saved[key]
        if shared := self._shared_state():
            saved[SHARED_STATE] = shared
        if saved:
            finder = OwnerFinder(self._node.optimizer, self._modules)
            add_state(self._path, saved, live, finder, self._planner, self._sharing, is_optimizer=True)
            self._check_order_by_names(saved)
        return extras | {key: self._adopt(join(self._path, key), part, live.get(key)) for key, part in saved.items()}

    def _further_keys(self) -> list[Any]:
        """The keys of the saved state dict beside its slots and groups."""
        saved = self._matching.peek(self._path)
        keys = saved if isinstance(saved, dict) and "param_groups" in saved else ()
        return [key for key in keys if key not in ("state", "param_groups", SHARED_STATE)]

    def _shared_state(self) -> dict[Any, Any]:
        """The saved entries of `state` that belong to no parameter. Torch's form has them among the others."""
        matching, prefix = self._matching, self._saved.state_prefix
        apart = matching.take(join(self._path, SHARED_STATE))
        keys = dict.fromkeys(path.removeprefix(prefix).partition(".")[0] for path in self._saved.shared_paths)
        shared = {key: matching.take(prefix + key) for key in keys if not matching.keeps(prefix + key)}
        if isinstance(apart, dict):
            # The first release stored slots that a state dict keys by name here too.
            names = {bare(name) for name in self._saved.members}
            shared |= {
                key: entry for key, entry in apart.items() if not (isinstance(entry, dict) and bare(str(key)) in names)
            }
        return shared

    def _check_order_by_names(self, extras: dict[str, Any]) -> None:
        """Slots follow their parameters by name, but what else is kept for each parameter goes by position."""
        count = len(self._saved.members)

        def goes_by_position(value: Any) -> bool:
            if listed_indices(value):
                return bool(value["state"])
            items = items_of(value) or {}
            return sum(not isinstance(key, str) and bool(array_shape(item)) for key, item in items.items()) == count

        parts = (value for keys, value in parts_of(extras) if not self._matching.keeps(path_below(self._path, keys)))
        if not self._saved.by_index and any(map(goes_by_position, parts)):
            ours = [member.label for members in self._members.values() for member in members]
            if detail := changed_order([member.label for member in self._saved.members.values()], ours):
                self._matching.report("groups", self._path, detail)

    def _settings(self, position: int) -> dict[str, Any]:
        live, matching, prefix = self._node.settings[position], self._matching, self._saved.groups_prefix
        for holder in self._node.groups[position]:
            for shard, names in self._naming[holder]:
                for member in self._members[shard]:
                    matching.claimed.update(member.listings)
                if not self._members[shard]:
                    matching.report_missing(f"{prefix}{position}.params.{names[0]}")
        groups = {
            key: nested_under(matching.peek(prefix + key), [*live, *NOT_SETTINGS]) for key in self.origins[position]
        }
        settings, defaults = {}, getattr(self._node.optimizer, "defaults", ())
        for name in dict.fromkeys(name for group in (live, *groups.values()) for name in group if name != "params"):
            path, hint = f"{prefix}{position}.{name}", live.get(name)
            values = [group[name] for group in groups.values() if name in group]
            for key in groups:
                matching.take(f"{prefix}{key}.{name}")
            if not values and groups and name in defaults and name not in _LATER_SETTINGS:
                matching.report_missing(path)
            if values and name not in _MACHINE_SETTINGS and name not in NOT_SETTINGS and not matching.keeps(path):
                detail = f"its members come from the saved groups {listed(groups)}, which disagree"
                matching.require_equal(values, Problem("groups", path, detail))
                if isinstance(hint, torch.Tensor) and isinstance(values[0], int | float):
                    settings[name] = Constant(torch.full_like(hint, values[0]))
                else:
                    settings[name] = self._adopt(path, values[0], hint)
        return settings

    def _slots(self, holder: torch.Tensor, settings: dict[str, Any]) -> dict[str, Any]:
        """The new state of one of the optimizer's tensors."""
        matching, prefix, live = self._matching, self._saved.state_prefix, self._node.slots[holder]
        saved: list[_SavedSlot] = []
        for shard, names in self._naming[holder]:
            keys = dict.fromkeys(member.key for member in self._members[shard])
            states = {prefix + key: matching.take(prefix + key) for key in keys}
            found = {source: as_slots(state) for source, state in states.items() if state is not ABSENT}
            if len(found) > 1:
                detail = "is tied, and its names have different saved slots"
                matching.require_equal(list(found.values()), Problem("tie", prefix + names[0], detail))
            if keys:
                saved.append(_SavedSlot(shard, prefix + names[0], *next(iter(found.items()), ("", {}))))
        path = saved[0].path if saved else prefix + self._naming[holder][0][1][0]
        if any(state.value.keys() != saved[0].value.keys() for state in saved):
            matching.report("slots", path, "shares a flat parameter with others, whose saved slots are other ones")
            return {}
        kept = {name: slot for name, slot in live.items() if not saved or matching.keeps(f"{path}.{name}")}
        if any(isinstance(slot, torch.Tensor) and slot.is_meta for slot in kept.values()):
            matching.report("meta", path, UNFILLED)
        result: dict[str, Any] = {name: Constant(slot) for name, slot in kept.items()}
        if saved and not saved[0].shard.is_vacant:
            for name, value in saved[0].value.items():
                if not matching.keeps(below := f"{path}.{name}"):
                    self._add_slot(name, _items(saved, name), settings)
                    result[name] = self._adopt(below, value, self._hint(name, saved[0].shard, value, live.get(name)))
        return result

    def _add_slot(self, name: str, saved: list[_SavedSlot], settings: dict[str, Any], is_item: bool = False) -> None:
        """Say where a slot and all in it belong. A flat tensor's slot was saved in pieces, one for each parameter."""
        shard, path, source_path, first = saved[0]
        matching, local, weight = self._matching, shard.local, self._weight(shard)
        part = StatePart(source_path, self._sharing, self._planner.device_of(local), local, weight=weight)
        items = items_of(first)
        if items and all((items_of(slot.value) or {}).keys() == items.keys() for slot in saved):
            for key in items:
                self._add_slot(name, _items(saved, key), settings, is_item=True)
        elif all(self._is_elementwise(name, slot) for slot in saved):
            # Torch's optimizers need slots of the parameter's dtype, so a cast of the one is a cast of both.
            is_cast = self._is_torchs and matching.rules.cast(path) and getattr(weight, "dtype", None) == first.dtype
            part = part._replace(
                pieces=tuple((slot.shard, slot.value) for slot in saved),
                dtype=local.dtype if is_cast else None,
                keeps_strides=not settings.get("fused"),  # Fused kernels go through memory in the parameter's order.
            )
        else:
            detail = "shares a flat parameter with others, and their saved values differ"
            matching.require_equal([slot.value for slot in saved], Problem("slots", path, detail))
            if isinstance(first, LazyArray) and not is_item and not self._can_fit(first.shape, shard):
                matching.report("shape", path, f"saved {first.shape}, for a parameter of shape {shard.shape}")
            if name in _CPU_COUNTERS and not array_shape(first) and counts_on_cpu(settings):
                part = part._replace(device=torch.device("cpu"))
        self._planner.parts[path] = part

    def _is_elementwise(self, name: str, slot: _SavedSlot) -> bool:
        if not isinstance(slot.value, LazyArray) or slot.value.numpy or array_shape(slot.shard.local) is None:
            return False
        counters = () if slot.shard.shape else self._saved.counters
        return is_elementwise(name, slot.value.shape, slot.shard.shape, counters)

    def _hint(self, name: str, shard: ParameterShard, saved: Any, live: Any) -> Any:
        """The live slot, or a tensor to rebuild a saved subclass from if the optimizer has yet to make its own."""
        label = saved_label(saved)
        if label is None or names_builtin(label):
            return live
        for adapter in adapters_in_use():
            if live is None:
                live = adapter.new_slot(self._node.optimizer, shard.local, name)
        if live is None and is_subclass(shard.local) and _fits(shard.local, label):
            return shard.local.detach()
        # A save detaches its tensors, which gives some subclasses another dtype.
        return live.detach() if is_subclass(live) and not _fits(live, label) else live

    def _can_fit(self, shape: Shape, shard: ParameterShard) -> bool:
        """Whether a slot that is not shaped like its parameter can be right. Most shapes can, for some optimizer."""
        optimizer = self._node.optimizer
        if not shape or array_shape(shard.local) is None or is_subclass(shard.local):
            return True
        if not self._has_torchs_step or isinstance(optimizer, torch.optim.LBFGS):
            return shape != array_shape(self._weight(shard))
        shapes = [shard.shape, tuple(shard.local.shape)]
        if isinstance(optimizer, torch.optim.Adafactor):  # It keeps a mean over each of the last two dimensions.
            shapes += [factor for one in shapes if len(one) > 1 for factor in ((*one[:-1], 1), (*one[:-2], 1, one[-1]))]
        return shape in shapes


def _fits(subclass: torch.Tensor, label: str) -> bool:
    return CompositeNode(value=subclass, children=decompose(subclass)).fits(label)


def _items(saved: list[_SavedSlot], key: Any) -> list[_SavedSlot]:
    """The same item of each piece's container."""
    return [_SavedSlot(shard, f"{path}.{key}", f"{source}.{key}", value[key]) for shard, path, source, value in saved]


def _pairs(naming: Naming) -> list[tuple[ParameterShard, list[str]]]:
    return [pair for pairs in naming.values() for pair in pairs]
