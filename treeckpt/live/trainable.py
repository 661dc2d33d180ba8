"""`trainable`: a module without its frozen weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from treeckpt.errors import SettingError, UnsupportedLeafError
from treeckpt.live.arrays import is_composite
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.nodes import Node
from treeckpt.live.nodes.module import EXTRA_STATE, ModuleNode
from treeckpt.live.wrappers import unwrapped


@dataclass(frozen=True, eq=False, repr=False)
class TrainablePart:
    """Stands in a tree for the part of a module that training changes.

    Attributes:
        names: The parameters that belong to it even while they need no gradient.
    """

    module: nn.Module
    names: frozenset[str]

    def __repr__(self) -> str:
        return f"trainable({type(self.module).__name__})"


def trainable(module: nn.Module) -> Any:
    """The part of a module that training changes, for any place in a tree where the module itself could stand.

    That is the parameters that need gradients, the persistent buffers and any extra state, under their usual names.
    Buffers that hold quantized weights are left out. A restore fills the part in place, and the rest is neither read
    nor copied. A parameter counts if it needs a gradient now, or when the tree is saved or restored.

    >>> import torch, treeckpt
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
    >>> list(treeckpt.flatten({"model": trainable(model)}))
    ['model.1.weight', 'model.1.bias']
    """
    if not isinstance(module, nn.Module):
        raise SettingError(f"trainable takes a torch.nn.Module, not a {type(module).__name__}.")
    with unwrapped(module) as bare:
        parameters = bare.named_parameters(remove_duplicate=False)
        names = frozenset(name for name, parameter in parameters if parameter.requires_grad)
    if not names:
        raise SettingError(
            f"No parameter of this {type(module).__name__} needs a gradient, so nothing in it is trainable. "
            "PeftModel.from_pretrained freezes its adapters unless it is given is_trainable=True."
        )
    return TrainablePart(module, names)


def trainable_node(part: TrainablePart, node: Node | None) -> ModuleNode:
    """The node of the whole module, with all that training does not change moved from its children to `frozen`."""
    if not isinstance(node, ModuleNode):
        kind = type(part.module).__name__
        raise UnsupportedLeafError(f"a {kind} is saved as more than a module. Pass trainable the module inside it")
    wanted = _trained_names(part, node)
    return replace(
        node,
        part=part,
        children={name: child for name, child in node.children.items() if name in wanted},
        frozen={name: child for name, child in node.children.items() if name not in wanted},
        owned=node.owned & wanted,
        buffers=node.buffers & wanted,
    )


def _trained_names(part: TrainablePart, node: ModuleNode) -> set[str]:
    trained = [shard for shard in node.shards if shard.holder.requires_grad or not part.names.isdisjoint(shard.names)]
    trained_names = {name for shard in trained for name in shard.names}
    parameter_names = {name for shard in node.shards for name in shard.names}
    trained_ids, parameter_ids = ({id(shard.holder) for shard in shards} for shards in (trained, node.shards))
    in_state = set(map(id, node.children.values()))
    # A state-dict hook may give a parameter under another name, as itself or as a value that is computed from it.
    converted = [
        name
        for shard in trained
        for name in shard.names
        if name not in node.children and id(shard.holder) not in in_state
    ]
    modules = {start: module for module, starts in node.submodules.items() for start in starts}

    wanted = set(node.derived)
    for name, value in node.children.items():
        start = _start_of_module(name, modules)
        if name in parameter_names or id(value) in parameter_ids:
            is_wanted = name in trained_names or id(value) in trained_ids
        elif name in node.buffers or name in node.owned:
            is_wanted = not _has_quantized_weight(modules[start])
        else:
            is_wanted = name.endswith(EXTRA_STATE) or any(other.startswith(start) for other in converted)
        if is_wanted:
            wanted.add(name)
    return wanted


def _start_of_module(name: str, modules: dict[str, nn.Module]) -> str:
    """How the names start in the innermost submodule that is above a name."""
    while name:
        name = name.rpartition(".")[0]
        if f"{name}." in modules:
            return f"{name}."
    return ""


def _has_quantized_weight(module: nn.Module) -> bool:
    """Whether a layer's own weight is frozen and quantized. Its other buffers are then scales and zero points."""
    tensors = [*module._parameters.items(), *module._buffers.items()]
    weights = [tensor for name, tensor in tensors if "weight" in name and tensor is not None]
    return any(_is_quantized(weight) and not weight.requires_grad for weight in weights)


def _is_quantized(weight: Any) -> bool:
    """GPTQ packs a matrix into integers, other methods use 8-bit floats, and torchao uses a tensor subclass."""
    local = weight._local_tensor if is_dtensor(weight) else weight
    if is_composite(local):
        return bool(local.layout == torch.strided)
    if weight.dtype == torch.bool or weight.is_complex() or torch.nn.parameter.is_lazy(weight):
        return False
    return bool(weight.ndim > 1 and (weight.itemsize == 1 or not weight.is_floating_point()))
