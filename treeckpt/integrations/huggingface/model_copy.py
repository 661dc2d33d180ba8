"""A live model as transformers and peft expect to see it: whole, unwrapped, and on the meta device.

Their code looks models up by class name, reads shapes, and initialises tensors. A sharded model would confuse it, and
could be changed by it. So that code runs on a copy of the modules, which holds no weights.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from treeckpt.errors import SettingError
from treeckpt.integrations.huggingface import private
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.markers import Mark
from treeckpt.live.nodes.module import module_node
from treeckpt.live.wrappers import imported_class, unwrapped


class ModelCopy:
    """A copy of a transformers or PEFT model.

    A *live name* is the canonical path of a tensor in the live model. A *base name* is what the tensor would be called
    without PEFT, so `base_model.model.lm_head.base_layer.weight` has the base name `lm_head.weight`.

    Attributes:
        live: The live model's state by live name, and its submodules.
        whole: The copy with its PEFT layers.
        base: The copy of the transformers model without them. It shares its tensors with `whole`.
        live_names: The live name of each parameter and buffer of `base`.
        live_base: The live transformers model.
    """

    def __init__(self, model: nn.Module, at: str | None = None) -> None:
        """`at` is the name of the transformers model, where that is a part of a user's own module."""
        if not isinstance(model, nn.Module):
            raise SettingError(f"The model is a transformers or PEFT model, not a {type(model).__name__}.")
        self.live = module_node(model, adapters_in_use(), is_template=True)
        self._live_modules = {start: module for module, starts in self.live.submodules.items() for start in starts}
        with unwrapped(model) as bare:
            self.whole: Any = copy_modules(bare)
        self._replace_tensors()
        found = [(name, one) for name, one in self.whole.named_modules() if isinstance(one, PreTrainedModel)]
        found = [(name, one) for name, one in found if at in (None, name)]
        if not found or (found[0][0] and at is None and not self.adapters):
            where = f" Pass its submodule {found[0][0]}." if found else ""
            raise SettingError(f"A {type(bare).__name__} is not a transformers or PEFT model.{where}")
        start = f"{found[0][0]}." if found[0][0] else ""
        self.live_base: Any = self._live_modules[start]
        self.base: Any = copy_modules(found[0][1], lambda module: private.without_adapters(module)[0])
        self.live_names = dict(_live_names(found[0][1], "", start))

    @property
    def adapters(self) -> dict[str, Any]:
        """The PEFT config of each adapter."""
        return dict(getattr(self.whole, "peft_config", None) or {})

    def live_place(self, live_name: str) -> tuple[dict[str, Any], str]:
        """The live module's table of parameters or buffers that has a tensor, and its key there."""
        key = live_name.rpartition(".")[2]
        return table_of(self.live_owner(live_name), key), key

    def live_owner(self, live_name: str) -> nn.Module:
        """The live module that has a tensor."""
        start, dot, _ = live_name.rpartition(".")
        return self._live_modules[start + dot]

    def _replace_tensors(self) -> None:
        """Put a meta tensor of the global shape in the place of each saved tensor. Tied ones stay tied."""
        made: dict[int, torch.Tensor] = {}
        for name in self.live.hidden:
            start, _, key = name.rpartition(".")
            self.whole.get_submodule(start)._parameters.pop(key, None)
        for name, value in self.live.children.items():
            start, _, key = name.rpartition(".")
            module = self.whole.get_submodule(start)
            if name in self.live.split:  # FSDP1 keeps such a parameter as a plain attribute.
                vars(module).pop(key, None)
            elif key not in table_of(module, key):
                continue
            if id(value) not in made:
                meta = torch.empty((Mark.of(value) or value).shape, dtype=value.dtype, device="meta")
                made[id(value)] = meta if key in module._buffers else nn.Parameter(meta, requires_grad=False)
            table_of(module, key)[key] = made[id(value)]


def table_of(module: nn.Module, key: str) -> dict[str, Any]:
    return module._buffers if key in module._buffers else module._parameters


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers of a module under all their names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def put_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Replace a parameter or buffer of a copy."""
    start, _, key = name.rpartition(".")
    owner = module.get_submodule(start)
    if key not in owner._buffers and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    table_of(owner, key)[key] = tensor


def copy_modules(top: nn.Module, replace: Callable[[nn.Module], nn.Module] = lambda module: module) -> Any:
    """New modules around the same tensors, without hooks and without FSDP2's classes."""
    made: dict[int, nn.Module] = {}
    hooks = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]

    def copied(module: nn.Module) -> nn.Module:
        if id(module) not in made:
            kind = type(module)
            if isinstance(module, imported_class("torch.distributed.fsdp.FSDPModule")):
                kind = kind.__bases__[-1]
            own = vars(made.setdefault(id(module), object.__new__(kind)))
            for name, value in vars(module).items():
                own[name] = value.copy() if type(value) in (list, set, dict, collections.OrderedDict) else value
            # A framework may keep these in a class of its own, as DeepSpeed does.
            own.update({table: dict(own[table].items()) for table in ("_parameters", "_buffers", "_modules")})
            own.update({name: collections.OrderedDict() for name in hooks})
            own.pop("forward", None)  # Accelerate puts one there that calls the live module.
            for name, child in module._modules.items():
                own["_modules"][name] = None if child is None else copied(replace(child))
        return made[id(module)]

    return copied(top)


def _live_names(module: nn.Module, base_start: str, live_start: str) -> Iterator[tuple[str, str]]:
    module, added = private.without_adapters(module)
    live_start += added
    for key in (*module._parameters, *module._buffers):
        yield base_start + key, live_start + key
    for name, child in module._modules.items():
        if child is not None:
            yield from _live_names(child, f"{base_start}{name}.", f"{live_start}{name}.")
