"""The node of an optimizer: its slots and settings by parameter, where torch has them by position."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from treeckpt.errors import UnsupportedLeafError
from treeckpt.live.nodes import Children, Node
from treeckpt.live.nodes.containers import ContainerNode, container_node
from treeckpt.live.shards import ParameterShard
from treeckpt.live.wrappers import imported_class, without_wrappers
from treeckpt.tree.optimizer_state import SHARED_STATE, WHOLE_STATE
from treeckpt.tree.paths import LABEL
from treeckpt.tree.slot_shapes import counters_among, is_elementwise

Shards = dict[torch.Tensor, list[ParameterShard]]
"""The parameters in each tensor that an optimizer may step. A flat tensor has several."""
Naming = dict[torch.Tensor, list[tuple[ParameterShard, list[str]]]]
"""The same for one optimizer, with the names that it knows each parameter by."""

NOT_SETTINGS = ("params", "param_names")
PER_GROUP = frozenset({"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})
"""The lists in the state of torch's schedulers that have an item for each group."""
INNER_SCHEDULERS = "_schedulers"


@dataclass(frozen=True, eq=False, kw_only=True)
class OptimizerNode(Node):
    """An optimizer. Its children depend on its parameters' names, so the capture adds them last, and only for a save.

    Attributes:
        optimizer: The optimizer that has the slots. Under ZeRO, that is this rank's share of the whole.
        groups: The tensors of each group.
        settings: The hyperparameters of each group.
        slots: The state of each tensor that `optimizer` steps.
        packed: The groups as its state dict has them.
        given_names: The names that the optimizer was built with, if any.
        extras: What else is in its state dict.
        flats: For each parameter that is stepped through a flat master copy, that copy.
        zero_share: For a `ZeroRedundancyOptimizer`, the rank whose share this is, and of how many.
        naming: The names of its parameters. The capture fills this in, for a save.
        stepped: What `slots_by_name` gives. The capture fills this in too.
    """

    children: Children = field(default_factory=dict)
    optimizer: Any
    groups: list[list[torch.Tensor]]
    settings: list[dict[str, Any]]
    slots: dict[torch.Tensor, dict[str, Any]]
    packed: list[dict[str, Any]] = field(default_factory=list)
    given_names: dict[torch.Tensor, str] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    flats: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    zero_share: tuple[int, int] | None = None
    naming: Naming = field(default_factory=dict)
    stepped: dict[str, dict[str, Any]] = field(default_factory=dict)

    def stands_for(self, optimizer: Any) -> bool:
        return without_wrappers(self.value) is optimizer

    def own_shards(self, known: Shards) -> Shards:
        """The shards in tensors that only the optimizer has, if they are copies of the `known` parameters."""
        return {}

    def changed_by_step(self) -> list[torch.Tensor]:
        """Its parameters and slots, if it changes them in a `step()` that runs torch's hooks first."""
        if self.flats or not getattr(getattr(type(self.optimizer), "step", None), "hooked", False):
            return []
        slots = [slot for slots in self.slots.values() for slot in slots.values() if isinstance(slot, torch.Tensor)]
        return [*self.slots, *slots]

    def slots_by_name(self) -> dict[str, dict[str, Any]]:
        """The slots of each parameter that this rank steps. Those that are shaped like it are sharded like it."""
        counters = counters_among(self.slots.values())
        return {
            names[0]: {name: _cut_like(shard, name, slot, counters) for name, slot in slots.items()}
            for holder, slots in self.slots.items()
            for shard, names in self.naming[holder]
            if not shard.is_vacant
        }

    def load(self, state: dict[str, Any]) -> Any:
        """Take new `"slots"` and `"settings"`, as lists in the order of the node's own, and new `"extras"`.

        They go through `load_state_dict`, so that overrides and hooks run.
        """
        numbers = _numbers(self.optimizer.param_groups, self.packed)
        pairs = zip(self.slots, state["slots"], strict=True)
        slots = {numbers[holder]: new.get(WHOLE_STATE, new) for holder, new in pairs if new}
        slots |= state["extras"].pop(SHARED_STATE, {})
        groups = [old | new for old, new in zip(self.packed, state["settings"], strict=True)]
        with _slots_kept_as_they_are(self.optimizer):
            self.optimizer.load_state_dict({"state": slots, "param_groups": groups, **state["extras"]})
        if self.zero_share is not None:
            for group, new in zip(without_wrappers(self.value).param_groups, state["settings"], strict=True):
                group.update(new)
        return self.value


