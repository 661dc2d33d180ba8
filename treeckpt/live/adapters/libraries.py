"""The libraries that need only a few lines each: Lightning, Accelerate, torchao and torchdata."""

from __future__ import annotations

from typing import Any

import torch

from treeckpt.live.adapters.base import Adapter
from treeckpt.live.nodes import Node
from treeckpt.live.nodes.objects import STATE, ObjectNode, generators_put_back
from treeckpt.live.wrappers import add_module_wrapper, add_object_wrapper, imported_class

_GENERATORS = "_generators"

for _fabric in ("lightning.fabric", "lightning_fabric"):
    add_module_wrapper(f"{_fabric}.wrappers._FabricModule", "_original_module", "_forward_module")
    add_object_wrapper(f"{_fabric}.wrappers._FabricOptimizer", "optimizer")
for _lightning in ("lightning.pytorch", "pytorch_lightning"):
    add_object_wrapper(f"{_lightning}.core.optimizer.LightningOptimizer", "optimizer")
add_object_wrapper("accelerate.optimizer.AcceleratedOptimizer", "optimizer")
add_object_wrapper("accelerate.scheduler.AcceleratedScheduler", "scheduler")


class TorchaoAdapter(Adapter):
    package = "torchao"

    def new_slot(self, optimizer: Any, parameter: torch.Tensor, name: str) -> torch.Tensor | None:
        new_buffer = getattr(optimizer, "_new_buffer", None)
        return None if new_buffer is None else new_buffer(parameter, name == "exp_avg")


class TorchdataAdapter(Adapter):
    package = "torchdata"

    def node_for(self, value: Any, *, is_template: bool) -> Node | None:
        if not isinstance(value, imported_class("torchdata.stateful_dataloader.StatefulDataLoader")):
            return None
        state = {} if is_template else _loader_state(value)  # A template's state is costly, and says nothing.
        return ObjectNode(value=value, children={STATE: state}, set_state=set_loader_state, always_saved=True)


def _generators(loader: Any) -> dict[str, torch.Generator]:
    found = {"loader": loader.generator, "sampler": getattr(loader.sampler, "generator", None)}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


def _loader_state(loader: Any) -> Any:
    """A loader that has not started would start in order to answer. All that it will do lies in its generators."""
    state = (loader.next_iter_state or {}) if loader._iterator is None else loader.state_dict()
    return state | {_GENERATORS: {name: generator.get_state() for name, generator in _generators(loader).items()}}


def set_loader_state(loader: Any, state: dict[str, Any]) -> None:
    """The first `iter` after a load draws seeds, which an uninterrupted run drew long ago. Do it now."""
    generators = state.pop(_GENERATORS, {})
    loader.load_state_dict(state)
    loader.next_iter_state = state or None
    if state:
        with generators_put_back():
            loader.state_dict()
    for name, generator in _generators(loader).items():
        if name in generators:
            generator.set_state(generators[name])
