"""Finds the parameter that each array in an object's state goes with.

A weight average keys its copies by parameter name, and a wrapper nests the state dict of the optimizer in it. Such an
object may start empty, and its parameters are then all that says where its arrays belong.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from treeckpt.layout.box import Shape
from treeckpt.live.arrays import is_sharded_tensor
from treeckpt.live.nodes.containers import container_node
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.objects import registration_of
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import WRAPPER_SEGMENTS, bare
from treeckpt.tree.scalars import is_scalar

Keys = tuple[Any, ...]
"""The keys on the way from a state to one of its parts."""


class Evidence(enum.Enum):
    """What says that a part of a state goes with a parameter."""

    INDEX = "it lies in an optimizer's state dict, under the parameter's index"
    NAME = "it has the parameter's shape, and its name or its position"
    SHAPE = "it has the parameter's shape, which may be chance"


class Owners(NamedTuple):
    """The parameters that a part of a state may go with."""

    parameters: list[torch.Tensor]
    evidence: Evidence


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a container, or `None` for anything else. A saved tensor of parts is no container."""
    if type(value) is dict:
        return None if saved_label(value) else value
    if isinstance(value, torch.Tensor | LazyArray) or is_scalar(value) or registration_of(type(value)):
        return None
    node = container_node(value)
    return None if node is None else node.children


def parts_of(state: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """A live or saved state, and then all that its containers hold, at any depth."""
    yield keys, state
    for key, item in (items_of(state) or {}).items():
        yield from parts_of(item, (*keys, key))


def path_below(path: str | None, keys: Keys) -> str:
    return ".".join(map(str, keys if path is None else (path, *keys)))


def array_shape(value: Any) -> Shape | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor | LazyArray) and _has_shape(value) else None


def listed_indices(value: Any) -> list[int] | None:
    """The indices in the groups of an optimizer's state dict, or `None` for any other value."""
    if not (isinstance(value, dict) and isinstance(value.get("state"), dict)):
        return None
    groups = value.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    indices = [index for group in groups for index in group.get("params", ())]
    return indices if indices and all(type(index) is int for index in indices) else None


class OwnerFinder:
    """The parameters that one object may keep state for: those that it refers to, or else those of the tree."""

    def __init__(self, holder: Any, modules: Sequence[ModuleNode]) -> None:
        self._holder, self._module_nodes = holder, modules

    @cached_property
    def optimizers(self) -> list[list[torch.Tensor]]:
        """The parameters of the object if it is an optimizer, and of each optimizer in it, in torch's order."""
        found = {}
        for value in (self._holder, *self._attributes):
            groups = getattr(value, "param_groups", None) if hasattr(type(value), "state_dict") else None
            if isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
                parameters = [parameter for group in groups for parameter in group.get("params", ())]
                found[tuple(map(id, parameters))] = parameters
        return list(found.values())

    @cached_property
    def named_tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The modules' parameters and buffers as torch names them, with the names of any wrappers."""
        tables = nn.Module.named_parameters, nn.Module.named_buffers  # An override may lack the argument.
        return [pair for module in self._modules for table in tables for pair in table(module, remove_duplicate=False)]

    def parameter_order(self) -> list[list[str]]:
        """For each of `optimizers` whose parameters are all in the tree's modules, their canonical names."""
        names = {id(shard.holder): shard.names[0] for module in self._module_nodes for shard in module.shards}
        known = (group for group in self.optimizers if all(id(parameter) in names for parameter in group))
        return [[names[id(parameter)] for parameter in group] for group in known]

    def owners_in(self, state: Any) -> Iterator[tuple[Keys, Any, Owners | None]]:
        """Each part of a live or saved state, with the parameters that it may go with."""
        placed: dict[Keys, Owners] = {}
        for keys, value in parts_of(state):
            owners = placed.get(keys)
            if owners is None and keys and (owners := placed.get(keys[:-1])) and items_of(value):
                placed[keys] = owners
            if owners is None and (shape := array_shape(value)):
                owners = self._by_name(keys, shape) or self._by_shape(shape, value.dtype)
            elif owners is None:
                placed |= {(*keys, *below): found for below, found in self._by_position(value)}
            yield keys, value, owners

    def _by_position(self, value: Any) -> Iterator[tuple[Keys, Owners]]:
        """The owners of the states in an optimizer's state dict, or of the items in a list of all the weights."""
        if indices := listed_indices(value):
            alike = [parameters for parameters in self.optimizers if len(parameters) == len(indices)]
            for index, *parameters in zip(indices, *alike, strict=True) if alike else ():
                yield ("state", index), Owners(parameters, Evidence.INDEX)
        elif (
            isinstance(value, list | tuple) and len(value) > 1 and all(array_shape(item) is not None for item in value)
        ):
            shapes = list(map(array_shape, value))
            alike = [parameters for parameters in self._sequences if list(map(array_shape, parameters)) == shapes]
            for position, parameters in enumerate(map(list, zip(*alike, strict=True))):
                yield (position,), Owners(parameters, Evidence.NAME)

    def _by_name(self, keys: Keys, shape: Shape) -> Owners | None:
        """A name may be any run of a path's segments. The longest one counts."""
        segments = [segment for segment in path_below(None, keys).split(".") if segment not in WRAPPER_SEGMENTS]
        for length in range(len(segments), 0, -1):
            for start in range(len(segments) - length + 1):
                if found := self._tensors_by_name.get((".".join(segments[start : start + length]), shape)):
                    return Owners(found, Evidence.NAME)
        return None

    def _by_shape(self, shape: Shape, dtype: torch.dtype) -> Owners | None:
        found = self._parameters_by_shape.get(shape) if dtype.is_floating_point else None
        return None if found is None else Owners(found, Evidence.SHAPE)

    @cached_property
    def _attributes(self) -> list[Any]:
        """What the object refers to, by itself or through a list or a dict."""
        found = list(getattr(self._holder, "__dict__", {}).values())
        for value in found[:]:
            if type(value) in (list, tuple, dict):
                found += value.values() if isinstance(value, dict) else value
        return found

    @cached_property
    def _modules(self) -> list[nn.Module]:
        held = (value for value in self._attributes if isinstance(value, nn.Module))
        own = [module for module in held if next(module.parameters(), None) is not None]
        return own or [node.value for node in self._module_nodes]

    @cached_property
    def _sequences(self) -> list[list[torch.Tensor]]:
        whole: list[list[torch.Tensor]] = [list(module.parameters()) for module in self._modules]
        return [*self.optimizers, *whole, *([p for p in parameters if p.requires_grad] for parameters in whole)]

    @cached_property
    def _tensors_by_name(self) -> dict[tuple[str, Shape | None], list[torch.Tensor]]:
        found: dict[tuple[str, Shape | None], list[torch.Tensor]] = {}
        for name, tensor in self.named_tensors:
            found.setdefault((bare(name), array_shape(tensor)), []).append(tensor)
        return found

    @cached_property
    def _parameters_by_shape(self) -> dict[Shape | None, list[torch.Tensor]]:
        found: dict[Shape | None, list[torch.Tensor]] = {}
        for parameters in self.optimizers or [list(module.parameters()) for module in self._modules]:
            for parameter in parameters:
                found.setdefault(array_shape(parameter), []).append(parameter)
        return found


def _has_shape(array: Any) -> bool:
    return is_sharded_tensor(array) or not (is_lazy(array) or getattr(array, "is_nested", False))