def optimizer_node(value: Optimizer) -> OptimizerNode | None:
    """The node, or `None` for an optimizer whose state dict has a form of its own."""
    outer = inner = without_wrappers(value)
    if isinstance(outer, imported_class("torch.distributed.optim.ZeroRedundancyOptimizer")):
        inner = getattr(outer, "optim", None)
        if not isinstance(inner, Optimizer):
            raise UnsupportedLeafError("ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported")
    state = inner.state_dict()
    if not _has_usual_form(inner, state):
        return None
    packed = groups = state["param_groups"]
    if outer is not inner:  # ZeRO copies its outer settings inward at each step, so they are the newer ones.
        groups = [old | new for old, new in zip(packed, outer.param_groups, strict=True)]
    extras = {key: extra for key, extra in state.items() if key not in ("state", "param_groups")}
    numbers = _numbers(inner.param_groups, packed)
    own = set(numbers.values())
    if shared := {key: entry for key, entry in state["state"].items() if key not in own and not isinstance(key, int)}:
        extras[SHARED_STATE] = shared
    given_names: dict[torch.Tensor, str] = {}
    for group in outer.param_groups:
        given_names.update(zip(group["params"], group.get("param_names", ()), strict=False))
    return OptimizerNode(
        value=value,
        optimizer=inner,
        groups=[list(group["params"]) for group in outer.param_groups],
        settings=[settings_of(group) for group in groups],
        slots={p: as_slots(state["state"].get(number, {})) for p, number in numbers.items()},
        given_names=given_names,
        extras=extras,
        zero_share=None if outer is inner else (outer.rank, outer.world_size),
        packed=packed,
    )


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


def counts_on_cpu(settings: dict[str, Any]) -> bool:
    """Whether torch wants a group's `step` on the CPU. Fused and capturable kernels read it beside the parameter."""
    return not (settings.get("capturable") or settings.get("fused"))


def as_slots(state: Any) -> dict[Any, Any]:
    """One parameter's state as a dict of slots. Some optimizers keep a single value in its place."""
    return state if isinstance(state, dict) and LABEL not in state else {WHOLE_STATE: state}


def _has_usual_form(optimizer: Optimizer, state: Any) -> bool:
    """Whether a state dict has slots and groups, and those groups are the optimizer's own."""
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict)):
        return False
    live, packed = getattr(optimizer, "param_groups", None), state.get("param_groups")
    if not (isinstance(live, list) and isinstance(packed, list)):
        return False
    return [len(group["params"]) for group in live] == [len(group.get("params", ())) for group in packed]


def _cut_like(shard: ParameterShard, name: str, slot: Any, counters: set[Any]) -> Any:
    """A slot, with this parameter's part of each tensor in it that has an element for each of the holder's."""
    if shard.cut is None:
        return slot
    if isinstance(slot, torch.Tensor):
        return shard.cut(slot) if is_elementwise(name, slot.shape, shard.local.shape, counters) else slot
    if (node := container_node(slot)) is None or node.fixed:
        return slot
    return node.rebuild({key: _cut_like(shard, name, item, counters) for key, item in node.children.items()})


def is_scheduler(value: Any) -> bool:
    """Whether an object refers to an optimizer and takes steps, without standing in for that optimizer."""
    return optimizer_of(value) is not None and hasattr(value, "step") and not hasattr(value, "zero_grad")


def optimizer_of(scheduler: Any) -> Any:
    """The optimizer that an object refers to, if any."""
    return without_wrappers(getattr(without_wrappers(scheduler), "optimizer", None))


def per_group_lists(state: Any) -> Iterator[ContainerNode]:
    """The lists in a scheduler's captured state whose names say that they have an item for each group."""
    if isinstance(state, ContainerNode) and isinstance(state.value, dict):
        for key, child in state.children.items():
            if isinstance(child, ContainerNode) and isinstance(child.value, list):
                if key in PER_GROUP:
                    yield child
                elif key == INNER_SCHEDULERS:
                    for inner in child.children.values():
                        yield from per_group_lists(inner)


def _numbers(live: list[dict[str, Any]], packed: list[dict[str, Any]]) -> dict[torch.Tensor, Any]:
    """The index that the groups of a state dict give each parameter of the live groups."""
    pairs = zip(live, packed, strict=True)
    return {p: number for ours, theirs in pairs for p, number in zip(ours["params"], theirs["params"], strict=True)}


@contextlib.contextmanager
def _slots_kept_as_they_are(optimizer: Optimizer) -> Iterator[None]:
    """Torch would cast the slots to the parameter's dtype and garble strings.

    So the last hook before its own loading takes them out, and the first hook after it puts them in.
    """
    withheld: dict[Optimizer, tuple[dict[Any, Any], list[dict[str, Any]]]] = {}

    def take_out(loading: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        owners = {number: p for p, number in _numbers(loading.param_groups, state["param_groups"]).items()}
        withheld[loading] = {owners.get(key, key): slots for key, slots in state["state"].items()}, loading.param_groups
        return state | {"state": {}}

    def put_in(loading: Optimizer) -> None:
        state, groups = withheld[loading]
        for group, loaded_group in zip(groups, loading.param_groups, strict=True):
            group.update(loaded_group)
        loading.__setstate__({"state": collections.defaultdict(dict, state), "param_groups": groups})

    with contextlib.ExitStack() as hooks:
        # A wrapper, such as PostLocalSGDOptimizer, has the optimizer in it do the loading.
        for one in {optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))}:
            if "_optimizer_load_state_dict_pre_hooks" in vars(one):
                hooks.enter_context(one.register_load_state_dict_pre_hook(take_out))
                hooks.enter_context(one.register_load_state_dict_post_hook(put_in, prepend=True))
        yield
