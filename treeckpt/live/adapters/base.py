"""The questions that an adapter answers. Each default says that the framework has nothing to do with it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from treeckpt.live.nodes import Node
from treeckpt.live.shards import Parameters, ParameterShard, Prefixes

PLACEHOLDER = "this is a placeholder for a partitioned parameter. Pass the FSDP root module or the DeepSpeed engine"


@dataclass(frozen=True)
class ModuleParts:
    """What a framework has done to a module.

    Attributes:
        shards: The parameters that it has flattened or split.
        hidden: The names in the state dict that are its own, and are not saved.
        dtypes: The dtype to store, by name, for the buffers that it has lowered.
        derived: Values to save that are in no state dict, and that a restore does not need.
        on_cpu: The parameters whose shards it keeps on the CPU, whatever the device of their mesh.
    """

    shards: Sequence[ParameterShard] = ()
    hidden: Sequence[str] = ()
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    derived: Mapping[str, Any] = field(default_factory=dict)
    on_cpu: Sequence[torch.Tensor] = ()


class LooseTensor(NamedTuple):
    """An array that a tree holds outside its modules and optimizers: the child `key` of `parent`."""

    parent: Node
    key: Any
    leaf: Any


class Adapter:
    package = "torch"
    """The adapter is asked only once this module is imported. One that knows objects by their attributes keeps it."""

    def node_for(self, value: Any, *, is_template: bool) -> Node | None:
        """The node of an engine, an optimizer or another object of the framework's own."""
        return None

    def module_parts(self, module: nn.Module, prefixes: Prefixes) -> ModuleParts:
        return ModuleParts()

    def master_copies(self, parameters: Parameters, flats: Mapping[torch.Tensor, torch.Tensor]) -> list[ParameterShard]:
        """The copies of parameters from which training goes on. `flats` is what the tree's optimizers know of them."""
        return []

    def placeholders(self, tensors: Sequence[LooseTensor]) -> Iterable[tuple[LooseTensor, str]]:
        """The tensors that only stand in for a parameter, each with the reason to refuse it."""
        return ()

    def new_slot(self, optimizer: Any, parameter: torch.Tensor, name: str) -> torch.Tensor | None:
        """A tensor subclass to restore a slot into, for an optimizer that has yet to make its own."""
        return None

    def unsound_buffers(self, module: nn.Module, prefixes: Prefixes) -> Iterable[str]:
        """The non-persistent buffers that the framework can tell to be wrong, such as those that `to_empty` left."""
        return ()

    def offloaded_modules(self, prefixes: Prefixes) -> list[str]:
        """The submodules whose weights the framework keeps elsewhere, and would put back over restored ones."""
        return []

    def mismatch_advice(self, prefixes: Prefixes) -> str | None:
        """What to add to the error when a module does not fit another tool's files, or a plain tree."""
        return None

    def before_restore(self, modules: Sequence[nn.Module], tensors: Sequence[Any]) -> None:
        """Drop any copies of these modules' parameters and these tensors, which would hide the new values."""

    def after_allocation(self, parameters: Sequence[Any]) -> None:
        """Take up these parameters, which were on the meta device and have now been given memory and values."""
