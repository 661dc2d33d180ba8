"""The notes on the state of optimizers and other objects: what a new, empty one could not tell a restore.

Most slots are laid out and placed as their parameters are, and get no note. `restoring/state.py` reads these.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from treeckpt.live.arrays import PLAIN_TYPES, is_composite, is_sharded_tensor
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.nodes import live_value
from treeckpt.live.nodes.containers import container_node
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.objects import STATE, ObjectNode, registration_of
from treeckpt.live.nodes.optimizer import INNER_SCHEDULERS, OptimizerNode, is_scheduler
from treeckpt.live.owners import Evidence, OwnerFinder, array_shape, listed_indices, parts_of, path_below
from treeckpt.live.wrappers import without_wrappers
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.memory import TensorArray
from treeckpt.tree.notes import OWN, Note, Notes
from treeckpt.tree.optimizer_state import DEQUE
from treeckpt.tree.paths import join
from treeckpt.tree.scalars import is_scalar

CLASS_NAME = OWN + "class"
"""The name of a scheduler's class, or of an object's among the slots. It is only compared and shown."""
DIM_ORDER = OWN + "dim_order"
"""An array's dimensions from the largest stride to the smallest, if that is not the usual order."""
PARAMETER_ORDER = OWN + "parameter_order"
"""For an object that keeps optimizers' states by index, the names of each one's parameters in order."""
PARAMETER_KEYS = OWN + "parameter_keys"
"""Whether a dict's keys are the names that `named_parameters` gave."""
STATE_PLACEMENT = OWN + "state_placement"
"""`PLAIN`, `AS_PARAMETER`, or an item for each dimension of the mesh: a sharded dimension, `None` or `AS_PARAMETER`."""
SHARED = OWN + "shared"
"""Whether the same tensor is in several places of the state."""

PLAIN = "plain"
AS_PARAMETER = "parameter"


def dim_order(array: Any) -> list[int] | None:
    """The order of a tensor's dimensions in memory or in a file, or `None` if that is not known.

    >>> dim_order(torch.ones(2, 3)), dim_order(torch.ones(2, 3).T)
    ([0, 1], [1, 0])
    """
    if isinstance(array, TensorArray) and len(array.pieces) == 1:
        array = array.pieces[0][1]
    elif is_dtensor(array):
        array = array._local_tensor
    if isinstance(array, torch.Tensor) and (is_sharded_tensor(array) or array.layout != torch.strided):
        return None
    strides = array.stride() if isinstance(array, torch.Tensor) else getattr(array, "strides", None)
    if strides is None or 0 in strides:
        return None
    return sorted(range(len(strides)), key=lambda dim: (-strides[dim], -max(array.shape[dim], 1)))


def optimizer_notes(node: OptimizerNode, modules: Sequence[ModuleNode]) -> Notes:
    notes = _StateNotes()
    for holder, pairs in node.naming.items():
        parts = list(parts_of(node.slots.get(holder, {})))[1:]
        for shard, names in pairs:
            for keys, value in parts:
                path = path_below(join(node.path, "state"), (names[0], *keys))
                notes.add_type(path, value)
                notes.add_array(path, value, shard.local, place=(id(holder), keys))
    for keys, value, owners in OwnerFinder(node.optimizer, modules).owners_in(node.extras):
        if keys:
            notes.add_type(path := path_below(node.path, keys), value)
            notes.add_array(path, value, owners.parameters[0] if owners else None, place=keys)
    return notes.finish()


def object_notes(node: ObjectNode, modules: Sequence[ModuleNode]) -> Notes:
    notes, finder = _StateNotes(), OwnerFinder(without_wrappers(node.value), modules)
    if is_scheduler(node.value):
        notes.add_scheduler(node.path, without_wrappers(node.value))
    names = None
    for keys, value, owners in finder.owners_in(live_value(node.children[STATE])):
        if listed_indices(value) and (order := finder.parameter_order()):
            notes.add(node.path or "", {PARAMETER_ORDER: order})
        if owners is None:
            continue
        path, parameter = path_below(node.path, keys), owners.parameters[0]
        notes.add_array(path, value, parameter, place=keys)
        if owners.evidence is Evidence.INDEX:
            notes.add_type(path, value)
            continue
        # Unlike a slot, such an array may well be kept elsewhere, so it is worth a note that it was not.
        if (type(value) in PLAIN_TYPES or is_dtensor(value)) and value.device == parameter.device:
            is_alike = is_dtensor(value) and value.placements == getattr(parameter, "placements", None)
            if is_alike or (owners.evidence is Evidence.NAME and not (is_dtensor(value) or is_dtensor(parameter))):
                notes.add(path, {STATE_PLACEMENT: AS_PARAMETER})
        if owners.evidence is Evidence.NAME and keys:
            names = names or dict(finder.named_tensors)
            if keys[-1] in names:
                notes.add(path_below(node.path, keys[:-1]), {PARAMETER_KEYS: True})
    return notes.finish()


class _StateNotes:
    def __init__(self) -> None:
        self._notes: Notes = {}
        self._places: dict[int, dict[Any, str]] = {}
        """By the `id` of each tensor, its path at each place where the state has it."""

    def add(self, path: str, note: Note) -> None:
        self._notes.setdefault(path, {}).update(note)

    def add_scheduler(self, path: str | None, scheduler: Any) -> None:
        self.add(path or "", {CLASS_NAME: type(scheduler).__name__})
        for number, inner in enumerate(getattr(scheduler, INNER_SCHEDULERS, ())):
            self.add_scheduler(join(join(path, INNER_SCHEDULERS), number), inner)

    def add_type(self, path: str, value: Any) -> None:
        """Note a type that is saved as a plain container, and that a plain container cannot stand in for."""
        if type(value) is collections.deque:
            self.add(path, {DEQUE: value.maxlen})
        elif type(value) not in (*PLAIN_TYPES, dict, list, tuple) and not is_scalar(value):
            node = container_node(value)
            has_fields = node is not None and (node.fixed or not isinstance(value, dict | list | tuple))
            if has_fields or registration_of(type(value)) or hasattr(value, "load_state_dict"):
                self.add(path, {CLASS_NAME: type(value).__name__})

    def add_array(self, path: str, value: Any, parameter: Any, place: Any) -> None:
        """`place` is the same for all the paths that one slot of a flat parameter is saved under."""
        if isinstance(value, LazyArray) or (shape := array_shape(value)) is None or is_composite(value):
            return
        self._places.setdefault(id(value), {})[place] = path
        is_alike = shape == array_shape(parameter)
        order = dim_order(value) if len(shape) > 1 else None
        if order is not None and order != (dim_order(parameter) if is_alike else sorted(order)):
            self.add(path, {DIM_ORDER: order})
        if not is_dtensor(parameter):
            return
        if not is_dtensor(value):
            if shape or is_alike:
                self.add(path, {STATE_PLACEMENT: PLAIN})
        elif not (is_alike and value.placements == parameter.placements):
            own = dict(enumerate(parameter.placements))
            self.add(
                path, {STATE_PLACEMENT: [_described(one, own.get(axis)) for axis, one in enumerate(value.placements)]}
            )

    def finish(self) -> Notes:
        for places in self._places.values():
            if len(places) > 1:
                for path in places.values():
                    self.add(path, {SHARED: True})
        return self._notes


def _described(placement: Any, parameters: Any) -> int | str | None:
    return AS_PARAMETER if placement == parameters else getattr(placement, "dim", None)
